"""Train a small UNet in Flax to find discs in noise, with anynorm's group norm and with Flax's.

Both start from the same parameters and see the same images. It needs `anynorm[flax]`.
"""

import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import anynorm.flax


class Block(nnx.Module):
    def __init__(self, inputs, outputs, fused, rngs):
        self.fused = fused
        self.conv = nnx.Conv(inputs, outputs, (3, 3), use_bias=False, rngs=rngs)
        library = anynorm.flax if fused else nnx
        self.norm = library.GroupNorm(outputs, num_groups=4, rngs=rngs)

    def __call__(self, x):
        if self.fused:
            return self.norm(self.conv(x), activation="silu")
        return nnx.silu(self.norm(self.conv(x)))


class UNet(nnx.Module):
    def __init__(self, fused, rngs, width=16):
        def stage(inputs, outputs):
            first = Block(inputs, outputs, fused, rngs)
            return nnx.Sequential(first, Block(outputs, outputs, fused, rngs))

        self.down = nnx.List([stage(1, width), stage(width, 2 * width)])
        self.bottom = stage(2 * width, 2 * width)
        self.up = nnx.List([stage(4 * width, width), stage(2 * width, width)])
        self.head = nnx.Conv(width, 1, (1, 1), rngs=rngs)

    def __call__(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = nnx.avg_pool(skips[-1], (2, 2), (2, 2))
        x = self.bottom(x)
        for stage in self.up:
            x = stage(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
        return self.head(x)


def discs(rng, size, batch=8):
    """Noisy images with a faint disc each, and where the discs are."""
    row, column = np.ogrid[:size, :size]
    top, left = rng.uniform(0.25, 0.75, (2, batch, 1, 1)) * size
    radius = rng.uniform(0.1, 0.25, (batch, 1, 1)) * size
    inside = np.float32(np.hypot(row - top, column - left) < radius)[..., None]
    return inside + rng.standard_normal(inside.shape, np.float32), inside


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss_of(model):
        return optax.sigmoid_binary_cross_entropy(model(images), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float


def train(fused, steps=60, size=64):
    model, rng = UNet(fused, nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    step = nnx.cached_partial(train_step, model, optimizer)
    losses, seconds = [], []
    for _ in range(steps):
        batch = jax.device_put(discs(rng, size))
        start = time.perf_counter()
        losses.append(float(step(*batch)))
        seconds.append(time.perf_counter() - start)
    return Run(losses, statistics.median(seconds))


def main():
    for name, fused in (("Flax", False), ("anynorm", True)):
        losses, seconds = train(fused)
        print(f"{name:8} loss {losses[0]:.4f} -> {losses[-1]:.4f}, {seconds * 1e3:.0f} ms a step")


if __name__ == "__main__":
    main()
