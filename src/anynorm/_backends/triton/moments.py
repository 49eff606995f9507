"""Moments, as sums of distances from a pivot in float64, where no square of a float32 overflows.

The pivot is one of the values, so a constant has no variance at all. At worst it is an outlier and
costs log2(count) bits, which float64 has to spare unless the result is float64 too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .source import Value
from .tiles import Sweep, Tile
from .tiling import STATISTIC

Read = Callable[[Tile], Value]
# From a tile's values, and where they count, to their pivot.
Pivot = Callable[[Value, Value | None], Value]


class Moments(NamedTuple):
    mean: Value  # All in float64.
    var: Value
    counted: Value | None = None  # Their count, only with a mask.


class Population(NamedTuple):
    """The values behind a program's statistics."""

    sweep: Sweep
    read: Read
    reads: list[str]
    per_count: Value | float = 1  # Unused with a mask.
    counts: Read | None = None  # With a mask: where values count, over a whole tile.
    share: Read | None = None  # What each value counts for, if not 1.

    def moments(self, center: bool) -> Moments:
        sweep = self.sweep
        if not center:
            _, square, count = self._means(self._sums(lambda value, _: value.like(0)))
            return Moments(square.like(0), square, count)
        if self.counts is None:
            found = self._around(self.read(sweep.origin(STATISTIC)))
        elif sweep.tiling.walked is None:
            found = self._around(self._largest(self.read(sweep.first), self.counts(sweep.first)))
        else:
            found = self._around(*self._sums_around_first_counted())
        return self._around(found.mean) if sweep.context.compute == "float64" else found

    def _around(self, pivot: Value, sums: list[Value] | None = None) -> Moments:
        shift, square, count = self._means(sums or self._sums(lambda *_: pivot))
        return Moments(pivot.to("float64") + shift, square - shift * shift, count)

    def _sums(self, pivot_of: Pivot) -> list[Value]:
        """For each position of a tile: of the distances, of their squares, and with a mask of 1."""

        def terms(at: Tile) -> list[Value]:
            value, counts = self.read(at), self.counts and self.counts(at)
            pivot, share = pivot_of(value, counts), self.share and at.inside(self.share(at))
            value = value.where(counts, pivot) if counts else at.inside(value, pivot)
            distance = value.to("float64") - pivot.to("float64")
            weighted = distance * share if share else distance
            ones = [share or counts.to("int32")] if counts else []
            return [weighted, weighted * distance, *ones]

        return self.sweep.each(terms, self.reads)

    def _means(self, sums: list[Value]) -> tuple[Value, Value, Value | None]:
        shift, square, *ones = (self.sweep.total(each, STATISTIC) for each in sums)
        count = ones[0].to("float64") if ones else None
        per_count = reciprocal(count) if count else self.per_count
        return shift * per_count, square * per_count, count

    def _sums_around_first_counted(self) -> tuple[Value, list[Value]]:
        """Any tile may be the first with a value that counts, and a search would read them twice.

        So each position has the first value that counted there as its pivot, and the sums move to
        a common one at the end.
        """
        sweep, source = self.sweep, self.sweep.source
        dtype = "float64" if self.share else sweep.context.compute
        own = source.variable(math.nan, dtype, sweep.tiling.shape)  # NaN until there is one.

        def pivot_of(value: Value, counts: Value | None) -> Value:
            assert counts is not None
            old = source.current(own)
            new = old.where(old <= old, value.where(counts, old))
            source.assign(own, new)
            return new.where(new <= new, 0)

        shift, square, count = self._sums(pivot_of)
        seen = own <= own
        pivot = self._largest(own, seen)
        step = own.where(seen, pivot).to("float64") - pivot.to("float64")
        moved = shift + step * count.to("float64")
        return pivot, [moved, square + step * (shift + moved), count]

    def _largest(self, values: Value, counts: Value) -> Value:
        found = self.sweep.total(values.where(counts, -math.inf), STATISTIC, "max")
        return found.where(found.differs(-math.inf), 0)


def reciprocal(count: Value) -> Value:
    """Finite for a count of 0, whose sums are 0 and must give means of 0."""
    return 1 / count.where(count.differs(0), 1)
