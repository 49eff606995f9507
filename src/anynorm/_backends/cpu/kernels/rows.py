"""The row sweep: the innermost loop is reduced, so all lanes of a vector belong to one statistic.

A *line* is one stretch of that loop, and a statistic has one line for each step of the run. The
tables have one entry for each statistic of the tile.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from ...._plan.operands import INPUT_STREAMS, STREAMS
from ..jit.spans import Span, spans
from ..jit.trace import BOOL, INDEX, Type, Value, Variable
from ..jit.vector import Memory, halve
from . import moments, row_sums
from .frame import Frame
from .places import Chunk, Entry, Line, Position, Total
from .row_sums import WIDE
from .stash import STASH, Stash
from .sweep import Factors, Scale, Source, Sweep, Terms, Write, add
from .tallies import Tallies
from .tiles import Tile


class Rows(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        self._tallies = Tallies(self)
        self._stash, self._stash_dtype = Stash(), self.compute
        # The gradient of each "summed" operand, as far as the current line has been applied.
        self._line_sums: dict[str, Variable] = {
            name: self.code.variable(0, WIDE) for name in self.key.summed
        }
        self._outputs = [
            name
            for name, _, access in self.key.operands
            if name in STREAMS and name not in INPUT_STREAMS and access == "vector"
        ]

    def count(self, chunk: Chunk) -> Value:
        return chunk.runs * (chunk.inner[1] - chunk.inner[0])

    def stash(self, dtype: str) -> Stash:
        self._stash, self._stash_dtype = Stash((self.frame["stash"] > 0) & ~self.split), dtype
        return self._stash

    def locate(self, name: str, line: Line) -> Memory:
        assert line.statistic is not None
        base = self.frame.table(STASH, self._stash_dtype) if name == STASH else self.base(name)
        offset = line.statistic * self.stride(name, "tile") + line.run * self.stride(name, "run")
        return base.plus(offset)

    def lookup(self, name: str, at: Position) -> Value:
        statistic, span = at.line.statistic, at.span
        assert statistic is not None
        return at.line.scope.once(
            (name, span.width), lambda: self.spread(self.table(name).plus(statistic), span)
        )

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.statistics, WIDE.lanes, full=True):
            span = Span(start, WIDE.lanes)
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str], once: bool = False) -> Iterator[Entry]:
        for index in self._each_statistic():
            offsets = {name: index * self.stride(name, "tile") for name in names}
            yield Entry(self, Span(index), Span(self.code.constant(INDEX, 0)), offsets)

    def moments(self, source: Source) -> None:
        """The first pivot is zero. Data with a large mean is summed again while it is in cache.

        That costs no more than a pivot from scattered samples would, which upset the prefetcher.
        """
        code = self.code
        zero = code.constant(Type(self.compute), 0) if self.formula.center else None
        tables = [self.frame.table(f"wide.{n}", "float64") for n in range(moments.terms(self))]
        for chunk in self.reducing():
            count = self.count(chunk)
            for statistic in self._each_statistic():
                sums = self._deviations(source, chunk, statistic, zero, self.compute)
                for table, wide in zip(tables, sums, strict=True):
                    table.store(Span(statistic * WIDE.lanes, WIDE.lanes), wide)
            # Four statistics are settled at a time: on short rows, this is most of the work.
            for entry in self.entries():
                start = entry.slot.start
                totals = [row_sums.add_across(table.plus(start * WIDE.lanes)) for table in tables]
                found = moments.settle(totals, zero, count, self.compute)
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(entry.slot, value)
                used = Span(start, WIDE.lanes, code.min(self.statistics - start, WIDE.lanes))
                with code.when((~found.good & used.mask()).any()):
                    for lane in code.range(0, used.count, full=True):
                        with code.when(~found.good.lane(lane)):
                            self._retry(source, chunk, start + lane, found.mean.lane(lane))

    def sums(self, terms: Terms, names: Sequence[str], scale: Scale) -> None:
        for chunk in self.reducing():
            for statistic in self._each_statistic():
                totals = self._zeros(Type("float64"), len(names))
                for runs in row_sums.groups(self, chunk):
                    sums = self._zeros(WIDE, len(names))
                    row_sums.add_group(self, sums, terms, chunk, statistic, runs, self.compute)
                    # Unless the parameters are crosswise, a group has one value of each.
                    line = Line(self, runs[0], statistic)
                    at = Position(line, Span(chunk.inner[0]))
                    factor = None if self.key.crosswise else scale(at)
                    for name, total, wide in zip(names, totals, sums, strict=True):
                        value = halve(wide.value, 0)
                        if name in self.key.parameter_gradients:
                            self.in_copy(name, line.memory(name), chunk.copy).increase(value)
                        total.value += value if factor is None else value * factor.to("float64")
                for which, total in enumerate(totals):
                    self.partial(chunk.number, which).store(Span(statistic), total.value)

    def finish_sums(self, names: Sequence[str], scale: Scale) -> None:
        self.merge([Total(name) for name in names], add)

    def fold(self, names: Sequence[Total]) -> None:
        """There is nothing to do, since a statistic has a single entry."""

    def apply(self, write: Write) -> None:
        # The last chunk to be reduced is the likeliest to be in the cache still.
        for chunk in self.chunks(backwards=True):
            for line in self._lines(chunk):
                # Tallies are in register order, and no sum may depend on an output's alignment.
                has_sums = self._tallies.names or self._line_sums
                head = None if has_sums else partial(self._head, line, chunk)
                for span in spans(
                    self.code, *chunk.inner, self.span_width, self.paired, self.streaming, head
                ):
                    at = Position(line, span)
                    if span.streaming:
                        self._prefetch(at)
                    elif span.count is not None:
                        # On short lines, partial spans hold much of the data.
                        with self.code.when(self.streaming):
                            self._prefetch(at)
                    self._tallies.add(chunk, at, write(at))
                for name, total in self._line_sums.items():
                    copy = chunk.inner[0] // self.frame["inner.step"]
                    self.in_copy(name, line.memory(name), copy).increase(halve(total.value, 0))
                    total.value = 0
            self._tallies.end_chunk(chunk)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        value = at.span.select(value, 0)
        for vector in [value] if at.span.width == self.width else value.halves():
            self._line_sums[name].value += row_sums.fold(self, vector)

    def _prefetch(self, at: Position) -> None:
        """An ordinary store must first read its cache line, so outputs are prefetched too."""
        for name in self.prefetched("apply"):
            at.memory(name, self.frame[f"{name}.ahead.apply"]).prefetch(at.span)
        with self.code.when(self.frame["non_temporal"].equals(0)):
            for name in self._outputs:
                at.memory(name, self.frame[f"{name}.ahead.apply"]).prefetch(at.span)

    def _head(self, line: Line, chunk: Chunk) -> Value:
        """Only aligned stores can be non-temporal, so a line may begin with a partial span."""
        output = "y" if "y" in self._outputs else self._outputs[0]
        count = line.memory(output).plus(chunk.inner[0]).until_aligned(self.span_width)
        is_wanted = self.frame["non_temporal"] > 0
        if self.paired and self._stash.fits is not None and self._stash_dtype == self.compute:
            # This stash is in register order, so it must be read in the spans that wrote it.
            is_wanted &= ~self._stash.fits
        return self.code.where(is_wanted, count, 0)

    def _deviations(
        self,
        source: Source,
        chunk: Chunk,
        statistic: Value,
        pivot: Value | None,
        dtype: str,
        is_retry: bool = False,
    ) -> list[Value]:
        """The sums of `moments.deviations` over one statistic's part of a chunk."""
        sums = self._zeros(WIDE, moments.terms(self))

        def terms(at: Position) -> list[Factors]:
            return moments.deviations(at, source(at).to(dtype), pivot)

        for runs in row_sums.groups(self, chunk):
            row_sums.add_group(self, sums, terms, chunk, statistic, runs, dtype, is_retry)
        return [wide.value for wide in sums]

    def _retry(self, source: Source, chunk: Chunk, statistic: Value, guess: Value) -> None:
        """Sum about the mean just found, and if that fails too, once more in float64."""
        code, center = self.code, self.formula.center
        mean, good = code.variable(guess), code.variable(0, BOOL)
        at = Position(Line(self, chunk.run[0], statistic), Span(chunk.inner[0]))
        first = at.masked(source(at))
        for dtype in [self.compute, "float64"] if center else ["float64"]:
            with code.when(~good.value):
                pivot = moments.better_pivot(mean.value, first).to(dtype) if center else None
                sums = self._deviations(source, chunk, statistic, pivot, dtype, is_retry=True)
                totals = [halve(wide, 0) for wide in sums]
                found = moments.settle(totals, pivot, self.count(chunk), dtype)
                mean.value, good.value = found.mean, found.good
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(Span(statistic), value)

    def _lines(self, chunk: Chunk) -> Iterator[Line]:
        """Loop over a chunk's lines in the order of memory, where the run may be the outer loop."""
        code, by_run = self.code, self.frame["runs.outside"] > 0
        outer_count = code.where(by_run, chunk.runs, self.statistics)
        inner_count = code.where(by_run, self.statistics, chunk.runs)
        run_step, statistic_step = (~by_run).to("i64"), by_run.to("i64")
        for outer in code.range(0, outer_count, full=True):
            run, statistic = code.where(by_run, outer, 0), code.where(by_run, 0, outer)
            first = Line(self, chunk.run[0] + run, statistic)
            yield from first.onward(inner_count, run_step, statistic_step)

    def _each_statistic(self) -> Iterator[Value]:
        return self.code.range(0, self.statistics, full=True)
