"""The backward pass of an eager call under compiled autograd, as a call of the custom operator."""

from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Arrays
from ..._plan.operands import DIFFERENTIABLE
from ..._plan.problem import Problem
from ..._symbolic.sizes import Sizes, substitute
from .. import tensors
from . import custom_ops


class TraceableBackward:
    """One call's backward pass, in the plain data and tensors that Dynamo can trace."""

    def __init__(
        self,
        problem: Problem,
        sizes: Sizes,
        saved: tuple[str, ...],
        statistics: Arrays,
        wanted: tuple[str, ...],
    ) -> None:
        """`saved` names the tensors that autograd has saved, and `statistics` are the others."""
        self.text = custom_ops.to_json(problem, return_stats=True, sizes=sizes)
        self.saved, self.statistics, self.counted = saved, statistics, problem.counted
        self.sum_dtype = tensors.DTYPES[problem.sum_dtype]
        self.has_residual = "residual" in problem.specs
        self.bias = None
        if "bias" in problem.specs and "bias" not in saved:
            shape, _, dtype = substitute(problem.specs["bias"], sizes)
            self.bias = shape, tensors.DTYPES[dtype]
        # For each operand, the one whose gradient it gets. A saved sum stands for its terms.
        self.sources = [
            None if name not in wanted else "x" if name == "pre_add" and name not in saved else name
            for name in problem.differentiable
        ]

    def run(self, saved: Any, dy: Tensor, dsum: Tensor | None) -> tuple[Any, ...]:
        """Dynamo traces this. Autograd fits each gradient to its operand's shape and dtype."""
        arrays = {**dict(zip(self.saved, saved, strict=True)), **self.statistics}
        # Of an operand that was not kept, only the shape and dtype matter, so another stands in.
        stand_in = arrays.get("output", dy)
        if "x" not in arrays:
            arrays["x"] = stand_in.to(self.sum_dtype)
        if self.has_residual and "residual" not in arrays:
            arrays["residual"] = stand_in
        if self.bias is not None:
            arrays["bias"] = torch.zeros(self.bias[0], dtype=self.bias[1], device=dy.device)
        wanted = [name in self.sources for name in DIFFERENTIABLE]
        arrays = {**arrays, "dy": dy, "dsum": dsum}
        found = custom_ops.gradients(self.text, self.counted, wanted, arrays)
        return None, *[None if name is None else found[name] for name in self.sources]
