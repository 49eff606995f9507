"""A memory of what arrays like the present ones led to, which spares describing them."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ._arrays import Arrays, Kind

T = TypeVar("T")


class Shortcuts(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._entries: dict[Hashable, list[tuple[Callable[[Arrays], bool], T]]] = {}
        self._capacity = self._room = capacity

    def find(self, key: Hashable, arrays: Arrays) -> T | None:
        for matches, value in self._entries.get(key, ()):
            if matches(arrays):
                return value
        return None

    def add(self, key: Hashable, kind: Kind, arrays: Arrays, value: T) -> None:
        matches = kind.matcher(arrays)
        # A matcher may reject even these arrays: PyTorch's does if one tensor is given twice.
        if matches is None or not matches(arrays):
            return
        if self._room <= 0:
            self._entries, self._room = {}, self._capacity
        self._room -= 1
        self._entries.setdefault(key, []).append((matches, value))
