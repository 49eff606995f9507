"""The peak of memory during some steps, and what page faults cost."""

import mmap
import platform
import time
from collections.abc import Collection

import torch

from ... import _system
from ..._arrays.recycling import empty_cache

HAS_GLIBC = platform.libc_ver()[0] == "glibc"


class Peak:
    """How far memory has risen since this was made: on these devices, or else in the process.

    The process's is the system's count, because PyTorch's profiler would not see a buffer that
    anynorm reuses. Only Linux lets that count start again.
    """

    def __init__(self, devices: Collection[torch.device] = ()) -> None:
        self._devices = devices
        empty_cache()  # It trims the C library's heap too, where freed memory stays resident.
        try:
            self._reset()
            self._before: int | None = self._highest()
        except (AttributeError, OSError):  # This kind of device, or this system, has no such count.
            self._before = None

    def rise(self) -> int | None:
        """In bytes, or None if it cannot be measured here."""
        return None if self._before is None else max(self._highest() - self._before, 0)

    def _reset(self) -> None:
        for device in self._devices:
            torch.get_device_module(device).reset_peak_memory_stats(device)
        if not self._devices:
            _system.reset_peak_resident_bytes()

    def _highest(self) -> int:
        if self._devices:
            return sum(torch.get_device_module(d).max_memory_allocated(d) for d in self._devices)
        return _system.peak_resident_bytes()


def page_faults() -> int:
    """Those of the process so far. They count only with glibc, which has a setting against them."""
    return _system.page_faults() if HAS_GLIBC else 0


def seconds_per_fault() -> float:
    """What it adds to an operator, on all of PyTorch's threads, that a page of output is fresh."""
    costs = []
    for _ in range(3):
        with mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE) as pages:
            tensor = torch.frombuffer(pages, dtype=torch.float32)
            faults, start = page_faults(), time.perf_counter()
            tensor.fill_(1)
            faults, middle = page_faults() - faults, time.perf_counter()
            tensor.fill_(2)
            extra = (middle - start) - (time.perf_counter() - middle)
            del tensor
        costs.append(max(extra, 0) / max(faults, 1))
    return min(costs)
