"""The two kinds of array. Each is a module with the functions that `Framework` lists.

The other modules here are PyTorch's. `routes` decides whether tensors may reach a kernel, and
`autograd` records those that do. The rest take the `detour`: `outline` checks the arguments, and
`composite` runs the `formula` in stock operators.
"""

import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from .._plan.dtypes import FLOATS
from .._plan.spec import TensorSpec

Array = Any
Arrays = dict[str, Array]


class Forward(Protocol):
    def __call__(self, arrays: Arrays, momentum: float = 0.0) -> object: ...


class Facts(NamedTuple):
    spec: TensorSpec
    device: Any
    readable: bool  # If false, the memory does not hold the values plainly; `spec` is of a copy.


class Framework(Protocol):
    NAME: str

    def describe(self, array: Array) -> Hashable:
        """A quick cache key. It may raise anything for what is no array of this kind."""

    def matcher(self, arrays: Arrays) -> Callable[[Arrays], bool] | None:
        """A quick test that other arrays have the same descriptions, and meet no obstacle.

        It also vouches that they need a gradient exactly if these do.
        """

    def obstacle(self, arrays: Arrays, backend: str | None) -> str | None:
        """Why no kernel may read these arrays, though the library's own operators can."""

    def autocast(self, norm: str, arrays: Arrays) -> str | None:
        """The output dtype that the library asks for at present, if not the usual one."""

    def facts(self, name: str, description: Any) -> Facts:
        """What a description means, or why the argument `name` is refused."""

    def refuse(self, name: str, value: Any) -> TypeError:
        """The error for a value that `describe` failed on."""

    def dtype_name(self, dtype: Any) -> str | None:
        """The name of a dtype among `FLOATS`."""

    def allocator(self, spec: TensorSpec, device: Any) -> Callable[[], Array]: ...

    def address(self, array: Array) -> int: ...

    def plain(self, array: Array) -> Array:
        """A readable, contiguous copy."""

    def view(self, array: Array, spec: TensorSpec) -> Array:
        """The memory of `array`, from its first element, under another shape and strides."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy, with broadcasting and one rounding."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """The values in float64."""

    def from_numpy(self, values: np.ndarray) -> Array: ...

    def widen(self, array: Array) -> Array:
        """A detached float64 copy."""

    def threads(self) -> int | None:
        """The thread count that the array's own library is set to."""

    def check_writable(self, operand: str, array: Array) -> None:
        """Refuse an array that cannot be written in place."""

    def needs_gradient(self, arrays: Arrays) -> bool: ...

    def runner(self, call: Any, arrays: Arrays) -> Forward:
        """`call.forward` for arrays like these, under the library's own rules for gradients."""


_KINDS: dict[type, Framework] = {}


def find_framework(array: Any) -> Framework | None:
    kind = _KINDS.get(type(array))
    if kind is None:
        torch = sys.modules.get("torch")
        if isinstance(array, np.ndarray):
            name = ".numpy"
        elif torch is not None and isinstance(array, torch.Tensor):
            name = ".torch.tensors"
        else:
            return None
        kind = _KINDS[type(array)] = cast(Framework, importlib.import_module(name, __name__))
    return kind


def check_dtype(name: str, dtype: Any, known: str | None) -> str:
    """`known`, the dtype's name if it has one here, provided that the argument may have it."""
    if name == "mask" and known != "bool":
        raise TypeError(
            f"mask has dtype {dtype}, but must have dtype bool, and be true where a value counts"
        )
    if known is None or (name != "mask" and known not in FLOATS):
        raise TypeError(f"{name} has dtype {dtype}, but must have one of {', '.join(FLOATS)}")
    return known


def framework_of(array: Any, name: str) -> Framework:
    kind = find_framework(array)
    if kind is None:
        raise TypeError(
            f"{name} is a {type(array).__name__}, but must be a NumPy array or a PyTorch tensor"
        )
    return kind
