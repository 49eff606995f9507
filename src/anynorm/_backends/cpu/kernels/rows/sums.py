"""The order in which a row sweep adds values up. It is the same for every instruction set.

A statistic's lines are taken in *groups*: a long line alone, or several short ones. A group is cut
into *segments* of a few hundred values. A segment is summed in the compute dtype, in one or two
logical vectors, which are then added up into four lanes of float64 and added to a *wide* table.

Segments of one length are summed one after another, even if they belong to several statistics.
That changes no sum. They share the setting up of the loops, which is most of a short line's work.
Where each short line has a weight of its own, they go *by line* instead: several lines of one
statistic are summed one after another, each to its own slot of the table.
"""

from collections.abc import Iterator, Sequence

from ....._plan.dtypes import HALVES
from ...jit.spans import Span
from ...jit.trace import BOOL, INDEX, Type, Value, Variable
from ...jit.vector import Memory, halve
from ...tiling.rows import SLOTS_BY_LINE, sums_an_activation
from ..places import Chunk, Line, Position, Range
from ..sweep import Factors, Sweep, Terms

WIDE = Type("float64", 4)


class WideTable:
    """A sum for each statistic of the tile or each of some lines, in the lanes of a `WIDE`."""

    def __init__(self, sweep: Sweep, number: int) -> None:
        self._code = sweep.code
        self._memory = sweep.frame.table(f"wide.{number}", WIDE.element, kind="wide")

    def add(self, statistic: Value, vector: Value) -> None:
        self._memory.add(Span(statistic * WIDE.lanes, WIDE.lanes), vector)

    def clear(self, statistics: Span) -> None:
        lanes = Span(statistics.start * WIDE.lanes, max(statistics.width, 1) * WIDE.lanes)
        self._memory.store(lanes, self._code.constant(Type(WIDE.element), 0))

    def totals(self, statistics: Span) -> Value:
        """The sums of one, four or eight statistics, as a scalar or a vector."""
        memory = self._memory.plus(statistics.start * WIDE.lanes)
        if not statistics.width:
            return halve(memory.load(Span(self._code.constant(INDEX, 0), WIDE.lanes)), 0)
        first = _add_across(memory)
        return first if statistics.width == 4 else first.join(_add_across(memory.plus(16)))


class ChunkSums:
    """The loops that sum one chunk: over batches of statistics, over groups, and within a group."""

    def __init__(
        self, sweep: Sweep, chunk: Chunk, by_line: Value | None = None, may_stream: bool = True
    ) -> None:
        self._sweep, self.chunk, self._may_stream = sweep, chunk, may_stream
        self._by_line = sweep.code.constant(BOOL, 0) if by_line is None else by_line
        self._length = sweep.geometry.segment_values  # Of all but a line's last segment.
        self._whole_segments = sweep.code.max((chunk.inner[1] - chunk.inner[0]) // self._length, 1)

    def fill(self, tables: Sequence[WideTable], terms: Terms) -> None:
        """Sum the `terms` of each statistic into `tables`."""
        for entry in self._sweep.entries():
            for table in tables:
                table.clear(entry.slot)
        for statistics in self.batches():
            for runs in self.groups():
                self.add_group(tables, terms, statistics, runs)

    def batches(self) -> Iterator[Range]:
        """Loop over the ranges of statistics that are summed together."""
        sweep = self._sweep
        size = sweep.code.where(self._by_line, 1, sweep.geometry.batch_statistics)
        return _pieces((sweep.code.constant(INDEX, 0), sweep.statistics), size)

    def groups(self) -> Iterator[Range]:
        """Loop over the ranges of the run that make groups."""
        sweep = self._sweep
        size = sweep.code.where(self._by_line, SLOTS_BY_LINE, sweep.geometry.group_lines)
        return _pieces(self.chunk.run, size)

    def add_group(
        self, tables: Sequence[WideTable], terms: Terms, statistics: Range, runs: Range
    ) -> None:
        """Add the `terms` of one group of each of the `statistics` to `tables`.

        The inner loop takes one segment of each statistic, or by line, of each of the `runs`. If
        statistics are summed one at a time, it takes all the whole segments of a line instead.
        """
        sweep, code, by_line = self._sweep, self._sweep.code, self._by_line
        (first, end), before = self.chunk.inner, sweep.tile.before

        def steps() -> tuple[Value, Value, Value, Value]:
            is_alone = sweep.geometry.batch_statistics.equals(1) & ~by_line
            by_statistic = ~is_alone & ~by_line
            element_step = code.where(is_alone, self._length, 0)
            return is_alone, by_line.to("i64"), by_statistic.to("i64"), element_step

        is_alone, run_step, statistic_step, element_step = before.once("segment steps", steps)
        lines = code.where(by_line, 1, runs[1] - runs[0])
        slots = code.where(by_line, runs[1] - runs[0], statistics[1] - statistics[0])
        corner, position = Line(sweep, runs[0], statistics[0]), code.variable(first)
        in_line = code.variable(code.where(is_alone, self._whole_segments, 1))
        for again in code.repeat():
            stop = code.min(position.value + self._length, end)
            segment = _Segment(sweep, position.value, stop, self._may_stream)
            count = in_line.value * slots
            for top in corner.onward(count, run_step, statistic_step, element_step, before):
                slot = code.where(by_line, top.run - runs[0], top.statistic)
                segment.add(tables, terms, top, lines, slot)
            position.value += in_line.value * self._length
            in_line.value = 1
            again.value = position.value < end

    def retry(
        self, tables: Sequence[WideTable], terms: Terms, statistic: Value, dtype: str
    ) -> None:
        """Sum one statistic afresh, in `dtype`. That is rare, so its code is kept short."""
        sweep = self._sweep
        for table in tables:
            table.clear(Span(statistic))
        for first, last in self.groups():
            top = Line(sweep, first, statistic)
            for start, stop in _pieces(self.chunk.inner, self._length):
                segment = _Segment(sweep, start, stop, may_stream=False, retry_in=dtype)
                segment.add(tables, terms, top, last - first, statistic)


def to_wide(sweep: Sweep, vector: Value) -> Value:
    """From a logical vector in register order to `WIDE`.

    The lanes of bfloat16 are added in the order of a paired span, whether or not they were paired.
    """
    if sweep.may_pair and not sweep.paired:
        vector = Span(sweep.statistics, sweep.width, paired=True).to_register_order(vector)
    return halve(vector, WIDE.lanes).to(WIDE.element)


class _Segment:
    """How a segment of a line is cut into spans, worked out once for all the lines that have it.

    A loop covers most of it. What is left may be whole logical vectors, which are added to the
    first vector of accumulators, and a partial one, which is added to the last.
    """

    def __init__(
        self, sweep: Sweep, start: Value, stop: Value, may_stream: bool, retry_in: str | None = None
    ) -> None:
        width, paired = sweep.width, sweep.paired
        self._sweep, self._start, self._may_stream = sweep, start, may_stream
        self._dtype = retry_in or sweep.compute
        # Two vectors hide the latency of an addition. An activation hides it too, and needs the
        # registers.
        self._vectors = 1 if sums_an_activation(sweep.key) or self._dtype != sweep.compute else 2
        self._span_width = sweep.span_width if retry_in is None else width
        if retry_in is None and sweep.doubles_spans("reduce"):
            self._span_width *= 2
        self._step = max(self._span_width, self._vectors * width)
        self._end = start + ((stop - start) & -self._step)
        self._wholes: list[tuple[Span, Value]] = []
        for each in (2 * width, width):
            if each < self._step:
                span = Span(start + ((stop - start) & (-2 * each)), each, None, paired)
                self._wholes.append((span, ((stop - start) & each) > 0))
        self._left = (stop - start) & (width - 1)
        self._partial = Span(stop - self._left, width, self._left, paired)

    def add(
        self, tables: Sequence[WideTable], terms: Terms, top: Line, lines: Value, slot: Value
    ) -> None:
        """Sum this segment of so many `lines` from `top` on, and add it to a `slot`."""
        sweep = self._sweep
        sums = [sweep.accumulators(len(tables), self._dtype) for _ in range(self._vectors)]
        for line in top.onward(lines, 1, hoisted=sweep.tile.before):
            for place, span in self._spans():
                at = Position(line, span)
                if span.streaming:
                    _prefetch(sweep, at, place)
                _accumulate(sweep, sums, place, terms(at), span)
        for table, first, *others in zip(tables, *sums, strict=True):
            vector = sum((other.value for other in others), first.value)
            table.add(slot, to_wide(sweep, vector.to(self._dtype)))

    def _spans(self) -> Iterator[tuple[int, Span]]:
        """Each comes with the first of the vectors that it is added to."""
        sweep, code, width = self._sweep, self._sweep.code, self._span_width
        for streaming in code.branch(sweep.streaming) if self._may_stream else [False]:
            first = Span(self._start, width)
            for index in code.range(self._start, self._end, self._step):
                for offset in range(0, self._step, width):
                    span = Span(index + offset, width, None, sweep.paired, first, streaming)
                    yield offset // sweep.width, span
        for span, exists in self._wholes:
            with code.when(exists):
                yield 0, span
        with code.when(self._left > 0):
            yield self._vectors - 1, self._partial


def _pieces(whole: Range, size: Value) -> Iterator[Range]:
    for first in size.code.range(*whole, size, full=True):
        yield first, size.code.min(first + size, whole[1])


def _accumulate(
    sweep: Sweep, sums: list[list[Variable]], place: int, terms: Sequence[Factors], span: Span
) -> None:
    """A span of several logical vectors is added as those would be, one after the other."""
    if span.width == sweep.width:
        sweep.accumulate(sums[place], terms, span)
        return
    for index, start in enumerate(range(0, span.width, sweep.width)):
        lanes = range(start, start + sweep.width)
        parts = [tuple(factor.pick(lanes) for factor in term) for term in terms]
        sweep.accumulate(sums[index % len(sums)], parts, None)


def _add_across(vectors: Memory) -> Value:
    """The sum of the lanes of each of four `WIDE` vectors, as one vector."""
    code = vectors.address.code
    a, b, c, d = (vectors.load(Span(code.like(i, INDEX), 4)) for i in range(0, 16, 4))
    ab, cd = (u.pick([0, 4, 2, 6], v) + u.pick([1, 5, 3, 7], v) for u, v in ((a, b), (c, d)))
    return ab.pick([0, 1, 4, 5], cd) + ab.pick([2, 3, 6, 7], cd)


def _prefetch(sweep: Sweep, at: Position, place: int) -> None:
    for name in sweep.prefetched("reduce"):
        # In a half type, the second vector lies in the cache line of the first.
        if place == 0 or sweep.frame.operands[name].dtype not in HALVES:
            at.memory(name, sweep.geometry.reduce_ahead[name]).prefetch(at.span)
