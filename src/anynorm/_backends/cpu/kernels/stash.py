"""A costly value that the reduction computes at every position, kept for the apply pass."""

from collections.abc import Callable

from ..jit.trace import Type, Value
from .places import Position

STASH = "stash"  # To a line, the stash is an operand of this name.


class Stash:
    """`fits` tells whether a whole tile fits the stash and stays with one thread. If it does not,
    or is None, the apply pass computes the value again, with the same result."""

    def __init__(self, fits: Value | None = None) -> None:
        self.fits = fits

    def put(self, at: Position, value: Value) -> None:
        if self.fits is not None:
            memory = at.memory(STASH)
            with at.span.code.when(self.fits):
                memory.store(at.span, value, exact=True)

    def get(self, at: Position, compute: Callable[[], Value]) -> Value:
        if self.fits is None:
            return compute()
        code, dtype, memory = at.span.code, at.line.sweep.compute, at.memory(STASH)
        result = code.variable(0, Type(dtype, at.span.width))
        for fits in code.branch(self.fits):
            result.value = memory.load(at.span).to(dtype) if fits else compute()
        return result.value
