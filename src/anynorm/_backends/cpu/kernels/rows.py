"""The row sweep: the innermost loop is reduced, so a vector's lanes belong to one statistic."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..jit.spans import Span, spans
from ..jit.trace import BOOL, INDEX, Type, Value, Variable
from ..jit.vector import Memory, halve
from ..tiling.rows import ROW_SEGMENT
from . import moments
from .frame import Frame
from .places import Chunk, Entry, Line, Position, Total
from .sweep import Factors, Scale, Source, Sweep, Terms, Write, add, add_term
from .tiles import Tile

_WIDE = Type("float64", 4)


class Rows(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        instruction_set = frame.instruction_set
        # The lanes of a sum of bfloat16 are added in the order of a paired span, everywhere.
        self._fold_order = Span(tile.statistics, self.width, paired=self.paired)
        self.paired = self.paired and instruction_set.pairs_bfloat16
        self._store_width = self.width * instruction_set.vectors_per_store
        # Crosswise gradients add up in tallies over a few dozen rows, and then in partial sums.
        names = self.key.parameter_gradients if self.key.crosswise else ()
        self._tallies = {name: frame.table(f"tally.{name}", self.compute) for name in names}
        self._tallied = tile.before.once("tallies", self._start_tallies)

    def _start_tallies(self) -> Variable:
        for tally in self._tallies.values():
            for start in self.code.range(0, self.frame["tally"], self.width, full=True):
                tally.store(Span(start, self.width), self.code.constant(self.vector, 0))
        return self.code.variable(0, INDEX)

    def _narrow(self, value: Value) -> Value:
        if not self.paired:
            value = self._fold_order.to_register_order(value)
        return halve(value, _WIDE.lanes).to("float64")

    def count(self, chunk: Chunk) -> Value:
        return chunk.runs * (chunk.inner[1] - chunk.inner[0])

    def locate(self, name: str, line: Line) -> Memory:
        assert line.statistic is not None
        offset = line.statistic * self.stride(name, "tile") + line.run * self.stride(name, "run")
        return self.base(name).plus(offset)

    def lookup(self, name: str, at: Position) -> Value:
        line = at.line
        assert line.statistic is not None
        index = line.statistic
        return line.scope.once(
            (name, at.span.width), lambda: self.spread(self.table(name).plus(index), at.span)
        )

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.statistics, _WIDE.lanes, full=True):
            span = Span(start, _WIDE.lanes)
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str], once: bool = False) -> Iterator[Entry]:
        for index in self._each_statistic():
            offsets = {name: index * self.stride(name, "tile") for name in names}
            yield Entry(self, Span(index), Span(self.code.constant(INDEX, 0)), offsets)

    def moments(self, source: Source) -> None:
        """The first pivot is zero. Offset data is summed again while it is in cache, which costs
        no more than scattered samples would: those throw the prefetcher off."""
        code = self.code
        zero = code.constant(Type(self.compute), 0) if self.formula.center else None
        sums = [self.frame.table(f"wide.{n}", "float64") for n in range(moments.terms(self))]
        for chunk in self.reducing():
            count = self.count(chunk)
            for statistic in self._each_statistic():
                wide = self._deviations(
                    source, chunk, statistic, zero, self.compute, self.streaming
                )
                for table, part in zip(sums, wide, strict=True):
                    table.store(Span(statistic * _WIDE.lanes, _WIDE.lanes), part)
            # Four statistics at a time: on short rows, this is most of the work.
            for entry in self.entries():
                start = entry.slot.start
                totals = [_add_across(table.plus(start * _WIDE.lanes)) for table in sums]
                found = moments.settle(totals, zero, count, self.compute)
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(entry.slot, value)
                used = Span(start, _WIDE.lanes, code.min(self.statistics - start, _WIDE.lanes))
                with code.when((~found.good & used.mask()).any()):
                    for lane in code.range(0, used.count, full=True):
                        with code.when(~found.good.lane(lane)):
                            self._redo(source, chunk, start + lane, found.mean.lane(lane))

    def sums(self, terms: Terms, names: Sequence[str], scale: Scale) -> None:
        for chunk in self.reducing():
            for statistic in self._each_statistic():
                totals = self._zeros(Type("float64"), len(names))
                for runs in self._groups(chunk):
                    wide = self._zeros(_WIDE, len(names))
                    self._add_group(
                        wide, terms, chunk, statistic, runs, self.compute, self.streaming
                    )
                    line = Line(self, runs[0], statistic)
                    at = Position(line, Span(chunk.inner[0]))
                    factor = None if self.key.crosswise else scale(at)
                    for name, total, part in zip(names, totals, wide, strict=True):
                        value = halve(part.value, 0)
                        if name in self.key.parameter_gradients:
                            self.in_copy(name, line.memory(name), chunk.copy).increase(value)
                        total.value += value if factor is None else value * factor.to("float64")
                for which, total in enumerate(totals):
                    self.partial(chunk.number, which).store(Span(statistic), total.value)

    def finish_sums(self, names: Sequence[str], scale: Scale) -> None:
        self.merge([Total(name) for name in names], add)

    def fold(self, names: Sequence[Total]) -> None:
        """A statistic has a single entry here."""

    def apply(self, write: Write) -> None:
        for chunk in self.chunks(backwards=True):
            for line in self._lines(chunk):
                tallies = self._tallies_at(chunk, line.run)
                self._line_sums = {n: self.code.variable(0, _WIDE) for n in self.key.summed}
                # Tallies are in register order, and sums must not depend on an output's alignment.
                head = None if tallies or self._line_sums else partial(self._head, line, chunk)
                for _, span in spans(
                    self.code, *chunk.inner, self._store_width, self.paired, 1, self.streaming, head
                ):
                    at = Position(line, span)
                    self.prefetch(at, "apply")
                    for tally, factors in zip(tallies, write(at), strict=True):
                        tally.store(span, add_term(tally.load(span), factors))
                for name, total in self._line_sums.items():
                    piece = chunk.inner[0] // self.frame["inner.step"]
                    self.in_copy(name, line.memory(name), piece).increase(halve(total.value, 0))
            if self._tallies:
                self._tallied.value += self.statistics
                with self.code.when(
                    self.tile.is_last | (self._tallied.value >= self.frame["flush"])
                ):
                    self._flush(chunk)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        value = at.span.select(value, 0)
        for vector in [value] if at.span.width == self.width else value.halves():
            self._line_sums[name].value += self._narrow(vector)

    def _head(self, line: Line, chunk: Chunk) -> Value:
        """Only aligned stores can bypass the caches, so a line may begin with a partial vector."""
        output = next(
            name for name in ("y", "dx", "dpre_add", "dresidual") if name in self.key.names
        )
        count = line.memory(output).plus(chunk.inner[0]).until_aligned(self._store_width)
        return self.code.where(self.frame["non_temporal"] > 0, count, 0)

    def _deviations(
        self,
        source: Source,
        chunk: Chunk,
        statistic: Value,
        pivot: Value | None,
        dtype: str,
        streaming: Value | None = None,
    ) -> list[Value]:
        wide = self._zeros(_WIDE, moments.terms(self))
        pivots = None if pivot is None else self.code.like(pivot, Type(dtype, self.width))

        def terms(at: Position) -> list[Factors]:
            return moments.deviations(at, source(at).to(dtype), pivots)

        for runs in self._groups(chunk):
            self._add_group(wide, terms, chunk, statistic, runs, dtype, streaming)
        return [part.value for part in wide]

    def _redo(self, source: Source, chunk: Chunk, statistic: Value, guess: Value) -> None:
        """Sum about the mean just found, and if that fails too, once more in float64."""
        code, center = self.code, self.formula.center
        mean, good = code.variable(guess), code.variable(0, BOOL)
        at = Position(Line(self, chunk.run[0], statistic), Span(chunk.inner[0]))
        first = at.masked(source(at))
        for dtype in [self.compute, "float64"] if center else ["float64"]:
            with code.when(~good.value):
                pivot = moments.better_pivot(mean.value, first).to(dtype) if center else None
                wide = self._deviations(source, chunk, statistic, pivot, dtype)
                totals = [halve(part, 0) for part in wide]
                found = moments.settle(totals, pivot, self.count(chunk), dtype)
                mean.value, good.value = found.mean, found.good
                for which, value in enumerate(found.values):
                    self.partial(chunk.number, which).store(Span(statistic), value)

    def _lines(self, chunk: Chunk) -> Iterator[Line]:
        """Loop over each statistic's runs, in the order of memory."""
        code, swap = self.code, self.frame["runs.outside"] > 0
        steps = (~swap).to("i64"), swap.to("i64")
        for outer in code.range(0, code.where(swap, chunk.runs, self.statistics), full=True):
            first = Line(
                self, chunk.run[0] + code.where(swap, outer, 0), code.where(swap, 0, outer)
            )
            count = code.where(swap, self.statistics, chunk.runs)
            yield from first.onward(count, *steps)

    def _groups(self, chunk: Chunk) -> Iterator[tuple[Value, Value]]:
        """Short lines share their accumulators, a few at a time."""
        group = self.frame["group"]
        for first in self.code.range(*chunk.run, group, full=True):
            yield first, self.code.min(first + group, chunk.run[1])

    def _add_group(
        self,
        wide: list[Variable],
        terms: Terms,
        chunk: Chunk,
        statistic: Value,
        runs: tuple[Value, Value],
        dtype: str,
        streaming: Value | None,
    ) -> None:
        code = self.code
        # Two vectors a round hide the latency of an add, unless an activation's derivative does.
        long = self.formula.activation and self.formula.step == "backward"
        unroll = 1 if long or dtype != self.compute else 2
        for start in code.range(*chunk.inner, ROW_SEGMENT, full=True):
            stop = code.min(start + ROW_SEGMENT, chunk.inner[1])
            sets = [self.accumulators(len(wide), dtype) for _ in range(unroll)]
            for line in Line(self, runs[0], statistic).onward(runs[1] - runs[0], 1):
                for place, span in self._spans(start, stop, unroll, streaming):
                    at = Position(line, span)
                    self.prefetch(at, "reduce")
                    self.accumulate(sets[place], terms(at), span)
            for total, first, *others in zip(wide, *sets, strict=True):
                value = sum((other.value for other in others), first.value)
                total.value += self._narrow(value.to(dtype))

    def _tallies_at(self, chunk: Chunk, run: Value) -> list[Memory]:
        if not self._tallies:
            return []
        offset = (run - chunk.run[0]) * self.frame["tally.run"] - chunk.inner[0]
        return [tally.plus(offset) for tally in self._tallies.values()]

    def _flush(self, chunk: Chunk) -> None:
        self._tallied.value = 0
        for run in self.code.range(*chunk.run, full=True):
            line = Line(self, run, self.code.constant(INDEX, 0))
            for name, tally in zip(self._tallies, self._tallies_at(chunk, run), strict=True):
                gradient = self.in_copy(name, line.memory(name), chunk.copy)
                for _, span in self._spans(*chunk.inner):
                    gradient.add(span, tally.load(span))
                    tally.store(span, self.code.constant(self.vector, 0))

    def _each_statistic(self) -> Iterator[Value]:
        return self.code.range(0, self.statistics, full=True)

    def _spans(self, start: Value, stop: Value, *options: Any) -> Iterator[tuple[int, Span]]:
        return spans(self.code, start, stop, self.width, self.paired, *options)


def _add_across(vectors: Memory) -> Value:
    """The sum of each of four vectors, as one vector."""
    code = vectors.address.code
    a, b, c, d = (vectors.load(Span(code.constant(INDEX, i), 4)) for i in range(0, 16, 4))
    ab, cd = (u.pick([0, 4, 2, 6], v) + u.pick([1, 5, 3, 7], v) for u, v in ((a, b), (c, d)))
    return ab.pick([0, 1, 4, 5], cd) + ab.pick([2, 3, 6, 7], cd)
