"""The norms that libraries write out in many operators, as `convert` runs them.

    python -m benchmarks.models.written_norms [--seconds S] [--only NAME,...] [--warm] [FILTER ...]

The rows are PyTorch Geometric's norms, global response norm, and two whole models. The method is
that of `benchmarks.models`, except that a contender keeps its process from row to row. Every shape
is fixed and the number of graphs is given, so Inductor compiles each row whole.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import anynorm
from anynorm._bench.process import WARM_ALLOCATOR
from anynorm._torch.benchmark import timing

from .__main__ import measure, validate
from .contenders import CONTENDERS, Process, set_up

WIDTH = 128
# The number of graphs, and their least and most nodes. The sizes' logarithms are uniform.
BATCHES = ((256, 15, 40), (32, 25, 8000), (4, 4000, 8000))
CONVNEXT_V2_TINY = ((56, 384), (28, 768), (14, 1536), (7, 3072))
NAMES = ("stock", "convert", "inductor", "convert+inductor")
# Each column is the second contender's time over the first one's.
COLUMNS = (("convert", "stock"), ("convert", "inductor"), ("convert+inductor", "inductor"))


class Row(NamedTuple):
    name: str
    build: Callable[[], tuple[nn.Module, torch.Tensor]]
    task: str = "training"

    def __str__(self):
        return self.name

    def model_and_input(self):
        """The stock model and its input, with the same values in every process."""
        torch.compiler.reset()
        torch.manual_seed(0)
        model, x = self.build()
        return model.train(self.task == "training"), x


class WithArguments(nn.Module):
    """A model of one input, whose further arguments are fixed."""

    def __init__(self, model, *further):
        super().__init__()
        self.model, self.further = model, further

    def forward(self, x):
        return self.model(x, *self.further)


def graph_sizes(count, least, most):
    sizes = (least * (most / least) ** torch.linspace(0, 1, count)).round().long()
    return sizes[torch.randperm(count)]


def graph_norm(name, *graphs):
    import torch_geometric.nn

    batch = torch.repeat_interleave(graph_sizes(*graphs))
    settings = {"affine": True} if name == "InstanceNorm" else {}
    norm = getattr(torch_geometric.nn, name)(WIDTH, **settings)
    return WithArguments(norm, batch, graphs[0]), torch.randn(len(batch), WIDTH, requires_grad=True)


def response_norm(side, channels):
    from timm.layers.grn import GlobalResponseNorm

    norm = GlobalResponseNorm(channels)
    nn.init.normal_(norm.weight)
    return norm, torch.randn(8, side, side, channels, requires_grad=True)


def gin():
    from torch_geometric.data import Batch

    from examples.graph_classifier import GIN, ring

    graphs = Batch.from_data_list([ring(size, 1) for size in graph_sizes(128, 25, 200).tolist()])
    return WithArguments(GIN(), graphs.edge_index, graphs.batch, graphs.num_graphs), graphs.x


class GlobalLayerNorm(nn.Module):
    """Conv-TasNet's norm over the channels and time of each clip."""

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1))
        self.shift = nn.Parameter(torch.zeros(channels, 1))

    def forward(self, x, eps=1e-8):
        mean, var = x.mean((1, 2), keepdim=True), x.var((1, 2), correction=0, keepdim=True)
        return (x - mean) / (var + eps).sqrt() * self.gain + self.shift


class ConvTasNet(nn.Module):
    """The speech separator of Luo and Mesgarani (2019), for two speakers."""

    def __init__(self, filters=512, narrow=128, wide=512, dilations=8, repeats=3):
        super().__init__()

        def block(dilation):
            depthwise = nn.Conv1d(wide, wide, 3, padding=dilation, dilation=dilation, groups=wide)
            return nn.Sequential(
                *(nn.Conv1d(narrow, wide, 1), nn.PReLU(), GlobalLayerNorm(wide)),
                *(depthwise, nn.PReLU(), GlobalLayerNorm(wide)),
                nn.Conv1d(wide, 2 * narrow, 1),
            )

        self.encoder = nn.Conv1d(1, filters, 16, 8, bias=False)
        self.entry = nn.Sequential(GlobalLayerNorm(filters), nn.Conv1d(filters, narrow, 1))
        self.blocks = nn.ModuleList(block(2**power) for power in [*range(dilations)] * repeats)
        self.masks = nn.Sequential(nn.PReLU(), nn.Conv1d(narrow, 2 * filters, 1), nn.Sigmoid())
        self.decoder = nn.ConvTranspose1d(filters, 1, 16, 8, bias=False)

    def forward(self, clip):
        frames = self.encoder(clip)
        x, skips = self.entry(frames), 0
        for block in self.blocks:
            residual, skip = block(x).chunk(2, 1)
            x, skips = x + residual, skips + skip
        speakers = self.masks(skips).unflatten(1, (2, -1)) * frames.unsqueeze(1)
        return self.decoder(speakers.flatten(0, 1))


def conv_tasnet():
    anynorm.nn.register(GlobalLayerNorm)
    return ConvTasNet(), torch.randn(1, 1, 16_000)


ROWS = [
    *(
        Row(
            f"{name}, {count} graphs of {least} to {most:,} nodes",
            partial(graph_norm, name, count, least, most),
        )
        for name in ("GraphNorm", "InstanceNorm", "LayerNorm")
        for count, least, most in BATCHES
    ),
    *(
        Row(f"GRN, 8x{side}x{side}x{channels}", partial(response_norm, side, channels))
        for side, channels in CONVNEXT_V2_TINY
    ),
    Row("GIN training, 128 graphs of 25 to 200 nodes", gin),
    Row("Conv-TasNet inference, 2 s at 8 kHz", conv_tasnet, "inference"),
]


def cells(row, contenders, processes, columns, seconds):
    validate(row, {each.name: processes[each.name].ask(set_up, row, each) for each in contenders})
    times, _ = measure(contenders, processes, time.perf_counter() + seconds)
    speed_ups = [timing.speed_ups(times, {ours: other})[ours] for ours, other in columns]
    words = [f"{each.median:.2f}x ({each.low:.2f} to {each.high:.2f})" for each in speed_ups]
    return [row.name, f"{statistics.median(times['stock']) * 1e3:.3g}", *words]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="run the rows whose title has one of these")
    parser.add_argument("--seconds", type=float, default=5, help="time to spend timing each row")
    parser.add_argument("--only", default=",".join(NAMES), help="some of %(default)s")
    parser.add_argument("--warm", action="store_true", help="use the warm allocator (glibc only)")
    arguments = parser.parse_args()
    filters = [each.lower() for each in arguments.filters] or [""]
    rows = [row for row in ROWS if any(each in row.name.lower() for each in filters)]
    if not rows:
        parser.error("no row matches; the rows are: " + "; ".join(map(str, ROWS)))
    if arguments.warm:
        os.environ.update(WARM_ALLOCATOR)  # The contenders' processes read it as they start.
    names = arguments.only.split(",")
    if "stock" not in names or not set(names) <= set(NAMES):
        parser.error("--only takes stock and some of " + ",".join(NAMES[1:]))
    contenders = [each for each in CONTENDERS if each.name in names]
    columns = [column for column in COLUMNS if set(column) <= set(names)]

    allocator = "warm" if arguments.warm else "default"
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {allocator} allocator.")
    print("Speed-ups are medians, with their 95% confidence intervals.\n")
    header = ["Row", "Stock, ms", *(" over ".join(column) for column in columns)]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(closing(Process())) for name in names}
        for row in rows:
            found = cells(row, contenders, processes, columns, arguments.seconds)
            print(f"| {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
