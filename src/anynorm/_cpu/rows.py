"""The row sweep: the innermost loop is reduced, so a vector's lanes belong to one statistic."""

from collections.abc import Callable, Iterator, Sequence

from .._plan.plan import Variant
from . import moments
from .cuts import ROW_SAMPLING_FROM, ROW_SEGMENT
from .frame import Frame
from .sweep import Chunk, Combine, Entry, Line, Position, Scale, Sweep, Terms, Write, add, add_term
from .trace import INDEX, Type, Value, Variable
from .vector import Memory, Span, halve, spans

_WIDE = Type("float64", 4)


class Rows(Sweep):
    def __init__(self, frame: Frame, variant: Variant) -> None:
        super().__init__(frame, variant)
        # Crosswise gradients add up over a few dozen rows in the compute dtype, then in float64.
        names = variant.parameter_gradients if variant.crosswise else ()
        self._tallies = {name: frame.table(f"tally.{name}", self.compute) for name in names}
        self._tallied = self.code.variable(0, INDEX)
        for tally in self._tallies.values():
            for start in self.code.range(0, frame["tally"], self.width, full=True):
                tally.store(Span(start, self.width), self.code.constant(self.vector, 0))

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
        return line.scope.once(name, lambda: self.spread(self.table(name).plus(index), at.span))

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.statistics, _WIDE.lanes, full=True):
            span = Span(start, _WIDE.lanes)
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str]) -> Iterator[Entry]:
        for index in self._each_statistic():
            offsets = {name: index * self.stride(name, "tile") for name in names}
            yield Entry(self, Span(index), Span(self.code.constant(INDEX, 0)), offsets)

    def moments(self, source: Callable[[Position], Value]) -> None:
        for chunk in self.reducing():
            for statistic in self._each_statistic():
                for which, value in enumerate(self._moments(source, chunk, statistic)):
                    self.partial(chunk.number, which).store(Span(statistic), value)

    def sums(self, terms: Terms, names: Sequence[str], scale: Scale) -> None:
        for chunk in self.reducing():
            for statistic in self._each_statistic():
                totals = self._zeros(Type("float64"), len(names))
                for runs in self._groups(chunk):
                    wide = self._zeros(_WIDE, len(names))
                    self._add_group(wide, terms, chunk, statistic, runs, self.compute)
                    line = Line(self, runs[0], statistic)
                    at = Position(line, Span(chunk.inner[0]))
                    factor = None if self.variant.crosswise else scale(at)
                    for name, total, part in zip(names, totals, wide, strict=True):
                        value = halve(part.value, 0)
                        if name in self.variant.parameter_gradients:
                            partial = self.gradient(name, line, chunk)
                            partial.set(partial.get() + value)
                        total.value += value if factor is None else value * factor.to("float64")
                for which, total in enumerate(totals):
                    self.partial(chunk.number, which).store(Span(statistic), total.value)

    def finish_sums(self, names: Sequence[str], scale: Scale) -> None:
        self.merge([f"total_{name}" for name in names], add)

    def fold(self, names: Sequence[str], combine: Combine) -> None:
        """A statistic has a single entry here."""

    def apply(self, write: Write) -> None:
        for chunk in self.chunks(backwards=True):
            for statistic, run in self._lines(chunk):
                line, tallies = Line(self, run, statistic), self._tallies_at(chunk, run)
                for _, span in self._spans(*chunk.inner, self.unroll["apply"], self.far):
                    at = Position(line, span)
                    self.prefetch(at, "apply")
                    for tally, factors in zip(tallies, write(at), strict=True):
                        tally.store(span, add_term(tally.load(span), factors))
            if self._tallies:
                self._tallied.value += self.statistics
                with self.code.when(self.ends_piece | (self._tallied.value >= self.frame["flush"])):
                    self._flush(chunk)

    def _moments(
        self, source: Callable[[Position], Value], chunk: Chunk, statistic: Value
    ) -> tuple[Value, Value]:
        code, count, center = self.code, self.count(chunk), self.formula.center
        mean, var = self._zeros(Type("float64"), 2)
        pivot = code.variable(0, Type(self.compute))

        def sample(index: Value) -> Value:
            run = chunk.run[0] + index * chunk.runs // moments.SAMPLES
            lane = chunk.inner[0] + index * moments.sample_step(chunk.inner[1] - chunk.inner[0])
            return source(Position(Line(self, run, statistic), Span(lane)))

        def attempt(dtype: str) -> moments.Moments:
            about = pivot.value.to(dtype) if center else None
            wide = self._zeros(_WIDE, 1 + center)

            def terms(at: Position) -> Sequence[tuple[Value, ...]]:
                return moments.deviations(source(at).to(dtype), about)

            for runs in self._groups(chunk):
                self._add_group(wide, terms, chunk, statistic, runs, dtype)
            found = moments.settle([halve(part.value, 0) for part in wide], about, count, dtype)
            mean.value, var.value = found.mean, found.var
            return found

        if center:
            # A short row tries zero first: that nearly always serves, and a second pass is cheap.
            with code.when(count >= ROW_SAMPLING_FROM):
                pivot.value = moments.sampled_pivot(sample, code.constant(INDEX, moments.SAMPLES))
            tries = code.variable(2 if self.compute == "float32" else 3, INDEX)
            for again in code.repeat():
                found = attempt(self.compute)
                with code.when(~found.good):
                    pivot.value = moments.better_pivot(found, sample(code.constant(INDEX, 0)))
                tries.value -= 1
                again.value = ~found.good & (tries.value > 0)
        else:
            found = attempt(self.compute)
        if self.compute == "float32":
            with code.when(~found.good):
                attempt("float64")
        return mean.value, var.value

    def _lines(self, chunk: Chunk) -> Iterator[tuple[Value, Value]]:
        """Loop over each statistic's runs, in the order of memory."""
        code, swap = self.code, self.frame["runs.outside"] > 0
        for outer in code.range(0, code.where(swap, chunk.runs, self.statistics), full=True):
            for inner in code.range(0, code.where(swap, self.statistics, chunk.runs), full=True):
                yield code.where(swap, inner, outer), chunk.run[0] + code.where(swap, outer, inner)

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
    ) -> None:
        code = self.code
        unroll, far = (self.unroll["reduce"], self.far) if dtype == self.compute else (1, None)
        for start in code.range(*chunk.inner, ROW_SEGMENT, full=True):
            stop = code.min(start + ROW_SEGMENT, chunk.inner[1])
            sets = [self._zeros(Type(dtype, self.width), len(wide)) for _ in range(unroll)]
            for run in code.range(*runs, full=True):
                line = Line(self, run, statistic)
                for place, span in self._spans(start, stop, unroll, far):
                    at = Position(line, span)
                    self.prefetch(at, "reduce")
                    self.accumulate(sets[place], terms(at), span)
            for total, first, *others in zip(wide, *sets, strict=True):
                value = sum((other.value for other in others), first.value)
                total.value += halve(value, _WIDE.lanes).to("float64")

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
                partial = self.gradient(name, line, chunk)
                for _, span in self._spans(*chunk.inner):
                    partial.add(span, tally.load(span))
                    tally.store(span, self.code.constant(self.vector, 0))

    def _each_statistic(self) -> Iterator[Value]:
        return self.code.range(0, self.statistics, full=True)

    def _spans(
        self, start: Value, stop: Value, unroll: int = 1, far: Value | None = None
    ) -> Iterator[tuple[int, Span]]:
        return spans(self.code, start, stop, self.width, self.paired, unroll, far)
