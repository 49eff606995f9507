"""Combining the entries of a column sweep's tables that belong to one statistic.

A statistic has `fold` neighbouring entries in each of the `repeat` lines that were joined into one.
Its result is first written to a table with one entry for each statistic, and then copied back to
all of its own entries.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..jit.spans import Span
from ..jit.trace import Type, Value
from ..jit.vector import Memory, halve
from .elementary import at_least
from .places import Total

if TYPE_CHECKING:
    from .columns import Columns

# A statistic's last vector may reach this far beyond a table, into the cache line that the schedule
# leaves free after each.
_ENTRIES = Type("float64", 8)
_EXPONENT_BITS = 0x7FF << 52


def fold_sums(sweep: "Columns", names: Sequence[Total]) -> None:
    """Give each entry of the tables `names` the sum of its statistic's entries."""
    tables = [sweep.table(name) for name in names]

    def total(first: Value) -> list[Value]:
        return _add_up(sweep, first, len(tables), lambda span, _: [t.load(span) for t in tables])

    _fold(sweep, tables, total)


def fold_moments(sweep: "Columns", names: Sequence[Total]) -> None:
    """The same for the tables of the mean, the variance and, under a mask, the count."""
    code, tables = sweep.code, [sweep.table(name) for name in names]
    means, variances, *counts = tables
    per_count = sweep.frame.number("per_count", "float64")
    # Counts are scaled down, so that sums of huge variances do not overflow. The scale is a power
    # of two, so that the mean of equal entries stays exact.
    scale = (per_count.view("i64") & _EXPONENT_BITS).view("float64")

    def about(pivot: Value, first: Value) -> list[Value]:
        def terms(span: Span, lines: Value) -> list[Value]:
            weight = counts[0].load(span) * scale if counts else lines.to("float64") * per_count
            deviation = means.load(span) - pivot
            square = code.fma(deviation, deviation, variances.load(span))
            return [weight * deviation, weight * square, *(table.load(span) for table in counts)]

        miss, square, *count = _add_up(sweep, first, len(tables), terms)
        if counts:
            whole = at_least(count[0], 1) * scale
            miss, square = miss / whole, square / whole
        return [pivot + miss, at_least(code.fma(-miss, miss, square), 0), *count]

    def moments(first: Value) -> list[Value]:
        # Among n entries, the first is at most sqrt(n) deviations from the mean, so the variance
        # loses at most log2(n) bits. A float64 result cannot spare those, and under a mask the
        # first entry may be empty. Then the sums are taken again, about the mean just found.
        found = about(means.plus(first).get(), first)
        return about(found[0], first) if counts or sweep.compute == "float64" else found

    _fold(sweep, tables, moments)


def covering_spans(sweep: "Columns") -> Iterator[tuple[Value, Span]]:
    """Loop over every statistic's entries in whole vectors, and yield the statistic with each.

    A statistic's last vector may run into the entries of the next. They come in rising order, so
    storing to each leaves every entry with the value of its own statistic.
    """
    code, fold = sweep.code, sweep.frame["fold"]
    for line in code.range(0, sweep.lanes, sweep.statistics * fold, full=True):
        for statistic in code.range(0, sweep.statistics, full=True):
            first = line + statistic * fold
            for start in code.range(first, first + fold, _ENTRIES.lanes, full=True):
                yield statistic, Span(start, _ENTRIES.lanes)


def _fold(
    sweep: "Columns", tables: Sequence[Memory], combine: Callable[[Value], Sequence[Value]]
) -> None:
    """`combine` gives a statistic's value for each table, from the index of its first entry."""
    code = sweep.code
    results = [sweep.table(Total(f"folded.{which}")) for which in range(len(tables))]
    with code.when(sweep.lanes > sweep.statistics):
        for statistic in code.range(0, sweep.statistics, full=True):
            values = combine(statistic * sweep.frame["fold"])
            for result, value in zip(results, values, strict=True):
                result.store(Span(statistic), value)
        for statistic, span in covering_spans(sweep):
            for table, result in zip(tables, results, strict=True):
                table.store(span, result.load(Span(statistic)))


def _add_up(
    sweep: "Columns", first: Value, count: int, terms: Callable[[Span, Value], Sequence[Value]]
) -> list[Value]:
    """`count` sums over the entries of the statistic that starts at `first`.

    `terms` is given a span of entries, and the number of lines that each of them has summed.
    """
    code, frame = sweep.code, sweep.frame
    sums = [code.variable(0, _ENTRIES) for _ in range(count)]
    for start in code.range(first, sweep.lanes, sweep.statistics * frame["fold"], full=True):
        lines = frame["run.size"] + (start < sweep.rest_lanes).to("i64")
        stop = start + frame["fold"]
        for index in code.range(start, stop, _ENTRIES.lanes, full=True):
            span = Span(index, _ENTRIES.lanes, code.min(stop - index, _ENTRIES.lanes))
            for total, term in zip(sums, terms(span, lines), strict=True):
                total.value += span.select(term, 0)
    return [halve(total.value, 0) for total in sums]
