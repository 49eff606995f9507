"""The CPU's column sweep: joined lines, narrow tiles, and statistics that span several lanes."""

import numpy as np
import pytest

from anynorm import backward, group_norm, moments
from tests.support import (
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    cropped,
    evaluate,
    noise,
    sweep_case,
    values,
)

pytestmark = pytest.mark.only("cpu", "numpy")

SHAPE = (2, 8, 32, 32)  # Its lines of 8 channels are joined, unless an operand prevents it.
OPERANDS = {
    "dense residual": lambda: {"residual": channels_last(noise(SHAPE, seed=1))},
    "broadcast residual": lambda: {"residual": noise((2, 8, 1, 1), seed=1)},
    "residual for each pixel": lambda: {"residual": noise((2, 1, 32, 32), seed=1)},
    "transposed residual": lambda: {"residual": noise(SHAPE, seed=1)},
    "residual with gaps": lambda: {"residual": channels_last(noise((2, 9, 32, 32)))[:, 1:]},
    "transposed out": lambda: {"out": contiguous(noise(SHAPE))},
    "cropped out": lambda: {"out": cropped(noise(SHAPE))},
}


@pytest.mark.parametrize("name", OPERANDS)
def test_moments_alone_are_the_forwards_whatever_else_that_reads_or_writes(backend, name):
    x, dy = channels_last(noise(SHAPE, mean=3)), channels_last(noise(SHAPE, seed=2))
    operands = OPERANDS[name]()

    _, saved = group_norm(x, 4, **operands, return_stats=True)
    alone = moments(group_norm, x, 4, **operands)

    assert_same_bits(alone.mean, saved.mean)
    assert_same_bits(alone.var, saved.var)
    if "out" not in operands:
        recomputed = backward(group_norm, dy, x, 4, **operands)
        reused = backward(group_norm, dy, x, 4, **operands, saved=saved)
        assert_same_bits(recomputed.input, reused.input)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("channels", "groups"), [(320, 32), (330, 330), (700, 7)])
def test_tiles_narrowed_for_many_threads_change_no_bit(
    backend, set_threads, channels, groups, dtype
):
    x, dy = (channels_last(noise((1, channels, 23, 19), dtype, seed=seed)) for seed in (0, 1))
    weight, bias = (noise((channels,), dtype, seed=seed) for seed in (2, 3))

    results = []
    for threads in (1, 8):
        set_threads(threads)
        results.append(evaluate(backend, group_norm, x, groups, weight, bias, dy=dy).arrays())

    for name, expected in results[0].items():
        assert_same_bits(results[1][name], expected, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_group_whose_first_channel_is_far_from_the_rest_is_right(backend, dtype):
    x = noise((1, 4096, 3, 3), dtype)
    x[:, 0] += 1e6

    check(backend, group_norm, channels_last(x), 1)


@pytest.mark.parametrize(("dtype", "value"), [("float32", 1e30 / 3), ("float64", 1e150 / 3)])
def test_a_constant_group_has_no_variance_even_if_its_first_channel_is_masked(
    backend, dtype, value
):
    fn, given = sweep_case("group-last", 7, 333, dtype)
    given["input"][...] = value
    mask = channels_last(noise(given["input"].shape) > -1)
    mask[:, 0] = False

    stats = moments(fn, **given, mask=mask)

    assert np.all(values(stats.mean) == given["input"].flat[0])
    assert np.all(values(stats.var) == 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_transposed_input_of_any_size_is_right(backend, dtype):
    # Each side is below, at or just past a size of the blocks that are transposed at a time.
    for pixels in (2, 4, 7, 9, 33, 67):
        for channels in (3, 5, 17, 35):
            fn, given = sweep_case("layer-transposed", pixels, channels, dtype)
            check(backend, fn, **given)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pixels", [5, 67])
def test_a_transposed_input_is_right_in_any_number_of_parts_and_blocks(backend, pixels, dtype):
    # The backward keeps GELU's gradient between its passes, but only for a run of one block.
    for channels in (32, 63, 64, 65, 1024, 1025):
        fn, given = sweep_case("layer-transposed", pixels, channels, dtype)
        check(backend, fn, **given, activation="gelu")
