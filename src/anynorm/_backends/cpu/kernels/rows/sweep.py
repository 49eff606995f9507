"""The row sweep: the innermost loop is reduced, so all lanes of a vector belong to one statistic.

A *line* is one stretch of that loop, and a statistic has one line for each step of the run. The
tables have one entry for each statistic of the tile.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

from ...jit.spans import Cover, Span
from ...jit.trace import BOOL, INDEX, Type, Value, Variable
from ...jit.vector import Memory, halve
from .. import moments
from ..frame import Frame
from ..places import Chunk, Entry, Line, Position, Total
from ..stash import STASH
from ..sweep import Factors, Source, Sweep, Terms, WeightAt, Write, add
from ..tiles import Tile
from .pipeline import Pipeline, gains_from_pipelining
from .sums import WIDE, ChunkSums, WideTable, to_wide
from .tallies import Tallies
from .weighted_sums import WeightedSums
from .widened import widen_parameters


class Rows(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        # The tables are worked on a register of float64 at a time, and four entries at least.
        self._entry_width = max(4, frame.instruction_set.register_bytes // 8)
        self._tallies = Tallies(self)
        self._pipeline: Pipeline | None = None
        # The gradient of each "summed" operand, as far as the current line has been applied.
        self._line_sums: dict[str, Variable] = {
            name: self.code.variable(0, WIDE) for name in self.key.summed
        }

    def count(self, chunk: Chunk) -> Value:
        return chunk.runs * (chunk.inner[1] - chunk.inner[0])

    def fits_stash(self) -> Value:
        return (self.geometry.stash_values > 0) & ~self.split

    def locate(self, name: str, line: Line) -> Memory:
        assert line.statistic is not None
        offset = line.statistic * self.stride(name, "tile") + line.run * self.stride(name, "run")
        return self.base(name).plus(offset)

    def lookup(self, name: str, at: Position) -> Value:
        statistic, span = at.line.statistic, at.span
        assert statistic is not None
        return at.line.scope.once(
            (name, span.width), lambda: self.spread(self.table(name).plus(statistic), span)
        )

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.statistics, self._entry_width, full=True):
            span = Span(start, self._entry_width)
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str]) -> Iterator[Entry]:
        """Statistics that are neighbours in the operands too are moved as vectors."""
        code, zero, width = self.code, self.code.constant(INDEX, 0), self._entry_width
        end = self.statistics & -width
        for name in names:
            end = code.where(self.stride(name, "tile").equals(1), end, 0)
        for start in code.range(0, end, width):
            span = Span(start, width)
            yield Entry(self, span, span, dict.fromkeys(names, zero))
        for index in code.range(end, self.statistics):
            offsets = {name: index * self.stride(name, "tile") for name in names}
            yield Entry(self, Span(index), Span(zero), offsets)

    def moments(self, source: Source) -> None:
        """The first pivot is zero. Data with a large mean is summed again while it is in cache.

        That costs no more than a pivot from scattered samples would, which upset the prefetcher.
        """
        code = self.code
        zero = code.constant(Type(self.compute), 0) if self.formula.center else None
        tables = [WideTable(self, number) for number in range(moments.number_of_sums(self))]
        terms = partial(_deviations, source, zero, self.compute)
        if gains_from_pipelining(self):
            self._pipeline = Pipeline(self, tables, terms)
        for chunk in self.reducing():
            count, sums = self.count(chunk), ChunkSums(self, chunk)
            with code.when(self._pipeline.needs_sums) if self._pipeline else nullcontext():
                sums.fill(tables, terms)
            for entry in self.entries():
                start, width = entry.slot.start, entry.slot.width
                totals = [table.totals(entry.slot) for table in tables]
                found = moments.settle(totals, zero, count, self.compute)
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(entry.slot, value)
                used = Span(start, width, code.min(self.statistics - start, width))
                with code.when((~found.good & used.mask()).any()):
                    for lane in code.range(0, used.count, full=True):
                        with code.when(~found.good.lane(lane)):
                            self._retry(tables, source, sums, start + lane, found.mean.lane(lane))

    def sums(self, terms: Terms, names: Sequence[str], weight_at: WeightAt) -> None:
        for chunk in self.reducing():
            if not self.key.crosswise:
                WeightedSums(self, chunk, names, weight_at).reduce(terms)
                continue
            tables = [WideTable(self, number) for number in range(len(names))]
            ChunkSums(self, chunk).fill(tables, terms)
            for entry in self.entries():
                for which, table in enumerate(tables):
                    self.partial(chunk.number, which).store(entry.slot, table.totals(entry.slot))

    def finish_sums(self, names: Sequence[str], weight_at: WeightAt) -> None:
        self.merge([Total(name) for name in names], add)

    def fold(self, names: Sequence[Total]) -> None:
        """There is nothing to do, since a statistic has a single entry."""

    def apply(self, write: Write) -> None:
        widened = widen_parameters(self)
        if self._pipeline is None:
            self._apply_alone(write, widened)
            return
        # To keep the code short, the pipeline has no second loop for parameters that are as given.
        is_allowed = self.geometry.widened_values > 0 if widened else self.code.constant(BOOL, 1)
        for _ in self._pipeline.apply(lambda at: write(replace(at, copies=widened)), is_allowed):
            self._apply_alone(write, widened)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        value = at.span.select(value, 0)
        for vector in [value] if at.span.width == self.width else value.halves():
            self._line_sums[name].value += to_wide(self, vector)

    def _apply_alone(self, write: Write, widened: dict[str, Memory]) -> None:
        # Where there is a pipeline, it takes the calls that are bound by arithmetic.
        doubled = self.doubles_spans("apply") and self._pipeline is None
        # The last chunk to be reduced is the likeliest to be in the cache still.
        for chunk in self.chunks(backwards=True):
            for streaming in self.code.branch(self.streaming):
                cover = Cover(
                    *chunk.inner, self.span_width, self.width, self.paired, streaming, doubled
                )
                for line in self.lines(chunk):
                    if streaming:
                        positions = self._streaming_positions(line, cover, chunk)
                    else:
                        positions = self._cached_positions(line, cover, widened)
                    for at in positions:
                        self._tallies.add(chunk, at, write(at))
                    self._flush_line_sums(line, chunk)
            self._tallies.end_chunk(chunk)

    def _cached_positions(
        self, line: Line, cover: Cover, widened: dict[str, Memory]
    ) -> Iterator[Position]:
        """In the cache, arithmetic limits the speed, so widened parameters are worth a loop."""
        for is_widened in (
            self.code.branch(self.geometry.widened_values > 0) if widened else [False]
        ):
            for span in cover.whole():
                yield Position(line, span, widened if is_widened else {})
        for span in cover.tail():
            yield Position(line, span)

    def _streaming_positions(self, line: Line, cover: Cover, chunk: Chunk) -> Iterator[Position]:
        # Alignment must not change the order of a sum along the line, or of paired tallies.
        if self._line_sums or (self._tallies.names and self.paired) or not self._outputs:
            spans: Iterator[Span] = chain(cover.whole(), cover.tail())
        else:
            non_temporal = self.geometry.non_temporal > 0
            spans = cover.after(self._head(line, chunk), non_temporal)
        for span in spans:
            at = Position(line, span)
            self.prefetch_for_apply(at)
            yield at

    def _flush_line_sums(self, line: Line, chunk: Chunk) -> None:
        for name, total in self._line_sums.items():
            copy = chunk.inner[0] // self.geometry.loop("inner").step
            self.in_copy(name, line.memory(name), copy).increase(halve(total.value, 0))
            total.value = 0

    def _head(self, line: Line, chunk: Chunk) -> Value:
        """Only aligned stores can be non-temporal, so a line may begin with a partial span."""
        output = "y" if "y" in self._outputs else self._outputs[0]
        count = line.memory(output).plus(chunk.inner[0]).until_aligned(self.span_width)
        is_wanted = self.geometry.non_temporal > 0
        if self.paired and STASH in self._stash.places and self._stash_dtype == self.compute:
            # This stash is in register order, so it must be read in the spans that wrote it.
            is_wanted &= ~self._stash.places[STASH]
        return self.code.where(is_wanted, count, 0)

    def _retry(
        self,
        tables: list[WideTable],
        source: Source,
        sums: ChunkSums,
        statistic: Value,
        guess: Value,
    ) -> None:
        """Sum about the mean just found, and if that fails too, once more in float64."""
        code, center, chunk = self.code, self.formula.center, sums.chunk
        mean, good = code.variable(guess), code.variable(0, BOOL)
        at = Position(Line(self, chunk.run[0], statistic), Span(chunk.inner[0]))
        first = at.masked(source(at))
        for dtype in [self.compute, "float64"] if center else ["float64"]:
            with code.when(~good.value):
                pivot = moments.better_pivot(mean.value, first).to(dtype) if center else None
                sums.retry(tables, partial(_deviations, source, pivot, dtype), statistic, dtype)
                totals = [table.totals(Span(statistic)) for table in tables]
                found = moments.settle(totals, pivot, self.count(chunk), dtype)
                mean.value, good.value = found.mean, found.good
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(Span(statistic), value)

    def lines(self, chunk: Chunk) -> Iterator[Line]:
        """Loop over a chunk's lines in the order of memory, where the run may be the outer loop."""

        def steps() -> tuple[Value, Value, Value]:
            by_run = self.geometry.runs_outside > 0
            return by_run, (~by_run).to("i64"), by_run.to("i64")

        code, before = self.code, self.tile.before
        by_run, run_step, statistic_step = before.once("line steps", steps)
        outer_count = code.where(by_run, chunk.runs, self.statistics)
        inner_count = code.where(by_run, self.statistics, chunk.runs)
        for outer in code.range(0, outer_count, full=True):
            run, statistic = code.where(by_run, outer, 0), code.where(by_run, 0, outer)
            first = Line(self, chunk.run[0] + run, statistic)
            yield from first.onward(inner_count, run_step, statistic_step, hoisted=before)


def _deviations(source: Source, pivot: Value | None, dtype: str, at: Position) -> list[Factors]:
    return moments.deviations(at, source(at).to(dtype), pivot)
