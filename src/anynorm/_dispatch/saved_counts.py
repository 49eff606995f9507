"""Refusing `saved` statistics that were taken over other values than the call's own.

Backward takes them for a function of its input alone, so those of a larger whole, such as a sum
over tiles, would give wrong gradients. Their count gives them away.
"""

from math import prod
from typing import Any

import numpy as np

from .._arrays import find_framework
from .._arrays.protocol import Array, Arrays
from .._plan.problem import Problem
from .._plan.spec import Shape
from .._stats import Stats
from .binding import Binding
from .call import Call

_ADVICE = "it must be the Stats that this very call returned; to train on pieces, use process_group"


def check_count(binding: Binding, call: Call, saved: Stats[Any] | None) -> None:
    """Write the comparison of `saved.count` with the number of values that the call has."""
    problem, routine, norm = call.problem, call.routine, call.problem.norm
    if problem.constant or (problem.group is None and (saved is None or saved.count is None)):
        return
    count = None if saved is None else routine.read("{}.count", binding.variables["saved"])
    if not problem.counting.is_array:
        routine.do("if {0} != {1}: {2}({0}, {1})", count, norm.count, _refuse)
        return
    device = call.executor.device
    if getattr(device, "type", device) != "cpu":
        return  # Reading a mask or an array of counts would make the host wait.
    own: Any = norm.count
    if norm.reduces_segments:
        call.executor.check_offsets(binding.arrays, norm.input_shape)
        mask, shape = (
            binding.arrays.get("mask"),
            problem.views.get("mask", problem.views["x"]).shape,
        )
        offsets = binding.arrays["segments"]
        own = routine.call(_count_in_segments, offsets, mask, shape, norm.shape, norm.axes)
    elif problem.has_mask:
        mask, shape = binding.arrays["mask"], problem.views["mask"].shape
        own = routine.call(_count_true, mask, shape, norm.shape, norm.axes)
    if problem.group is None:
        routine.call(_compare, count, own)
        return
    shape = norm.stats_shape
    call.counts = routine.call(_total, own, shape), routine.call(_total, count, shape)


def compare_counts(problem: Problem, count: Array | int, arrays: Arrays) -> None:
    """The same comparison at once, for a call without a routine or ranks."""
    norm, mask = problem.norm, arrays.get("mask")
    shapes = problem.views.get("mask", problem.views["x"]).shape, norm.shape, norm.axes
    if norm.reduces_segments:
        _compare(count, _count_in_segments(arrays["segments"], mask, *shapes))
    else:
        _compare(count, norm.count if mask is None else _count_true(mask, *shapes))


def _count_true(mask: Array, mask_shape: Shape, shape: Shape, axes: Shape) -> Array:
    """The count of each statistic, or an array that broadcasts to that."""
    repeats = prod(shape[axis] for axis in axes if mask_shape[axis] == 1)
    mask = mask.reshape(mask_shape)
    return (mask.sum(axes) if axes else mask) * repeats


def _count_in_segments(
    segments: Array, mask: Array | None, mask_shape: Shape, shape: Shape, axes: Shape
) -> np.ndarray:
    """The same for statistics that each span the rows of a segment."""
    offsets = _as_numpy(segments).astype(np.int64)
    if mask is None:
        return np.diff(offsets)[:, None] * prod(shape[axis] for axis in axes[1:])
    in_row = _as_numpy(_count_true(mask, mask_shape, shape, axes[1:]))
    in_row = np.broadcast_to(in_row, (shape[0], in_row.shape[1]))
    before = np.pad(in_row.cumsum(0), ((1, 0), (0, 0)))
    return np.diff(before[offsets], axis=0)


def _compare(saved: Array | int, own: Array) -> None:
    saved, own = np.broadcast_arrays(_as_numpy(saved), _as_numpy(own))
    differs = saved != own
    if differs.any():
        _refuse(f"{saved[differs][0]:.15g}", f"{own[differs][0]:.15g}")


def _total(count: Array | int | None, stats_shape: Shape) -> float:
    if count is None:
        return np.nan
    return float(np.broadcast_to(_as_numpy(count), stats_shape).sum())


def _as_numpy(count: Array | int) -> np.ndarray:
    framework = find_framework(count)
    return framework.to_numpy(count) if framework else np.array(count, np.float64)


def _refuse(saved: object, own: object) -> None:
    raise ValueError(
        f"saved has a count of {saved}, but this call has {own} values behind that statistic: "
        f"{_ADVICE}"
    )
