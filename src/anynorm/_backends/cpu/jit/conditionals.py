"""Conditionals that work on Python's integers and on traced sizes alike.

The tiling and the schedule are traced into generated code, which makes their decisions at run time,
both for calls from Python and in the C library. `explain` runs the same code on plain integers.

A traced size has the arithmetic and the comparisons of an `int`, but no truth value. So use these
functions in place of `if`, `any`, `min` and `max`, and `&` and `|` in place of `and` and `or`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any, TypeVar

T = TypeVar("T", int, float)


class Traced(ABC):
    """What a traced size supplies beyond its operators."""

    @abstractmethod
    def select(self, yes: Any, no: Any) -> Any: ...

    @abstractmethod
    def bit_length(self) -> Any: ...


def where(condition: Any, yes: T, no: T) -> T:
    """`yes if condition else no`. Both are computed, so neither may divide by zero."""
    if isinstance(condition, int):
        return yes if condition else no
    return condition.select(yes, no)


def smaller(a: T, b: T) -> T:
    return where(b < a, b, a)


def larger(a: T, b: T) -> T:
    return where(b > a, b, a)


def any_of(conditions: Iterable[bool]) -> bool:
    return reduce(or_, conditions, False)
