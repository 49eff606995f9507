"""The hook into PyTorch's autograd."""

from typing import Any

import torch

from .._plan.problem import DIFFERENTIABLE, argument
from . import Arrays

_TRACKED = frozenset((*DIFFERENTIABLE, "y"))


def needs_gradient(arrays: Arrays) -> bool:
    if torch.is_grad_enabled():
        for name, tensor in arrays.items():
            if tensor.requires_grad and name in _TRACKED:
                return True
    return False


def run(call: Any, arrays: Arrays, momentum: float) -> Arrays:
    if needs_gradient(arrays):
        return _record(call, arrays, momentum)
    call.forward(arrays, momentum)
    if call.has_out:
        torch.autograd.graph.increment_version(arrays["y"])
    return arrays


def _record(call: Any, arrays: Arrays, momentum: float) -> Arrays:
    if call.has_out:
        cause = next(n for n, tensor in arrays.items() if tensor.requires_grad and n in _TRACKED)
        raise ValueError(
            f"out cannot be used while grad mode is on and {argument(cause)} requires grad"
        )
    results: Arrays = {}
    operands = [arrays.get(name) for name in DIFFERENTIABLE]
    outputs = _Norm.apply((call, arrays, momentum, results), *operands)
    return results | dict(zip(("y", "sum"), outputs, strict=False))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Any, Arrays, float, Arrays], *operands: Any) -> Any:
        call, arrays, momentum, results = context
        results |= call.forward(arrays, momentum, keep_stats=True)
        saved = call.needed_by_backward(results)
        ctx.call, ctx.names = call, tuple(saved)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return (results["y"], results["sum"]) if "sum" in results else (results["y"],)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Any, dsum: Any = None) -> Any:
        arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        needs = zip(DIFFERENTIABLE, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, needed in needs if needed]
        if dy is None:
            # Only the sum was used. Autograd fits its gradient to each operand's shape and dtype.
            return None, *(dsum if n in ("x", "pre_add") and n in wanted else None
                           for n in DIFFERENTIABLE)  # fmt: skip
        arrays["dy"] = dy
        if dsum is not None:
            arrays["dsum"] = dsum
        gradients = ctx.call.backward(arrays, tuple(wanted), share=True)
        return None, *(gradients.get(name) for name in DIFFERENTIABLE)
