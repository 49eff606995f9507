"""Combining the lanes of a column sweep that share a statistic.

That leaves a table with one entry for each statistic, at its start: see `tables.py`.
"""

from collections.abc import Callable, Sequence

from ...jit.spans import Span, spans
from ...jit.trace import Type, Value
from ...jit.vector import Memory, halve
from ..elementary import at_least
from ..places import Total
from ..sweep import Sweep
from .tables import FLOAT64_SPAN, is_folded, lanes_of

_EXPONENT_BITS = 0x7FF << 52


def fold_sums(sweep: Sweep, names: Sequence[Total]) -> None:
    """Add up the lanes of each statistic, in the tables `names`."""
    tables = [sweep.table(name) for name in names]

    def total(first: Value) -> list[Value]:
        return _add_up(sweep, first, len(tables), lambda span, _: [t.load(span) for t in tables])

    _fold(sweep, tables, total)


def fold_moments(sweep: Sweep, names: Sequence[Total]) -> None:
    """Merge the lanes of each statistic, in the tables of the mean, the variance and any count."""
    code, tables = sweep.code, [sweep.table(name) for name in names]
    means, variances, *counts = tables
    per_count = sweep.geometry.per_count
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


def _fold(
    sweep: Sweep, tables: Sequence[Memory], combine: Callable[[Value], Sequence[Value]]
) -> None:
    """`combine` gives a statistic's value for each table, from the index of its first lane."""
    with sweep.code.when(is_folded(sweep)):
        for statistic in sweep.code.range(0, sweep.statistics, full=True):
            # The entry that this overwrites is a lane of this statistic, or of an earlier one.
            for table, value in zip(tables, combine(statistic * sweep.geometry.fold), strict=True):
                table.store(Span(statistic), value)


def _add_up(
    sweep: Sweep, first: Value, count: int, terms: Callable[[Span, Value], Sequence[Value]]
) -> list[Value]:
    """`count` sums over the entries of the statistic that starts at `first`.

    `terms` is given a span of entries, and the number of lines that each of them has summed.
    """
    code, geometry = sweep.code, sweep.geometry
    sums = [code.variable(0, Type("float64", FLOAT64_SPAN)) for _ in range(count)]
    for start in code.range(first, lanes_of(sweep), sweep.statistics * geometry.fold, full=True):
        lines = geometry.loop("run").size + (start < lanes_of(sweep, rest=True)).to("i64")
        for span in spans(code, start, start + geometry.fold, FLOAT64_SPAN, paired=False):
            for total, term in zip(sums, terms(span, lines), strict=True):
                total.value += span.select(term, 0)
    return [halve(total.value, 0) for total in sums]
