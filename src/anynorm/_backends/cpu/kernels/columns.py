"""The column sweep: the innermost loop is kept, so each lane of a vector sums for itself.

A line is one step of the run, such as one pixel's channels. The tables have an entry for each lane
of a tile's line, in the order of memory. Those lanes are (repeat, statistic, fold): short lines are
joined `repeat` at a time, and `fold` neighbours share a statistic. The `rest` of the lines, too few
to be joined, make a last chunk of one line with fewer lanes.

A chunk is walked in blocks of lines, which share a pivot and fit the cache. A block is walked in
groups of lines, whose sums stay in registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...._plan.operands import PER_STATISTIC
from ..jit.spans import Span, spans
from ..jit.trace import INDEX, Scope, Type, Value, Variable
from ..jit.vector import Memory, halve
from ..tiling.columns import GROUP_LINES
from ..tiling.common import TALLY_ROWS
from . import folding, moments
from .frame import Frame
from .places import Block, Chunk, Entry, Line, Position, Total
from .stages import Stages
from .sweep import Factors, Scale, Source, Sweep, Terms, Write, add, add_term
from .tiles import Tile


class Columns(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        self._stages = Stages(self)
        self._chunk_lanes: Value | None = None
        self._before_apply: Scope | None = None

    @property
    def lanes(self) -> Value:
        """The lanes of the tile's lines or, inside a loop over chunks, of that chunk's."""
        return self._lanes_of("repeat") if self._chunk_lanes is None else self._chunk_lanes

    @property
    def rest_lanes(self) -> Value:
        return self._lanes_of("rest")

    def chunk(self, index: Value) -> Chunk:
        """A chunk that would start at or after the end of the run is the one line of the rest."""
        chunk, end = super().chunk(index), self.frame["run.size"]
        start, stop = chunk.run
        return chunk._replace(run=(self.code.min(start, end), stop + (start >= end).to("i64")))

    @contextmanager
    def within(self, chunk: Chunk) -> Iterator[None]:
        is_rest = chunk.run[1] > self.frame["run.size"]
        self._chunk_lanes = self.code.where(is_rest, self.rest_lanes, self.lanes)
        yield
        self._chunk_lanes = None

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
        """A reduction reorders what it looks up, once for a group of lines. `apply` would do so on
        every line, so its tables are reordered before it starts."""
        span, table = at.span, self.table(name)
        if self._before_apply is None:
            return span.scope.once(name, lambda: span.to_register_order(table.load(span)))
        if self.paired:
            self._before_apply.once(name, lambda: self._put_in_register_order(table))
        return span.scope.once(name, lambda: table.load(span))

    def entries(self) -> Iterator[Entry]:
        for start in self.code.range(0, self.lanes, self.width, full=True):
            span = Span(start, self.width, self.code.min(self.lanes - start, self.width))
            yield Entry(self, span, span)

    def placed_entries(self, names: Sequence[str], once: bool = False) -> Iterator[Entry]:
        code, zero = self.code, self.code.constant(INDEX, 0)
        # The lanes are usually neighbours in the operands too, and then move as vectors.
        fold, as_vectors = self.frame["fold"], self.frame["repeat"].equals(1)
        for name in names:
            as_vectors &= self.statistics.equals(1) | self.stride(name, "tile").equals(fold)
            as_vectors &= fold.equals(1) | self.stride(name, "inner").equals(1)
        for taken in code.branch(as_vectors):
            if taken:
                for span in spans(code, 0, self.lanes, self.width, paired=False):
                    yield Entry(self, span, span, dict.fromkeys(names, zero))
            elif once:
                for statistic in code.range(0, self.statistics, full=True):
                    yield self._placed(names, Span(statistic * fold), statistic, zero)
            elif all(name in PER_STATISTIC for name in names):
                for statistic, slot in folding.covering_spans(self):
                    yield self._placed(names, slot, statistic, zero)
            else:
                for line in code.range(0, self.lanes, self.statistics * fold, full=True):
                    for statistic in code.range(0, self.statistics, full=True):
                        for index in code.range(0, fold, full=True):
                            slot = Span(line + statistic * fold + index)
                            yield self._placed(names, slot, statistic, index)

    def moments(self, source: Source) -> None:
        center = self.formula.center
        for chunk in self.reducing():
            for block in self._blocks(chunk, "reduce"):
                count = block[1] - block[0]
                if center:
                    self._sample(source, block)
                self._add_block(
                    lambda at: moments.deviations(at, source(at), at["pivot"] if center else None),
                    [self.table(Total(str(which))) for which in range(moments.terms(self))],
                    block,
                    starts=block[0],
                )
                weight = count.to("float64") / (block[1] - chunk.run[0]).to("float64")
                for entry in self.entries():
                    self._deposit(chunk, block, entry, self._settle(source, block, entry), weight)

    def sums(self, terms: Terms, names: Sequence[str], scale: Scale) -> None:
        for chunk in self.reducing():
            partials = [self.partial(chunk.number, which) for which in range(len(names))]
            for block in self._blocks(chunk, "reduce"):
                self._add_block(terms, partials, block, starts=chunk.run[0])

    def finish_sums(self, names: Sequence[str], scale: Scale) -> None:
        totals = [Total(name) for name in names]
        self.merge(totals, add)
        if not self.key.crosswise:
            if gradients := self.key.parameter_gradients:
                with self.publishing():
                    for entry in self.placed_entries(gradients):
                        for name in gradients:
                            partial_sum = self.in_copy(name, entry.memory(name))
                            partial_sum.add(entry.span, entry[Total(name)])
            for entry in self.entries():
                if (factor := scale(entry)) is not None:
                    for total in totals:
                        entry[total] *= factor.to("float64")
        folding.fold_sums(self, totals)

    def fold(self, names: Sequence[Total]) -> None:
        folding.fold_moments(self, names)

    def apply(self, write: Write) -> None:
        """Line by line. Keeping a span's tables in registers for several lines gains nothing in the
        cache, and loses up to half beyond it, where stores must come in the order of memory."""
        # A crosswise parameter has one value for each line, so its gradient sums across the line.
        gradients = self.key.parameter_gradients if self.key.crosswise else ()
        self._before_apply = Scope(self.code)
        for chunk in self.chunks(backwards=True):
            for block in self._blocks(chunk, "apply"):
                for line in self._lines(chunk, block):
                    line_sums = self._zeros(self.vector, len(gradients))
                    for span in self._spans(self.streaming):
                        at = Position(line, span)
                        self.prefetch(at, "apply")
                        self._add_across(line_sums, write(at), span)
                    for name, total in zip(gradients, line_sums, strict=True):
                        partial_sum = self.in_copy(name, line.memory(name), chunk.copy)
                        partial_sum.increase(halve(total.value, 0))
                self._stages.leave(self.lanes)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        self.table(name).add(at.span, value)

    def _lines(self, chunk: Chunk, block: Block) -> Iterator[Line]:
        """Loop over a block. What `add_up` has summed goes on to float64 every few lines."""
        code, summed = self.code, self.key.summed
        if not summed:
            yield from Line(self, block[0]).onward(block[1] - block[0], 1)
            return
        for first in code.range(*block, TALLY_ROWS, full=True):
            for span in self._spans():
                for name in summed:
                    self.table(name).store(span, code.constant(Type(self.compute), 0))
            yield from Line(self, first).onward(code.min(block[1] - first, TALLY_ROWS), 1)
            for span in self._spans():
                for name in summed:
                    partial_sum = self.in_copy(name, self.base(name), chunk.number)
                    partial_sum.add(span, self.table(name).load(span))

    def _add_across(self, sums: list[Variable], terms: Sequence[Factors], span: Span) -> None:
        """Add to a line's sums one vector at a time, whatever the width of the span."""
        for total, factors in zip(sums, terms, strict=True):
            ordered = [span.to_memory_order(span.select(factor, 0)) for factor in factors]
            for start in range(0, span.width, self.width):
                part = tuple(factor.pick(range(start, start + self.width)) for factor in ordered)
                total.value = add_term(total.value, part)

    def _put_in_register_order(self, table: Memory) -> None:
        for start in self.code.range(0, self._lanes_of("repeat"), self.span_width, full=True):
            span = Span(start, self.span_width, paired=True)
            table.store(span, span.to_register_order(table.load(span)))

    def _placed(self, names: Sequence[str], slot: Span, statistic: Value, index: Value) -> Entry:
        """The entries `slot`, with the place in each operand of element `index` of a fold."""
        offsets = {
            name: statistic * self.stride(name, "tile") + index * self.stride(name, "inner")
            for name in names
        }
        return Entry(self, slot, Span(self.code.constant(INDEX, 0)), offsets)

    def _lanes_of(self, lines: str) -> Value:
        """The lanes of as many joined lines as the word `lines` tells."""
        frame = self.frame
        return self.scope.once(lines, lambda: frame[lines] * self.statistics * frame["fold"])

    def _sample(self, source: Source, block: Block) -> None:
        """Fill the table of pivots from a few lines that are spread over the block."""
        code, count = self.code, block[1] - block[0]
        step = code.max(moments.sample_step(count), 1)
        for span in self._spans():

            def sample(index: Value, span: Span = span) -> Position:
                return Position(Line(self, block[0] + index * step), span)

            pivot = moments.sampled_pivot(source, sample, code.min(count, moments.SAMPLES))
            self.table("pivot").store(span, span.to_memory_order(pivot))

    def _add_block(
        self, terms: Terms, totals: Sequence[Memory], block: Block, starts: Value
    ) -> None:
        """Add a block's terms to the float64 `totals`, which begin anew at the line `starts`.

        Each group of lines is walked down one span at a time, so that its sums stay in registers.
        """
        code = self.code
        for first in code.range(*block, GROUP_LINES, full=True):
            top, lines = Line(self, first), code.min(block[1] - first, GROUP_LINES)
            for span in self._spans(self.streaming):
                sums = [
                    code.variable(0, Type(each.type.element, span.width))
                    for each in self.accumulators(len(totals), self.compute)
                ]
                for line in self._down(top, lines, span):
                    self.accumulate(sums, terms(Position(line, span)), None)
                for total, each in zip(totals, sums, strict=True):
                    new = span.to_memory_order(each.value).to("float64")
                    total.store(span, new + code.where(first > starts, total.load(span), 0))

    def _down(self, top: Line, lines: Value, span: Span) -> Iterator[Line]:
        """Loop over a group's lines at one span, and prefetch a later group meanwhile.

        Lines without gaps are prefetched in the order of their addresses, although they are read
        span by span. From main memory, that is up to 1.6 times as fast.
        """
        code, prefetches = self.code, []
        for name in self.prefetched("reduce") if span.streaming else ():
            stride = self.stride(name, "run")
            gapless = stride.equals(self.lanes)
            start = span.start * code.where(gapless, lines, 1)
            offset = code.variable(self.frame[f"{name}.ahead.reduce"] + start)
            prefetches.append((top.memory(name), offset, code.where(gapless, span.width, stride)))
        for line in top.onward(lines, 1):
            for memory, offset, step in prefetches:
                memory.prefetch(Span(offset.value, span.width))
                offset.value += step
            yield line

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
            wide = self._zeros(Type("float64", self.width), 2 if center else 1)
            for run in code.range(*block, full=True):
                at = Position(Line(self, run), span)
                terms = moments.deviations(at, source(at).to("float64"), pivot)
                self.accumulate(wide, terms[: len(wide)], None)
            # A mask's count was exact the first time.
            totals = [*(each.value for each in wide), *sums[len(wide) :]]
            again = moments.settle(totals, pivot, count, "float64")
            for each, value in zip(values, again.values, strict=True):
                each.value = code.where(found.good, each.value, value)
        return [each.value for each in values]

    def _deposit(
        self, chunk: Chunk, block: Block, entry: Entry, found: Sequence[Value], weight: Value
    ) -> None:
        """Merge a block's moments into its chunk's partial. The block is `weight` of both."""
        partials = [self.partial(chunk.number, which) for which in range(len(found))]
        for first in self.code.branch(block[0].equals(chunk.run[0])):
            old = [] if first else [partial.load(entry.slot) for partial in partials]
            new = found if first else moments.merge(old, found, weight)
            for partial, value in zip(partials, new, strict=True):
                partial.store(entry.slot, value)

    def _blocks(self, chunk: Chunk, phase: str) -> Iterator[Block]:
        code, lines = self.code, self.frame["block"]
        for first in code.range(*chunk.run, lines, full=True):
            block = first, code.min(first + lines, chunk.run[1])
            self._stages.enter(block, self.lanes, phase)
            yield block

    def _spans(self, streaming: Value | None = None) -> Iterator[Span]:
        return spans(self.code, 0, self.lanes, self.span_width, self.paired, streaming)
