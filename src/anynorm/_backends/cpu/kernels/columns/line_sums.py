"""Sums across each line of a column sweep: the gradients of parameters that vary by line."""

from collections.abc import Sequence

from ...jit.spans import Span
from ...jit.trace import Value
from ...jit.vector import Memory
from ...tiling.columns import GROUP_LINES
from ..places import Chunk, Position
from ..sweep import Factors, Sweep, add_term
from .line_groups import LineGroup

_AT_ONCE = 4  # Vectors that are summed across together, in half the shuffles of one by one.


class LineSums:
    """For each of the gradients `names`, a vector of sums for each line of a group."""

    def __init__(self, sweep: Sweep, group: LineGroup, names: Sequence[str]) -> None:
        self._sweep, self._group = sweep, group
        self._tables = {
            name: sweep.frame.table(f"line.{name}", sweep.compute, kind="line") for name in names
        }
        for table in self._tables.values():
            for line in sweep.code.range(0, GROUP_LINES, full=True):
                table.store(self._vector(line), sweep.code.constant(sweep.vector, 0))

    def add(self, at: Position, terms: Sequence[Factors]) -> None:
        """One vector at a time, so that the order does not depend on the width of the span."""
        span, width = at.span, self._sweep.width
        for table, factors in zip(self._tables.values(), terms, strict=True):
            slot = self._vector(at.line.run - self._group.top.run)
            total = table.load(slot)
            ordered = [span.to_memory_order(span.select(factor, 0)) for factor in factors]
            for start in range(0, span.width, width):
                lanes = range(start, start + width)
                total = add_term(total, tuple(factor.pick(lanes) for factor in ordered))
            table.store(slot, total)

    def flush(self, chunk: Chunk) -> None:
        """Add each line's sum to the chunk's partial sums."""
        sweep, group, code = self._sweep, self._group, self._sweep.code
        for name, table in self._tables.items():
            partial_sums = sweep.in_copy(name, group.top.memory(name), chunk.copy)
            stride = sweep.stride(name, "run")
            for first in code.range(0, group.count, _AT_ONCE, full=True):
                sums = self._across(table, first)
                count = code.min(group.count - first, _AT_ONCE)
                for as_vector in code.branch(stride.equals(1) & count.equals(_AT_ONCE)):
                    if as_vector:
                        partial_sums.add(Span(first, _AT_ONCE), sums)
                        continue
                    for index in code.range(0, count, full=True):
                        partial_sums.plus((first + index) * stride).increase(sums.lane(index))

    def _vector(self, line: Value) -> Span:
        return Span(line * self._sweep.width, self._sweep.width)

    def _across(self, table: Memory, first: Value) -> Value:
        """The sums of a few lines from `first` on, as one vector."""
        vectors = [table.load(self._vector(first + index)) for index in range(_AT_ONCE)]
        # Each round adds the upper half of every line's lanes to the lower, and pairs vectors off.
        lanes = self._sweep.width
        while lanes > 1:
            if len(vectors) > 1:
                vectors = [a.join(b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
            lower = [i for i in range(vectors[0].type.lanes) if i % lanes < lanes // 2]
            lanes //= 2
            vectors = [v.pick(lower) + v.pick([i + lanes for i in lower]) for v in vectors]
        return vectors[0]
