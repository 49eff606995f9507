"""The order in which a row sweep adds values up. It is the same for every instruction set.

A statistic's lines are taken in *groups*: a long line alone, or several short ones. A group is cut
into *segments* of a few hundred values. A segment is summed in the compute dtype, in one or two
logical vectors, which are then folded into four lanes of float64.
"""

from collections.abc import Iterator

from ...._plan.dtypes import HALVES
from ..jit.spans import Span
from ..jit.trace import INDEX, Type, Value, Variable
from ..jit.vector import Memory, halve
from ..tiling.rows import ROW_SEGMENT
from .places import Chunk, Line, Position
from .sweep import Sweep, Terms

WIDE = Type("float64", 4)

Runs = tuple[Value, Value]  # The range of a group's lines.


def groups(sweep: Sweep, chunk: Chunk) -> Iterator[Runs]:
    code, size = sweep.code, sweep.frame["group"]
    for first in code.range(*chunk.run, size, full=True):
        yield first, code.min(first + size, chunk.run[1])


def add_group(
    sweep: Sweep,
    totals: list[Variable],
    terms: Terms,
    chunk: Chunk,
    statistic: Value,
    runs: Runs,
    dtype: str,
    is_retry: bool = False,
) -> None:
    """Add the `terms` of a group, summed in `dtype`, to the `WIDE` totals.

    A retry finds its values in the cache, and is rare, so its code is kept short.
    """
    code = sweep.code
    # Two vectors hide the latency of an addition. An activation's derivative hides it too, and
    # needs the registers.
    has_derivative = sweep.formula.activation and sweep.formula.step == "backward"
    vectors = 1 if has_derivative or dtype != sweep.compute else 2
    for start in code.range(*chunk.inner, ROW_SEGMENT, full=True):
        stop = code.min(start + ROW_SEGMENT, chunk.inner[1])
        sums = [sweep.accumulators(len(totals), dtype) for _ in range(vectors)]
        for line in Line(sweep, runs[0], statistic).onward(runs[1] - runs[0], 1):
            for place, span in _spans(sweep, start, stop, vectors, is_retry):
                at = Position(line, span)
                if span.streaming:
                    _prefetch(sweep, at, place)
                found = terms(at)
                if span.width == sweep.width:
                    sweep.accumulate(sums[place], found, span)
                    continue
                for half in range(2):
                    halves = [tuple(factor.halves()[half] for factor in term) for term in found]
                    sweep.accumulate(sums[half % vectors], halves, None)
        for total, first, *others in zip(totals, *sums, strict=True):
            value = sum((other.value for other in others), first.value)
            total.value += fold(sweep, value.to(dtype))


def fold(sweep: Sweep, vector: Value) -> Value:
    """From a logical vector in register order to `WIDE`.

    The lanes of bfloat16 are added in the order of a paired span, whether or not they were paired.
    """
    if sweep.may_pair and not sweep.paired:
        vector = Span(sweep.statistics, sweep.width, paired=True).to_register_order(vector)
    return halve(vector, WIDE.lanes).to(WIDE.element)


def add_across(vectors: Memory) -> Value:
    """The sum of the lanes of each of four `WIDE` vectors, as one vector."""
    code = vectors.address.code
    a, b, c, d = (vectors.load(Span(code.like(i, INDEX), 4)) for i in range(0, 16, 4))
    ab, cd = (u.pick([0, 4, 2, 6], v) + u.pick([1, 5, 3, 7], v) for u, v in ((a, b), (c, d)))
    return ab.pick([0, 1, 4, 5], cd) + ab.pick([2, 3, 6, 7], cd)


def _spans(
    sweep: Sweep, start: Value, stop: Value, vectors: int, is_retry: bool
) -> Iterator[tuple[int, Span]]:
    """Cover a segment of a line. Each span comes with the first of the `vectors` that it adds to.

    After the loop, a whole logical vector goes to the first of them and a partial one to the last.
    """
    code, width, paired = sweep.code, sweep.width, sweep.paired
    span_width = width if is_retry else sweep.span_width
    step = max(span_width, vectors * width)
    end = start + ((stop - start) & -step)
    for streaming in [False] if is_retry else code.branch(sweep.streaming):
        first = Span(start, span_width)
        for index in code.range(start, end, step):
            for offset in range(0, step, span_width):
                yield (
                    offset // width,
                    Span(index + offset, span_width, None, paired, first, streaming),
                )
    if step > width:
        with code.when(stop - end >= width):
            yield 0, Span(end, width, None, paired)
    left = (stop - start) & (width - 1)
    with code.when(left > 0):
        yield vectors - 1, Span(stop - left, width, left, paired)


def _prefetch(sweep: Sweep, at: Position, place: int) -> None:
    for name in sweep.prefetched("reduce"):
        # In a half type, the second vector lies in the cache line of the first.
        if place == 0 or sweep.frame.operands[name].dtype not in HALVES:
            at.memory(name, sweep.frame[f"{name}.ahead.reduce"]).prefetch(at.span)
