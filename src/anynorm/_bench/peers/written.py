"""A norm as reductions and broadcasts, for the peers that compute it from basic operations."""

from math import prod
from typing import NamedTuple

from ..cases import Case, Shape


class View(NamedTuple):
    shape: Shape  # The output, reshaped in memory order so that a statistic spans whole axes.
    axes: Shape  # The axes that a statistic spans.
    parameter: Shape  # The shape in which the weight and the bias broadcast against it.


def statistics_view(case: Case) -> View:
    batch, channels = case.shape[0], case.channels
    if case.by_row:
        return View(case.shape, (len(case.shape) - 1,), case.operands.get("weight", (channels,)))
    pixels, last = prod(case.shape[2:]), case.layout == "channels_last"
    if case.op.startswith("batch"):
        if last:
            return View((batch * pixels, channels), (0,), (channels,))
        return View((batch, channels, pixels), (0, 2), (channels, 1))
    split = (case.groups, channels // case.groups) if case.groups else (channels,)
    if last:
        return View((batch, pixels, *split), (1, 3)[: len(split)], split)
    return View((batch, *split, pixels), (2, 3)[: len(split)], (*split, 1))
