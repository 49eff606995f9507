"""Count the GPU kernels that changing shapes compile, and time the host on a new shape.

    python -m benchmarks.gpu.shapes

It needs no GPU: CPU tensors stand in, and nothing is compiled or launched. The exit status is 1 if
a workload has more kernels than its bound.
"""

import os
import random
import statistics
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch

import anynorm
from anynorm._backends.triton import launch

from .launches import intercepted

IMAGE_SIZES = range(224, 609, 16)
LENGTHS = random.Random(0).choices(range(50, 801), k=100)


class Layer(NamedTuple):
    """One call of a norm."""

    norm: str
    shape: tuple[int, ...]
    activation: str | None = None
    has_residual: bool = False


class Workload(NamedTuple):
    title: str
    steps: Sequence[Sequence[Layer]]
    most_kernels: int
    trains: bool
    dtype: torch.dtype
    channels_last: bool = False

    def __str__(self):
        layout = ", channels-last" if self.channels_last else ""
        return f"{self.title}, {str(self.dtype).removeprefix('torch.')}{layout}"


class Counts(NamedTuple):
    kernels: int
    compiling_steps: int
    traces: int  # How often a pass's kernels were chosen anew.
    # The host's time in each call of a new shape that needs no new kernel, and in its repetition.
    new_seconds: list[float]
    repeated_seconds: list[float]


def resnet_50(batch, pixels):
    """Its distinct batch norms, with the ReLUs and additions that `convert` fuses into them."""

    def halved(size):
        return (size + 1) // 2

    size = halved(pixels)
    layers = [Layer("batch", (batch, 64, size, size), "relu")]
    size = halved(size)
    for width in (64, 128, 256, 512):
        layers.append(Layer("batch", (batch, width, size, size), "relu"))
        size = size if width == 64 else halved(size)
        layers.append(Layer("batch", (batch, width, size, size), "relu"))
        layers.append(Layer("batch", (batch, 4 * width, size, size)))
        layers.append(Layer("batch", (batch, 4 * width, size, size), "relu", has_residual=True))
    return list(dict.fromkeys(layers))


def workloads(dtypes=(torch.float16, torch.float32)):
    batches = [resnet_50(batch, 224) for batch in range(1, 17)]
    images = [resnet_50(8, pixels) for pixels in IMAGE_SIZES]
    for dtype, last in product(dtypes, (False, True)):
        yield Workload("ResNet-50 inference, batch 1 to 16", batches, 12, False, dtype, last)
        yield Workload("ResNet-50 training, 25 image sizes", images, 40, True, dtype, last)
    for dtype in dtypes:
        steps = [[Layer("batch", (16, 256, length))] for length in LENGTHS]
        yield Workload("BatchNorm1d training, 16x256xT", steps, 20, True, dtype)
        steps = [[Layer("instance", (1, 256, length))] for length in LENGTHS]
        yield Workload("InstanceNorm1d, 1x256xT", steps, 10, False, dtype)
        steps = [[Layer("layer", (8, length, 768))] for length in LENGTHS]
        yield Workload("LayerNorm training, 8xTx768", steps, 4, True, dtype)


def call_of(layer, workload):
    """A function that runs the layer forward, and backward too in training."""

    def stream(requires_grad=workload.trains):
        layout = torch.channels_last if workload.channels_last else torch.contiguous_format
        made = torch.empty(layer.shape, dtype=workload.dtype, memory_format=layout)
        return made.requires_grad_(requires_grad)

    x, dy = stream(), stream(requires_grad=False)
    width = layer.shape[-1 if layer.norm == "layer" else 1]
    mean, var, weight, bias = _vectors(width, workload.dtype, workload.trains)
    function, arguments = {
        "batch": (anynorm.batch_norm, (mean, var, weight, bias, workload.trains)),
        "instance": (anynorm.instance_norm, ()),
        "layer": (anynorm.layer_norm, (width, weight, bias)),
    }[layer.norm]
    options, leaves = {"backend": "triton", "activation": layer.activation}, [x, weight, bias]
    if layer.has_residual:
        leaves.append(options.setdefault("residual", stream()))

    def call():
        y = function(x, *arguments, **options)
        if workload.trains:
            torch.autograd.grad(y, leaves, dy)

    return call


@cache
def _vectors(width, dtype, trains):
    """The running statistics, the weight and the bias."""
    return [torch.ones(width, dtype=dtype, requires_grad=trains and i >= 2) for i in range(4)]


def count(workload):
    """Kernels are told apart by their source text, as Triton's cache does."""
    codes, seen, compiling_steps, new, repeated = set(), set(), 0, [], []

    def load(sequence):
        codes.update(kernel.code for kernel in sequence.kernels)
        return lambda *arguments: None

    with intercepted(load), mock.patch.object(launch, "sequence", wraps=launch.sequence) as traced:
        for step in workload.steps:
            before_step = len(codes)
            for layer in (layer for layer in step if layer not in seen):
                call, before = call_of(layer, workload), len(codes)
                first, second = _seconds(call), _seconds(call)
                seen.add(layer)
                if len(codes) == before:
                    new.append(first)
                    repeated.append(second)
            compiling_steps += len(codes) > before_step
    return Counts(len(codes), compiling_steps, traced.call_count, new, repeated)


def _seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    os.environ["ANYNORM_POOL_MB"] = "0"  # The CPU's recycling of outputs is no cost of a GPU call.
    print("Times are for one norm, in ms. Training includes backward and autograd's own time.\n")
    headings = "Kernels", "At most", "Steps that compile", "Traces", "New shape", "90%", "Known"
    print("| Workload |", " | ".join(headings), "|\n|---|" + "--:|" * len(headings))
    broken = False
    for workload in workloads():
        found = count(workload)
        times = (
            statistics.median(found.new_seconds),
            statistics.quantiles(found.new_seconds, n=10)[-1],
            statistics.median(found.repeated_seconds),
        )
        steps = f"{found.compiling_steps} of {len(workload.steps)}"
        cells = [workload, found.kernels, workload.most_kernels, steps, found.traces]
        cells += [f"{1e3 * each:.2f}" for each in times]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        broken |= found.kernels > workload.most_kernels
    sys.exit(1 if broken else 0)


if __name__ == "__main__":
    main()
