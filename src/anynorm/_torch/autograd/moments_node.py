"""The node that the first half of a call with coefficients leaves in the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._arrays.protocol import Variables
from ..._symbolic.routine import Routine, Variable
from .. import compat
from ..relay import new_relay, relay_dtypes
from .node import Backward, advise


def attach(
    routine: Routine,
    operands: Sequence[Variable | None],
    arrays: Variables,
    saved: Sequence[Variable],
    held: tuple[Any, ...],
    backward: Backward,
) -> Variable:
    """Write the step that makes `mean` and `var` results of `operands`. It gives the relay."""
    problem = backward.problem
    relay = routine.call(new_relay, arrays["x"], arrays["mean"], relay_dtypes(problem))
    record = arrays["mean"], arrays["var"], relay, tuple(saved), held, backward
    routine.call(_apply, record, *operands)
    return relay


class _Moments(torch.autograd.Function):
    """The kernel has run by the time this is applied. It attaches itself to its outputs."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Any, ...], *operands: Tensor) -> Any:
        mean, var, relay, ctx.to_save, ctx.held, ctx.backward_pass = record
        ctx.set_materialize_grads(False)
        if not ctx.backward_pass.problem.norm.center:
            ctx.mark_non_differentiable(mean)
        return mean, var, *relay

    @staticmethod
    def backward(
        ctx: Any, dmean: Any, dvar: Any, dy: Any, center: Any, scale: Any, dsum: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            from ..untraced import untraced

            return untraced(_Moments.backward, ctx, dmean, dvar, dy, center, scale, dsum)
        backward_pass = ctx.backward_pass
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            advise(error, backward_pass.function)
            raise
        lacks_dmean = dmean is None and backward_pass.problem.norm.center
        if dy is None or dvar is None or lacks_dmean:
            # The function may ignore a statistic, and a loss may use one but not the output.
            zeros = torch.zeros_like(saved[backward_pass.saved.index("mean")])
            scale, dmean, dvar = (zeros if each is None else each for each in (scale, dmean, dvar))
            dy = torch.zeros_like(saved[0]) if dy is None else dy
        values = (*saved, center, scale, dmean, dvar, dy, dsum, *ctx.held)
        return backward_pass.latest(values, None) or backward_pass.run(values)


_apply = compat.direct_apply(_Moments)
