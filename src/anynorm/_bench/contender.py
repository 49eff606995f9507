"""What every contender offers, and how one is timed."""

import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .cases import Case
from .data import Arrays

# The interpreter is Triton's. It rehearses a run on a GPU, with CPU tensors.
DEVICES = ("cpu", "cuda", "interpreter")
OURS = ("anynorm", "direct")
WITH_AUTOGRAD = GPU_PEERS = ("eager", "compile", "liger")
CPU_PEERS = ("eager", "compile", "onnxruntime", "jax", "onednn", "openvino")
PEERS = (*CPU_PEERS, "liger")
TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    peers: tuple[str, ...] | None  # None means all that are installed.
    onednn: str | None  # The library's path, if the loader is not to search for it.
    quick: bool  # Time with the first allocator only, and skip the scaling checks.
    # Also time anynorm on one thread and at ten times the size; on a GPU, all with a full batch.
    scaling: bool = True
    device: str = "cpu"

    @property
    def on_gpu(self) -> bool:
        """Whether the GPU's contenders run, if only in the interpreter."""
        return self.device != "cpu"

    @property
    def tensor_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"

    @property
    def possible_peers(self) -> tuple[str, ...]:
        return GPU_PEERS if self.on_gpu else CPU_PEERS

    @property
    def wanted_peers(self) -> tuple[str, ...]:
        return self.possible_peers if self.peers is None else self.peers

    @property
    def checks_scaling(self) -> bool:
        return self.scaling and not self.quick

    @property
    def onednn_library(self) -> str:
        names = {"darwin": "libdnnl.3.dylib", "win32": "dnnl.dll"}
        return self.onednn or names.get(sys.platform, "libdnnl.so.3")


class TimedCall(NamedTuple):
    """One form of a case, built and ready to run."""

    run: Callable[[], Any]
    # Turns the result of `run` into the outputs, gradients and running statistics, by name.
    read: Callable[[Any], Arrays]
    calls: int = 1  # How many times one `run` does the case.


class Unsupported(Exception):
    """The contender has no way to do the case."""


class Contender(ABC):
    version: str

    def __init__(self, settings: Settings) -> None:
        self.threads, self.device = settings.threads, settings.tensor_device

    def forms(self, case: Case) -> list[str]:
        """The contender's ways to compute the case. All are timed, and the fastest counts."""
        return ["only"]

    @abstractmethod
    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        """Compile one form, without running it."""


def name_results(case: Case, operands: dict[str, Any], results: Any) -> dict[str, Any]:
    """Name the outputs and then the gradients in `results`, and add the running statistics."""
    names = [*case.outputs, *(f"d{name}" for name in case.leaves)]
    if case.quantized:
        names.append("scales")
    running = {name: operands[name] for name in case.updated}
    return dict(zip(names, as_tuple(results), strict=True)) | running


def dequantized(results: Arrays) -> Arrays:
    """The results, with an 8-bit output multiplied by its scales."""
    if "scales" not in results:
        return results
    y = results["y"].astype("float32") * results["scales"][..., None]
    return {name: array for name, array in results.items() if name != "scales"} | {"y": y}


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def turn(run: Callable[[], Any], seconds: float = TURN_SECONDS) -> float:
    """Call `run` for `seconds`. The median time is not swayed by the first, cache-cold calls."""
    clock, times = time.perf_counter, []
    end = clock() + seconds
    while True:
        start = clock()
        run()
        now = clock()
        times.append(now - start)
        if now > end:
            return statistics.median_low(times)
