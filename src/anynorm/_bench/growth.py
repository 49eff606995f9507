"""anynorm's time and scratch memory at a case's size, and at ten times its batch."""

import tracemalloc
from dataclasses import replace
from statistics import median
from typing import Any

from .cases import Case
from .contender import TimedCall, turn
from .data import inputs
from .ours import numpy_step

FACTOR = 10
ROUNDS = 3


def grown(case: Case) -> Case:
    return replace(case, shape=(FACTOR * case.shape[0], *case.shape[1:]))


def measure(case: Case) -> dict[str, Any]:
    """Run on NumPy arrays, whose memory `tracemalloc` sees, as it does the kernels' scratch.

    The process must not recycle outputs.
    """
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
