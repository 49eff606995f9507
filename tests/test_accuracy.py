"""The accuracy promise, on the inputs that break normalization kernels."""

import numpy as np
import pytest

from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm.testing import assert_close
from support import (
    DTYPES,
    NORMS,
    arguments,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    on_kernels,
    values,
)

SHAPE = (2, 8, 24, 24)


def every_norm(test):
    test = pytest.mark.parametrize("layout", [contiguous, channels_last])(test)
    return pytest.mark.parametrize("fn", NORMS)(test)


@every_norm
@pytest.mark.parametrize(("mean", "spread"), [(500, 0.05), (1e6, 1), (-1e7, 1)])
def test_a_large_mean_costs_no_accuracy(backend, fn, layout, mean, spread):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE, mean=mean, spread=spread))))


@every_norm
@pytest.mark.parametrize("size", [1e-30, 1e-21, 1e-4, 1e19, 1e30])
def test_squares_may_leave_the_range_of_float32(backend, fn, layout, size):
    x = layout(noise(SHAPE, mean=size, spread=size))

    check(backend, fn, **arguments(fn, x, eps=1e-12 * size**2))


@every_norm
def test_magnitudes_may_differ_between_neighbouring_statistics(backend, fn, layout):
    sizes = 10.0 ** np.random.default_rng(0).choice([-25, 0, 0, 25], (2, 8, 1, 1))
    x = layout((noise(SHAPE) * sizes).astype(np.float32))

    check(backend, fn, **arguments(fn, x, eps=1e-70))


@pytest.mark.parametrize(("fn", "layout"), [(layer_norm, contiguous), (group_norm, channels_last)])
@pytest.mark.parametrize(("mean", "spread"), [(1e9, 1), (0, 1e150), (0, 1e-150)])
def test_float64_keeps_its_promise_at_its_own_extremes(backend, fn, layout, mean, spread):
    x = layout(noise(SHAPE, "float64", mean=mean, spread=spread))

    check(backend, fn, **arguments(fn, x, eps=1e-5 * spread**2))


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, np.asfortranarray])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([60000, 60002, 60004, 60006, 60008], [-1.414, -0.707, 0, 0.707, 1.414]),
        ([3e19, -3e19, 1e19, -1e19], [1.342, -1.342, 0.447, -0.447]),
    ],
    ids=["tight", "squares-overflow"],
)
def test_hard_rows_give_their_known_values(backend, row, expected, layout):
    result = check(backend, layer_norm, layout(np.float32([row, row])), len(row))

    np.testing.assert_allclose(values(result.y), [expected, expected], atol=1e-3)


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [fn for fn in NORMS if fn is not rms_norm])
@pytest.mark.parametrize("value", [200.3, -1e30, 1e-30])
def test_a_constant_standardizes_to_exactly_zero(backend, fn, layout, value):
    given = arguments(fn, layout(np.full((4, 3, 64, 63), value, np.float32)))
    given["bias"][...] = 0

    result = check(backend, fn, **given)

    assert not values(result.y).any()
    assert not values(result.grads["weight"]).any()


@pytest.mark.parametrize(("fn", "layout"), [(layer_norm, contiguous), (group_norm, channels_last)])
def test_a_float64_constant_standardizes_to_exactly_zero(backend, fn, layout):
    given = arguments(fn, layout(np.full((2, 6, 50, 701), 200.3)))
    given["bias"][...] = 0

    assert not values(evaluate(backend, fn, **given, return_stats=True).y).any()


def test_one_value_per_group_gives_zero_and_no_weight_gradient(backend):
    x = np.float32([[54321], [-7e5], [9e6]])

    result = check(backend, layer_norm, x, 1, np.float32([1.5]), np.float32([0]))

    assert not values(result.y).any()
    assert not values(result.grads["weight"]).any()


@every_norm
@pytest.mark.parametrize("place", [0, -1], ids=["first", "last"])
def test_an_outlier_at_either_end_of_a_reduction_costs_no_accuracy(backend, fn, layout, place):
    x = noise(SHAPE)
    index = {
        "batch_norm": np.s_[place, :, place, place],
        "instance_norm": np.s_[..., place, place],
        "group_norm": np.s_[:, place % 4 :: 4, place, place],
        "standardize": np.s_[:, place],
    }
    x[index.get(fn.__name__, np.s_[..., place])] = 1e8

    check(backend, fn, **arguments(fn, layout(x)))


def rectified(z):
    return np.maximum(z, 0)


def two_values_and_a_spike(z):
    x = np.copysign(np.float32(0.3), z)
    x[..., 77] = 50
    return x


def two_values(z):
    return np.where(z > 1.5, np.float32(1.7), np.float32(0.3))


def a_step(z):
    return z + np.float32(1e4) * (np.arange(z.shape[-1]) >= 5)


@on_kernels
@every_norm
@pytest.mark.parametrize("pattern", [rectified, two_values, two_values_and_a_spike, a_step])
@pytest.mark.parametrize("length", [4096, 16384])
def test_values_that_all_round_one_way_cost_no_accuracy(backend, fn, layout, pattern, length):
    check(backend, fn, **arguments(fn, layout(pattern(noise((2, 4, 1, length))))))


@on_kernels
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("side", [700, pytest.param(4096, marks=pytest.mark.slow)])
def test_a_long_reduction_costs_no_accuracy(backend, layout, side):
    shape = (1, 2, side, side)
    x, dy = np.random.default_rng(0).random(shape, np.float32), noise(shape, mean=0.5)

    check(backend, group_norm, **arguments(group_norm, layout(x)), dy=layout(dy))


def test_statistics_of_half_values_are_not_kept_in_half_precision(backend):
    x = np.array([[10.5], [10.5625], [10.625], [10.75]], DTYPES["bfloat16"])

    y = check(backend, batch_norm, x, None, None, training=True).y

    np.testing.assert_allclose(values(y).ravel(), [-1.183, -0.507, 0.169, 1.520], atol=5e-3)


def test_parameter_gradients_are_not_summed_in_half_precision(backend):
    x = noise((8192, 64), "bfloat16")

    result = check(backend, layer_norm, **arguments(layer_norm, x), dy=np.ones_like(x))

    assert (values(result.grads["bias"]) == 8192).all()


def test_the_variance_may_exceed_the_range_of_float16(backend):
    check(backend, layer_norm, **arguments(layer_norm, noise((4, 768), "float16", spread=2000)))


@every_norm
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 5, 23, 7)], ids=["first", "inside"])
def test_a_nan_or_infinity_spoils_only_its_own_statistic(backend, fn, layout, poison, place):
    clean, dy = arguments(fn, layout(noise(SHAPE))), layout(noise(SHAPE, seed=9))
    x = clean["input"].copy(order="K")
    x[place] = poison

    expected = evaluate(backend, fn, **clean, dy=dy)
    result = evaluate(backend, fn, **clean | {"input": x}, dy=dy)

    n, c, h, w = place
    members = {
        batch_norm: np.s_[:, c],
        instance_norm: np.s_[n, c],
        group_norm: np.s_[n, c // 4 * 4 : c // 4 * 4 + 4],
        layer_norm: np.s_[n, c, h],
        rms_norm: np.s_[n, c, h],
    }
    others = np.ones(SHAPE, bool)
    others[members.get(fn, np.s_[n, :, h, w])] = False
    assert np.isnan(values(result.y)[place])
    for name in ("y", "dinput"):
        found, wanted = (values(each.arrays()[name])[others] for each in (result, expected))
        assert_close(found.astype(np.float32), wanted)


def test_rstd_may_leave_the_range_of_float32(backend):
    x = np.full((1, 4096), 1e-30, np.float32)
    x[0, 0] = np.nextafter(x[0, 0], 1)

    y = backend.run(layer_norm, x, 4096, eps=0)

    np.testing.assert_allclose(values(y)[0, 0], 4095**0.5, rtol=2e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_below_the_range_of_float32_is_still_returned(backend, axis):
    x = noise((40, 40)) * np.float32(1e-30)

    _, stats = backend.run(standardize, x, axis, return_stats=True)

    np.testing.assert_allclose(values(stats.var), x.astype(np.float64).var(axis), rtol=2e-6)
