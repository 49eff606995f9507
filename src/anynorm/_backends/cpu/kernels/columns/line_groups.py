"""The innermost loops of the column sweep: across a line, and down a group of lines."""

from collections.abc import Iterator

from ...jit.spans import Span
from ...jit.trace import INDEX, Value
from ...tiling.columns import GROUP_LINES
from ..places import Block, Line, Position
from ..sweep import Sweep


def line_spans(
    sweep: Sweep,
    lanes: Value,
    streaming: Value | None = None,
    width: int | None = None,
    doubled: bool = False,
) -> Iterator[Span]:
    """Cover a line with spans of `width`, and what is left with partial ones of a single vector.

    With `streaming`, the main loop is written twice, and that value chooses between them. A
    `doubled` line begins with spans of twice the width.
    """
    code, width = sweep.code, width or sweep.span_width
    for is_streaming in [False] if streaming is None else code.branch(streaming):
        begin = code.constant(INDEX, 0)
        for each in (2 * width, width) if doubled else (width,):
            first, end = Span(begin, each), lanes & -each
            for start in code.range(begin, end, each):
                yield Span(start, each, None, sweep.paired, first, is_streaming)
            begin = end
    for start in code.range(lanes & -width, lanes, sweep.width):
        yield Span(start, sweep.width, code.min(lanes - start, sweep.width), sweep.paired)


class LineGroup:
    """A few neighbouring lines of `lanes` values, which are walked down one span at a time.

    That keeps a span's tables and sums in registers.
    """

    def __init__(self, sweep: Sweep, lanes: Value, first: Value, count: Value) -> None:
        self._sweep, self._lanes, self.count = sweep, lanes, count
        self.top = Line(sweep, first)

    def spans(self, width: int | None = None, doubled: bool = False) -> Iterator[Span]:
        """A second copy of the loop for `streaming` would save 2% at most, and compile longer."""
        return line_spans(self._sweep, self._lanes, width=width, doubled=doubled)

    def lines(self) -> Iterator[Line]:
        return self.top.onward(self.count, 1)

    def positions(self, span: Span, phase: str) -> Iterator[Position]:
        """Loop down the lines at one span, and prefetch for the "reduce" or "apply" pass.

        Lines without gaps are prefetched in the order of their addresses, although they are read
        span by span. From main memory, that is up to 1.6 times as fast.
        """
        sweep, code = self._sweep, self._sweep.code
        ahead = sweep.geometry.reduce_ahead if phase == "reduce" else sweep.geometry.apply_ahead
        prefetches = {}
        for name in sweep.prefetchable(phase):
            stride = sweep.stride(name, "run")
            gapless = stride.equals(self._lanes)
            start = span.start * code.where(gapless, self.count, 1)
            offset = code.variable(ahead[name] + start)
            step = code.where(gapless, span.width, stride)
            prefetches[name] = self.top.memory(name), offset, step
        for line in self.lines():
            with code.when(sweep.streaming):
                for name in sweep.prefetched(phase):
                    memory, offset, step = prefetches[name]
                    memory.prefetch(Span(offset.value, span.width))
                    offset.value += step
            yield _GroupPosition(line, span, sweep)


def line_groups(sweep: Sweep, lanes: Value, block: Block) -> Iterator[LineGroup]:
    for first in sweep.code.range(*block, GROUP_LINES, full=True):
        yield LineGroup(sweep, lanes, first, sweep.code.min(block[1] - first, GROUP_LINES))


class _GroupPosition(Position):
    """Its line changes in the innermost loop, so it tests alignment once for the whole tile."""

    def __init__(self, line: Line, span: Span, sweep: Sweep) -> None:
        super().__init__(line, span)
        self._sweep = sweep

    def __setitem__(self, name: str, value: Value) -> None:
        sweep, span = self._sweep, self.span
        if sweep.frame.operands[name].access != "vector" or span.count is not None:
            super().__setitem__(name, value)
            return

        def is_wanted_and_aligned() -> Value:
            first = sweep.base(name)
            second = first.plus(sweep.stride(name, "run"))
            wanted = sweep.geometry.non_temporal > 0
            return wanted & first.aligned(span.width) & second.aligned(span.width)

        non_temporal = sweep.scope.once(("non_temporal", name), is_wanted_and_aligned)
        self.store(name, value, non_temporal)
