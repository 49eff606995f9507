"""The gradients of parameters that vary along a row, as those of layer and RMS norm do.

Such a gradient is a sum over rows. It is taken in three stages: a thread's *tallies* add up a few
dozen rows, its task's copy of the partial sums adds up the tallies, and a last step adds up the
copies in float64. A tally is as long as a chunk, and is kept in register order.
"""

from collections.abc import Sequence
from functools import partial

from ...jit.spans import Span, spans
from ...jit.trace import INDEX, Type, Value, Variable
from ...jit.vector import Memory
from ..places import Chunk, Line, Position
from ..sweep import Factors, Sweep, add_term


class Tallies:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.names = sweep.key.parameter_gradients if sweep.key.crosswise else ()
        self._rows = sweep.tile.before.once("tallies", self._start)  # Since the last flush.

    def add(self, chunk: Chunk, at: Position, terms: Sequence[Factors]) -> None:
        """Add a position's term to each gradient."""
        line, span = at.line, at.span
        for name, term in zip(self.names, terms, strict=True):
            tally = line.scope.once(("tally", name), partial(self._line, name, chunk, line.run))
            old = tally.load(span)
            tally.store(span, span.select(add_term(old, term), old))

    def end_chunk(self, chunk: Chunk) -> None:
        """Flush if the tallies are full, or if the next chunk may belong to other parameters."""
        if not self.names:
            return
        sweep = self._sweep
        self._rows.value += sweep.statistics
        with sweep.code.when(sweep.tile.is_last | (self._rows.value >= sweep.geometry.tally_rows)):
            self._flush(chunk)

    def _start(self) -> Variable:
        sweep, code = self._sweep, self._sweep.code
        for name in self.names:
            for start in code.range(0, sweep.geometry.tally_values, sweep.width, full=True):
                self._table(name).store(Span(start, sweep.width), code.constant(sweep.vector, 0))
        return code.variable(0, INDEX)

    def _flush(self, chunk: Chunk) -> None:
        sweep, code = self._sweep, self._sweep.code
        self._rows.value = 0
        for run in code.range(*chunk.run, full=True):
            line = Line(sweep, run, code.constant(INDEX, 0))
            for name in self.names:
                tally = self._line(name, chunk, run)
                partial_sums = sweep.in_copy(name, line.memory(name), chunk.copy)
                for span in spans(code, *chunk.inner, sweep.span_width, sweep.paired):
                    partial_sums.add(span, tally.load(span))
                    tally.store(span, code.constant(Type(sweep.compute), 0))

    def _line(self, name: str, chunk: Chunk, run: Value) -> Memory:
        """Where one of the chunk's lines would start in the tally, if it had its whole length."""
        offset = (run - chunk.run[0]) * self._sweep.geometry.tally_stride - chunk.inner[0]
        return self._table(name).plus(offset)

    def _table(self, name: str) -> Memory:
        return self._sweep.frame.table(f"tally.{name}", self._sweep.compute, kind="tally")
