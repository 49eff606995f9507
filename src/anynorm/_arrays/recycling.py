"""Recycling the memory of large outputs.

The system's allocator gives large blocks back when they are freed, so the next output starts on
fresh pages, whose faults cost as much as the kernel that fills them.

Neither framework tells when an array's memory is freed, short of making the array unlike others.
So the pool keeps a reference to each buffer that it hands out, and finds out later that it holds
the last one. Any of them may therefore be idle at any time, and two bounds apply to them all:

- They add up to at most `ANYNORM_POOL_MB`.
- They add up to hardly more than has ever been in use at once, which protects the peak of memory.
"""

import os
import threading
from abc import ABC, abstractmethod
from typing import Any

from .. import _system
from .._plan.spec import Shape
from .protocol import Array

# A smaller output comes out of the allocator's own free lists, and faster than out of this pool.
RECYCLED_FROM = 1 << 20
DEFAULT_POOL_MB = 1024
# Without a little room above the most in use, a training step evicts what the next one needs.
_HEADROOM = 1.03


class Buffer(ABC):
    """Memory for arrays of one dtype and size, each of which refers to the object that owns it."""

    def __init__(self, dtype: Any, nbytes: int) -> None:
        self.dtype, self.nbytes = dtype, nbytes

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether nothing else refers to the memory."""

    @abstractmethod
    def is_intact(self) -> bool:
        """Whether the memory is still as a fresh allocation would be: not resized or shared."""

    @abstractmethod
    def array(self, shape: Shape, strides: Shape) -> Array:
        """A new array on the memory."""


class _Pool:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []  # The one that was handed out longest ago is first.
        self.most_in_use = 0

    def take(
        self, kind: type[Buffer], shape: Shape, strides: Shape, dtype: Any, nbytes: int
    ) -> Array | None:
        buffers = self.buffers
        # The latest is the likeliest to be in the processor's caches still.
        for buffer in reversed(buffers):
            fits = buffer.nbytes == nbytes and buffer.dtype is dtype
            if fits and buffer.is_idle():
                buffers.remove(buffer)
                if not buffer.is_intact():
                    break
                buffers.append(buffer)
                return buffer.array(shape, strides)
        new = self._add(kind, dtype, nbytes)
        return new and new.array(shape, strides)

    def _add(self, kind: type[Buffer], dtype: Any, nbytes: int) -> Buffer | None:
        limit = _limit()
        if nbytes > limit:
            return None
        self._make_room(nbytes, limit)
        self.buffers.append(kind(dtype, nbytes))
        return self.buffers[-1]

    def _make_room(self, nbytes: int, limit: int) -> None:
        """Let go of old buffers, before a new one of `nbytes` is allocated."""
        self.buffers = [buffer for buffer in self.buffers if buffer.is_intact()]
        idle = {id(buffer) for buffer in self.buffers if buffer.is_idle()}
        in_use = sum(buffer.nbytes for buffer in self.buffers if id(buffer) not in idle)
        self.most_in_use = max(self.most_in_use, in_use + nbytes)
        total, kept = sum(buffer.nbytes for buffer in self.buffers) + nbytes, []
        for buffer in self.buffers:
            # One that is in use stays with its arrays, and is later freed with them.
            is_surplus = id(buffer) in idle and total > _HEADROOM * self.most_in_use
            if total > limit or is_surplus:
                total -= buffer.nbytes
            else:
                kept.append(buffer)
        self.buffers = kept


_pool = _Pool()
_is_taking = False
_lock = threading.RLock()
_system.hold_across_fork(_lock)


def take(kind: type[Buffer], shape: Shape, strides: Shape, dtype: Any, nbytes: int) -> Array | None:
    """An array on an idle or a new buffer, or None if the caller is to allocate its own."""
    global _is_taking
    # A signal handler or a finalizer may call a norm in the middle of this function. A buffer that
    # has been chosen still looks idle then, so such a call must stay out of the pool.
    if _is_taking:
        return None
    with _lock:
        try:
            _is_taking = True
            return _pool.take(kind, shape, strides, dtype, nbytes)
        finally:
            _is_taking = False


def empty_cache() -> None:
    """Give the memory that is kept for recycling large outputs back to the system.

    Arrays that are still in use are not affected. The environment variable `ANYNORM_POOL_MB` bounds
    that memory, and 0 turns recycling off.

    Example:
        >>> import anynorm
        >>> anynorm.empty_cache()
    """
    global _pool
    _pool = _Pool()  # A call that this one interrupts goes on with the old pool.
    _system.trim_heap()


def _limit() -> int:
    text = os.environ.get("ANYNORM_POOL_MB")
    if not text:
        return DEFAULT_POOL_MB << 20
    if not text.isdecimal():
        raise ValueError(f"ANYNORM_POOL_MB={text!r} must be a whole number of megabytes, or 0")
    return int(text) << 20
