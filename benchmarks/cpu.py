"""Time the workloads on the CPU against eager PyTorch, after validating each in float64.

    python benchmarks/cpu.py [WORD ...]

Runs the rows whose description has all the words; `plain`, `fused`, `tiny`, `cache` and `memory`
count as words of it. Prints a Markdown table.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial

import cases
import torch

# Freed memory stays with the process, so that neither side is timed on page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
ROUND_SECONDS = 0.02


def race(contenders, rounds):
    """Each contender's median time per call, in seconds, from rounds that take turns."""

    def timed(function, calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    calls = [max(1, int(ROUND_SECONDS / min(timed(f, 1) for _ in range(3)))) for f in contenders]
    times = [list(map(timed, contenders, calls)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if any(name not in os.environ for name in WARM_ALLOCATOR):
        os.execve(sys.executable, sys.orig_argv, WARM_ALLOCATOR | dict(os.environ))

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Set | Case | anynorm, µs | PyTorch, µs | Speed-up |\n|---|---|--:|--:|--:|")
    ratios = {}
    for case in cases.load():
        if not all(word in f"{case.set} {case.size} {case}" for word in arguments.words):
            continue
        tensors = case.inputs()
        case.validate(tensors)
        contenders = [partial(case.step, f, tensors) for f in (case.ours, case.eager)]
        ours, eager = race(contenders, arguments.rounds)
        times = f"{ours * 1e6:,.0f} | {eager * 1e6:,.0f} | {eager / ours:.2f}"
        print(f"| {case.set}, {case.size} | {case} | {times} |", flush=True)
        if case.size != "tiny":
            ratios.setdefault(case.set, []).append(eager / ours)
    print()
    for name, found in ratios.items():
        print(
            f"{name}: {statistics.geometric_mean(found):.2f}x in the geometric mean, tiny left out"
        )


if __name__ == "__main__":
    main()
