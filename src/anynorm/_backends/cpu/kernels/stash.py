"""A costly value that the reduction computes at every position, kept for the apply pass."""

from collections.abc import Callable

from ..jit.trace import Type, Value
from .places import Position

STASH = "stash"  # To a line, a share's own table for that value is an operand of this name.


class Stash:
    """`places` has the operands that may hold the value, each with the condition under which it
    does. At most one holds. If none does, the apply pass computes the value again, with the same
    result."""

    def __init__(self, places: dict[str, Value] | None = None) -> None:
        self.places = places or {}

    def put(self, at: Position, value: Value) -> None:
        for name, holds in self.places.items():
            memory = at.memory(name)
            with at.span.code.when(holds):
                memory.store(at.span, value, exact=True)

    def get(self, at: Position, compute: Callable[[], Value]) -> Value:
        if not self.places:
            return compute()
        code, dtype = at.span.code, at.line.sweep.compute
        (name, holds), *others = self.places.items()
        memory, result = at.memory(name), code.variable(0, Type(dtype, at.span.width))
        for is_held in code.branch(holds):
            if is_held:
                result.value = memory.load(at.span).to(dtype)
            else:
                result.value = Stash(dict(others)).get(at, compute)
        return result.value
