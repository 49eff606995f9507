"""Loops over the tables of a column sweep, by lane or by statistic.

The lanes of a tile's line are (repeat, statistic, fold): short lines are joined `repeat` at a time,
and `fold` neighbours share a statistic. A table has an entry for each lane, in the order of memory.
Once folded, a float64 table has one for each statistic instead. What is computed from those is then
*spread*: copied to all the lanes of its statistic.

The last vector of a loop may reach beyond its table, into the cache line that the schedule leaves
free after each.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...jit.spans import Span, spans
from ...jit.trace import BOOL, INDEX, Value
from ...jit.vector import Memory
from ..places import Entry, Total
from ..sweep import Sweep

FLOAT64_SPAN = 8  # One cache line.


def lanes_of(sweep: Sweep, rest: bool = False) -> Value:
    """The lanes of the tile's joined lines, or of the `rest` that are left over."""
    geometry = sweep.geometry
    lines = geometry.rest if rest else geometry.repeat
    return sweep.scope.once(("lanes", rest), lambda: lines * sweep.statistics * geometry.fold)


def is_folded(sweep: Sweep) -> Value:
    """Whether a statistic has more than one lane."""
    return sweep.geometry.repeat * sweep.geometry.fold > 1


def statistic_entries(sweep: Sweep) -> Iterator[Entry]:
    with _spreading(sweep) as unspread:
        for start in sweep.code.range(0, sweep.statistics, sweep.width, full=True):
            span = Span(start, sweep.width)
            yield _StatisticEntry(sweep, Entry(sweep, span, span), unspread)


def placed_statistics(sweep: Sweep, names: Sequence[str]) -> Iterator[Entry]:
    """Loop over the statistics, with their places in the operands `names`."""
    code, zero = sweep.code, sweep.code.constant(INDEX, 0)
    as_vectors = code.constant(BOOL, 1)
    for name in names:
        as_vectors &= sweep.stride(name, "tile").equals(1)
    with _spreading(sweep) as unspread:
        for taken in code.branch(as_vectors):
            if taken:
                for span in spans(code, 0, sweep.statistics, FLOAT64_SPAN, paired=False):
                    entry = Entry(sweep, span, span, dict.fromkeys(names, zero))
                    yield _StatisticEntry(sweep, entry, unspread)
                continue
            for statistic in code.range(0, sweep.statistics, full=True):
                offsets = {name: statistic * sweep.stride(name, "tile") for name in names}
                yield _StatisticEntry(
                    sweep, Entry(sweep, Span(statistic), Span(zero), offsets), unspread
                )


def placed_lanes(sweep: Sweep, names: Sequence[str]) -> Iterator[Entry]:
    """Loop over the lanes, with their places in the operands `names`."""
    code, zero, fold = sweep.code, sweep.code.constant(INDEX, 0), sweep.geometry.fold
    # The lanes of a line are usually neighbours in the operands too, and then move as vectors.
    as_vectors = code.constant(BOOL, 1)
    for name in names:
        as_vectors &= sweep.statistics.equals(1) | sweep.stride(name, "tile").equals(fold)
        as_vectors &= fold.equals(1) | sweep.stride(name, "inner").equals(1)
    for line in _joined_lines(sweep):
        for taken in code.branch(as_vectors):
            if taken:
                for span in spans(code, 0, sweep.statistics * fold, FLOAT64_SPAN, paired=False):
                    slot = Span(line + span.start, span.width)
                    yield Entry(sweep, slot, span, dict.fromkeys(names, zero))
                continue
            for statistic in code.range(0, sweep.statistics, full=True):
                for index in code.range(0, fold, full=True):
                    offsets = {
                        name: statistic * sweep.stride(name, "tile")
                        + index * sweep.stride(name, "inner")
                        for name in names
                    }
                    yield Entry(sweep, Span(line + statistic * fold + index), Span(zero), offsets)


def _joined_lines(sweep: Sweep) -> Iterator[Value]:
    """Loop over the first lane of each of the lines that were joined."""
    return sweep.code.range(0, lanes_of(sweep), sweep.statistics * sweep.geometry.fold, full=True)


def _by_statistic(sweep: Sweep, name: str | Total) -> Memory:
    """A folded table, or the form that one of the compute dtype has before it is spread."""
    table = sweep.table(name)
    if isinstance(name, Total):
        return table
    apart = sweep.table(f"unspread.{name}")

    def address() -> Value:
        # If every statistic has one lane, there is nothing to spread.
        return sweep.code.where(is_folded(sweep), apart.address, table.address)

    return table._replace(address=sweep.scope.once(("unspread", name), address))


class _StatisticEntry(Entry):
    """The entries of some statistics. It notes in `unspread` which tables are yet to be spread."""

    def __init__(self, sweep: Sweep, entry: Entry, unspread: dict[str, Memory]) -> None:
        super().__init__(sweep, entry.slot, entry.span, entry.offsets)
        self._sweep, self._unspread = sweep, unspread

    def __getitem__(self, name: str | Total) -> Value:
        return _by_statistic(self._sweep, name).load(self.slot)

    def __setitem__(self, name: str | Total, value: Value) -> None:
        table = _by_statistic(self._sweep, name)
        table.store(self.slot, value)
        if not isinstance(name, Total):
            self._unspread[name] = table


@contextmanager
def _spreading(sweep: Sweep) -> Iterator[dict[str, Memory]]:
    """Afterwards, spread the tables that were written meanwhile."""
    code, fold = sweep.code, sweep.geometry.fold
    unspread: dict[str, Memory] = {}
    yield unspread
    if not unspread:
        return
    # A statistic's last vector may run into the lanes of the next, which then overwrites them.
    with code.when(is_folded(sweep)):
        for line in _joined_lines(sweep):
            for statistic in code.range(0, sweep.statistics, full=True):
                values = {name: table.load(Span(statistic)) for name, table in unspread.items()}
                first = line + statistic * fold
                for start in code.range(first, first + fold, sweep.width, full=True):
                    for name, value in values.items():
                        sweep.table(name).store(Span(start, sweep.width), value)
