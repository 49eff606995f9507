"""A memory of what earlier calls led to, which spares checking the like of them again."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_PER_KEY = 32
# Raised by what is no array with definite sizes, and by keywords that are to be refused.
UNREADABLE = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


class Shortcuts(dict[Hashable, tuple[T, ...]]):
    """For each key, a few candidates to try in turn. When it is full, it starts again."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity

    def add(self, key: Hashable, candidate: T) -> None:
        if self._room <= 0:
            self.clear()
            self._room = self._capacity
        self._room -= 1
        self[key] = (candidate, *self.get(key, ()))[:_PER_KEY]
