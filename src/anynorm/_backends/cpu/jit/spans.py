"""Stretches of a line that are a vector long, and the loops that cover a line with them."""

from collections.abc import Iterator
from typing import Any

from .trace import INDEX, Code, Scope, Type, Value


class Span:
    """`width` neighbouring elements from `start`. Width 0 is a single element, as a scalar.

    Attributes:
        count: If given, the span is *partial*: only its first `count` elements exist.
        paired: The vector's lower half holds the even elements and its upper half the odd ones.
            Two bfloat16 values share a 32-bit word, so they then unpack by one shift and one mask.
        first: For a span of a loop, a span at that loop's start. Its scope precedes the loop.
        streaming: The data is expected to come from main memory.
    """

    def __init__(
        self,
        start: Value,
        width: int = 0,
        count: Value | None = None,
        paired: bool = False,
        first: "Span | None" = None,
        streaming: bool = False,
    ) -> None:
        self.start, self.width, self.count, self.paired = start, width, count, paired
        self.first, self.streaming = first, streaming
        self.code, self.scope = start.code, Scope(start.code)

    @property
    def elements(self) -> list[int]:
        """Which element each lane holds."""
        natural = list(range(self.width))
        return natural[::2] + natural[1::2] if self.paired else natural

    @property
    def lanes(self) -> list[int]:
        """Which lane holds each element."""
        return sorted(range(self.width), key=self.elements.__getitem__)

    def to_register_order(self, value: Value) -> Value:
        return value.pick(self.elements) if self.paired else value

    def to_memory_order(self, value: Value) -> Value:
        return value.pick(self.lanes) if self.paired else value

    def mask(self, elements: list[int] | None = None) -> Value:
        """Which lanes count, if they hold `elements`."""
        count, held = self.count, elements or self.elements
        assert count is not None
        lanes = self.code.constant(Type("i32", len(held)), held)
        return self.scope.once(tuple(held), lambda: lanes < count.to("i32"))

    def select(self, inside: Value, outside: Any) -> Value:
        return inside if self.count is None else self.code.where(self.mask(), inside, outside)


class Cover:
    """A range, cut into a loop over whole spans of `width`, and a tail.

    A span is one or two logical vectors of `vector` lanes. The tail goes one vector at a time, so
    that a short line does no arithmetic on an empty one.

    The bounds and masks are computed where the cover is made, so that many lines can share them.
    A `doubled` cover begins with spans of twice the width, whose halves hide each other's latency.
    """

    def __init__(
        self,
        start: Value,
        stop: Value,
        width: int,
        vector: int,
        paired: bool,
        streaming: bool,
        doubled: bool,
    ) -> None:
        self._start, self._stop = start, stop
        self._width, self._paired, self._streaming = width, paired, streaming
        self._vector, self._doubled = vector, doubled
        self._whole_end = start + ((stop - start) & -width)
        left = (stop - start) & (vector - 1)
        self._has_partial = left > 0
        self._partial = Span(stop - left, vector, left, paired)

    def whole(self) -> Iterator[Span]:
        return self._loops(self._start, self._whole_end)

    def tail(self) -> Iterator[Span]:
        code = self._start.code
        if self._vector < self._width:
            with code.when(self._whole_end < self._partial.start):
                yield Span(self._whole_end, self._vector, None, self._paired)
        with code.when(self._has_partial):
            yield self._partial

    def after(self, head: Value, splits_tail: Value) -> Iterator[Span]:
        """The whole range, beginning with a partial span of `head` elements.

        The head and the tail share their code: each round has a short span and then the loop. A
        short span of exactly one vector is whole, and so can be non-temporal. With `splits_tail`,
        a longer tail begins with such a span.
        """
        code, stop, vector = self._start.code, self._stop, self._vector
        position = code.variable(self._start)
        length = stop - self._start
        count = code.variable(
            code.where(length <= min(vector, self._width - 1), length, code.min(head, length))
        )
        for again in code.repeat():
            with code.when(count.value > 0):
                yield from self._short_span(position.value, count.value)
            first = position.value + count.value
            left = (stop - first) & (self._width - 1)
            count.value = code.where(splits_tail, code.min(left, vector), left)
            position.value = end = stop - left
            yield from self._loops(first, end)
            again.value = left > 0

    def _loops(self, start: Value, stop: Value) -> Iterator[Span]:
        if self._doubled:
            middle = start + ((stop - start) & (-2 * self._width))
            yield from _whole_spans(start, middle, 2 * self._width, self._paired, self._streaming)
            start = middle
        yield from _whole_spans(start, stop, self._width, self._paired, self._streaming)

    def _short_span(self, start: Value, count: Value) -> Iterator[Span]:
        vector = self._vector
        may_be_vector = vector < self._width
        for is_vector in start.code.branch(count.equals(vector)) if may_be_vector else [False]:
            if is_vector:
                yield Span(start, vector, None, self._paired, Span(start, vector), self._streaming)
            else:
                yield Span(start, self._width, count, self._paired, None, self._streaming)


def spans(code: Code, start: Any, stop: Value, width: int, paired: bool) -> Iterator[Span]:
    """A loop over whole spans and then, if any elements are left, a partial one."""
    start = code.like(start, INDEX)
    end = start + ((stop - start) & -width)
    yield from _whole_spans(start, end, width, paired, streaming=False)
    with code.when(end < stop):
        yield Span(end, width, stop - end, paired)


def _whole_spans(
    start: Value, stop: Value, width: int, paired: bool, streaming: bool
) -> Iterator[Span]:
    first = Span(start, width)
    for index in start.code.range(start, stop, width):
        yield Span(index, width, None, paired, first, streaming)
