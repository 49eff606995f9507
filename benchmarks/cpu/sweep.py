"""Time random model-like shapes against eager PyTorch, and list the cliffs, worst first.

    python -m benchmarks.cpu.sweep [--count N] [--seed N] [--below RATIO]

A line's case can be given to `anynorm bench --case`, which, unlike this, validates the results.
"""

import argparse
import os
import random
import statistics
import sys
from math import prod

from anynorm._bench import cases, data, ours, pytorch
from anynorm._bench.contender import turn
from anynorm._bench.process import WARM_ALLOCATOR

VALUES = range(100_000, 3_000_000)  # In smaller cases the Python call outweighs the kernel.
ROUNDS, TURN_SECONDS = 3, 0.008

BATCHES = (1, 1, 2, 3, 4, 8, 16, 32, 64, 128)
CHANNELS = (2, 3, 4, 8, 12, 16, 24, 32, 40, 48, 64, 72, 96, 128, 144, 192, 256, 320, 512, 960, 2048)
SIDES = (1, 2, 3, 4, 5, 7, 8, 13, 14, 16, 17, 19, 28, 32, 35, 56, 64, 75, 112, 128, 149, 224)
TOKENS = (1, 16, 49, 50, 77, 128, 197, 257, 512, 577, 1024, 1500, 3136)
WIDTHS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 384, 576, 768, 1000, 1024, 1280, 2048, 4096, 5120)
DTYPES = ("float32",) * 4 + ("bfloat16",) * 2 + ("float16",)
# One fusion for each norm, because every further combination would compile another kernel.
FUSED = {"batch": "relu", "batch eval": "relu", "group": "silu", "instance": "leaky_relu"}


def draw(rng):
    """A case as text. Its size may be out of range."""
    pick = rng.choice
    op = pick(
        ["batch", "batch", "batch eval", "group", "group", "instance", "layer", "layer", "rms"]
    )
    if op in FUSED:
        side, channels = pick(SIDES), pick(CHANNELS)
        pixels = pick([[side, side]] * 5 + [[side, pick(SIDES)], [side] * 3, [pick(TOKENS)]])
        shape = [pick(BATCHES), channels, *pixels]
        words = [pick(["contiguous", "channels_last"]) if len(pixels) > 1 else "contiguous"]
        if op == "group":
            groups = [count for count in (1, 4, 8, 32, 32, channels) if channels % count == 0]
            words.append(f"groups={pick(groups)}")
    elif op == "layer" and rng.random() < 0.3:
        shape, words = [pick(BATCHES), *[pick(SIDES)] * 2, pick(WIDTHS)], ["last axis strided"]
    else:
        shape, words = [pick(BATCHES), pick(TOKENS), pick(WIDTHS)], ["contiguous"]
    words.append(pick(DTYPES))
    if rng.random() < 0.25:
        words.append(FUSED.get(op, "pre_add"))
    words.append("forward" if op == "batch eval" else pick(["forward", "both"]))
    return " ".join([op, "x".join(map(str, shape)), *words])


def sample(count, seed):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        try:
            case = cases.parse(text := draw(rng))
        except ValueError:  # One value for each statistic.
            continue
        if prod(case.shape) in VALUES:
            found[text] = case
    return found


def measure(case):
    """Seconds for anynorm and for eager PyTorch, which share one thread pool."""
    t = pytorch.tensors(case, data.inputs(case))
    runs = [pytorch.step(case, t, make(case, t)).run for make in (ours.forward, pytorch.eager)]
    for run in runs:
        run()
    rounds = [[turn(run, TURN_SECONDS) for run in runs] for _ in range(ROUNDS)]
    return [min(each) for each in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--below", type=float, default=1.1, help="list leads below this")
    arguments = parser.parse_args()
    if not WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM_ALLOCATOR)

    times = {text: measure(case) for text, case in sample(arguments.count, arguments.seed).items()}
    leads = {text: eager / own for text, (own, eager) in times.items()}
    print("| Lead | anynorm, µs | Eager, µs | Case |\n|--:|--:|--:|---|")
    for text in sorted(leads, key=leads.get):
        if leads[text] < arguments.below:
            own, eager = (f"{seconds * 1e6:,.0f}" for seconds in times[text])
            print(f"| {leads[text]:.2f} | {own} | {eager} | {text} |")
    mean, slower = statistics.geometric_mean(leads.values()), sum(x < 1 for x in leads.values())
    print(f"\n{len(leads)} shapes: {mean:.2f}x in the geometric mean, and slower on {slower}")


if __name__ == "__main__":
    main()
