"""Backward's sums in a row sweep whose parameters are constant along each line.

The sums of a group of lines go to the parameters' gradients as they are, and to the chunk's
partials multiplied by the group's weight.
"""

from collections.abc import Sequence

from ...jit.spans import Span, spans
from ...jit.trace import Type, Value
from ...jit.vector import halve
from ..places import Chunk, Line, Position, Range
from ..sweep import Sweep, Terms, WeightAt
from .sums import ChunkSums, WideTable

_TOTALS = Type("float64", 8)  # Lines are weighed this many at a time on every processor.


class WeightedSums:
    def __init__(
        self, sweep: Sweep, chunk: Chunk, names: Sequence[str], weight_at: WeightAt
    ) -> None:
        self._sweep, self._chunk, self._weight_at = sweep, chunk, weight_at
        self._tables = {name: WideTable(sweep, number) for number, name in enumerate(names)}
        self._partials = {name: sweep.partial(chunk.number, n) for n, name in enumerate(names)}

    def reduce(self, terms: Terms) -> None:
        """Fill the chunk's partials. Each table is left cleared for the next group."""
        sweep, code, tables = self._sweep, self._sweep.code, list(self._tables.values())
        for entry in sweep.entries():
            for memory in self._partials.values():
                memory.store(entry.slot, code.constant(Type("float64"), 0))
        for start in code.range(0, sweep.geometry.wide_slots, _TOTALS.lanes, full=True):
            for table in tables:
                table.clear(Span(start, _TOTALS.lanes))

        goes_by_line = sweep.tile.before.once("by line", lambda: sweep.geometry.by_line > 0)
        sums = ChunkSums(sweep, self._chunk, goes_by_line)
        for statistics in sums.batches():
            for runs in sums.groups():
                sums.add_group(tables, terms, statistics, runs)
                corner = Line(sweep, runs[0], statistics[0])
                for by_line in code.branch(goes_by_line):
                    if by_line:
                        self._weigh_lines(corner, runs[1] - runs[0])
                    else:
                        self._weigh_statistics(corner, statistics)

    def _weigh_statistics(self, corner: Line, statistics: Range) -> None:
        """The tables hold one group of each of the `statistics`."""
        sweep, chunk = self._sweep, self._chunk
        for line in corner.onward(statistics[1] - statistics[0], 0, 1, hoisted=sweep.tile.before):
            assert line.statistic is not None
            slot = Span(line.statistic)
            factor = self._weight_at(Position(line, Span(chunk.inner[0])))
            for name, table in self._tables.items():
                total = table.totals(slot)
                table.clear(slot)
                if name in sweep.key.parameter_gradients:
                    sweep.in_copy(name, line.memory(name), chunk.copy).increase(total)
                self._partials[name].add(slot, _weighted(total, factor))

    def _weigh_lines(self, first: Line, count: Value) -> None:
        """The tables hold `count` lines of one statistic, whose parameters are neighbours."""
        sweep, code = self._sweep, self._sweep.code
        weights = {"weight": first.memory("weight")} if "weight" in sweep.frame.operands else {}
        sums = {name: code.variable(0, _TOTALS) for name in self._tables}
        for lines in spans(code, 0, count, _TOTALS.lanes, paired=False):
            factor = self._weight_at(Position(first, lines, weights))
            for name, table in self._tables.items():
                total = table.totals(lines)
                table.clear(lines)
                if name in sweep.key.parameter_gradients:
                    sweep.in_copy(name, first.memory(name), self._chunk.copy).add(lines, total)
                sums[name].value += lines.select(_weighted(total, factor), 0)
        assert first.statistic is not None
        for name, each in sums.items():
            self._partials[name].plus(first.statistic).increase(halve(each.value, 0))


def _weighted(total: Value, factor: Value | None) -> Value:
    return total if factor is None else total * factor.to("float64")
