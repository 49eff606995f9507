"""The column sweep: the innermost loop is kept, so each lane of a vector sums for itself.

A tile's lanes are (repeat, statistic, fold): a short line is widened by taking `repeat` of them as
one, and `fold` neighbours share a statistic. The `rest` of the lines, too few to be widened, are a
last chunk with fewer lanes. Chunks are walked in cache-sized blocks of lines.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..jit.spans import Span, register_slot, spans
from ..jit.trace import INDEX, Type, Value
from ..jit.vector import Memory, halve
from ..tiling.columns import COLUMN_SEGMENT
from ..tiling.common import TALLY_ROWS
from . import moments
from .frame import Frame
from .places import Block, Chunk, Entry, Line, Position, Total
from .stages import Stages
from .sweep import Combine, Scale, Source, Sweep, Terms, Write, add
from .tiles import Tile


class Columns(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        self._stages = Stages(self)
        self._lanes: Value | None = None

    @property
    def lanes(self) -> Value:
        return self._lanes_of("repeat") if self._lanes is None else self._lanes

    def chunk(self, index: Value) -> Chunk:
        """The one that would start past the last whole line is the rest: one line, just there."""
        chunk, end = super().chunk(index), self.frame["run.size"]
        start, stop = chunk.run
        return chunk._replace(run=(self.code.min(start, end), stop + (start >= end).to("i64")))

    @contextmanager
    def within(self, chunk: Chunk) -> Iterator[None]:
        is_rest = chunk.run[1] > self.frame["run.size"]
        self._lanes = self.code.where(is_rest, self._lanes_of("rest"), self.lanes)
        yield
        self._lanes = None

    def count(self, chunk: Chunk) -> Value:
        return chunk.runs

    def locate(self, name: str, line: Line) -> Memory:
        if name in self._stages:
            return self._stages.line(name, line.run)
        return self.base(name).plus(line.run * self.stride(name, "run"))

    def stride(self, name: str, loop: str) -> Value:
        staged = name in self._stages and loop == "run"
        return self._stages.stride if staged else super().stride(name, loop)

    def lookup(self, name: str, at: Position) -> Value:
        return at.span.scope.once(name, lambda: self.table(name).load(at.span))

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.lanes, self.width, full=True):
            span = Span(
                start, self.width, self.code.min(self.lanes - start, self.width), self.paired
            )
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str], once: bool = False) -> Iterator[Entry]:
        code, zero = self.code, self.code.constant(INDEX, 0)
        # The lanes are usually neighbours in the operands too, and then move as vectors.
        folded, direct = self.frame["fold"], self.frame["repeat"].equals(1)
        for name in names:
            direct &= self.statistics.equals(1) | self.stride(name, "tile").equals(folded)
            direct &= folded.equals(1) | self.stride(name, "inner").equals(1)
        for taken in code.branch(direct):
            if taken:
                for span in self._spans():
                    yield Entry(self, span, span, dict.fromkeys(names, zero))
                continue
            for statistic in code.range(0, self.statistics, full=True):
                first = Span(register_slot(statistic * folded, self.width, self.paired))
                for _, fold, slot in [(zero, zero, first)] if once else self._slots(statistic):
                    offsets = {
                        name: statistic * self.stride(name, "tile")
                        + fold * self.stride(name, "inner")
                        for name in names
                    }
                    yield Entry(self, slot, Span(zero), offsets)

    def moments(self, source: Source) -> None:
        center = self.formula.center
        for chunk in self.reducing():
            for block in self._blocks(chunk, "reduce"):
                count = block[1] - block[0]
                if center:
                    self._sample(source, block)
                self._add_block(
                    lambda at: moments.deviations(at, source(at), at["pivot"] if center else None),
                    moments.terms(self),
                    block,
                )
                weight = count.to("float64") / (block[1] - chunk.run[0]).to("float64")
                for entry in self.entries():
                    found = self._settle(source, block, entry)
                    self._deposit(chunk, block, entry, found, moments.merge, weight)

    def sums(self, terms: Terms, names: Sequence[str], scale: Scale) -> None:
        for chunk in self.reducing():
            for block in self._blocks(chunk, "reduce"):
                self._add_block(terms, len(names), block)
                for entry in self.entries():
                    sums = [entry[Total(str(which))] for which in range(len(names))]
                    self._deposit(chunk, block, entry, sums, add, sums[0])

    def finish_sums(self, names: Sequence[str], scale: Scale) -> None:
        totals = [Total(name) for name in names]
        self.merge(totals, add)
        if not self.key.crosswise:
            if gradients := self.key.parameter_gradients:
                with self.publishing():
                    for entry in self.placed_entries(gradients):
                        for name in gradients:
                            slot = self.in_copy(name, entry.memory(name))
                            slot.add(entry.span, entry[Total(name)])
            for entry in self.entries():
                if (factor := scale(entry)) is not None:
                    for total in totals:
                        entry[total] *= factor.to("float64")
        self.fold(totals, add)

    def fold(self, names: Sequence[Total], combine: Combine) -> None:
        code, tables = self.code, [self.table(name) for name in names]
        with code.when(self.lanes > self.statistics):
            # A fold of whole vectors is merged lane by lane first, and then across.
            for whole in code.branch((self.frame["fold"] % self.width).equals(0)):
                width = self.width if whole else 0
                for statistic in code.range(0, self.statistics, full=True):
                    merged = self._zeros(Type("float64", width), len(names))
                    seen = code.variable(0, Type("float64"))
                    for start, _, slot in self._slots(statistic, width):
                        longer = (start < self._lanes_of("rest")).to("i64")
                        count = (self.frame["run.size"] + longer).to("float64")
                        seen.value += count
                        new = [table.load(slot) for table in tables]
                        values = combine([each.value for each in merged], new, count / seen.value)
                        for each, value in zip(merged, values, strict=True):
                            each.value = value
                    values = _across([each.value for each in merged], combine)
                    for *_, slot in self._slots(statistic, width):
                        for table, value in zip(tables, values, strict=True):
                            table.store(slot, value)

    def apply(self, write: Write) -> None:
        # Line by line: holding a span's tables in registers for several lines measured slower.
        gradients = self.key.parameter_gradients if self.key.crosswise else ()
        for chunk in self.chunks(backwards=True):
            for block in self._blocks(chunk, "apply"):
                for line in self._lines(chunk, block):
                    sums = self._zeros(self.vector, len(gradients))
                    for span in self._spans(self.streaming):
                        at = Position(line, span)
                        self.prefetch(at, "apply")
                        self.accumulate(sums, write(at), span)
                    for name, total in zip(gradients, sums, strict=True):
                        slot = self.in_copy(name, line.memory(name), chunk.copy)
                        slot.increase(halve(total.value, 0))
                self._stages.leave(self.lanes)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        self.table(name).add(at.span, value)

    def _lines(self, chunk: Chunk, block: Block) -> Iterator[Line]:
        """Loop over a block. The tables of summed operands go to their slots every few lines."""
        code, summed = self.code, self.key.summed
        if not summed:
            yield from Line(self, block[0]).onward(block[1] - block[0], 1)
            return
        for first in code.range(*block, TALLY_ROWS, full=True):
            for entry in self.entries():
                for name in summed:
                    entry[name] = code.constant(self.vector, 0)
            yield from Line(self, first).onward(code.min(block[1] - first, TALLY_ROWS), 1)
            for span in self._spans():
                for name in summed:
                    slot = self.in_copy(name, self.base(name), chunk.number)
                    slot.add(span, self.table(name).load(span))

    def _lanes_of(self, lines: str) -> Value:
        frame = self.frame
        return self.scope.once(lines, lambda: frame[lines] * self.statistics * frame["fold"])

    def _sample(self, source: Source, block: Block) -> None:
        code, count = self.code, block[1] - block[0]
        step = code.max(moments.sample_step(count), 1)
        for span in self._spans():

            def sample(index: Value, span: Span = span) -> Position:
                return Position(Line(self, block[0] + index * step), span)

            pivot = moments.sampled_pivot(source, sample, code.min(count, moments.SAMPLES))
            self.table("pivot").store(span, pivot)

    def _add_block(self, terms: Terms, count: int, block: Block) -> None:
        """Fill the tables total0, total1... through three levels: registers, sum0, and float64."""
        code, names = self.code, [(f"sum{which}", Total(str(which))) for which in range(count)]
        # A few lines far apart are as many streams to the prefetcher, and read 1.5x faster than
        # neighbours. An odd spacing keeps them out of one cache set.
        group = self.frame["group"]
        spacing = (block[1] - block[0] + group - 1) // group | 1
        starts = block[0], code.min(block[0] + spacing, block[1])
        for first in code.range(*starts, COLUMN_SEGMENT, full=True):
            for entry in self.entries():
                for name, _ in names:
                    entry[name] = code.constant(self.vector, 0)
            for start in code.range(first, code.min(first + COLUMN_SEGMENT, starts[1]), full=True):
                top, lines = Line(self, start), (block[1] - start + spacing - 1) // spacing
                for span in self._spans(self.streaming):
                    sums = self.accumulators(count, self.compute)
                    for line in top.onward(lines, spacing):
                        at = Position(line, span)
                        self.prefetch(at, "reduce")
                        self.accumulate(sums, terms(at), None)
                    for (name, _), each in zip(names, sums, strict=True):
                        self.table(name).add(span, each.value)
            for entry in self.entries():
                for name, total in names:
                    earlier = code.where(first > block[0], entry[total], 0)
                    entry[total] = earlier + entry[name].to("float64")

    def _settle(self, source: Source, block: Block, entry: Entry) -> list[Value]:
        """A block's mean and variance. Lanes whose sums are not good are redone in float64."""
        code, center, span = self.code, self.formula.center, entry.span
        count = block[1] - block[0]
        sums = [entry[Total(str(which))] for which in range(moments.terms(self))]
        found = moments.settle(sums, entry["pivot"] if center else None, count, self.compute)
        values = [code.variable(value) for value in found.values]
        with code.when((~found.good & span.mask()).any()):
            at = Position(Line(self, block[0]), span)
            first = at.masked(source(at))
            pivot = moments.better_pivot(found.mean, first).to("float64") if center else None
            wide = self._zeros(Type("float64", self.width), 1 + center)
            for run in code.range(*block, full=True):
                at = Position(Line(self, run), span)
                terms = moments.deviations(at, source(at).to("float64"), pivot)
                self.accumulate(wide, terms[: len(wide)], None)
            totals = [*(each.value for each in wide), *sums[len(wide) :]]  # Any count was right.
            again = moments.settle(totals, pivot, count, "float64")
            for each, value in zip(values, again.values, strict=True):
                each.value = code.where(found.good, each.value, value)
        return [each.value for each in values]

    def _deposit(
        self,
        chunk: Chunk,
        block: Block,
        entry: Entry,
        values: Sequence[Value],
        combine: Combine,
        weight: Value,
    ) -> None:
        """Merge a block's result into its chunk's partial."""
        partials = [self.partial(chunk.number, which) for which in range(len(values))]
        for first in self.code.branch(block[0].equals(chunk.run[0])):
            old = [] if first else [partial.load(entry.slot) for partial in partials]
            new = values if first else combine(old, values, weight)
            for partial, value in zip(partials, new, strict=True):
                partial.store(entry.slot, value)

    def _blocks(self, chunk: Chunk, phase: str) -> Iterator[Block]:
        code, lines = self.code, self.frame["block"]
        for first in code.range(*chunk.run, lines, full=True):
            block = first, code.min(first + lines, chunk.run[1])
            self._stages.enter(block, self.lanes, phase)
            yield block

    def _slots(self, statistic: Value, width: int = 0) -> Iterator[tuple[Value, Value, Span]]:
        """Loop over the entries of one statistic, with their fold's start and index in it."""
        code, folded = self.code, self.frame["fold"]
        for start in code.range(
            statistic * folded, self.lanes, self.statistics * folded, full=True
        ):
            for fold in code.range(0, folded, width or 1, full=True):
                yield start, fold, Span(register_slot(start + fold, self.width, self.paired), width)

    def _spans(self, streaming: Value | None = None) -> Iterator[Span]:
        return (
            span
            for _, span in spans(self.code, 0, self.lanes, self.width, self.paired, 1, streaming)
        )


def _across(values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """Combine the lanes of vectors, which weigh the same, into scalars."""
    half = values[0].type.lanes // 2
    if not half:
        return [value.lane(0) if value.type.lanes else value for value in values]
    low, high = ([value.pick(range(at, at + half)) for value in values] for at in (0, half))
    return _across(combine(low, high, values[0].code.constant(Type("float64"), 0.5)), combine)
