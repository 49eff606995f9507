"""anynorm's time and scratch memory at a case's size, and at ten times its batch."""

import ctypes
import tracemalloc
from dataclasses import replace
from statistics import median
from typing import Any

import llvmlite.binding as llvm

from .cases import Case
from .contender import TimedCall, turn
from .data import inputs
from .ours import numpy_step

FACTOR = 10
ROUNDS = 3


def grown(case: Case) -> Case:
    return replace(case, shape=(FACTOR * case.shape[0], *case.shape[1:]))


def measure(case: Case) -> dict[str, Any]:
    """Run on NumPy arrays, whose memory `tracemalloc` sees.

    The process must have compiled no kernel yet, and must not recycle outputs.
    """
    # Kernels compiled from now on allocate through Python, so their scratch memory is traced too.
    for name, traced in {"malloc": "PyMem_RawMalloc", "free": "PyMem_RawFree"}.items():
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[traced], ctypes.c_void_p).value)
    steps = [numpy_step(each, inputs(each)) for each in (case, grown(case))]
    for step in steps:
        step.run()
    scratch = [_scratch(step) for step in steps]
    times = [[turn(step.run, 0.1) for step in steps] for _ in range(ROUNDS)]
    return {"seconds": [median(each) for each in zip(*times, strict=True)], "scratch": scratch}


def _scratch(step: TimedCall) -> int:
    """The most bytes that a run holds beyond its results."""
    tracemalloc.start()
    results = step.run()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return peak - kept
