"""The two halves of a call with coefficients, as operators under autograd.

These functions run only while a graph is traced, so they cost a compiled call nothing.
"""

from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Arrays
from ..._plan.operands import COEFFICIENTS, STATISTIC_GRADIENTS, STATISTICS
from ..._plan.problem import Problem
from ..relay import left_to_first_half, new_relay, relay_dtypes
from .arguments import FORWARD_OPERANDS, to_json, traced_problem
from .differentiation import gradients, refuse_second_derivative
from .library import pair_for


def first_half(problem: Problem, operands: dict[str, Any]) -> Arrays:
    """The statistics, and a relay if they are to have a gradient."""
    text, counted = to_json(problem, return_stats=True), problem.counting.is_array
    names = (*STATISTICS, "count") if counted else STATISTICS
    wanted = [name for name in problem.differentiable if operands[name].requires_grad]
    is_wanted = any(problem.group or left_to_first_half(name) for name in wanted)
    if is_wanted and torch.is_grad_enabled() and not problem.constant:
        found = _Moments.apply(text, *operands.values())
        return dict(zip(names, found, strict=False)) | {"relay": found[len(names) :]}
    constants = [None if each is None else each.detach() for each in operands.values()]
    _, _, *found = pair_for(problem.group, counted).forward(text, *constants)
    return dict(zip(names, found, strict=True))


def without_large_gradients(arrays: Arrays) -> Arrays:
    """The operands of a second half that has a relay, which then takes only the sums."""
    return {
        name: array.detach() if name in FORWARD_OPERANDS and left_to_first_half(name) else array
        for name, array in arrays.items()
    }


def connect_relay(arrays: Arrays) -> None:
    """Have the gradients of the second half's outputs go to its relay too."""
    coefficients = [arrays[name].detach() if name in arrays else None for name in COEFFICIENTS]
    names = ("y", "sum")[: len(arrays["relay"]) - len(coefficients)]
    found = _Relay.apply(len(names), *coefficients, *[arrays[n] for n in names], *arrays["relay"])
    arrays.update(zip(names, found, strict=True))


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, *operands: Any) -> Any:
        problem, saved = (
            traced_problem(text, operands),
            dict(zip(FORWARD_OPERANDS, operands, strict=True)),
        )
        pair = pair_for(problem.group, problem.counting.is_array)
        _, _, mean, var, *counts = pair.forward(text, *operands)
        ctx.text, ctx.operator, ctx.counts = text, pair.backward, len(counts)
        ctx.passes_dy = problem.passes_dy_to_residual
        saved |= {"mean": mean, "count": counts[0] if counts else None}
        if ctx.passes_dy:
            saved["residual"] = None
        ctx.save_for_backward(*saved.values())
        ctx.mark_non_differentiable(*counts, *([] if problem.norm.center else [mean]))
        return mean, var, *counts, *new_relay(operands[0], mean, relay_dtypes(problem))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        refuse_second_derivative()
        dy, *relayed = incoming[len(STATISTICS) + ctx.counts :]
        arrays = dict(zip(FORWARD_OPERANDS, ctx.saved_tensors, strict=True)) | {"dy": dy}
        arrays |= zip(STATISTIC_GRADIENTS, incoming, strict=False)
        arrays |= zip((*COEFFICIENTS, "dsum"), relayed, strict=False)
        needs = zip(FORWARD_OPERANDS, ctx.needs_input_grad[1:], strict=True)
        wanted = {name for name, needed in needs if needed and left_to_first_half(name)}
        found = {"residual": dy} if ctx.passes_dy and "residual" in wanted else {}
        found |= gradients(ctx.operator, ctx.text, wanted - found.keys(), arrays, dy, dy.dtype)
        return None, *map(found.get, FORWARD_OPERANDS)


class _Relay(torch.autograd.Function):
    """Its arguments end with `count` outputs, which it returns as they are, and the relay."""

    @staticmethod
    def forward(ctx: Any, count: int, center: Any, scale: Tensor, *tensors: Tensor) -> Any:
        ctx.save_for_backward(center, scale)
        ctx.mark_dirty(*tensors[:count])  # Otherwise they would be views that refuse any write.
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *dsum: Tensor) -> Any:
        return None, None, None, dy, *[None for _ in dsum], dy, *ctx.saved_tensors, *dsum
