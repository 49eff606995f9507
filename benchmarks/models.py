"""Whole models against stock eager PyTorch: after `convert`, and compiled with backend="anynorm".

    python benchmarks/models.py [--seconds S] [--no-compile] [FILTER ...]

Weights are random, so nothing is downloaded. Every contender's output is checked against the stock
model's before any is timed. The contenders take turns, and a speed-up is the median of the ratios
of each round. Peak memory is what a training step's tensors need beyond the model's own.
"""

import argparse
import copy
import itertools
import os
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

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "tests/models/libraries.py"))

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would write into the table.

NEW_TOKENS = 8
MIN_ROUNDS = 6


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    task: str  # "training", "inference" or "decoding".
    channels_last: bool = False

    def __str__(self):
        layout = ", channels-last" * self.channels_last
        return f"{self.name} {self.task}{layout}, {'x'.join(map(str, self.shape))}"


def timm_model(name):
    import timm

    return timm.create_model(name)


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


CASES = [
    Case("MobileNetV2", lambda: timm_model("mobilenetv2_100"), (8, 3, 224, 224), "training", True),
    Case("Style transfer", style_transfer, (1, 3, 256, 256), "inference", True),
    Case("ResNet-50", lambda: timm_model("resnet50"), (4, 3, 224, 224), "training"),
    Case("SmolLM2-135M", smollm2, (1, 16), "decoding"),
    Case("ResNet-18", lambda: timm_model("resnet18"), (1, 3, 224, 224), "inference", True),
    Case("ConvNeXt-Atto", lambda: timm_model("convnext_atto"), (4, 3, 224, 224), "training", True),
    Case("ViT-Tiny", lambda: timm_model("vit_tiny_patch16_224"), (1, 3, 224, 224), "inference"),
    Case("MONAI UNet", monai_unet, (1, 1, 64, 64, 64), "training"),
    Case("VAE decoder", vae_decoder, (1, 4, 16, 16), "inference"),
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
    """Given tokens, one at a time, after a prompt that is not timed."""
    start = getattr(model, "_orig_mod", model)(prompt).cache

    @torch.no_grad()
    def step():
        # Cropping the cache would change its strides, and so compile the model once more.
        cache = copy.deepcopy(start)
        for token in prompt[0, :NEW_TOKENS].tolist():
            logits = model(torch.tensor([[token]]), cache=cache).logits
        return logits

    return step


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
    outputs = {name: step() for name, step in steps.items()}
    for name, y in outputs.items():
        error = (y - outputs["stock"]).norm() / outputs["stock"].norm()
        if not error < 1e-3:
            raise SystemExit(f"{case}: the output of {name} is {error:.1e} from the stock one")


def measure(steps, seconds):
    times = {name: [] for name in steps}
    end = time.perf_counter() + seconds
    for rounds, order in enumerate(itertools.cycle(itertools.permutations(steps))):
        if rounds >= MIN_ROUNDS and time.perf_counter() > end:
            return times
        for name in order:
            start = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - start)


def peak_megabytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def row(case, arguments):
    steps = contenders(case, arguments.compile)
    validate(case, steps)
    times = measure(steps, arguments.seconds)
    stock = times.pop("stock")
    cells = [str(case), f"{statistics.median(stock) * 1e3:.0f}"]
    for ours in times.values():
        ratios = [a / b for a, b in zip(stock, ours, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        cells.append(f"{median:.2f}x ({low:.2f} to {high:.2f})")
    peaks = map(peak_megabytes, steps.values()) if case.task == "training" else ()
    return [*cells, " / ".join(f"{peak:.0f}" for peak in peaks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="run the rows whose title has one of these")
    parser.add_argument("--seconds", type=float, default=5, help="time to spend timing each row")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    arguments = parser.parse_args()
    filters = [each.lower() for each in arguments.filters] or [""]
    cases = [case for case in CASES if any(each in str(case).lower() for each in filters)]
    if not cases:
        parser.error("no row matches; the rows are: " + "; ".join(map(str, CASES)))

    names = ["convert", "compile"][: 1 + arguments.compile]
    allocator = "warm" if "MALLOC_MMAP_MAX_" in os.environ else "default"
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {allocator} allocator.")
    print("Speed-ups are medians, with their quartiles.\n")
    titles = ["Model", "Stock, ms", *names, f"Peak MB: {' / '.join(['stock', *names])}"]
    rows = (row(case, arguments) for case in cases)
    for cells in itertools.chain([titles, ["---"] * len(titles)], rows):
        print(f"| {' | '.join(cells)} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
