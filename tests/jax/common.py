"""One fused norm, with its float64 counterpart in plain `jax.numpy` for JAX to transform."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import anynorm
from anynorm.testing import assert_close
from tests.support import noise

SHAPE = (4, 5, 7, 6)
X, DY = noise(SHAPE, mean=1000), noise(SHAPE, seed=9)
WEIGHT, BIAS = noise(6, seed=1, mean=1, spread=0.5), noise(6, seed=2)
OPTIONS = {"channel_axis": -1, "activation": "silu"}


def ours(x, weight, bias, **options):
    return anynorm.group_norm(x, 2, weight, bias, **OPTIONS, **options)


def plain(x, weight, bias):
    groups = x.reshape(len(x), -1, 2, 3)
    deviation = groups - groups.mean((1, 3), keepdims=True)
    x_hat = deviation / jnp.sqrt((deviation**2).mean((1, 3), keepdims=True) + 1e-5)
    return jax.nn.silu(x_hat.reshape(x.shape) * weight + bias)


def operands():
    return tuple(map(jnp.asarray, (X, WEIGHT, BIAS)))


def gradients(norm, dy=DY):
    return jax.grad(lambda *operands: (norm(*operands) * dy).sum(), (0, 1, 2))


def assert_transforms_alike(transform, *arrays):
    """`transform(ours)` in float32 must be within a gradient's tolerance of that of `plain`."""
    arrays = arrays or (X, WEIGHT, BIAS)
    found = jax.jit(transform(ours))(*arrays)
    with jax.enable_x64(True):
        expected = jax.jit(transform(plain))(*(each.astype(np.float64) for each in arrays))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for actual, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert actual.dtype == "float32"
        assert_close(actual, exact, gradient=True)


def custom_calls(function, *arguments):
    """How often the compiled program calls each kind of our kernels, or anything else."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return Counter(re.findall(r'custom_call_target="(?:anynorm_)?([a-z]+)', text))
