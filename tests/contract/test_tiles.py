"""`moments`, merged `Stats` and `stats=` give the whole tensor's result from its pieces."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import anynorm
from anynorm import Stats, backward, batch_norm, instance_norm, layer_norm, moments, standardize
from anynorm.testing import assert_close
from examples import seamless_tiles
from tests.support import (
    NORMS,
    arguments,
    assert_same_bits,
    channels_last,
    contiguous,
    noise,
    oracle,
    values,
)
from tests.support.checkout import ROOT

SHAPE = (2, 6, 5, 7)


def cut(fn, x, mask=None):
    """The keywords of tiles along a reduced axis: an empty one, a thin one and the rest."""
    axis = 1 if fn is standardize else 3
    masks = [None] * 3 if mask is None else np.split(mask, [0, 1], axis)
    return axis, [
        arguments(fn, tile, weight=None, mask=part) | _no_bias(fn)
        for tile, part in zip(np.split(x, [0, 1], axis), masks, strict=True)
    ]


def _no_bias(fn):
    return {} if fn.__name__ == "rms_norm" else {"bias": None}


def check_tiles(backend, fn, x, mask=None):
    truth = oracle.Truth(fn.__name__, **arguments(fn, x, weight=None, mask=mask) | _no_bias(fn))
    axis, tiles = cut(fn, x, mask)

    stats = sum(backend.run(moments, fn, **tile) for tile in tiles)
    stats = pickle.loads(pickle.dumps(stats))
    y = [values(backend(fn, **backend.place(tile), stats=stats)) for tile in tiles]

    scale = truth.ratio if x.dtype == np.float64 else None
    assert_close(np.concatenate(y, axis).astype(x.dtype), truth.y.value, scale=scale)
    if mask is None:
        assert type(stats.count) is int and stats.count == truth.count
    else:
        np.testing.assert_array_equal(values(stats.count), truth.count)


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize("fn", NORMS)
def test_tiles_give_the_whole_tensors_result(backend, fn, mean):
    check_tiles(backend, fn, noise(SHAPE, mean=mean))


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_masked_tiles_merge_by_their_own_counts(backend, layout):
    mask = noise((2, 1, 5, 7), seed=4) > 0
    mask[0] = False

    check_tiles(
        backend, instance_norm, layout(np.where(mask, noise(SHAPE, mean=1e6), np.nan)), mask
    )


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e-30), ("float32", 1e30), ("float64", 1e150)]
)
def test_merging_keeps_the_range(dtype, size):
    x = noise((4, 50), dtype, mean=3 * size, spread=size)

    stats = sum(moments(standardize, row, None, eps=0) for row in x)

    truth = oracle.Truth("standardize", input=x, eps=0)
    assert_close(standardize(x, None, eps=0, stats=stats), truth.y.value, scale=truth.ratio)


def test_thousands_of_single_values_at_a_large_mean_merge_accurately():
    x = np.sort(noise(3000, mean=1e7))

    stats = sum(Stats(1, np.array(float(value)), np.array(0.0)) for value in x)

    assert_close(standardize(x, 0, stats=stats), oracle.Truth("standardize", input=x).y.value)


def test_constant_tiles_standardize_to_exactly_zero(backend):
    x = backend.array(np.full((3, 47), 200.3))
    options = {"backend": "reference"}

    stats = sum(moments(standardize, x[:, :size], 1, **options) for size in (3, 7, 47, 11))

    assert not values(standardize(x, 1, stats=stats, **options)).any()


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_moments_are_the_forwards_to_the_bit_and_write_nothing(backend, layout):
    running = {"running_mean": noise(6), "running_var": noise(6, mean=9)}
    given = backend.place(arguments(batch_norm, layout(noise(SHAPE)), **running))

    stats = backend(moments, batch_norm, **given)

    assert_same_bits(given["running_var"], running["running_var"])
    _, expected = backend(batch_norm, **given, return_stats=True)
    assert stats.count == expected.count
    assert_same_bits(stats.mean, expected.mean)
    assert_same_bits(stats.var, expected.var)


def test_a_tile_may_have_one_value_per_channel(backend):
    x = noise((2, 6, 1, 1))

    stats = backend.run(moments, instance_norm, x)

    assert stats.count == 1 and not values(stats.var).any()
    assert_same_bits(stats.mean, values(x[..., 0, 0]))


def test_moments_in_eval_mode_are_the_running_statistics():
    stats = moments(batch_norm, noise(SHAPE), noise(6), noise(6, mean=9))

    assert stats.count is None
    assert_same_bits(stats.mean, values(noise(6)))


@pytest.mark.only("reference")
@pytest.mark.parametrize("count", [0, np.zeros(3)], ids=["integer", "array"])
def test_a_count_of_zero_is_the_identity_whatever_its_mean(backend, count):
    nothing = Stats(*backend.place([count, np.full(3, np.nan), np.full(3, np.inf)]))
    stats = backend.run(moments, layer_norm, noise((3, 7), mean=1e6), 7)

    for merged in (nothing + stats, stats + nothing, sum([stats]), nothing + nothing + stats):
        assert_same_bits(merged.mean, stats.mean)
        assert_same_bits(merged.var, stats.var)
        assert (np.asarray(merged.count) == 7).all()


def test_an_infinity_in_a_tile_spoils_only_its_own_statistic():
    sound = Stats(2, np.array([1.0, 1.0]), np.ones(2))

    merged = sound + Stats(2, np.array([np.inf, 3.0]), np.array([np.nan, 1.0]))

    np.testing.assert_array_equal([merged.mean, merged.var], [[np.nan, 2], [np.nan, 2]])


ONES = np.ones(3)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (Stats(2, ONES, ONES, False), ValueError, "centered=True cannot be merged with centered=F"),
        (Stats(None, ONES, ONES), ValueError, "the right one has count=None"),
        (Stats(-1, ONES, ONES), ValueError, "count=-1 must not be negative"),
        (Stats(2.5, ONES, ONES), TypeError, "count is a float, but must be an integer or a NumPy"),
        (Stats(2, ONES[:1], ONES[:1]), ValueError, r"mean has shape \(1,\).* have shape \(3,\)"),
        (Stats(ONES[:2], ONES, ONES), ValueError, r"count has shape \(2,\)"),
        (Stats(2, torch.ones(3), torch.ones(3)), TypeError, "is a Tensor, but must be a NumPy"),
        (1, TypeError, "unsupported operand"),
    ],
)
def test_statistics_that_do_not_match_are_not_merged(other, error, message):
    with pytest.raises(error, match=message):
        Stats(2, ONES, ONES) + other


def test_statistics_on_two_devices_are_not_merged():
    here, there = torch.ones(3), torch.ones(3, device="meta")

    with pytest.raises(ValueError, match=r"has shape \(3,\) on meta, but must have .* on cpu"):
        Stats(2, here, here) + Stats(2, there, there)


def test_statistics_of_the_wrong_shape_are_not_applied():
    stats = moments(instance_norm, noise(SHAPE), backend="reference")

    with pytest.raises(ValueError, match=r"mean has shape \(2, 6\), but must have shape \(1, 6\)"):
        instance_norm(noise(SHAPE)[:1], stats=stats)


def test_statistics_saved_under_a_mask_are_refused_without_it():
    x = noise((2, 3, 5))
    stats = moments(instance_norm, x, mask=x > -1)

    with pytest.raises(ValueError, match="the forward's mask or segments must be given"):
        backward(instance_norm, x, x, saved=stats)


@pytest.mark.only("reference")
def test_a_masked_backward_takes_saved_statistics_with_or_without_their_count(backend):
    x, dy, mask = backend.place([noise(SHAPE), noise(SHAPE, seed=1), noise((5, 7), seed=2) > 0])
    stats = backend(moments, instance_norm, x, mask=mask)
    expected = backend(backward, instance_norm, dy, x, mask=mask).input

    for count in (stats.count, int(mask.sum()), None):
        saved = Stats(count, stats.mean, stats.var)
        assert_same_bits(
            backend(backward, instance_norm, dy, x, mask=mask, saved=saved).input, expected
        )


@pytest.mark.only("cpu", "reference")
def test_saved_statistics_of_a_larger_whole_are_refused_on_every_call(backend):
    x = backend.array(noise((2, 3, 8)))
    own = backend(moments, instance_norm, x)
    backend(backward, instance_norm, x, x, saved=own)

    with pytest.raises(ValueError, match="saved has a count of 16, but this call has 8 values"):
        backend(backward, instance_norm, x, x, saved=own + own)
    tile = backend.array(noise((2, 3, 5)))
    with pytest.raises(ValueError, match="saved has a count of 8, but this call has 5 values"):
        backend(backward, instance_norm, tile, tile, saved=own)


@pytest.mark.only("reference")
@pytest.mark.parametrize("mask_shape", [(), (7,), (2, 1, 1, 7), (6, 1, 1), (2, 6, 5, 7)], ids=str)
def test_saved_counts_must_be_those_of_the_mask(backend, mask_shape):
    x = backend.array(noise((2, 6, 5, 7)))
    mask = backend.array(np.asarray((noise(mask_shape, seed=2) > -0.5) | (mask_shape == ())))
    own = backend(moments, anynorm.group_norm, x, 2, mask=mask)

    def gradient(saved):
        return backend(backward, anynorm.group_norm, x, x, 2, mask=mask, saved=saved).input

    assert_same_bits(gradient(own), gradient(None))
    for wrong in (own + own, Stats(1000, own.mean, own.var)):
        with pytest.raises(ValueError, match=r"saved has a count of \d+, but this call has \d+"):
            gradient(wrong)


def test_a_batchs_statistics_are_refused_by_a_backward_in_eval_mode():
    x, running = noise((4, 3)), (np.zeros(3, np.float32), np.ones(3, np.float32))
    _, stats = anynorm.batch_norm(x, *running, training=True, return_stats=True)

    with pytest.raises(ValueError, match="but this call uses the running statistics"):
        backward(anynorm.batch_norm, x, x, *running, saved=stats)


def test_the_image_example_has_no_seams(capsys):
    seamless_tiles.main(size=50, tile=16)

    assert "merged statistics" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits all of a process's memory")
def test_the_volume_example_stays_within_its_memory(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/large_volume.py",
        "--memory",
        "128",
        "--folder",
        tmp_path,
    ]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}

    output = subprocess.run(command, check=True, env=one_thread, stdout=subprocess.PIPE, text=True)

    assert "512 MB" in output.stdout and "within the accuracy promise" in output.stdout
