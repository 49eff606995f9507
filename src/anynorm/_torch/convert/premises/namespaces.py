"""Objects whose attributes are a function's outer variables, so that all are read in one way."""

import sys
from types import CellType, FunctionType
from typing import Any

CONTENTS = "cell_contents"
# By the `id` of what they stand for, which they keep alive. Like premises must have one owner.
_OWNERS: dict[int, Any] = {}


def globals_of(function: FunctionType) -> Any:
    """An object whose attributes are the globals of `function`."""
    namespace = function.__globals__
    home = sys.modules.get(namespace.get("__name__", ""))
    if getattr(home, "__dict__", None) is namespace:
        return home
    return _OWNERS.setdefault(id(namespace), _Globals(namespace))


def variable_of(cell: CellType) -> Any:
    """An object whose attribute `CONTENTS` is the variable in a closure's `cell`."""
    return _OWNERS.setdefault(id(cell), _Variable(cell))


class _Globals:
    """Stands for the Python module of code that has none, such as a doctest's."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


class _Variable:
    """Dynamo cannot read a cell, but guards one that a function's code reads."""

    def __init__(self, cell: CellType) -> None:
        self._read = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))

    @property
    def cell_contents(self) -> Any:
        return self._read()
