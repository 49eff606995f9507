"""The column sweep: the innermost loop is kept, so each lane of a vector sums for itself.

A *line* is one step of the run, such as one pixel's channels. Short lines are joined, `repeat` at a
time. The `rest`, too few to be joined, make a last chunk of one line with fewer lanes. A chunk is
walked in *blocks* of lines, which share a pivot and fit the cache. A block is walked in *groups* of
lines, whose sums stay in registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ....._plan.operands import PER_STATISTIC
from ...jit.spans import Span
from ...jit.trace import INDEX, Scope, Type, Value
from ...jit.vector import Memory
from ...tiling.common import TALLY_ROWS
from ...tiling.costs import stashes_columns
from ..frame import Frame
from ..places import Block, Chunk, Entry, Line, Position, Total
from ..stash import STASH
from ..sweep import Source, Sweep, Terms, WeightAt, Write, add
from ..tiles import Tile
from . import folding, tables
from .line_groups import line_groups, line_spans
from .line_sums import LineSums
from .stages import Stages
from .sums import add_block, add_moments
from .tables import lanes_of


class Columns(Sweep):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        super().__init__(frame, tile)
        self._stages = Stages(self)
        self._chunk_lanes: Value | None = None
        self._before_apply: Scope | None = None

    @property
    def lanes(self) -> Value:
        """The lanes of the tile's lines or, inside a loop over chunks, of that chunk's."""
        return lanes_of(self) if self._chunk_lanes is None else self._chunk_lanes

    def chunk(self, index: Value) -> Chunk:
        """A chunk that would start at or after the end of the run is the one line of the rest."""
        chunk, end = super().chunk(index), self.geometry.loop("run").size
        start, stop = chunk.run
        return chunk._replace(run=(self.code.min(start, end), stop + (start >= end).to("i64")))

    @contextmanager
    def within(self, chunk: Chunk) -> Iterator[None]:
        is_rest = chunk.run[1] > self.geometry.loop("run").size
        self._chunk_lanes = self.code.where(is_rest, lanes_of(self, rest=True), self.lanes)
        yield
        self._chunk_lanes = None

    def count(self, chunk: Chunk) -> Value:
        return chunk.runs

    def fits_stash(self) -> Value | None:
        if not stashes_columns(self.key):
            return None
        return (self.geometry.stash_values > 0) & ~self.split

    def locate(self, name: str, line: Line) -> Memory:
        if name in self._stages:
            return self._stages.line(name, line.run)
        return self.base(name).plus(line.run * self.stride(name, "run"))

    def stride(self, name: str, loop: str) -> Value:
        if name in self._stages and loop == "run":
            return self._stages.stride
        is_unused = name == STASH and loop != "run"
        return self.code.constant(INDEX, 0) if is_unused else super().stride(name, loop)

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

    def statistic_entries(self) -> Iterator[Entry]:
        return tables.statistic_entries(self)

    def placed_entries(self, names: Sequence[str]) -> Iterator[Entry]:
        if all(name in PER_STATISTIC for name in names):
            return tables.placed_statistics(self, names)
        return tables.placed_lanes(self, names)

    def moments(self, source: Source) -> None:
        for chunk in self.reducing():
            for block in self._blocks(chunk, "reduce"):
                add_moments(self, self.lanes, block, source, chunk)

    def sums(self, terms: Terms, names: Sequence[str], weight_at: WeightAt) -> None:
        for chunk in self.reducing():
            partials = [self.partial(chunk.number, which) for which in range(len(names))]
            for block in self._blocks(chunk, "reduce"):
                add_block(self, self.lanes, block, terms, partials, chunk.run[0])

    def finish_sums(self, names: Sequence[str], weight_at: WeightAt) -> None:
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
                if (factor := weight_at(entry)) is not None:
                    for total in totals:
                        entry[total] *= factor.to("float64")
        folding.fold_sums(self, totals)

    def fold(self, names: Sequence[Total]) -> None:
        folding.fold_moments(self, names)

    def apply(self, write: Write) -> None:
        self._before_apply = Scope(self.code)
        for chunk in self.chunks(backwards=True):
            for block in self._blocks(chunk, "apply"):
                for part in self._stages.parts(block, self.lanes):
                    if self.key.crosswise:
                        self._apply_by_groups(chunk, part, write)
                    else:
                        self._apply_by_lines(chunk, part, write)

    def add_up(self, name: str, at: Position, value: Value) -> None:
        self.table(name).add(at.span, value)

    def _apply_by_lines(self, chunk: Chunk, block: Block, write: Write) -> None:
        """For lines that follow each other in memory. Walking down groups of them would gain
        nothing in the cache, and beyond it lose up to half, because stores come out of order."""
        code, doubled = self.code, self.doubles_spans("apply")
        step = TALLY_ROWS if self.key.summed else block[1] - block[0]
        for first in code.range(*block, step, full=True):
            with self._summing_broadcasts(chunk):
                for line in Line(self, first).onward(code.min(block[1] - first, step), 1):
                    for span in line_spans(self, self.lanes, self.streaming, doubled=doubled):
                        at = Position(line, span)
                        self._prefetch(at)
                        write(at)

    def _apply_by_groups(self, chunk: Chunk, block: Block, write: Write) -> None:
        """For parameters that vary from line to line. Such lines are short, or far apart."""
        for group in line_groups(self, self.lanes, block):
            line_sums = LineSums(self, group, self.key.parameter_gradients)
            with self._summing_broadcasts(chunk):
                for span in group.spans():
                    for at in group.positions(span, "apply"):
                        line_sums.add(at, write(at))
            line_sums.flush(chunk)

    def _prefetch(self, at: Position) -> None:
        """A whole span knows whether it is streaming, but a partial one must test that."""
        is_whole = at.span.count is None
        if is_whole and not at.span.streaming:
            return
        with nullcontext() if is_whole else self.code.when(self.streaming):
            self.prefetch_for_apply(at)

    @contextmanager
    def _summing_broadcasts(self, chunk: Chunk) -> Iterator[None]:
        """Pass what `add_up` sums meanwhile on to the chunk's float64 partial sums."""
        for name in self.key.summed:
            for span in line_spans(self, self.lanes):
                self.table(name).store(span, self.code.constant(Type(self.compute), 0))
        yield
        for name in self.key.summed:
            partial_sum = self.in_copy(name, self.base(name), chunk.number)
            for span in line_spans(self, self.lanes):
                partial_sum.add(span, self.table(name).load(span))

    def _put_in_register_order(self, table: Memory) -> None:
        for start in self.code.range(0, lanes_of(self), self.width, full=True):
            span = Span(start, self.width, paired=True)
            table.store(span, span.to_register_order(table.load(span)))

    def _blocks(self, chunk: Chunk, phase: str) -> Iterator[Block]:
        code, lines = self.code, self.geometry.block_lines
        for first in code.range(*chunk.run, lines, full=True):
            block = first, code.min(first + lines, chunk.run[1])
            self._stages.enter(block, self.lanes, phase)
            yield block
