"""Whole models against stock eager PyTorch: after `convert`, and compiled with backend="anynorm".

    python benchmarks/models.py [--seconds S | --minutes M] [--no-compile] [FILTER ...]

With filters, such as `mobilenet resnet-50`, only the rows whose title contains one of them run.

Weights are random, so nothing is downloaded. Every contender's output is checked against the stock
model's before any is timed. Each of its steps then runs between two of the stock model's, so drift
cancels, and its speed-up is the median of those ratios, with a 95% confidence interval. A row ends
when its intervals are narrow, or its time is up. Peak memory is how far a training step raises the
process's resident memory, buffers kept for recycling included. It is measured on Linux only.
"""

import argparse
import copy
import itertools
import math
import os
import re
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import anynorm
from anynorm._bench.process import HAS_WARM, WARM_ALLOCATOR

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "tests/models/libraries.py"))

NEW_TOKENS = 8
MIN_ROUNDS = 6  # The fewest that give a 95% interval.
NARROW = 0.01  # An interval's width, relative to its median.
SLOWEST = 0.98  # The least speed-up that any contender should have.


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    task: str  # "training", "inference" or "decoding".
    channels_last: bool = False
    target: float = SLOWEST  # The speed-up that the better contender should reach.
    share: int = 1  # Its weight in dividing `--minutes`. Long steps and close targets need more.

    def __str__(self):
        layout = ", channels-last" if self.channels_last else ""
        return f"{self.name} {self.task}{layout}, {'x'.join(map(str, self.shape))}"


class SpeedUp(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, ratios):
        """The interval is the sign test's, which assumes no distribution."""
        n, ordered = len(ratios), sorted(ratios)
        tails = itertools.accumulate(math.comb(n, k) for k in range(n))
        skipped = next(k for k, tail in enumerate(tails) if 40 * tail > 2**n) - 1
        return cls(ordered[skipped], statistics.median(ordered), ordered[-1 - skipped])

    def __str__(self):
        return f"{self.median:.3f}x ({self.low:.3f} to {self.high:.3f})"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def style_transfer():
    """The image transformation net of Johnson et al. (2016), with instance norm."""

    def block(inputs, outputs, size=3, stride=1):
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()

    return nn.Sequential(
        *(*block(3, 32, size=9), *block(32, 64, stride=2), *block(64, 128, stride=2)),
        *(Residual(*block(128, 128), *block(128, 128)[:2]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *block(128, 64)),
        *(nn.Upsample(scale_factor=2), *block(64, 32)),
        block(32, 3, size=9)[0],
    )


def smollm2():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, num_hidden_layers=30, tie_word_embeddings=True)
    return LlamaForCausalLM(config)


def monai_unet():
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)


def vae_decoder():
    """Stable Diffusion's, at a quarter of its width."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (32, 64, 128, 128))


def timm_case(name, model, batch, task, **fields):
    def build():
        import timm

        return timm.create_model(model)

    return Case(name, build, (batch, 3, 224, 224), task, **fields)


LAST = {"channels_last": True}
CASES = [
    Case("Style transfer", style_transfer, (1, 3, 256, 256), "inference", **LAST, target=1.2),
    Case("VAE decoder", vae_decoder, (1, 4, 16, 16), "inference"),
    timm_case("ResNet-18", "resnet18", 1, "inference", **LAST, share=2),
    timm_case("ViT-Tiny", "vit_tiny_patch16_224", 1, "inference", share=2),
    Case("SmolLM2-135M", smollm2, (1, 16), "decoding", target=1.05, share=3),
    timm_case("ConvNeXt-Atto", "convnext_atto", 4, "training", **LAST, share=3),
    timm_case("MobileNetV2", "mobilenetv2_100", 16, "training", **LAST, target=1.8, share=6),
    Case("MONAI UNet", monai_unet, (1, 1, 64, 64, 64), "training", share=5),
    timm_case("ResNet-50", "resnet50", 16, "training", target=1.12, share=18),
]


def training(model, x):
    def step():
        y = model(x)
        y.square().mean().backward()
        model.zero_grad()
        return y.detach()

    return step


def inference(model, x):
    return torch.no_grad()(lambda: model(x))


@torch.no_grad()
def decoding(model, prompt):
    """Each step decodes one fixed token. The prompt before them is not timed."""
    start = getattr(model, "_orig_mod", model)(prompt).cache

    def steps():
        while True:
            # Cropping the cache would change its strides, and so compile the model once more.
            cache = copy.deepcopy(start)
            for token in prompt[0, :NEW_TOKENS].tolist():
                yield model(torch.tensor([[token]]), cache=cache).logits

    return torch.no_grad()(steps().__next__)


def contenders(case, compiled):
    torch.manual_seed(0)
    stock = case.build().train(case.task == "training")
    x = torch.randint(1000, case.shape) if case.task == "decoding" else torch.randn(case.shape)
    if case.channels_last:
        stock, x = (each.to(memory_format=torch.channels_last) for each in (stock, x))

    def twin():
        # With the same parameters: where weights lie in memory can change a time by percents.
        return copy.deepcopy(stock, {id(p): p for p in stock.parameters()})

    models = {"stock": stock, "convert": anynorm.convert(twin())}
    if compiled:
        torch.compiler.reset()
        # A cache grows with every token, so say at once that its length varies.
        dynamic = case.task == "decoding" or None
        models["compile"] = torch.compile(twin(), backend="anynorm", dynamic=dynamic)
    task = {"training": training, "inference": inference, "decoding": decoding}[case.task]
    return {name: task(model, x) for name, model in models.items()}


def validate(case, steps):
    # A second step, because the first may have another graph.
    outputs = {name: torch.stack([step(), step()]) for name, step in steps.items()}
    for name, y in outputs.items():
        error = (y - outputs["stock"]).norm() / outputs["stock"].norm()
        if not error < 1e-3:
            raise SystemExit(f"{case}: the output of {name} is {error:.1e} from the stock one")


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(steps, end):
    """The stock model's times, and each contender's speed-up."""
    stock, *others = steps.values()
    times, ratios = [], [[] for _ in others]
    for rounds in itertools.count(1):
        # Two ratios of one contender never share a stock step: the interval needs them independent.
        if not times or len(others) == 1:
            times.append(timed(stock))
        for step, found in zip(others, ratios, strict=True):
            ours = timed(step)
            times.append(timed(stock))
            found.append(statistics.geometric_mean(times[-2:]) / ours)
        if rounds >= MIN_ROUNDS:
            results = list(map(SpeedUp.of, ratios))
            if time.perf_counter() > end or all(
                r.high - r.low < NARROW * r.median for r in results
            ):
                return times, rounds, results


def verdict(case, results):
    lows, _, highs = zip(*results, strict=True)
    if max(lows) >= case.target and min(lows) >= SLOWEST:
        return "met"
    return "missed" if max(highs) < case.target or min(highs) < SLOWEST else "undecided"


def peak_megabytes(step):
    """From the system's count: PyTorch's profiler would not see a buffer that anynorm reuses."""
    anynorm.empty_cache()  # It trims the C library's heap too.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = peak_resident_bytes()
    for _ in range(2):  # The second step meets the buffers that the first has left idle.
        step()
    return (peak_resident_bytes() - before) / 1e6


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def row(case, arguments, deadline):
    steps = contenders(case, arguments.compile)
    validate(case, steps)
    has_peaks = case.task == "training" and HAS_WARM  # That is, on Linux with glibc.
    peaks = list(map(peak_megabytes, steps.values())) if has_peaks else ()
    times, rounds, results = measure(steps, deadline or time.perf_counter() + arguments.seconds)
    return [
        str(case),
        f"{statistics.median(times) * 1e3:.0f}",
        str(rounds),
        *map(str, results),
        f"{case.target}x: {verdict(case, results)}",
        " / ".join(f"{peak:.0f}" for peak in peaks),
    ]


def rows(cases, arguments):
    """With `--minutes`, time that a row does not use goes to the rows after it."""
    start, deadline = time.perf_counter(), None
    for index, case in enumerate(cases):
        if arguments.minutes:
            now, shares = time.perf_counter(), sum(each.share for each in cases[index:])
            deadline = now + (start + 60 * arguments.minutes - now) * case.share / shares
        yield row(case, arguments, deadline)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="run the rows whose title has one of these")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--seconds", type=float, default=5, help="time to spend timing each row")
    budget.add_argument("--minutes", type=float, help="time for all the rows, set-up included")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    arguments = parser.parse_args()
    filters = [each.lower() for each in arguments.filters] or [""]
    cases = [case for case in CASES if any(each in str(case).lower() for each in filters)]
    if not cases:
        parser.error("no row matches; the rows are: " + "; ".join(map(str, CASES)))

    names = ["convert", "compile"] if arguments.compile else ["convert"]
    is_warm = "MALLOC_MMAP_MAX_" in os.environ or WARM_ALLOCATOR.items() <= os.environ.items()
    allocator = "warm" if is_warm else "default"
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {allocator} allocator.")
    print("Speed-ups are medians, with their 95% confidence intervals.\n")
    peaks = f"Peak MB: {' / '.join(['stock', *names])}"
    titles = ["Model", "Stock, ms", "Rounds", *names, "Target", peaks]
    for cells in itertools.chain([titles, ["---"] * len(titles)], rows(cases, arguments)):
        print(f"| {' | '.join(cells)} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
