"""Decisions about sizes that may not be known yet.

`tiling.py` and `schedule.py` run on Python's integers for a call, and on traced ones for the C
library, which so takes the very same decisions at run time. A traced size has the arithmetic and
the comparisons of an `int`, but no truth value: use these functions in place of `if`, `and`, `min`
and `max`, and `&` and `|` between conditions.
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
    """Both alternatives are computed, so neither may divide by zero."""
    if isinstance(condition, int):
        return yes if condition else no
    return condition.select(yes, no)


def smaller(a: T, b: T) -> T:
    return where(b < a, b, a)


def larger(a: T, b: T) -> T:
    return where(b > a, b, a)


def any_of(conditions: Iterable[bool]) -> bool:
    return reduce(or_, conditions, False)
