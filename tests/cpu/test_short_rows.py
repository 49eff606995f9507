"""Contiguous inputs on few pixels: batch norm as columns, and group norm's sums by line."""

import re

import numpy as np
import pytest

from anynorm import batch_norm, explain, group_norm
from tests.support import assert_same_bits, check, evaluate, every_other, noise


def sweep_of(*args, **kwargs):
    text = explain(batch_norm, *args, None, None, training=True, **kwargs)
    return re.search(r"kernel: +(\w+)", text)[1]


def test_batch_norm_sweeps_columns_if_it_has_few_pixels_and_more_samples():
    assert sweep_of(noise((5, 3, 2, 2))) == sweep_of(noise((33, 3, 32))) == "columns"
    assert sweep_of(noise((4, 3, 2, 2))) == sweep_of(noise((99, 3, 33))) == "rows"
    # In columns, this operand would have to be copied.
    assert sweep_of(noise((5, 3, 2, 2)), residual=noise((5, 3, 1, 1))) == "rows"


@pytest.mark.only("cpu")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sample_in_eval_mode_has_the_same_bits_in_rows_and_in_columns(backend, dtype):
    x, dy = (noise((20, 6, 3, 3), dtype, seed=seed) for seed in (0, 1))
    given = [abs(noise(6, dtype, seed=seed)) for seed in range(2, 6)]

    batch = evaluate(backend, batch_norm, x, *given, activation="silu", dy=dy)
    alone = evaluate(backend, batch_norm, x[:2], *given, activation="silu", dy=dy[:2])

    assert_same_bits(batch.y[:2], alone.y)
    assert_same_bits(batch.grads["input"][:2], alone.grads["input"])


@pytest.mark.only("cpu", "numpy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", [np.asarray, every_other], ids=["dense", "with gaps"])
def test_each_channel_of_a_group_adds_to_its_own_gradients(backend, dtype, layout):
    for members, pixels in [(3, 4), (4, 16), (8, 17), (33, 4), (77, 49), (5, 512), (1100, 16)]:
        channels = 2 * members
        weight, bias = (layout(noise(channels, dtype, seed=seed)) for seed in (1, 2))

        check(backend, group_norm, noise((3, channels, pixels), dtype), 2, weight, bias)
