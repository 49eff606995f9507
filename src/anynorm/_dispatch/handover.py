"""The norms of a model that Inductor runs faster than a kernel does, and what it gets for them.

A kernel is opaque to Inductor: it costs a call through Python, and nothing around it can be fused
into it. The limits below are where a kernel began to repay that in small residual blocks on a CPU.
"""

import math

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._frameworks.protocol import Arrays
from .._frameworks.torch import fallback
from .._plan.dtypes import HALVES
from .._plan.problem import Problem

# The most values in an input that is handed over. Inductor is at its best on rows, that is, on
# layer and RMS norm: one loop does the residual add, the norm, and whatever follows.
_MOST_IN_ROWS = 1 << 20
_MOST_IN_CHANNELS = 1 << 15
_MOST_IN_CHANNELS_WITH_GRADIENT = 1 << 17


def reason(problem: Problem, x: Tensor, needs_gradient: bool) -> str | None:
    """Why Inductor should get this norm of `x` as stock operators, or None if it should not."""
    request = problem.request
    has_own_statistics = request.return_stats or problem.given or problem.group is not None
    # The shift below must be that of the values that are normalized.
    is_gated = "pre_gate" in problem.specs and problem.norm.center
    changes_input = "pre_add" in problem.specs or is_gated
    if has_own_statistics or problem.masked or changes_input or request.backend:
        return None
    if problem.frozen:
        return "its statistics are fixed, so Inductor fuses it or folds it into a convolution"
    # A guard on the size would compile the model again whenever one norm crossed its limit. So
    # where sizes vary, rows go by the example's. Images do not: a large one would lose too much.
    if problem.norm.channel_axis is None:
        is_small = math.prod(problem.norm.input_shape) <= _MOST_IN_ROWS
    else:
        most = _MOST_IN_CHANNELS_WITH_GRADIENT if needs_gradient else _MOST_IN_CHANNELS
        is_small = statically_known_true(x.numel() <= most)
    return "it is small, so Inductor's fused loop is faster" if is_small else None


def needs_shift(problem: Problem) -> bool:
    """Whether a large mean would cost the stock operator accuracy that its output could hold."""
    return problem.norm.center and not problem.constant and problem.sum_dtype == "float32"


def can_repeat(problem: Problem) -> bool:
    """Whether Inductor gives the same output again. Within a loop it does not round to halves."""
    return problem.specs["x"].dtype not in HALVES


def run(problem: Problem, arrays: Arrays) -> None:
    """Add to `arrays` what a kernel would, from the operators of a device that has no kernels."""
    if not needs_shift(problem):
        fallback.run(problem, arrays, has_backend=False)
        return
    # A centred norm is the same for a shifted input. Subtracting one of its own values removes a
    # large mean exactly, and costs next to nothing inside Inductor's loop.
    norm, x = problem.norm, arrays["x"]
    if norm.groups is not None:
        x = x.unflatten(norm.channel_axis, (norm.groups, -1))
    pivot = x.detach()[tuple(slice(1 if axis in norm.axes else None) for axis in range(x.ndim))]
    arrays["x"] = (x - pivot).reshape(arrays["x"].shape)
    if not problem.running:
        fallback.run(problem, arrays, has_backend=False)
        return
    # The stock operator moves a copy, which autograd saves, towards the mean of the shifted input.
    running_mean = arrays["running_mean"].detach()
    arrays["running_mean"] = running_mean.clone()
    fallback.run(problem, arrays, has_backend=False)
    shift = pivot.movedim(norm.channel_axis, -1).reshape(-1, *running_mean.shape).mean(0)
    running_mean.copy_(arrays["running_mean"] + fallback.checked_momentum(problem) * shift)
