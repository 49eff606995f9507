"""Software pipelining in a row sweep: one loop applies a tile and sums the next.

A forward that is bound by arithmetic then computes while it waits for the next tile's values. The
sums are taken in the usual order, so no result changes.
"""

from collections.abc import Callable, Iterator, Sequence

from ....._plan.dtypes import HALVES
from ...jit.spans import Span
from ...jit.trace import INDEX, Value
from ...jit.vector import Memory
from ...tiling.costs import is_costly
from ..places import Line, Position
from ..stash import STASH
from ..sweep import Factors, Sweep, Terms
from .sums import ChunkSums, WideTable


def gains_from_pipelining(sweep: Sweep) -> bool:
    """Half types and costly activations gain up to 15%. Plain float32 loses a tenth."""
    formula = sweep.formula
    if formula.step != "forward" or not sweep.frame.instruction_set.pipelines_rows:
        return False
    activations = filter(None, (formula.activation, formula.gate_activation))
    has_costly_activation = any(is_costly(each.value) for each in activations)
    return has_costly_activation or sweep.frame.operands["x"].dtype in HALVES


class Pipeline:
    def __init__(self, sweep: Sweep, tables: Sequence[WideTable], terms: Terms) -> None:
        self._sweep, self._tables, self._terms = sweep, tables, terms
        # The number of the tile whose sums the tables hold already.
        self._summed = sweep.tile.before.once("summed", lambda: sweep.code.variable(-1, INDEX))

    @property
    def needs_sums(self) -> Value:
        """Whether this tile has yet to be summed."""
        return ~self._summed.value.equals(self._sweep.tile.number)

    def apply(self, write: Callable[[Position], object], is_allowed: Value) -> Iterator[None]:
        """Apply this tile while summing the next, or else yield for the ordinary apply pass."""
        sweep, code = self._sweep, self._sweep.code

        def write_and_sum(at: Position) -> Sequence[Factors]:
            # The write comes first, since the next tile's value takes this one's place in a stash.
            write(at)
            return self._terms(self._in_next_tile(at))

        can_overlap = sweep.tile.has_successor & sweep.geometry.chunks.equals(1) & ~sweep.streaming
        # Where a statistic's lines lie far apart, summing goes against the order of memory, and
        # stores in that order cost more than the overlap saves.
        can_overlap &= sweep.geometry.scattered.equals(0)
        for overlaps in code.branch(can_overlap & is_allowed):
            if overlaps:
                only_chunk = sweep.chunk(code.constant(INDEX, 0))
                ChunkSums(sweep, only_chunk, may_stream=False).fill(self._tables, write_and_sum)
                self._summed.value = sweep.tile.number + 1
            else:
                yield

    def _in_next_tile(self, at: Position) -> Position:
        sweep, line, span = self._sweep, at.line, at.span

        def distance(name: str) -> Value:
            return sweep.geometry.statistics * sweep.stride(name, "tile")

        def locate(name: str) -> Memory:
            if name == STASH:
                return line.memory(name)
            ahead = sweep.tile.before.once(("next tile", name), lambda: distance(name))
            return line.memory(name).plus(ahead)

        def next_line() -> Line:
            ahead = Line(sweep, line.run, line.statistic)
            ahead.scope, ahead.locate = line.scope.apart(), locate
            return ahead

        if span.first is not None:  # That would hand out the addresses of this tile.
            span = Span(span.start, span.width, span.count, span.paired)
        return Position(line.scope.once("next tile", next_line), span)
