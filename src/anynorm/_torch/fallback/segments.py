"""Between the rows of a packed input and its segments, in stock operators."""

import torch
from torch import Tensor

from ..._arrays.offsets import check_offsets
from ..._arrays.protocol import Arrays
from .. import compat, guards, tensors


class Packing:
    """Wrong offsets give wrong results here, but no index that is out of bounds."""

    def __init__(self, arrays: Arrays) -> None:
        offsets, rows = arrays["segments"].long(), arrays["x"].shape[0]
        self.lengths = offsets[1:] - offsets[:-1]
        starts = offsets[1:-1].clamp(0, rows)
        beginning = offsets.new_zeros(rows + 1).index_add(0, starts, torch.ones_like(starts))
        self.segment_of_row = beginning.cumsum(0)[:-1]

    def spread(self, values: Tensor) -> Tensor:
        """From an entry for each segment to one for each row."""
        return values.index_select(0, self.segment_of_row)

    def total(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The sum of each segment's rows. They are added one by one, so `dtype` should be wide."""
        wide = values.to(dtype) if values.is_floating_point() else values
        totals = wide.new_zeros((self.lengths.shape[0], *values.shape[1:]))
        return totals.index_add(0, self.segment_of_row, wide).to(values.dtype)


def check_segments(arrays: Arrays) -> None:
    """Refuse wrong offsets on the CPU. In a graph, that is left to the time when it runs."""
    offsets = arrays.get("segments")
    if offsets is None or not offsets.is_cpu or torch.jit.is_tracing():
        return
    rows = arrays["x"].shape[0]
    if compat.MISSING or guards.fallback_reason({"segments": offsets}) is None:
        check_offsets(tensors, offsets, rows)
        return
    offsets = offsets.long()
    is_sound = (offsets[0] == 0) & (offsets[-1] == rows) & (offsets[1:] >= offsets[:-1]).all()
    message = "segments must run from 0 to the number of the input's rows, and never fall"
    compat.assert_in_graph(is_sound, message)
