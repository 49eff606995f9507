"""The ways to run a model that are compared, each in a process of its own.

In one process they would share a heap, and each would pay for the pages that another has returned
to the system: that can double the stock model's time.
"""

import multiprocessing
import os
import signal
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import torch

import anynorm
from anynorm._bench.process import WARM_ALLOCATOR
from anynorm._torch.benchmark.memory import Peak
from anynorm._torch.benchmark.steps import tensors_in
from anynorm._torch.benchmark.timing import time_steps
from examples.model_libraries import FOLDER

from .tasks import TASKS


class Contender(NamedTuple):
    name: str
    baseline: str | None  # The contender that its speed-up is relative to.
    converts: bool = False
    backend: str | None = None  # Of torch.compile.
    options: dict | None = None

    @property
    def uses_inductor(self):
        return "inductor" in self.name


CONTENDERS = [
    Contender("stock", None),
    Contender("convert", "stock", converts=True),
    Contender("compile", "stock", backend="anynorm"),
    Contender("inductor", "stock", backend="inductor"),
    Contender("convert+inductor", "inductor", converts=True, backend="inductor"),
    Contender("compile+inductor", "inductor", backend="anynorm", options={"inductor": True}),
]


class Process:
    """A contender's process. It is paused between requests, because idle thread pools spin."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The process inherits the path. With the folder on it, torchvision would seem to be set up.
        with mock.patch.object(sys, "path", [each for each in sys.path if each != str(FOLDER)]):
            self._id = self._pool.submit(os.getpid).result()

    def ask(self, function, *arguments):
        """Call one of the functions below in the process."""
        self._signal("SIGCONT")
        answer = self._pool.submit(function, *arguments).result()
        self._signal("SIGSTOP")
        return answer

    def close(self):
        self._signal("SIGCONT")
        self._pool.shutdown()

    def _signal(self, name):
        if os.name == "posix":
            with suppress(ProcessLookupError):  # If it has crashed, `ask` says so.
                os.kill(self._id, getattr(signal, name))


_step = None  # In a contender's process, runs one step of its model.


def set_step(step):
    global _step
    _step = step


def set_up(case, contender):
    """Build and compile the model, and return the outputs of its first two steps."""
    model, x = case.model_and_input()
    if contender.converts:
        anynorm.convert(model)
    if contender.backend:
        # A cache grows with every token, so say at once that its length varies.
        dynamic = case.task == "decoding" or None
        model = torch.compile(
            model, backend=contender.backend, options=contender.options, dynamic=dynamic
        )
    set_step(TASKS[case.task](model, x))
    # A second step, because the first may have another graph.
    outputs = tensors_in([_step(), _step()])
    return torch.cat([y.detach().flatten() for y in outputs]).numpy()


def is_warm():
    return "MALLOC_MMAP_MAX_" in os.environ or WARM_ALLOCATOR.items() <= os.environ.items()


def take_turn():
    """The seconds that a step takes. Of several, the first has cold caches: hence the median."""
    if not is_warm():
        # While the process was paused, a virtual machine may have handed its free huge pages back
        # to the host. The next step pays for them, which no step of a running program does.
        _step()
    return statistics.median_low(time_steps(_step))


def peak_megabytes():
    peak = Peak()
    for _ in range(2):  # The second step meets the buffers that the first has left idle.
        _step()
    return peak.rise() / 1e6
