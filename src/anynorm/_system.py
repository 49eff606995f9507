"""The calls that only Linux has. Elsewhere their speed-ups are lost, and nothing else."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

_LINUX = sys.platform == "linux"

# NumPy's threshold too. Page faults on a fresh output cost more than the kernel that fills it.
HUGE_PAGES_FROM = 4 << 20


@cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


def advise_huge_pages(address: int, nbytes: int) -> None:
    if _LINUX:
        skip = -address % mmap.PAGESIZE
        _madvise()(address + skip, nbytes - skip, mmap.MADV_HUGEPAGE)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1


@cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at `level`; a common size where the system is silent."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        found = [(index.parent / name).read_text().strip() for name in ("level", "type")]
        if found in ([str(level), "Data"], [str(level), "Unified"]):
            return int(index.read_text().strip().removesuffix("K")) << 10
    return {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}[level]


def openmp_parallel(library: str) -> int:
    """The address of `GOMP_parallel` in the runtime that `library` is linked to, or 0."""
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", None) if _LINUX else None
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def hold_across_fork(lock: Any) -> None:
    """Make a fork wait for `lock`, so that the child inherits nothing half done."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def after_fork(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
