"""Running statistics, given statistics, and the `Stats` that a call returns."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from anynorm import Stats, batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm.testing import assert_close
from tests.support import (
    NORMS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    every_other,
    flipped,
    noise,
    oracle,
    values,
)

SHAPE = (2, 6, 5, 7)
RUNNING = ("running_mean", "running_var")
EVAL = {batch_norm: {"training": False}, instance_norm: {"use_input_stats": False}}
layouts = pytest.mark.parametrize("layout", [contiguous, channels_last])


def running(dtype="float32", layout=contiguous):
    mean, var = noise(6, dtype, seed=5), noise(6, dtype, seed=6, mean=4, spread=0.5)
    return {"running_mean": layout(mean), "running_var": layout(var)}


def check_update(backend, fn, given):
    # PyTorch defines this behaviour, and in float64 it is accurate enough to judge by.
    wide = {
        name: torch.from_numpy(values(value).copy()) if isinstance(value, np.ndarray) else value
        for name, value in given.items()
    }
    getattr(F, fn.__name__)(**wide)

    result = check(backend, fn, **given)

    for name in RUNNING:
        assert_close(result.arguments[name], wide[name])


@pytest.mark.interpreter
@layouts
@pytest.mark.parametrize("fn", EVAL)
def test_running_statistics_move_towards_the_unbiased_ones(backend, fn, layout):
    check_update(backend, fn, arguments(fn, layout(noise(SHAPE, mean=3)), **running()))


@pytest.mark.parametrize("momentum", [0.0, 0.3, 1.0])
def test_momentum_sets_how_far_they_move(backend, momentum):
    given = arguments(batch_norm, noise(SHAPE), **running(), momentum=momentum)

    check_update(backend, batch_norm, given)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_running_statistics_may_have_any_dtype(backend, dtype):
    x = noise(SHAPE, "float64" if dtype == "float64" else "float32")

    check_update(backend, batch_norm, arguments(batch_norm, x, **running(dtype)))


@pytest.mark.parametrize("strided", [every_other, flipped])
@pytest.mark.parametrize("fn", EVAL)
def test_strided_running_statistics_are_updated_in_place(backend, fn, strided):
    check_update(backend, fn, arguments(fn, noise(SHAPE), **running(layout=strided)))


@pytest.mark.parametrize("strided", [contiguous, every_other])
@layouts
@pytest.mark.parametrize("fn", EVAL)
def test_eval_mode_uses_running_statistics_and_keeps_them(backend, fn, layout, strided):
    given = arguments(fn, layout(noise(SHAPE)), **running(layout=strided), **EVAL[fn])

    result = check(backend, fn, **given)

    for name in RUNNING:
        assert_same_bits(result.arguments[name], given[name])


@pytest.mark.interpreter
@layouts
def test_eval_mode_fuses_a_residual_and_relu(backend, layout):
    given = arguments(batch_norm, layout(noise(SHAPE)), **running(), training=False)

    check(backend, batch_norm, **given, residual=layout(noise(SHAPE, seed=3)), activation="relu")


def test_eval_mode_allows_an_eps_of_zero_and_one_value_per_channel(backend):
    check(backend, batch_norm, **arguments(batch_norm, noise((1, 6)), **running(), training=False))
    check(backend, batch_norm, noise(SHAPE), **running(), eps=0.0, gradients=False)


def test_eval_mode_returns_a_copy_of_the_statistics(backend):
    given = backend.place(running("float64"))

    _, stats = backend(batch_norm, backend.array(noise(SHAPE)), **given, return_stats=True)
    given["running_mean"] += 1

    assert_same_bits(stats.mean, running("float64")["running_mean"])


@pytest.mark.parametrize(
    ("fn", "shape", "count"),
    [
        (batch_norm, (6,), 70),
        (instance_norm, (2, 6), 35),
        (group_norm, (2, 2), 105),
        (layer_norm, (2, 6, 5), 7),
        (rms_norm, (2, 6, 5), 7),
        (standardize, (2, 5, 7), 6),
    ],
)
def test_stats_are_shaped_like_the_kept_axes_and_of_the_inputs_kind(backend, fn, shape, count):
    result = check(backend, fn, **arguments(fn, noise(SHAPE)))

    assert (result.stats.mean.shape, result.stats.count) == (shape, count)
    for array in (result.stats.mean, result.stats.var):
        assert type(array) is type(result.y)
        assert not getattr(array, "requires_grad", False)


def stats_of_another_input(fn):
    truth = oracle.Truth(fn.__name__, **arguments(fn, noise(SHAPE, seed=7, mean=1, spread=2)))
    return Stats(truth.count, truth.mean, truth.var, truth.centered)


@pytest.mark.interpreter
@layouts
@pytest.mark.parametrize("fn", NORMS)
def test_given_stats_are_used_as_constants(backend, fn, layout):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE))), stats=stats_of_another_input(fn))


@pytest.mark.parametrize("fn", EVAL)
def test_given_stats_stand_in_for_running_ones_in_eval_mode(backend, fn):
    check(backend, fn, **arguments(fn, noise(SHAPE), **EVAL[fn]), stats=stats_of_another_input(fn))


@layouts
def test_a_given_mean_is_applied_with_more_than_float32s_precision(backend, layout):
    stats = Stats(None, noise((2, 2), "float64", mean=1e6), np.ones((2, 2)))

    check(backend, group_norm, **arguments(group_norm, layout(noise(SHAPE, mean=1e6)), stats=stats))


@pytest.mark.parametrize("fn", [layer_norm, rms_norm])
def test_stats_convert_to_and_from_rstd(backend, fn):
    stats = backend.place(stats_of_another_input(fn))

    rstd = stats.rstd(1e-3)
    again = Stats.from_rstd(stats.mean if stats.centered else None, rstd, 1e-3)

    assert_close(rstd, 1 / np.sqrt(values(stats.var) + 1e-3))
    assert_close(again.var, stats.var)
    assert_close(again.mean, stats.mean)
    assert (again.count, again.centered) == (None, stats.centered)


def test_stats_are_frozen_and_no_tuple_and_pickle_under_their_public_name():
    stats = stats_of_another_input(group_norm)

    assert not isinstance(stats, tuple)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.count = 1
    assert b"anynorm._" not in pickle.dumps(stats)
    assert_same_bits(pickle.loads(pickle.dumps(stats)).var, stats.var)
