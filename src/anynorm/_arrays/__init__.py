"""Finding an array's framework. `protocol` says what each must provide.

NumPy's is here. The others build on the layers above, so `_frameworks` enters them in `LIBRARIES`.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from . import numpy as ndarrays
from .protocol import Framework, Integration, PyTorch, Staging


class Library(NamedTuple):
    """How to tell a library's objects without importing it, and how to get its framework."""

    load: Callable[[], Any]
    array_class: str
    hook: str  # An attribute of its arrays, and of any object that may take their place.
    size_class: str = ""  # That of the sizes that it traces with.
    is_staging: bool = False  # Whether its framework is a `Staging`.


LIBRARIES: dict[str, Library] = {}  # By the name of the library's module.

_BY_TYPE: dict[type, Framework] = {np.ndarray: cast(Framework, ndarrays)}


def find_framework(value: Any) -> Framework | None:
    """The framework of an array, and None for anything else. This never imports a library."""
    if type(value) not in _BY_TYPE:
        if isinstance(value, np.ndarray):
            _BY_TYPE[type(value)] = _BY_TYPE[np.ndarray]
        for name, library in LIBRARIES.items():
            if isinstance(value, getattr(sys.modules.get(name), library.array_class, ())):
                _BY_TYPE[type(value)] = library.load()
    return _BY_TYPE.get(type(value))


def find_integration(value: Any) -> Integration | None:
    """The framework that has a say in a call with `value`, which need not be an array."""
    library = _hooked_library(value)
    return None if library is None else library.load()


def find_staging(value: Any) -> Staging | None:
    """The framework of `value`, if that stages calls for a compiler of its own."""
    library = _hooked_library(value)
    return library.load() if library is not None and library.is_staging else None


def _hooked_library(value: Any) -> Library | None:
    for name, library in LIBRARIES.items():
        if name in sys.modules and hasattr(value, library.hook):
            return library
    return None


def is_traced_size(value: Any) -> bool:
    return any(
        isinstance(value, getattr(sys.modules.get(name), library.size_class, ()))
        for name, library in LIBRARIES.items()
    )


def pytorch() -> PyTorch:
    return LIBRARIES["torch"].load()


def framework_of(value: Any, name: str) -> Framework:
    """The framework of the argument `name`, which must be an array."""
    framework = find_framework(value)
    if framework is None:
        raise TypeError(
            f"{name} is a {type(value).__name__}, but must be a NumPy array, a PyTorch tensor or a "
            "JAX array"
        )
    return framework
