"""How much faster `anynorm.flax`'s norms are than Flax's own, under `jit` on the CPU.

A figure is the median ratio over rounds in which the two take turns. Each is called as a user calls
it, and waited for. "Copy" is the speed-up that one elementwise pass has over Flax's forward, and so
about the most that any forward can gain. The warm allocator spares all of them the page faults.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import anynorm.flax
from anynorm._bench.process import WARM_ALLOCATOR


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    activation: str | None = None
    dtype: str = "float32"
    is_masked: bool = False


IMAGES = (8, 64, 64, 128), (2, 32, 32, 320), (1, 256, 256, 32), (2, 32, 32, 32, 32)
TOKENS = (8, 197, 768), (2, 1024, 2048), (128, 784), (3136, 32)
SETS = {
    "fused": [
        *(Case("GroupNorm", shape, "silu") for shape in IMAGES),
        *(Case("InstanceNorm", shape, "leaky_relu") for shape in IMAGES),
        Case("GroupNorm", IMAGES[0], "silu", "bfloat16"),
    ],
    "images": [
        Case(norm, shape)
        for norm in ("GroupNorm", "InstanceNorm", "BatchNorm")
        for shape in (IMAGES[0], (2, 28, 28, 64), (4, 7, 7, 512))
    ],
    "tokens": [
        *(Case(norm, shape) for norm in ("LayerNorm", "RMSNorm") for shape in TOKENS),
        Case("RMSNorm", TOKENS[0], dtype="bfloat16"),
        Case("BatchNorm", (256, 400)),
    ],
    "masked": [
        Case(norm, (8, 500, 256), is_masked=True)
        for norm in ("BatchNorm", "InstanceNorm", "LayerNorm")
    ],
}


def programs(library, case):
    """The compiled forward pass, and that with backward, as functions of nothing."""
    module = getattr(library, case.norm)(case.shape[-1], dtype=case.dtype, rngs=nnx.Rngs(0))
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)
    values = np.random.default_rng(0).standard_normal((2, *case.shape), np.float32)
    x, dy = (jnp.asarray(each.astype(jnp.dtype(case.dtype))) for each in values)

    mask = (values[0, ..., :1] > -1) if case.is_masked else None

    def forward(parameters, x, rest):
        module = nnx.merge(graph, parameters, rest, copy=True)
        if library is anynorm.flax:
            y = module(x, mask=mask, activation=case.activation)
        else:
            y = getattr(nnx, case.activation or "identity")(module(x, mask=mask))
        return y, jax.tree.leaves(nnx.state(module, nnx.BatchStat))

    def both(parameters, x, rest, dy):
        y, pull_back, rest = jax.vjp(
            lambda *each: forward(*each, rest), parameters, x, has_aux=True
        )
        # In a model the gradient comes after the output, so XLA cannot merge the two passes.
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, rest, pull_back(dy)

    return compiled(forward, parameters, x, rest), compiled(both, parameters, x, rest, dy)


def compiled(function, *arguments):
    """Flat lists go in and out, so that no time is spent on Flax's trees."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves))))
    flat(leaves)
    return lambda: flat(leaves)[0].block_until_ready()


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(contenders, duration):
    """Each one's median time over that of the first, and that time itself."""
    rounds, end = [], time.perf_counter() + duration
    while len(rounds) < 5 or time.perf_counter() < end:
        # The caches take about five calls to forget the one before.
        turns = ([seconds(run) for _ in range(9)][-3:] for run in contenders)
        rounds.append([statistics.median(turn) for turn in turns])
    times = np.array(rounds)
    return np.median(times / times[:, :1], 0), np.median(times[:, 0])


def measure(case, duration):
    ours, stock = programs(anynorm.flax, case), programs(nnx, case)
    copy = compiled(jnp.negative, jnp.asarray(np.ones(case.shape, jnp.dtype(case.dtype))))
    (_, forward, floor), own = race([ours[0], stock[0], copy], duration)
    (_, both), _ = race([ours[1], stock[1]], duration)
    norm = ", ".join(filter(None, [case.norm, case.activation, "masked" * case.is_masked]))
    shape = "x".join(map(str, case.shape)) + f", {case.dtype}" * (case.dtype != "float32")
    figures = f"{own * 1e3:.2f} | {forward:.1f}x | {forward / floor:.1f}x | {both:.1f}x"
    return f"| {norm} | {shape} | {figures} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"of {', '.join(SETS)}")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    parser.add_argument("--allocator", choices=["warm", "default"], default="warm")
    arguments = parser.parse_args()
    if arguments.allocator == "warm" and not WARM_ALLOCATOR.items() <= os.environ.items():
        sys.exit(subprocess.call(sys.orig_argv, env=os.environ | WARM_ALLOCATOR))
    print("| Norm | Input | Ours, ms | Forward | Copy | With backward |")
    print("|---|---|--:|--:|--:|--:|")
    for name in arguments.sets:
        for case in SETS[name]:
            print(measure(case, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
