"""Where threads come from: PyTorch's OpenMP pool if there is one, or else a pool of Python's.

A second pool of spinning threads would fight PyTorch's for the cores.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from .. import _system

_forked = False


def openmp() -> int:
    """The address of `GOMP_parallel`, or 0. A forked child would wait for threads it lacks."""
    return 0 if _forked or "torch._C" not in sys.modules else _torch_openmp()


def run_shares(share: Callable[[int], None], count: int) -> None:
    """Call `share` with each index, side by side; it must release the GIL."""
    waiting = []
    for index in range(1, count):
        try:
            waiting.append(_pool().submit(share, index))
        except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
            share(index)
    if count:
        share(0)
    for future in waiting:
        future.result()


@cache
def _torch_openmp() -> int:
    return _system.openmp_parallel(str(sys.modules["torch._C"].__file__))


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start on demand, so this bounds nothing but the absurd.
    return ThreadPoolExecutor(1024, "anynorm")


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


_system.after_fork(_after_fork)
