"""How much faster `anynorm.flax`'s norms are than Flax's own, under `jit` on the CPU.

A figure is the median ratio over rounds in which the two take turns. Each is called as a user calls
it, and waited for.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import anynorm.flax


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    activation: str | None = None
    dtype: str = "float32"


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
}


def programs(library, case):
    """The compiled forward pass, and that with backward, as functions of nothing."""
    module = getattr(library, case.norm)(case.shape[-1], dtype=case.dtype, rngs=nnx.Rngs(0))
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)
    values = np.random.default_rng(0).standard_normal((2, *case.shape), np.float32)
    x, dy = (jnp.asarray(each.astype(jnp.dtype(case.dtype))) for each in values)

    def forward(parameters, x, rest):
        module = nnx.merge(graph, parameters, rest, copy=True)
        if library is anynorm.flax:
            y = module(x, activation=case.activation)
        else:
            y = getattr(nnx, case.activation or "identity")(module(x))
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


def race(stock, ours, duration):
    """The median ratio, and our median time."""
    rounds, end = [], time.perf_counter() + duration
    while len(rounds) < 7 or time.perf_counter() < end:
        # Each runs twice, so that it finds the caches and the allocator as it left them itself.
        rounds.append([[seconds(run) for _ in range(2)][1] for run in (stock, ours)])
    ratio = statistics.median(theirs / own for theirs, own in rounds)
    return ratio, statistics.median(own for _, own in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"of {', '.join(SETS)}")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    arguments = parser.parse_args()
    print("| Norm | Input | Ours, ms | Forward | With backward |\n|---|---|--:|--:|--:|")
    for case in (case for name in arguments.sets for case in SETS[name]):
        pairs = zip(programs(nnx, case), programs(anynorm.flax, case), strict=True)
        (forward, own), (both, _) = (race(*pair, arguments.seconds) for pair in pairs)
        norm = case.norm + (f", {case.activation}" if case.activation else "")
        shape = "x".join(map(str, case.shape)) + (
            "" if case.dtype == "float32" else f", {case.dtype}"
        )
        print(f"| {norm} | {shape} | {own * 1e3:.2f} | {forward:.1f}x | {both:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
