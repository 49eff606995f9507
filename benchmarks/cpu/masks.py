"""The time of a masked call over that of the same call without a mask, on the CPU."""

import argparse
import statistics
import time
from functools import partial

import torch

import anynorm

SPEECH, IMAGES, TOKENS = (8, 256, 1000), (8, 128, 48, 48), (8, 256, 768)
LAST = torch.channels_last
# A norm, the input's shape, the mask's shape, and any other memory format of both.
CASES = [
    ("batch", SPEECH, (8, 1, 1000)),
    ("instance", SPEECH, (8, 1, 1000)),
    ("group", SPEECH, (8, 1, 1000)),
    *[
        (norm, IMAGES, (8, 1, 48, 48), *more)
        for norm in ("batch", "group")
        for more in ([], [LAST])
    ],
    *[("batch", IMAGES, (8, 1, 1, 1), *more) for more in ([], [LAST])],
    *[("instance", IMAGES, IMAGES, *more) for more in ([], [LAST])],
    ("layer", TOKENS, (8, 256, 1)),
    ("rms", TOKENS, (8, 256, 1)),
    ("layer", TOKENS, TOKENS),
]


def call_of(norm, x):
    """The function with its arguments, and the parameters among them."""
    size = x.shape[-1 if norm in ("layer", "rms") else 1]
    weight, bias = (torch.randn(size).requires_grad_() for _ in range(2))
    arguments = {
        "batch": (torch.zeros(size), torch.ones(size), weight, bias, True),
        "instance": (None, None, weight, bias),
        "group": (32, weight, bias),
        "layer": (size, weight, bias),
        "rms": (size, weight),
    }[norm]
    parameters = [weight] if norm == "rms" else [weight, bias]
    return partial(getattr(anynorm, f"{norm}_norm"), x, *arguments), parameters


def padding(shape):
    """Each sample keeps between half and all of the last axis that the mask has."""
    axis = max(axis for axis, size in enumerate(shape) if size > 1)
    if axis == 0:
        return (torch.arange(shape[0]) % 4 < 3).reshape(shape)
    lengths = torch.linspace(0.5, 1, shape[0]).reshape(-1, *[1] * (len(shape) - 1)) * shape[axis]
    positions = torch.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return (positions < lengths).expand(shape)


def ratio(step, mask, rounds):
    """The median over rounds in which the two calls take turns."""

    def seconds(mask):
        start = time.perf_counter()
        step(mask)
        return time.perf_counter() - start

    step(mask), step(None)  # These compile.
    return statistics.median(seconds(mask) / seconds(None) for _ in range(rounds))


def measure(dtype, rounds, norm, shape, mask_shape, layout=torch.contiguous_format):
    x, dy = (torch.randn(shape).to(dtype, memory_format=layout) for _ in range(2))
    mask = padding(mask_shape).contiguous(memory_format=layout)
    call, parameters = call_of(norm, x.requires_grad_())

    def forward(mask):
        with torch.no_grad():
            call(mask=mask)

    def both(mask):
        torch.autograd.grad(call(mask=mask), [x, *parameters], dy)

    return [ratio(step, mask, rounds) for step in (forward, both)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    print("| Norm | Input | Mask | Forward | With backward |\n|---|---|---|--:|--:|")
    for case in CASES:
        norm, *shapes = case[:3]
        x, mask = ("x".join(map(str, shape)) for shape in shapes)
        forward, both = measure(getattr(torch, arguments.dtype), arguments.rounds, *case)
        layout = ", channels-last" if LAST in case else ""
        print(f"| {norm} | {x}{layout} | {mask} | {forward:.2f} | {both:.2f} |", flush=True)


if __name__ == "__main__":
    main()
