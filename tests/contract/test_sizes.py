"""Every tail of a vector, block and task is computed, and so is nothing at all."""

import numpy as np
import pytest

from anynorm import backward, batch_norm, group_norm, instance_norm, layer_norm, standardize
from anynorm.testing import assert_close
from tests.support import (
    NORMS,
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    on_kernels,
    sweep_case,
    values,
)


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_tail_length_is_right(backend, sweep, dtype):
    for length in range(1, 35):
        for lane, run in ((length, 3), (19, length + 1)):
            fn, given = sweep_case(sweep, lane, run, dtype, mean=1)
            check(backend, fn, **given)


@on_kernels
@pytest.mark.parametrize("sweep", SWEEPS)
def test_sizes_around_the_ends_of_blocks_are_right(backend, sweep):
    for size in (2**power + step for power in range(6, 15) for step in (-1, 0, 1)):
        for lane, run in ((size, 3), (3, size)):
            fn, given = sweep_case(sweep, lane, run, mean=1)
            check(backend, fn, **given)


@on_kernels
@pytest.mark.parametrize(("lane", "run"), [(100_003, 2), (2, 100_003), (67, 3001), (521, 389)])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_work_that_is_split_between_tasks_is_right(backend, sweep, lane, run):
    fn, given = sweep_case(sweep, lane, run, mean=1)
    # A slope gives each block another mean, so a wrong merge cannot hide.
    x = given["input"]
    x += np.linspace(0, 9, x.size, dtype=x.dtype).reshape(x.shape)

    check(backend, fn, **given)


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sweep", ["batch-last", "instance-last", "group-last"])
def test_few_channels_last_are_right_over_many_pixels(backend, sweep, dtype):
    # A count of pixels with many divisors lets short lines be joined into whole vectors.
    for channels in (1, 2, 3, 5, 8, 12, 24):
        fn, given = sweep_case(sweep, channels, 48 * 60, dtype, mean=1)
        check(backend, fn, **given)


@on_kernels
def test_one_statistic_may_span_a_whole_large_array(backend):
    check(backend, standardize, noise((701, 1003), mean=5), None)


@pytest.mark.interpreter(slow=True)
@on_kernels
def test_there_may_be_more_rows_than_a_gpu_grid_has(backend):
    check(backend, layer_norm, **arguments(layer_norm, noise((70_001, 12))))


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize(("shape", "groups"), [((2, 15, 7, 9), 5), ((2, 67, 3, 3), 67)])
def test_sizes_may_be_odd(backend, shape, groups, layout):
    check(backend, group_norm, **arguments(group_norm, layout(noise(shape)), num_groups=groups))


EMPTY = [(0, 2, 2), (2, 2, 0), (2, 0, 2)]


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", EMPTY, ids=str)
@pytest.mark.parametrize("fn", NORMS)
def test_an_empty_input_gives_an_empty_output_and_zero_gradients(backend, fn, shape):
    given = arguments(fn, noise(shape))

    result = evaluate(backend, fn, **given, dy=noise(shape))

    assert result.y.shape == result.grads["input"].shape == shape
    for name in given.keys() & {"weight", "bias"}:
        assert_same_bits(result.grads[name], np.zeros_like(given[name]))


@pytest.mark.parametrize("shape", EMPTY, ids=str)
def test_an_empty_input_needs_no_saved_statistics(backend, shape):
    given = arguments(layer_norm, noise(shape))

    assert not values(backend.run(backward, layer_norm, noise(shape), **given).weight).any()


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", EMPTY, ids=str)
@pytest.mark.parametrize("fn", [batch_norm, instance_norm])
def test_an_empty_input_leaves_running_statistics_alone(backend, fn, shape):
    running = {"running_mean": noise(shape[1]), "running_var": noise(shape[1], mean=9)}

    result = evaluate(backend, fn, **arguments(fn, noise(shape), **running))

    for name, before in running.items():
        assert_same_bits(result.arguments[name], before)


@pytest.mark.slow
@on_kernels
@pytest.mark.parametrize("axis", [1, 0], ids=["rows", "columns"])
def test_offsets_past_two_to_the_31_are_right(backend, axis):
    # The rows repeat with a period that divides no power of two, so a wrapped offset shows, and
    # one period has the statistics of the whole.
    period, repeats = 5, 104_858
    x, dy = (noise((period, 4096), "bfloat16", seed=seed) for seed in (0, 1))
    expected = check(backend, standardize, x, axis, dy=dy)
    large_x, large_dy = (backend.array(each).repeat(repeats, 1) for each in (x, dy))
    assert large_x.numel() > 2**31

    y, stats = backend(standardize, large_x, axis, return_stats=True)
    ends = y[:period].clone(), y[-period:].clone()
    del y
    dx = backend(backward, standardize, large_dy, large_x, axis, saved=stats).input

    for end in ends:
        assert_close(end, expected.y)
    for end in (dx[:period], dx[-period:]):
        assert_close(end, expected.grads["input"], gradient=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_on_few_pixels_is_right(backend, training):
    for samples, channels, pixels in [(3, 5, 2), (10, 7, 9), (300, 3, 4), (33, 40, 32)]:
        x = noise((samples, channels, pixels), mean=3)
        running = noise(channels, seed=1), abs(noise(channels, seed=2))
        parameters = noise(channels, seed=3), noise(channels, seed=4)

        check(backend, batch_norm, x, *running, *parameters, training, activation="relu")
