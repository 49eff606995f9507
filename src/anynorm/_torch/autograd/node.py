"""The node that a call leaves in PyTorch's autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._plan.problem import Problem
from ..._symbolic.routine import Routine, Variable
from .. import compat
from ..later import MODIFIED
from . import module_hooks


class Backward(Protocol):
    """The backward pass of one kind of call."""

    function: str  # The name of the norm.
    has_pre_gate: bool
    problem: Problem
    saved: tuple[str, ...]  # The operands that autograd has saved.
    # The routine that `run` has used last. It returns None for values that do not fit.
    latest: Callable[[tuple[Any, ...], None], tuple[Any, ...] | None]

    def run(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """From the saved tensors, `dy`, `dsum` and whatever else was held, to the gradients."""

    def traceable(self, held: tuple[Any, ...]) -> Any:
        """An object whose `run(saved, dy, dsum)` Dynamo can trace, or None if there is none."""


def attach(
    routine: Routine,
    operands: Sequence[Variable | None],
    *,
    y: Variable,
    total: Variable | None,
    total_has_gradient: bool,
    saved: tuple[Variable, ...],
    held: tuple[Any, ...],
    backward: Backward,
    wrapper: tuple[Any, ...],
) -> None:
    """Write the step that makes `y`, and any returned sum `total`, results of the `operands`.

    Autograd saves the tensors `saved`. The other values, in `held`, are merely held for backward.
    Unless `wrapper` is empty, it is a function and its first arguments, which gets the step to run.
    """
    record = y, total, total_has_gradient, saved, held, backward
    routine.call(*wrapper, _apply, record, *operands)


class _Norm(torch.autograd.Function):
    """The kernels have run by the time this is applied. It attaches itself to their outputs."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Any, ...], *operands: Tensor) -> Any:
        y, total, total_has_gradient, saved, ctx.held, ctx.backward_pass = record
        ctx.to_save = saved  # That is all which `save_for_backward` does.
        if total is None:
            return y
        ctx.set_materialize_grads(False)
        if not total_has_gradient:
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any = None) -> Any:
        if is_dynamo_compiling():
            if dy is not None and (traceable := getattr(ctx, "traceable", None)) is not None:
                return traceable.run(ctx.saved_tensors, dy, dsum)
            # A compiled function has called `backward()`, and Dynamo takes up every frame below.
            from ..untraced import untraced

            return untraced(_Norm.backward, ctx, dy, dsum)
        if dy is None and dsum is not None and ctx.backward_pass.has_pre_gate:
            dy = torch.zeros_like(dsum)  # The sum's gradient has yet to pass through the product.
        if dy is None:  # Only the sum was used, so nothing that was saved is needed.
            return ctx.backward_pass.run((dy, dsum, *ctx.held))
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            advise(error, ctx.backward_pass.function)
            raise
        backward_pass, values = ctx.backward_pass, (*saved, dy, dsum, *ctx.held)
        return backward_pass.latest(values, None) or backward_pass.run(values)


def advise(error: RuntimeError, function: str) -> None:
    """A stock module may have kept a copy of what we keep, and so have allowed a write to it."""
    if str(error).startswith(MODIFIED):
        advice = (
            f"anynorm.{function} kept that tensor. Write to a new one instead, as in "
            "h = h + norm(h). If the stock model allowed the write, convert(model, exclude=...) "
            "leaves a norm stock."
        )
        error.args = (f"{error}\n{advice}",)


def _prepare_for_tracing(ctx: Any) -> None:
    ctx.traceable = ctx.backward_pass.traceable(ctx.held)


compat.before_module_hook(_Norm, module_hooks.check_hook)
compat.before_compiled_autograd(_Norm, _prepare_for_tracing)
_apply = compat.direct_apply(_Norm)
