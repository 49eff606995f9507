"""The cost of a call, against `torch.nn.functional`: on repeated shapes, and on ever new ones.

Times are in microseconds, for float32 on one thread, and the two libraries take turns.
"""

import gc
import itertools
import random
import statistics
import time
import timeit
import tracemalloc

import torch

import anynorm

LIBRARIES = (anynorm, torch.nn.functional)
ROUNDS, CALLS_PER_ROUND = 300, 20
NEW_SHAPES, NEW_SHAPE_VALUES = 400, 50_000
CYCLED_SHAPES = 10_000

# Each takes the library, the input, and a weight, bias, mean and variance for each channel.
NORMS = {
    "`layer_norm`": lambda f, x, w, b, mean, var: f.layer_norm(x, w.shape, w, b),
    "`rms_norm`": lambda f, x, w, b, mean, var: f.rms_norm(x, w.shape, w, 1e-6),
    "`group_norm`": lambda f, x, w, b, mean, var: f.group_norm(x, 4, w, b),
    "`batch_norm`, eval": lambda f, x, w, b, mean, var: f.batch_norm(x, mean, var, w, b),
    "`batch_norm`, training": lambda f, x, w, b, mean, var: f.batch_norm(x, mean, var, w, b, True),
}


def reduces_last_axis(name):
    return name in ("`layer_norm`", "`rms_norm`")


def steps(name, shape, backward):
    """For each library, a function that makes one call, with its backward pass if asked."""
    channels = shape[-1] if reduces_last_axis(name) else shape[1]
    x, weight, bias = (torch.randn(s, requires_grad=backward) for s in (shape, channels, channels))
    arguments = x, weight, bias, torch.zeros(channels), torch.ones(channels)
    leaves, dy = (x, weight) if name == "`rms_norm`" else (x, weight, bias), torch.randn(shape)
    norm = NORMS[name]
    if backward:
        return [lambda f=f: torch.autograd.grad(norm(f, *arguments), leaves, dy) for f in LIBRARIES]
    return [lambda f=f: norm(f, *arguments) for f in LIBRARIES]


def repeated(name, backward):
    pair = steps(name, (1, 1, 576) if reduces_last_axis(name) else (2, 16, 4, 4), backward)
    torch.testing.assert_close(*(step() for step in pair), atol=1e-4, rtol=1e-4)
    timers = [timeit.Timer(step) for step in pair]
    rounds = [[timer.timeit(CALLS_PER_ROUND) for timer in timers] for _ in range(ROUNDS)]
    # The machine's speed drifts, so both times are taken from the round with the median ratio.
    rounds.sort(key=lambda times: times[0] / times[1])
    return [seconds / CALLS_PER_ROUND for seconds in rounds[ROUNDS // 2]]


def never_seen(name, backward):
    """The mean over shapes that differ in every axis, each of which is called only once."""
    shapes = []
    for batch, channels in itertools.product(range(2, 12), range(32, 32 + 4 * 41, 4)):
        length = NEW_SHAPE_VALUES // (batch * channels)
        shapes.append(
            (batch, length, channels) if reduces_last_axis(name) else (batch, channels, length)
        )
    random.Random(0).shuffle(shapes)
    for step in steps(name, shapes.pop(), backward):  # This one compiles the kernels.
        step()
    times = [[], []]
    for turn, shape in enumerate(shapes[:NEW_SHAPES]):
        # Whoever goes second finds the input in the cache.
        pairs = list(zip(steps(name, shape, backward), times, strict=True))
        for step, own in pairs if turn % 2 else pairs[::-1]:
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [statistics.fmean(own) for own in times]


def table(title, measure):
    print(f"| {title} | anynorm | PyTorch | Ratio | With backward | PyTorch | Ratio |")
    print("|---" + "|--:" * 6 + "|")
    for name in NORMS:
        cells = [name]
        for backward in (False, True):
            ours, stock = measure(name, backward)
            cells += f"{ours * 1e6:.1f}", f"{stock * 1e6:.1f}", f"{ours / stock:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def cycle():
    """Forward and backward through many sequence lengths, watching memory and the collector."""
    tokens, weight = torch.randn(CYCLED_SHAPES + 2, 8), torch.ones(8, requires_grad=True)

    def run(lengths):
        for length in lengths:
            x = tokens[:length].requires_grad_()
            torch.autograd.grad(anynorm.layer_norm(x, 8, weight), (x, weight), x)

    marks = []
    run(range(2, 1000))  # Python keeps some freed objects for reuse.
    gc.collect()
    gc.callbacks.append(lambda phase, info: marks.append(time.perf_counter()))
    tracemalloc.start()
    run(range(2, CYCLED_SHAPES + 2))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.callbacks.pop()
    pauses = [stop - start for start, stop in zip(marks[::2], marks[1::2], strict=True)]
    print(
        f"{CYCLED_SHAPES:,} shapes leave {kept / 1e3:.1f} kB of Python objects, and cause "
        f"{len(pauses)} collection(s); the longest takes {max(pauses, default=0) * 1e3:.2f} ms."
    )


def main():
    torch.set_num_threads(1)  # A second thread only slows calls this small.
    table("Repeated, about 500 values", repeated)
    table(f"Never seen, about {NEW_SHAPE_VALUES:,} values", never_seen)
    cycle()


if __name__ == "__main__":
    main()
