"""What autograd holds in place of a saved tensor, inside `recompute`.

It holds a `Handle`, which gets the tensor back from a `Source`. A source is a tensor that is simply
`Kept`, or is `Fetched`: from the user's own hooks, or by computing it again.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._plan.spec import Shape
from . import compat
from .autograd import MODIFIED


class View(NamedTuple):
    """Where a tensor lies in a storage, in the order of `as_strided`."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Handle:
    """One reader's claim on a source, or on a `view` of its storage."""

    __slots__ = ("__weakref__", "owns", "source", "view", "waiting")

    def __init__(self, source: "Source", view: View | None = None) -> None:
        self.source, self.view = source, view
        self.waiting: Tensor | None = None  # Fetched for another handle, and not yet read here.
        self.owns: tuple[Any, ...] = ()  # Whatever is to live as long as this.
        if isinstance(source, Fetched):
            source.handles.append(weakref.ref(self))

    def read(self) -> Tensor:
        tensor = self.source.read(self)
        return tensor if self.view is None else tensor.as_strided(*self.view)


class Kept:
    """A tensor as autograd itself saves it. Under hooks, autograd does not check for writes."""

    __slots__ = ("tensor", "version")
    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        # A result must not refer to the node that saves it, or neither would ever be freed. A leaf
        # must stay the same object, since ZeRO gives a parameter its `data` back before backward.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self.version = compat.version(tensor)

    def read(self, handle: Handle) -> Tensor:
        tensor = self.tensor
        if (version := compat.version(tensor)) != self.version:
            raise RuntimeError(
                f"{MODIFIED}: [{tensor.type()} {list(tensor.shape)}] is at version {version}; "
                f"expected version {self.version} instead."
            )
        return tensor


class Fetched:
    """A tensor that is fetched once for all its handles, and freed when the last has read it."""

    def __init__(self, fetch: Callable[[], Tensor], depth: int = 0) -> None:
        """`depth` counts the operators that `fetch` runs, one after another."""
        self.fetch, self.depth = fetch, depth
        self.handles: list[weakref.ref[Handle]] = []

    def read(self, handle: Handle) -> Tensor:
        tensor = handle.waiting
        if tensor is None:
            tensor = self.fetch()
            for reader in self.readers():
                reader.waiting = tensor
        handle.waiting = None
        return tensor

    def readers(self) -> list[Handle]:
        return [handle for reference in self.handles if (handle := reference()) is not None]


Source = Kept | Fetched
