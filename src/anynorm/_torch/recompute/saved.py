"""What autograd holds in place of a saved tensor, inside `recompute`.

It holds a `Handle`, which gets the tensor back from a `Source`. A source is a tensor that is simply
`Kept`, or is `Fetched`: from the user's own hooks, or by computing it again. A tensor that can be
computed again also has an `Original`, which is read instead for as long as it exists.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ..._plan.spec import Shape
from .. import compat
from ..later import MODIFIED


class View(NamedTuple):
    """Where a tensor lies in a storage, in the order of `as_strided`."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Handle:
    """Replaces one saved tensor, until backward asks for it."""

    __slots__ = ("__weakref__", "original", "owns", "source", "view", "waiting")

    def __init__(
        self, source: "Source", view: View | None = None, original: "Original | None" = None
    ) -> None:
        """With a `view`, the saved tensor is that part of the source's storage."""
        self.source, self.view, self.original = source, view, original
        self.waiting: Tensor | None = None  # Fetched for another handle, and not yet read here.
        self.owns: tuple[Any, ...] = ()  # Whatever is to live as long as this.
        if isinstance(source, Fetched):
            source.handles.append(weakref.ref(self))

    def read(self) -> Tensor:
        tensor = None if self.original is None else self.original.read(self.view is not None)
        if tensor is None:
            tensor = self.source.read(self)
        self.waiting = None
        return tensor if self.view is None else tensor.as_strided(*self.view)


class PristineHandle(Handle):
    """Its tensor has not been handed to a backward function, which might have written to it."""

    __slots__ = ()


class Kept:
    """A tensor as autograd itself saves it: the very object, with a check for writes."""

    __slots__ = ("__weakref__", "_weak", "tensor", "version")
    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, compat.version(tensor)
        self._weak: TensorWeakRef | None = None

    def detach(self) -> None:
        """Hold the tensor's memory, but no longer its autograd node."""
        self._weak, self.tensor = TensorWeakRef(self.tensor), self.tensor.detach()

    def read(self, handle: Handle) -> Tensor:
        _check_version(self.tensor, self.version)
        same_object = None if self._weak is None else self._weak()
        return self.tensor if same_object is None else same_object


class Fetched:
    """A tensor that is fetched once for all its handles, and freed when the last has read it."""

    def __init__(
        self, fetch: Callable[[], Tensor], depth: int = 0, can_repeat: bool = False
    ) -> None:
        """`depth` counts the operators that `fetch` runs, one after another.

        Unless it `can_repeat`, it runs once in a backward pass: a checkpoint unpacks only once.
        """
        self.fetch, self.depth, self.can_repeat = fetch, depth, can_repeat
        self.handles: list[weakref.ref[Handle]] = []

    def read(self, handle: Handle) -> Tensor:
        tensor, readers = handle.waiting, self.readers()
        if tensor is None:
            tensor = self.fetch()
            for reader in readers:
                if reader.waiting is None:
                    reader.waiting = tensor
        if not isinstance(handle, PristineHandle):
            for reader in readers:
                if isinstance(reader, PristineHandle) and reader.waiting is tensor:
                    reader.waiting = None if self.can_repeat else tensor.detach().clone()
        return tensor

    def readers(self) -> list[Handle]:
        return [handle for reference in self.handles if (handle := reference()) is not None]


Source = Kept | Fetched


class _SavedView(NamedTuple):
    tensor: Tensor
    address: int
    handles: list[weakref.ref[Handle]]


class Original:
    """The tensor that the forward pass has made, which the program may yet write to.

    It is held until the program can no longer reach it. Only then is it known whether backward
    would see the bits that it was made with, so that it can be dropped, or whether it must be kept.
    """

    def __init__(self, tensor: Tensor, other_storage_users: int | None = None) -> None:
        """`other_storage_users` counts those that never write. By default, all but `tensor` do."""
        self._tensor: Tensor | None = tensor
        self._weak: TensorWeakRef | None = None
        self._saved_views: dict[int, _SavedView] = {}  # By `id`.
        # The tensor may be given other `data`, while its views stay on this memory.
        self.memory: Tensor | None = tensor.detach()
        self.address, self.version = tensor.data_ptr(), compat.version(tensor)
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self._watcher = compat.version_watcher(tensor)
        if other_storage_users is None:
            other_storage_users = _storage_users(tensor) - 2
        self.other_storage_users = other_storage_users

    @property
    def writes(self) -> int:
        """How many writes autograd has counted since, even if the tensor no longer exists."""
        return compat.version(self._watcher) - self.version

    def watch_view(self, view: Tensor, handle: Handle) -> None:
        """Note that `handle` stands for this view, which may yet be given other `data`."""
        saved = self._saved_views.setdefault(id(view), _SavedView(view, view.data_ptr(), []))
        saved.handles.append(weakref.ref(handle))

    def release_views(self, even_if_used: bool) -> None:
        """Let go of the saved views. The handles of one that has other `data` keep that."""
        for key, saved in list(self._saved_views.items()):
            if not even_if_used and _is_used(saved, "tensor"):
                continue
            view = self._saved_views.pop(key).tensor
            for handle in filter(None, [reference() for reference in saved.handles]):
                if view.data_ptr() != saved.address or View.of(view) != handle.view:
                    handle.source, handle.view, handle.original = Kept(view.detach()), None, None

    # The next five methods need the tensor to be held still.

    def has_other_data(self) -> bool:
        tensor, memory = self._tensor, self.memory
        assert tensor is not None and memory is not None
        return tensor.dtype != memory.dtype or not tensor.is_set_to(memory)

    def has_alias(self) -> bool:
        """Whether its memory has a user that is no view of it, such as a NumPy array."""
        assert self._tensor is not None and self.memory is not None
        tensor_and_views = compat.tensor_users(self._tensor)
        return _storage_users(self.memory) > self.other_storage_users + tensor_and_views + 1

    def is_reachable(self) -> bool:
        """Whether anything else refers to the tensor or its memory."""
        assert self._tensor is not None
        return _is_used(self, "_tensor") or self.has_alias()

    def keep(self) -> None:
        """Hold the memory for good. The tensor's node may be the one that holds this object."""
        assert self._tensor is not None
        self._weak, self._tensor = TensorWeakRef(self._tensor), self._tensor.detach()

    def drop(self) -> None:
        assert self._tensor is not None
        self._weak, self._tensor, self.memory = TensorWeakRef(self._tensor), None, None

    def read(self, for_view: bool) -> Tensor | None:
        """What autograd itself would have saved, or None if that is gone."""
        _check_version(self._watcher, self.version, self.shape)
        tensor = None if self._weak is None else self._weak()
        if tensor is None:
            tensor = self._tensor
        if for_view and (tensor is None or tensor.data_ptr() != self.address):
            return self.memory
        return None if tensor is None else tensor.detach()


def _is_used(holder: Any, name: str) -> bool:
    """Whether anything but this attribute of `holder` refers to its tensor."""
    return (
        sys.getrefcount(getattr(holder, name)) > 2  # The attribute, and the argument.
        or compat.tensor_users(getattr(holder, name)) > 1
    )


def _storage_users(tensor: Tensor) -> int:
    return compat.use_counter(tensor.untyped_storage())()


def _check_version(tensor: Tensor, expected: int, shape: Shape | None = None) -> None:
    """Under hooks, autograd does not check for writes."""
    if (version := compat.version(tensor)) != expected:
        raise RuntimeError(
            f"{MODIFIED}: [{tensor.type()} {list(shape or tensor.shape)}] is at version {version}; "
            f"expected version {expected} instead."
        )
