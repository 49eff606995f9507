"""Fixtures that make the CPU back end choose as it would on another machine.

Each imports what it needs of that back end, since a GPU machine may lack llvmlite.
"""

import ctypes
import functools
import inspect

import pytest

import anynorm
from anynorm._dispatch import cache

__all__ = ["fresh_calls", "native_pool", "scratch_from", "set_threads", "small_machine"]


@pytest.fixture
def set_threads():
    yield anynorm.set_num_threads
    anynorm.set_num_threads(None)


@pytest.fixture
def fresh_calls():
    """Forget the calls made so far, with their allocators and schedules. Kernels stay compiled."""
    cache.clear()
    yield cache.clear
    cache.clear()


@pytest.fixture
def native_pool(monkeypatch, set_threads, fresh_calls):
    """Three threads, from the pool that serves a process without PyTorch."""
    from anynorm._backends.cpu import threads
    from anynorm._backends.cpu.store import compiled

    monkeypatch.setattr(
        threads, "team", lambda framework: (threads.count(framework), compiled.pool(0))
    )
    set_threads(3)


@pytest.fixture
def scratch_from(monkeypatch, fresh_calls):
    """Take `allocate(nbytes)`, a NumPy array, for the scratch memory that the driver would get from
    `malloc`, where no test can see it. The shares then run one after another.

    An array that is not aligned to a vector must be one vector longer.
    """
    from anynorm._backends.cpu.jit.vector import VECTOR_BYTES
    from anynorm._backends.cpu.store import compiled
    from anynorm._backends.cpu.tiling.geometry import HEADER, Step

    word, words = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)
    share = ctypes.CFUNCTYPE(None, ctypes.POINTER(words), word, word, word)

    def install(allocate):
        @ctypes.CFUNCTYPE(word, ctypes.POINTER(words))
        def run(call):
            header = dict(zip(HEADER, call[0][: len(HEADER)], strict=True))
            memory = allocate(-(-header["scratch"] // VECTOR_BYTES) * VECTOR_BYTES)
            start = memory.ctypes.data + -memory.ctypes.data % VECTOR_BYTES
            for step in Step:
                for index in range(header[f"shares.{step.name}"]):
                    share(header["kernel"])(call, start, step, index)
            return 0

        monkeypatch.setattr(compiled, "driver", lambda: ctypes.cast(run, ctypes.c_void_p).value)
        fresh_calls()

    return install


@pytest.fixture
def small_machine(monkeypatch, set_threads, fresh_calls):
    """Tiny caches and cheap threads, so that small arrays are treated as huge ones are."""
    from anynorm._backends.cpu import launch
    from anynorm._backends.cpu.runtime import launcher
    from anynorm._backends.cpu.store import compiled
    from anynorm._backends.cpu.tiling import schedule

    def tiny(tiling, threads, caches=None):
        return schedule.Schedule(tiling, threads, lambda level: 256 << level)

    monkeypatch.setattr(launch, "Schedule", tiny)
    monkeypatch.setattr(launcher, "Schedule", tiny)
    monkeypatch.setattr(schedule, "SHARE_VALUES", 8)
    monkeypatch.setattr(launch, "SMALL_CALL_VALUES", 8)
    # A launcher has the schedule compiled in, so the small machine needs its own, and stores none.
    monkeypatch.setenv("ANYNORM_CACHE_DIR", "")
    monkeypatch.setattr(compiled, "launcher", _own_cache(inspect.unwrap(compiled.launcher)))
    set_threads(3)


@functools.cache
def _own_cache(function):
    return functools.cache(function)
