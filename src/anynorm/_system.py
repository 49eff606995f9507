"""The calls that differ among systems. Where one is missing, only its speed-up is lost."""

import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

# NumPy's threshold too. Page faults on a fresh output cost more than the kernel that fills it.
HUGE_PAGES_FROM = 4 << 20
COMMON_CACHE_BYTES = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}  # By level.

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags of a process.


def _may_be_a_fork() -> bool:
    """Whether this process may be a copy of another, made before this module was imported.

    Only Linux is asked: GNU's OpenMP runtime is the one that does not recover from a fork.
    """
    if sys.platform != "linux":
        return False
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return True
    after_name = status.rpartition(b")")[2].split()  # The program's name may hold anything.
    return bool(int(after_name[6]) & _FORKED_WITHOUT_EXEC)


# It is 0 in a process that no fork has made, and grows with each fork. A child has none of its
# parent's threads, and would wait for them for ever.
forks = int(_may_be_a_fork())


@cache
def huge_page_advice() -> tuple[Callable[[int, int, int], int], int]:
    """Linux's function that takes an address, a length and an advice, and the advice to give."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None))), mmap.MADV_HUGEPAGE


def advise_huge_pages(address: int, nbytes: int) -> None:
    # Fresh pages read as zero. Memory in use before has had its faults, and is spared the call.
    if sys.platform == "linux" and not ctypes.c_int64.from_address(address + nbytes - 64).value:
        skip = -address % mmap.PAGESIZE
        advise, advice = huge_page_advice()
        advise(address + skip, nbytes - skip, advice)


def reset_peak_resident_bytes() -> None:
    """It raises `OSError` on any system but Linux."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def allowed_cores() -> int:
    """How many cores the calling thread may run on, or 0 where the system is silent."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0


def windows_cores() -> int:
    """How many cores Windows confines this process to, or 0 if it does not."""
    if sys.platform != "win32":
        return 0
    this_process, allowed, existing = ctypes.c_void_p(-1), ctypes.c_size_t(), ctypes.c_size_t()
    masks = ctypes.byref(allowed), ctypes.byref(existing)
    ctypes.WinDLL("kernel32").GetProcessAffinityMask(this_process, *masks)
    return 0 if allowed.value == existing.value else allowed.value.bit_count()


def quota_cores() -> int:
    """A container's CPU quota in cores, rounded up, or 0 if it has none."""
    version_2, version_1 = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    for names in (version_2, version_1):
        # Without a quota, version 2 says "max" and version 1 says -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(_read_cgroup, names)).split())
            return -(-quota // period) if quota > 0 and period > 0 else 0
    return 0


def _read_cgroup(name: str) -> str:
    with open(f"/sys/fs/cgroup/{name}") as file:
        return file.read()


@contextmanager
def on_any_core() -> Iterator[None]:
    """Let the calling thread run on all the cores that its container has, for a while."""
    if sys.platform != "linux":
        yield
        return
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def performance_cores() -> int:
    """How many of a Mac's cores are of its fastest kind, or 0 where the system is silent."""
    return int.from_bytes(_sysctl("hw.perflevel0.logicalcpu"), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """One of a Mac's facts about itself. It is empty on other systems, or if there is none."""
    if sys.platform != "darwin":
        return b""
    value = ctypes.create_string_buffer(256)
    size, no_new_value = ctypes.c_size_t(len(value)), (None, ctypes.c_size_t(0))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), *no_new_value)
    return b"" if failed else value.raw[: size.value]


@cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at `level`; a common size where the system is silent."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        found = [(index.parent / name).read_text().strip() for name in ("level", "type")]
        if found in ([str(level), "Data"], [str(level), "Unified"]):
            return int(index.read_text().strip().removesuffix("K")) << 10
    return COMMON_CACHE_BYTES[level]


def openmp_libraries(folder: Path) -> Iterator["ctypes.CDLL"]:
    """Where the PyTorch whose libraries are in `folder` looks for OpenMP's functions, in order.

    Nothing is loaded: a second runtime would fight the first for the cores, or abort.
    """
    if sys.platform == "win32":
        # Here a library's handle does not reach those that it depends on.
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        for name in ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll"):
            if handle := find(name):
                yield ctypes.CDLL(name, handle=handle)
        return
    if sys.platform == "darwin":
        library = str(folder / "libtorch_cpu.dylib")
    else:
        yield ctypes.CDLL(None)  # A preloaded runtime takes the place of PyTorch's own.
        library = "libtorch_cpu.so"
    with suppress(OSError):  # A build of PyTorch with other libraries.
        yield ctypes.CDLL(library, os.RTLD_NOLOAD)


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
            before=partial(_acquire_despite_signals, lock),
            after_in_parent=lock.release,
            after_in_child=lock.release,
        )


def _acquire_despite_signals(lock: Any) -> None:
    """Python forks even if this raises, so a signal handler's exception must not end the wait."""
    acquired: list[bool] = []
    try:
        acquired.extend(map(lock.acquire, [True]))  # No handler can run between these two steps.
    finally:
        if not acquired:
            _acquire_despite_signals(lock)


def _count_fork() -> None:
    global forks
    forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def trim_heap() -> None:
    """Return freed memory to the system. Only glibc needs telling."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def page_faults() -> int:
    """Those of this process so far."""
    import resource  # Windows lacks it, and has no warm allocator to ask for this.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def memory_bytes() -> int:
    """The machine's physical memory."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX starts with its own size, and has the total in its second 64-bit word.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cpu_model() -> str:
    """Empty where the system is silent."""
    if sys.platform != "linux":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
