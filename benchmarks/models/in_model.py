"""What norms cost inside a training step, where each call finds its code out of the caches.

    python -m benchmarks.models.in_model [--rounds N] [FILTER ...]

Three copies of a model take turns: the stock one, a converted one, and one without its norms and
their activations. The norms' time is what a step takes beyond the last. The copies share a process,
so it starts itself again with the warm allocator, under which page faults favour none of them.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
from torch import nn

import anynorm
from anynorm._backends.cpu.launch import compiled
from anynorm._bench.process import HAS_WARM, WARM_ALLOCATOR

from .cases import LAST, Case, timm_model

WARM_UP_ROUNDS = 2


def _case(name, model, batch, side, **fields):
    return Case(name, partial(timm_model, model), (batch, 3, side, side), "training", **fields)


CASES = [
    _case("MobileNetV2", "mobilenetv2_100", 8, 224, **LAST),
    _case("DenseNet-121", "densenet121", 4, 160, **LAST),
    _case("MobileNetV3-Small", "mobilenetv3_small_100", 32, 64, **LAST),
    _case("MobileNetV3-Small", "mobilenetv3_small_100", 16, 160),
    _case("RegNetY-200MF", "regnety_002", 8, 160, **LAST),
]
TITLES = [
    *("Model", "Stock step, ms", "Stock norms, ms", "Ours, ms", "Lead", "Ours in kernels, ms"),
    *("A forward outside kernels, µs", "The rest for each norm, µs"),
]


class Stopwatch:
    """The total time in the functions that it wraps."""

    def __init__(self):
        self.seconds = 0.0

    def wrap(self, function):
        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def time_kernels():
    """Routines keep the function that they find here, so this must come before the first call."""
    kernels = Stopwatch()
    invoke = kernels.wrap(compiled.invoke())
    compiled.invoke = lambda: invoke
    return kernels


def remove_norms(model):
    """In timm's models the activation is a part of the norm, and goes with it."""
    for name, child in model.named_children():
        if isinstance(child, nn.BatchNorm2d | nn.ReLU):
            setattr(model, name, nn.Identity())
        else:
            remove_norms(child)
    return model


def train(model, x):
    """It needs nothing of anynorm's, so that the script can measure older versions too."""
    model(x).square().mean().backward()
    model.zero_grad()


class Timed(nn.Module):
    """It times a norm from outside. A hook would take the norm off its shortcut."""

    def __init__(self, norm, stopwatch):
        super().__init__()
        self.norm, self.call = norm, stopwatch.wrap(norm)

    def __call__(self, x):
        return self.call(x)


def time_norms(model, stopwatch):
    for name, child in model.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(model, name, Timed(child, stopwatch))
        else:
            time_norms(child, stopwatch)


def measure(case, rounds, kernels):
    """The lower quartile of each quantity over the rounds, in seconds, and the number of norms."""
    stock, x = case.model_and_input()
    ours = anynorm.convert(copy.deepcopy(stock))
    models = {"stock": stock, "none": remove_norms(copy.deepcopy(stock)), "ours": ours}
    norms = [module for module in ours.modules() if isinstance(module, nn.BatchNorm2d)]
    forwards, forward_kernels = Stopwatch(), []
    time_norms(ours, forwards)
    ours.register_forward_hook(lambda *_: forward_kernels.append(kernels.seconds))

    samples = {name: [] for name in (*models, "kernels", "forward outside")}
    for _ in range(WARM_UP_ROUNDS + rounds):
        kernels.seconds = forwards.seconds = 0.0
        for name, model in models.items():
            watch = Stopwatch()
            watch.wrap(train)(model, x)
            samples[name].append(watch.seconds)
        samples["kernels"].append(kernels.seconds)
        samples["forward outside"].append(forwards.seconds - forward_kernels[-1])
    found = {name: np.quantile(each[WARM_UP_ROUNDS:], 0.25) for name, each in samples.items()}
    return found, len(norms)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="run the rows whose title has one of these")
    parser.add_argument("--rounds", type=int, default=12, help="steps that each copy takes")
    arguments = parser.parse_args()
    filters = [each.lower() for each in arguments.filters] or [""]
    cases = [case for case in CASES if any(each in str(case).lower() for each in filters)]
    if not cases:
        parser.error("no row matches; the rows are: " + "; ".join(map(str, CASES)))
    if HAS_WARM and not WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM_ALLOCATOR)

    torch.set_flush_denormal(True)  # Without norms, the values shrink from layer to layer.
    kernels, leads, outsides = time_kernels(), [], []
    print(f"| {' | '.join(TITLES)} |\n{'| --- ' * len(TITLES)}|")
    for case in cases:
        found, norms = measure(case, arguments.rounds, kernels)
        theirs, ours = found["stock"] - found["none"], found["ours"] - found["none"]
        leads.append(theirs / ours)
        outsides.append(found["forward outside"] / norms)
        rest = (ours - found["kernels"]) / norms - outsides[-1]
        print(
            f"| {case} | {found['stock'] * 1e3:.0f} | {theirs * 1e3:.1f} | {ours * 1e3:.1f} "
            f"| {leads[-1]:.2f}x | {found['kernels'] * 1e3:.1f} | {outsides[-1] * 1e6:.0f} "
            f"| {rest * 1e6:.0f} |",
            flush=True,
        )
    if min(leads) > 0:  # On a busy machine, noise can exceed the norms' time.
        print(f"\nLead: {statistics.geometric_mean(leads):.2f}x, and at least {min(leads):.2f}x.")
    print(f"A forward outside kernels: {statistics.mean(outsides) * 1e6:.0f} µs.")


if __name__ == "__main__":
    main()
