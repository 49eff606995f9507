"""The backward pass of an eager call under compiled autograd, as a call of the custom operator."""

from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Arrays
from ..._plan.problem import Problem
from ..._plan.saving import Saving
from ..._symbolic.sizes import Sizes, substitute
from .. import tensors
from .arguments import to_json
from .differentiation import gradients
from .library import pair_for


class TraceableBackward:
    """One call's backward pass, in the plain data and tensors that Dynamo can trace."""

    def __init__(
        self,
        problem: Problem,
        sizes: Sizes,
        saving: Saving,
        statistics: Arrays,
        wanted: tuple[str, ...],
    ) -> None:
        """The `statistics` are what was kept apart from autograd's saved tensors."""
        self.text = to_json(problem, return_stats=True, sizes=sizes)
        self.saved = tuple(name for name in saving.kept if name not in statistics)
        self.statistics, self.counted = statistics, problem.counting.is_array
        self.surrogate = saving.surrogate
        self.sum_dtype = tensors.DTYPES[problem.sum_dtype]
        self.has_residual = "residual" in problem.specs
        self.bias = None
        if "bias" in problem.specs and "bias" not in saving.kept:
            shape, _, dtype = substitute(problem.specs["bias"], sizes)
            self.bias = shape, tensors.DTYPES[dtype]
        self.sources = [
            saving.gradient_of[name] if name in wanted else None for name in problem.differentiable
        ]

    def run(self, saved: Any, dy: Tensor, dsum: Tensor | None) -> tuple[Any, ...]:
        """Dynamo traces this. Autograd fits each gradient to its operand's shape and dtype."""
        arrays = {
            **dict(zip(self.saved, saved, strict=True)),
            **self.statistics,
            "dy": dy,
            "dsum": dsum,
        }
        surrogate = arrays[self.surrogate]
        if self.has_residual and "residual" not in arrays:
            arrays["residual"] = surrogate
        if self.bias is not None:
            arrays["bias"] = torch.zeros(self.bias[0], dtype=self.bias[1], device=dy.device)
        operator = pair_for(None, self.counted).backward
        wanted = [name for name in self.sources if name is not None]
        found = gradients(operator, self.text, wanted, arrays, surrogate, self.sum_dtype)
        return None, *[None if name is None else found[name] for name in self.sources]
