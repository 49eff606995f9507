"""The hook into PyTorch's autograd."""

from itertools import compress
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._plan.operands import DIFFERENTIABLE, argument
from .. import Arrays, Forward
from .decomposition import Decomposition
from .guards import obstacle

_TRACKED = frozenset((*DIFFERENTIABLE, "y"))


def needs_gradient(arrays: Arrays) -> bool:
    if torch.is_grad_enabled():
        for name, tensor in arrays.items():
            if tensor.requires_grad and name in _TRACKED:
                return True
    return False


def refuse_out(arrays: Arrays) -> ValueError:
    cause = next(name for name, t in arrays.items() if t.requires_grad and name in _TRACKED)
    return ValueError(
        f"out cannot be used while grad mode is on and {argument(cause)} requires grad"
    )


def runner(call: Any, arrays: Arrays) -> Forward:
    def write(arrays: Arrays, momentum: float = 0.0) -> None:
        call.forward(arrays, momentum)
        torch.autograd.graph.increment_version(arrays["y"])

    def record(arrays: Arrays, momentum: float = 0.0) -> None:
        # The outputs are the very tensors that forward has put among the arrays.
        _apply((call, arrays, momentum), *map(arrays.__getitem__, call.differentiable))

    if not needs_gradient(arrays):
        return write if call.has_out else call.forward
    if call.has_out:
        raise refuse_out(arrays)
    return record


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Any, Arrays, float], *operands: Any) -> Any:
        call, arrays, momentum = context
        call.forward(arrays, momentum, True)
        ctx.call = call
        ctx.save_for_backward(*call.to_save(arrays))
        if not call.return_sum:
            return arrays["y"]
        ctx.set_materialize_grads(False)
        if not any(arrays[name].requires_grad for name in ("x", "pre_add") if name in arrays):
            ctx.mark_non_differentiable(arrays["sum"])
        return arrays["y"], arrays["sum"]

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any = None) -> Any:
        if is_dynamo_compiling():
            # A compiled function has called `backward()`, and Dynamo takes up every frame below.
            from ..._dispatch.dynamo import untraced

            return untraced(_backward, ctx, dy, dsum)
        return _backward(ctx, dy, dsum)


# `Function.apply` is a wrapper for torch.func, which never comes this way, and doubles the cost.
_apply = super(torch.autograd.Function, _Norm).apply


def _backward(ctx: Any, dy: Any, dsum: Any) -> Any:
    call, needs = ctx.call, ctx.needs_input_grad
    if dy is None:
        # Only the sum was used. Autograd fits its gradient to each operand's shape and dtype.
        gradients = {name: dsum for name in _wanted(call, needs) if name in ("x", "pre_add")}
    else:
        arrays = dict(zip(call.saved, ctx.saved_tensors, strict=True), dy=dy)
        if dsum is not None:
            arrays["dsum"] = dsum
        if differentiate := call.recall(needs, arrays):
            gradients = differentiate(arrays)
        else:
            gradients = _gradients(call, arrays, needs)
    return None, *map(gradients.get, call.differentiable)


def _wanted(call: Any, needs: tuple[bool, ...]) -> tuple[str, ...]:
    return tuple(compress(call.differentiable, needs[1:]))


def _gradients(call: Any, arrays: Arrays, needs: tuple[bool, ...]) -> Arrays:
    wanted = _wanted(call, needs)
    # Grad mode is on here only if the gradients are to be differentiated in turn.
    if not torch.is_grad_enabled() and not obstacle(arrays, call.backend.name):
        differentiate = call.differentiator(arrays, wanted, share=True)
        call.remember(needs, arrays, differentiate)
        return differentiate(arrays)
    if call.group is not None:
        cause = obstacle(arrays, call.backend.name) or "create_graph=True asks for a second one"
        raise RuntimeError(
            f"a norm with process_group has only a plain first derivative, but {cause}"
        )
    return Decomposition(call.problem, arrays, wide=call.device.type == "cpu").gradients(wanted)
