"""Finding a program's piece of a loop that segments cut, with no table and no help from the host.

The first programs each take the first chunk of one segment. A segment's later chunks begin a whole
number of chunks after its start, so at most one begins in each *window*: a stretch of the loop as
long as a chunk. Each of the other programs takes a window, and bisects the offsets for that chunk.

Offsets are clamped to the rows, and so is every piece, whatever the array holds.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..tuning.tiling import Axis, Tier
from .source import Value


class Piece(NamedTuple):
    """The indices from `begin` up to `end`, which a program has of one segment. It may be empty."""

    segment: Value
    begin: Value
    end: Value
    number: Value  # Which of the segment's chunks it is.
    slot: Value  # Where its partial results go. A segment's slots are consecutive.
    length: Value  # That of the whole segment.


class Offsets:
    """The offsets of the segments that cut an axis, in steps of its loop."""

    def __init__(self, axis: Axis, array: Value, integer: Callable[[str, int], Value]) -> None:
        assert axis.segmentation
        self.axis, self.segmentation = axis, axis.segmentation
        self.array, self.integer, self.source = array, integer, array.source

    def piece(self, program: Value) -> Piece:
        """That of the program with this index along the axis."""
        window = self.integer("window", self.axis.window)
        by_segment = self.integer("by_segment", self.axis.programs_by_segment)
        has_window = by_segment <= program
        position = (program - by_segment + 1) * window
        segment = self._last_before(position, has_window).where(has_window, program)
        start = self._at(segment)
        stop = self._at(segment + 1).call("maximum", start)
        length = stop - start
        later = ((position - start + window - 1) // window).call("maximum", 1)
        number = later.where(has_window, 0)
        if tier := self.segmentation.tier:
            return self._partial_results(tier, segment, start, length, number)
        begin = (start + number * window).call("minimum", stop)
        end = (begin + window).call("minimum", stop)
        slot = start // window + segment + number
        return Piece(segment, begin, end, number, slot, length)

    def _partial_results(
        self, tier: Tier, segment: Value, start: Value, length: Value, number: Value
    ) -> Piece:
        """In a merge, all that a segment's chunks have stored. Other tiers' programs end here."""
        if tier.above:  # Of the windows that find a segment, the first takes it.
            is_later = number.like(1) < number
            self.source.return_if(is_later | (length <= self.integer("above", tier.above)))
        if tier.up_to:
            self.source.return_if(self.integer("up_to", tier.up_to) < length)
        chunk, parts = self.integer("chunk", tier.chunk), self.integer("parts", tier.parts)
        slot = start // chunk + segment
        chunks = ((length + chunk - 1) // chunk).call("maximum", 1)
        begin = slot * parts
        end = begin + chunks * parts
        return Piece(segment, begin, end, number, slot, length)

    def _at(self, segment: Value) -> Value:
        place = segment * self.integer("offsets_stride", self.segmentation.strides["segments"])
        offset = self.source.emit("tl.load({} + {})", self.array, place).to("int64")
        rows = self.integer("all_rows", self.segmentation.rows).to("int64")
        row = offset.call("maximum", 0).call("minimum", rows).to(segment.dtype)
        return row * self.integer("steps_per_row", self.segmentation.steps_per_row)

    def _last_before(self, position: Value, is_wanted: Value) -> Value:
        """The last segment that starts before `position`, or else the first."""
        last = self.integer("last_segment", self.segmentation.segments - 1)
        exponent = last.to("float32").to("int32", bitcast=True) >> 23
        bits = (exponent - 126).call("maximum", 0).to(last.dtype).where(is_wanted, 0)

        def further(found: Value, jump: Value) -> Value:
            tried = (found + jump).call("minimum", last)
            return tried.where(self._at(tried) < position, found)

        zero, one = (self.source.scalar(each, last.dtype) for each in (0, 1))
        with self.source.loop(zero, bits, 1, trips=1) as step:
            return self.source.accumulate(one << (bits - 1 - step), [], further, loops=1)
