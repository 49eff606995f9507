"""What differs on a GPU: the machine's description, the baseline, and how a turn is timed."""

import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _system
from .._backends import why_no_gpu_kernels
from .._plan.spec import ceil_div
from .._torch.compat import idle_gpu
from .cases import Case
from .contender import Contender, Settings, TimedCall
from .data import Arrays

CALLS = 16  # In a turn. More would fill the launch queue, and the host would wait for the device.
_CYCLES_PER_SECOND = 2e9
_LONGEST_HEAD_START = 0.2  # Seconds. A contender that waits for the device uses up any.
_HEAD_STARTS = (2, 4, 8)  # Each try's, as a multiple of the time that the host took before.


def machine(settings: Settings) -> dict[str, Any]:
    """The description for the results. It raises if the kernels cannot run."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"--device cuda: PyTorch {torch.__version__} finds no GPU")
    if reason := why_no_gpu_kernels(torch.device(settings.tensor_device)):
        raise RuntimeError(f"--device {settings.device}: no kernel can run, since {reason}")
    host = {
        "cpu": _system.cpu_model() or platform.processor(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if settings.device == "interpreter":
        return host | {"gpu": "Triton's interpreter", "gpu_memory_bytes": _system.memory_bytes()}
    card = torch.cuda.get_device_properties("cuda")
    return host | {
        "gpu": card.name,
        "capability": f"{card.major}.{card.minor}",
        "multiprocessors": card.multi_processor_count,
        "l2_bytes": card.L2_cache_size,
        "gpu_memory_bytes": card.total_memory,
    }


def versions() -> dict[str, str]:
    """From the modules, since the distributions have other names for ROCm and on Windows."""
    import triton  # It may be missing, which `machine` reports.

    found = {"torch": str(torch.__version__), "triton": triton.__version__}
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    return found | {name: version for name, version in toolkits.items() if version}


class Copy(Contender):
    """A copy on the device that moves as many bytes as the case must."""

    version = ""

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        source = torch.ones(case.bytes_moved // 2, dtype=torch.uint8, device=self.device)
        return TimedCall(source.clone, lambda _: {})


def sets_of_operands(case: Case, settings: Settings) -> int:
    """How many copies of its operands a case rotates through, to find none in the L2 cache."""
    if settings.device == "interpreter":
        return 2
    needed = ceil_div(4 * torch.cuda.get_device_properties("cuda").L2_cache_size, case.bytes_moved)
    return min(max(needed, 2), CALLS)


class Rotation:
    """The calls of one form, each on operands of its own."""

    def __init__(self, runs: Sequence[Callable[[], Any]], settings: Settings) -> None:
        self._runs, self._is_interpreted = runs, settings.device == "interpreter"
        self.host_seconds: list[float] = []  # For a call, in each turn so far.

    def turn(self) -> float:
        """The device's seconds for a call."""
        calls = len(self._runs) if self._is_interpreted else CALLS
        # This also fills the allocator's pool, and raises the device's clock after its rest.
        on_device = on_host = self._queue(calls)
        if not self._is_interpreted:
            on_device, on_host = self._time_apart(on_host)
        self.host_seconds.append(on_host / calls)
        return on_device / calls

    def _time_apart(self, on_host: float) -> tuple[float, float]:
        """The device idles while the host queues all the calls, so neither waits for the other."""
        for factor in _HEAD_STARTS:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            idle_gpu(int(min(factor * on_host, _LONGEST_HEAD_START) * _CYCLES_PER_SECOND))
            start.record()
            on_host = self._queue(CALLS)
            end.record()
            has_idled_throughout = not start.query()
            end.synchronize()
            if has_idled_throughout:
                break
        return start.elapsed_time(end) / 1e3, on_host

    def _queue(self, calls: int) -> float:
        """Make the calls, and give the seconds that the host took."""
        count = len(self._runs)
        held: list[Any] = [None] * count  # So that the outputs rotate as well.
        began = time.perf_counter()
        for call in range(calls):
            held[call % count] = self._runs[call % count]()
        return time.perf_counter() - began


def release(settings: Settings) -> None:
    """Give the cached memory to the other contenders. It raises if a fault has spoiled CUDA."""
    if settings.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
