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

OURS = ("anynorm", "direct")
WITH_AUTOGRAD = ("eager", "compile")
PEERS = (*WITH_AUTOGRAD, "onnxruntime", "jax", "onednn")
TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    peers: tuple[str, ...] | None  # None is all that are installed.
    onednn: str | None  # The library's path, if the loader is not to search for it.
    quick: bool

    @property
    def onednn_library(self) -> str:
        names = {"darwin": "libdnnl.3.dylib", "win32": "dnnl.dll"}
        return self.onednn or names.get(sys.platform, "libdnnl.so.3")


class Step(NamedTuple):
    run: Callable[[], Any]
    # From what `run` returned to the outputs, gradients and running statistics, by name.
    read: Callable[[Any], Arrays]
    calls: int = 1  # How many times one `run` does the case.


class Unsupported(Exception):
    """The contender has no way to do the case."""


class Contender(ABC):
    version: str

    def __init__(self, settings: Settings) -> None:
        self.threads = settings.threads

    def forms(self, case: Case) -> list[str]:
        """The ways in which it can write the case. All are tried, and the fastest counts."""
        return ["only"]

    @abstractmethod
    def build(self, case: Case, arrays: Arrays, form: str) -> Step:
        """Compile one form, without running it."""


def turn(run: Callable[[], Any], seconds: float = TURN_SECONDS) -> float:
    """The median time of a call, over `seconds`. It leaves out the first few, on cold caches."""
    clock, times = time.perf_counter, []
    end = clock() + seconds
    while True:
        start = clock()
        run()
        now = clock()
        times.append(now - start)
        if now > end:
            return statistics.median_low(times)
