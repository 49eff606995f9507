"""The node that a call leaves in PyTorch's autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._symbolic.routine import Routine, Variable
from . import compat

# From the saved tensors, `dy`, `dsum` and whatever else was kept, to what `_Norm.backward` returns.
Differentiate = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def attach(
    routine: Routine,
    operands: Sequence[Variable],
    *,
    y: Variable,
    total: Variable | None,
    total_has_gradient: bool,
    saved: tuple[Variable, ...],
    kept: tuple[Any, ...],
    differentiate: Differentiate,
) -> None:
    """Write the step that makes `y`, and any returned sum `total`, results of the `operands`.

    Autograd saves the tensors `saved`. The other values in `kept` are merely held for backward.
    """
    routine.call(_apply, (y, total, total_has_gradient, saved, kept, differentiate), *operands)


class _Norm(torch.autograd.Function):
    """The kernels have run by the time this is applied. It attaches itself to their outputs."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Any, ...], *operands: Tensor) -> Any:
        y, total, total_has_gradient, saved, ctx.kept, ctx.differentiate = record
        ctx.save_for_backward(*saved)
        if total is None:
            return y
        ctx.set_materialize_grads(False)
        if not total_has_gradient:
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any = None) -> Any:
        if is_dynamo_compiling():
            # A compiled function has called `backward()`, and Dynamo takes up every frame below.
            from .untraced import untraced

            return untraced(_Norm.backward, ctx, dy, dsum)
        if dy is None:  # Only the sum was used, so nothing that was saved is needed.
            return ctx.differentiate((dy, dsum, *ctx.kept))
        return ctx.differentiate((*ctx.saved_tensors, dy, dsum, *ctx.kept))


_apply = compat.direct_apply(_Norm)
