"""The norms of a model that Inductor runs faster than a kernel does, and what it gets for them.

A kernel is opaque to Inductor: it costs a call through Python, and nothing around it can be fused
into it. The limits below are where a kernel began to repay that in small residual blocks on a CPU.
"""

import math
from typing import cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._arrays.protocol import Arrays
from ..._plan.dtypes import HALVES
from ..._plan.operands import RUNNING
from ..._plan.problem import Problem
from ..fallback import stock_operators
from ..fallback.decomposition import summed, update_running
from ..recompute import marks

# The most values in an input that is handed over. Inductor is at its best on rows, that is, on
# layer and RMS norm: one loop does the residual add, the norm, and whatever follows.
_MOST_IN_ROWS = 1 << 20
_MOST_IN_CHANNELS = 1 << 15
_MOST_IN_CHANNELS_WITH_GRADIENT = 1 << 17

# Larger values are scaled down to this. Sums of their squares then cannot overflow, and still dwarf
# any eps, so the result stays the same. Inductor sums float16 in float32, which has room for it.
_LARGEST = {"bfloat16": 2.0**30, "float32": 2.0**30, "float64": 2.0**300}


def reason(problem: Problem, x: Tensor, needs_gradient: bool) -> str | None:
    """Why Inductor should get this norm of `x` as stock operators, or None if it should not."""
    request = problem.request
    has_own_statistics = (
        request.return_stats or request.half or problem.given or problem.group is not None
    )
    # The shift below must be that of the values that are normalized.
    is_gated = "pre_gate" in problem.specs and problem.norm.center
    changes_input = "pre_add" in problem.specs or is_gated or request.return_sum
    is_uneven = problem.has_mask or problem.norm.segments is not None
    if has_own_statistics or is_uneven or changes_input or request.backend:
        return None
    if problem.frozen:
        return "its statistics are fixed, so Inductor fuses it or folds it into a convolution"
    is_over_rows = problem.norm.channel_axis is None
    if is_over_rows and not x.is_cpu:
        return "no kernel has been measured against Inductor's for rows on a GPU"
    # A guard on the size would compile the model again whenever one norm crossed its limit. So
    # where sizes vary, rows go by the example's. Images do not: a large one would lose too much.
    if is_over_rows:
        is_small = math.prod(problem.norm.input_shape) <= _MOST_IN_ROWS
    else:
        most = _MOST_IN_CHANNELS_WITH_GRADIENT if needs_gradient else _MOST_IN_CHANNELS
        is_small = statically_known_true(x.numel() <= most)
    return "it is small, so Inductor's fused loop is faster" if is_small else None


def needs_conditioning(problem: Problem) -> bool:
    """Whether a large mean or magnitude could spoil the statistics of the stock operator."""
    has_statistics = not problem.constant and bool(problem.norm.axes) and problem.y.size > 0
    return has_statistics and problem.sum_dtype in _LARGEST


def can_repeat(problem: Problem) -> bool:
    """Whether Inductor gives the same output again. Within a loop it does not round to halves."""
    return problem.specs["x"].dtype not in HALVES


def run(problem: Problem, arrays: Arrays) -> None:
    """Add to `arrays` what a kernel would, from the operators of a device that has no kernels."""
    if not (problem.request.recompute and can_repeat(problem)):
        _run_conditioned(problem, arrays)
        return
    with marks.marking(arrays["x"]) as marked:
        _run_conditioned(problem, arrays)
    marks.review_in_backward(arrays["y"], marked)


def _run_conditioned(problem: Problem, arrays: Arrays) -> None:
    if not needs_conditioning(problem):
        stock_operators.run(problem, arrays, has_backend=False)
        return
    norm, shape = problem.norm, arrays["x"].shape
    x = summed(problem, arrays)
    arrays.pop("pre_gate", None)
    if norm.groups is not None:
        x = x.unflatten(norm.channel_axis, (norm.groups, -1))
    # A centred norm is the same for a shifted input. Subtracting one of its own values removes a
    # large mean exactly, and costs next to nothing inside Inductor's loop.
    pivot: Tensor | float = 0.0
    if norm.center and problem.sum_dtype not in HALVES:
        pivot = x.detach()[tuple(slice(1 if axis in norm.axes else None) for axis in range(x.ndim))]
        x = x - pivot
    largest = _LARGEST[problem.sum_dtype]
    scale = largest / _magnitude(problem, x.detach()).clamp(min=largest)
    arrays["x"] = (x * scale).reshape(shape)
    if problem.running:
        _update_running(problem, arrays, pivot, scale)
        # The stock operator would move them towards the statistics of its own input.
        arrays |= {name: arrays[name].detach().clone() for name in RUNNING}
    stock_operators.run(problem, arrays, has_backend=False)


def _magnitude(problem: Problem, x: Tensor) -> Tensor:
    """The largest absolute value behind each statistic. A group's is given for each channel.

    With channels last, a loop would have to gather a group's value, as it does the pivot. Inductor
    does not vectorize a short loop with two gathers, and its scalar `exp` has other bits.
    """
    norm = problem.norm
    within_group = None if norm.groups is None else cast(int, norm.channel_axis) + 1
    spatial = [axis for axis in norm.axes if axis != within_group]
    if within_group is None or not spatial:
        return x.abs().amax(norm.axes, keepdim=True)
    of_channels = x.abs().amax(spatial, keepdim=True)
    # This equals an `expand`, which Inductor would turn back into a gather.
    return of_channels.maximum(of_channels.amax(within_group, keepdim=True))


def _update_running(problem: Problem, arrays: Arrays, pivot: Tensor | float, scale: Tensor) -> None:
    """Move the running statistics towards those of the input before it was shifted and scaled."""
    axes, x = problem.norm.axes, arrays["x"].detach()
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    mean, var = mean / scale + pivot, var / scale / scale
    statistics = {"mean": mean.squeeze(axes), "var": var.squeeze(axes)}
    update_running(problem, arrays | statistics, stock_operators.checked_momentum(problem))
