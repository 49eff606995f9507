"""The mean and variance, from sums of each value's distance to a pivot, and of its square.

The sums are in float64, where no square of a float32 overflows. The pivot is one of the values, so
a constant input has a variance of exactly zero. At worst the pivot is an outlier, which loses
log2(count) bits. Float32 results can afford that; float64 ones are summed again around the mean.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .source import Value
from .tiles import Sweep, Tile
from .tiling import STATISTIC

Read = Callable[[Tile], Value]
# Takes a tile's values and, with a mask, which of them are valid. Returns their pivot.
Pivot = Callable[[Value, Value | None], Value]


class Moments(NamedTuple):
    mean: Value  # All in float64.
    var: Value
    count_of_valid: Value | None = None  # Only with a mask.


class Population(NamedTuple):
    """The values that a program computes its statistics over."""

    sweep: Sweep
    read: Read
    reads: list[str]  # The arrays that `read` and `is_valid` load.
    per_count: Value | float = 1  # 1 over the number of values. Unused with a mask.
    is_valid: Read | None = None  # With a mask: which positions of a tile are valid.
    share: Read | None = None  # Each value's weight, if it is not 1.

    def moments(self, center: bool) -> Moments:
        sweep = self.sweep
        if not center:
            _, square, count = self._means(self._sums(lambda value, _: value.like(0)))
            return Moments(square.like(0), square, count)
        if self.is_valid is None:
            found = self._around(self.read(sweep.origin(STATISTIC)))
        elif sweep.tiling.loop_axis is None:
            found = self._around(self._largest(self.read(sweep.first), self.is_valid(sweep.first)))
        else:
            found = self._around(*self._sums_around_first_valid())
        return self._around(found.mean) if sweep.context.compute == "float64" else found

    def _around(self, pivot: Value, sums: list[Value] | None = None) -> Moments:
        shift, square, count = self._means(sums or self._sums(lambda *_: pivot))
        return Moments(pivot.to("float64") + shift, square - shift * shift, count)

    def _sums(self, pivot_of: Pivot) -> list[Value]:
        """Per position of a tile, sum the distances, their squares and, with a mask, the count."""

        def terms(at: Tile) -> list[Value]:
            value, is_valid = self.read(at), self.is_valid and self.is_valid(at)
            pivot, share = pivot_of(value, is_valid), self.share and at.inside(self.share(at))
            value = value.where(is_valid, pivot) if is_valid else at.inside(value, pivot)
            distance = value.to("float64") - pivot.to("float64")
            weighted = distance * share if share else distance
            ones = [share or is_valid.to("int32")] if is_valid else []
            return [weighted, weighted * distance, *ones]

        return self.sweep.each(terms, self.reads)

    def _means(self, sums: list[Value]) -> tuple[Value, Value, Value | None]:
        shift, square, *ones = (self.sweep.total(each, STATISTIC) for each in sums)
        count = ones[0].to("float64") if ones else None
        per_count = reciprocal(count) if count else self.per_count
        return shift * per_count, square * per_count, count

    def _sums_around_first_valid(self) -> tuple[Value, list[Value]]:
        """The pivot and the sums for a masked loop over several tiles.

        The first valid value may be in any tile, and searching for it would read the input twice.
        So each position of the tile takes the first valid value that it sees as its own pivot, and
        the sums are shifted to a common pivot at the end.
        """
        sweep, source = self.sweep, self.sweep.source
        dtype = "float64" if self.share else sweep.context.compute
        own = source.variable(math.nan, dtype, sweep.tiling.shape)  # NaN until a value is valid.

        def pivot_of(value: Value, is_valid: Value | None) -> Value:
            assert is_valid is not None
            old = source.current(own)
            new = old.where(old <= old, value.where(is_valid, old))
            source.assign(own, new)
            return new.where(new <= new, 0)

        shift, square, count = self._sums(pivot_of)
        seen = own <= own
        pivot = self._largest(own, seen)
        step = own.where(seen, pivot).to("float64") - pivot.to("float64")
        moved = shift + step * count.to("float64")
        return pivot, [moved, square + step * (shift + moved), count]

    def _largest(self, values: Value, is_valid: Value) -> Value:
        found = self.sweep.total(values.where(is_valid, -math.inf), STATISTIC, "max")
        return found.where(found.differs(-math.inf), 0)


def reciprocal(count: Value) -> Value:
    """1 / count, or 1 for a count of 0, so that empty sums give means of 0."""
    return 1 / count.where(count.differs(0), 1)
