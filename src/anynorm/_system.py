"""The calls that only Linux has. Elsewhere their speed-ups are lost, and nothing else."""

import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_LINUX = sys.platform == "linux"

# NumPy's threshold too. Page faults on a fresh output cost more than the kernel that fills it.
HUGE_PAGES_FROM = 4 << 20
COMMON_CACHE_BYTES = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}  # By level.

# How many forks lie between the first process and this one. A child has none of its parent's
# threads, and would wait for them for ever.
forks = 0


class OpenMP(NamedTuple):
    library: "ctypes.CDLL"
    bound_cores: int  # The cores that it binds its threads to, or 0 if it binds none.

    def address(self, function: str) -> int:
        return ctypes.cast(self.library[function], ctypes.c_void_p).value or 0


@cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


def advise_huge_pages(address: int, nbytes: int) -> None:
    # Fresh pages read as zero. Memory in use before has had its faults, and is spared the call.
    if _LINUX and not ctypes.c_int64.from_address(address + nbytes - 64).value:
        skip = -address % mmap.PAGESIZE
        _madvise()(address + skip, nbytes - skip, mmap.MADV_HUGEPAGE)


def usable_cores() -> int:
    # With OMP_PROC_BIND, importing PyTorch leaves the main thread itself only one core.
    if (runtime := openmp()) and runtime.bound_cores:
        return runtime.bound_cores
    return len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1


@cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at `level`; a common size where the system is silent."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        found = [(index.parent / name).read_text().strip() for name in ("level", "type")]
        if found in ([str(level), "Data"], [str(level), "Unified"]):
            return int(index.read_text().strip().removesuffix("K")) << 10
    return COMMON_CACHE_BYTES[level]


def openmp() -> OpenMP | None:
    """The runtime that PyTorch has loaded, if this process may use it."""
    is_loaded = hasattr(sys.modules.get("torch"), "get_num_threads")
    return _openmp_of_pytorch() if is_loaded and _LINUX and not forks else None


@cache
def _openmp_of_pytorch() -> OpenMP | None:
    try:
        runtime = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
    except OSError:  # A build of PyTorch with other libraries.
        return None
    if not hasattr(runtime, "GOMP_parallel"):
        return None
    return OpenMP(runtime, runtime.omp_get_num_procs() if runtime.omp_get_proc_bind() else 0)


def is_private(status: os.stat_result) -> bool:
    """Whether nobody but this user may write to a file or a folder.

    Windows says that in access lists instead, by which a user's own folders are private.
    """
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def hold_across_fork(lock: Any) -> None:
    """Make a fork wait for `lock`, so that the child inherits nothing half done."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def _count_fork() -> None:
    global forks
    forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def trim_heap() -> None:
    """Return freed memory to the system. Only glibc needs telling."""
    if _LINUX and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def page_faults() -> int:
    """Those of this process so far."""
    import resource  # Windows lacks it, and has no warm allocator to ask for this.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def memory_bytes() -> int:
    """0 where the system is silent."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if _LINUX else 0


def cpu_model() -> str:
    """Empty where the system is silent."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if _LINUX else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
