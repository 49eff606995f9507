"""Stretches of a line that are a vector long, and the loops that cover a line with them."""

from collections.abc import Callable, Iterator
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


def spans(
    code: Code,
    start: Any,
    stop: Value,
    width: int,
    paired: bool,
    streaming: Value | None = None,
    head: Callable[[], Value] | None = None,
) -> Iterator[Span]:
    """Cover a range with a loop over whole spans and then, if any elements are left, a partial one.

    With `streaming`, the loop is written twice, and that value chooses between them. The streaming
    one begins with a partial span of `head()` elements, if there is a `head`.
    """
    rest = code.variable(start, INDEX)
    for is_streaming in [False] if streaming is None else code.branch(streaming):
        first = code.like(start, INDEX)
        if is_streaming and head:
            count = code.min(head(), stop - first)
            with code.when(count > 0):
                yield Span(first, width, count, paired)
            first += count
        origin = Span(first, width)
        rest.value = end = first + ((stop - first) & -width)
        for index in code.range(first, end, width):
            yield Span(index, width, None, paired, origin, is_streaming)
    with code.when(rest.value < stop):
        yield Span(rest.value, width, stop - rest.value, paired)
