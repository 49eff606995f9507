"""The accuracy promise, on the inputs that break normalization kernels."""

import numpy as np
import pytest

from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm.testing import assert_close
from tests.support import (
    DTYPES,
    NORMS,
    arguments,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    on_kernels,
    oracle,
    values,
)

# Arrays and tensors reach the same code, and test_same_bits holds them to the same bits.
pytestmark = pytest.mark.only("torch", "jax")

SHAPE = (2, 8, 24, 24)
ROWS_AND_COLUMNS = [(layer_norm, contiguous), (group_norm, channels_last)]
CENTRED = [fn for fn in NORMS if fn is not rms_norm]
layouts = pytest.mark.parametrize("layout", [contiguous, channels_last])


def every_norm(test):
    test = pytest.mark.interpreter(slow=True)(test)
    return pytest.mark.parametrize("fn", NORMS)(layouts(test))


@every_norm
@pytest.mark.parametrize(("mean", "spread"), [(500, 0.05), (1e6, 1), (-1e7, 1)])
def test_a_large_mean_costs_no_accuracy(backend, fn, layout, mean, spread):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE, mean=mean, spread=spread))))


@every_norm
@pytest.mark.parametrize("size", [1e-30, 1e-21, 1e19, 1e30])
def test_squares_may_leave_the_range_of_float32(backend, fn, layout, size):
    x = layout(noise(SHAPE, mean=size, spread=size))

    check(backend, fn, **arguments(fn, x, eps=1e-12 * size**2))


@every_norm
@pytest.mark.parametrize(("spread", "eps"), [(1e-4, 1e-12), (1e-8, 1e-16), (1e-30, 1e-5)])
def test_the_spread_may_be_tiny_beside_eps_or_not(backend, fn, layout, spread, eps):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE, spread=spread)), eps=eps))


@every_norm
@pytest.mark.parametrize(
    ("dtype", "first", "step"),
    [("float32", 60000, 2), ("float32", 1, 2**-23), ("bfloat16", 10.5, 2**-4)],
)
def test_values_may_lie_a_few_roundings_apart(backend, fn, layout, dtype, first, step):
    x = first + step * np.random.default_rng(0).integers(5, size=SHAPE)

    check(backend, fn, **arguments(fn, layout(x.astype(DTYPES[dtype])), eps=1e-16))


@layouts
@pytest.mark.parametrize("fn", NORMS)
@pytest.mark.parametrize(
    ("x", "weight", "dy"), [(1e30, 1e30, 1), (1e30, 1e-30, 1e30), (1e-8, 1, 1e-30), (1, 1e-30, 1)]
)
def test_weights_and_gradients_may_be_huge_or_tiny(backend, fn, layout, x, weight, dy):
    given = arguments(fn, layout(noise(SHAPE, spread=x)), eps=1e-16)
    given["weight"] *= np.float32(weight)

    check(backend, fn, **given, dy=layout(noise(SHAPE, seed=9, spread=dy)))


@every_norm
def test_magnitudes_may_differ_between_neighbouring_statistics(backend, fn, layout):
    sizes = 10.0 ** np.random.default_rng(0).choice([-25, 0, 0, 25], (2, 8, 1, 1))
    x = layout((noise(SHAPE) * sizes).astype(np.float32))

    check(backend, fn, **arguments(fn, x, eps=1e-70))


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize(("fn", "layout"), ROWS_AND_COLUMNS)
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


@layouts
@pytest.mark.parametrize("fn", CENTRED)
@pytest.mark.parametrize(
    "value", [pytest.param(200.3, marks=pytest.mark.interpreter(slow=True)), -1e30, 1e-30]
)
def test_a_constant_standardizes_to_exactly_zero(backend, fn, layout, value):
    given = arguments(fn, layout(np.full((4, 3, 64, 63), value, np.float32)))
    given["bias"][...] = 0

    result = check(backend, fn, **given)

    assert not values(result.y).any()
    assert not values(result.grads["weight"]).any()


@pytest.mark.parametrize(("fn", "layout"), ROWS_AND_COLUMNS)
def test_a_float64_constant_standardizes_to_exactly_zero(backend, fn, layout):
    given = arguments(fn, layout(np.full((2, 6, 50, 701), 200.3)))
    given["bias"][...] = 0

    assert not values(evaluate(backend, fn, **given, return_stats=True).y).any()


@pytest.mark.interpreter
@pytest.mark.parametrize("fn", [layer_norm, group_norm, standardize])
def test_one_value_per_group_gives_zero_and_no_weight_gradient(backend, fn):
    x = np.float32([[54321], [-7e5], [9e6]])

    result = check(backend, fn, **arguments(fn, x, bias=np.float32([0])))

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
@layouts
@pytest.mark.parametrize("fn", NORMS)
@pytest.mark.parametrize("pattern", [rectified, two_values, two_values_and_a_spike, a_step])
@pytest.mark.parametrize("length", [4096, 16384])
def test_values_that_all_round_one_way_cost_no_accuracy(backend, fn, layout, pattern, length):
    check(backend, fn, **arguments(fn, layout(pattern(noise((2, 4, 1, length))))))


@on_kernels
@pytest.mark.parametrize("fn", NORMS)
@pytest.mark.parametrize("pattern", [two_values, two_values_and_a_spike])
def test_gradients_that_all_round_one_way_cost_no_accuracy(backend, fn, pattern):
    x, dy = (pattern(noise((2, 4, 1, 4096), seed=seed)) for seed in range(2))

    check(backend, fn, **arguments(fn, x), dy=dy)


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, np.asfortranarray])
@pytest.mark.parametrize("eps", [1e-16, 1e-70])
def test_hard_rows_are_right_side_by_side(backend, layout, eps):
    z = noise(200, "float64")
    scaled = [z * size for size in (1e-30, 1e-21, 1e-4, 1e19, 1e30)]
    patterns = [rectified(z), two_values(z), two_values_and_a_spike(z), a_step(z)]
    others = [500 + 0.05 * z, 1e7 + z, np.r_[1e8, z[1:]], np.full_like(z, 200.3)]
    x = np.float32([*scaled, *patterns, *others])
    # Each row's gradient is then near 1, so that none hides behind the tolerance of another.
    dy = np.float32(noise(x.shape, seed=9) * np.sqrt(values(x).var(1, keepdims=True) + eps))

    y = check(backend, layer_norm, layout(x), 200, eps=eps, dy=layout(dy)).y

    assert not values(y)[-1].any()


@on_kernels
@pytest.mark.parametrize(
    ("fn", "layout", "side"),
    [
        pytest.param(fn, layout, side, marks=[pytest.mark.slow] * (side > 512))
        for fn in NORMS
        for layout in (contiguous, channels_last)
        for side in (512, 4096 if fn is group_norm else 2048)
    ],
)
def test_a_long_reduction_costs_no_accuracy(backend, fn, layout, side):
    shape = (1, 2, 1, side * side)
    x, dy = np.random.default_rng(0).random(shape, np.float32), noise(shape, mean=0.5)
    axes = {"axes": (2, 3)} if fn is standardize else {}

    check(backend, fn, **arguments(fn, layout(x), **axes), dy=layout(dy))


@on_kernels
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 1_000_003, 1), marks=pytest.mark.interpreter(slow=True)),
        (1, 2_000_003, 2),
        (2, 2_000_003, 1),
    ],
)
def test_a_huge_mean_is_rounded_once_and_not_for_each_chunk(backend, shape, masked):
    x, step, count = np.full(shape, 2.0**40, np.float32), 2.0**17, shape[1]
    x[:, 0] += step
    mask = np.ones(shape, bool) if masked else None

    _, stats = backend.run(standardize, x, 1, mask=mask, return_stats=True)

    # The first chunk's mean is rounded too, but counts for little.
    error = values(stats.mean) - 2.0**40 - step / count
    assert abs(error).max() <= 0.55 * np.spacing(2.0**40)


@pytest.mark.interpreter
def test_statistics_of_half_values_are_not_kept_in_half_precision(backend):
    x = np.array([[10.5], [10.5625], [10.625], [10.75]], DTYPES["bfloat16"])

    y = check(backend, batch_norm, x, None, None, training=True).y

    np.testing.assert_allclose(values(y).ravel(), [-1.183, -0.507, 0.169, 1.520], atol=5e-3)


@pytest.mark.interpreter(slow=True)
@layouts
@pytest.mark.parametrize("fn", CENTRED)
def test_parameter_gradients_are_not_summed_in_half_precision(backend, fn, layout):
    x = layout(noise((4, 16, 32, 16), "bfloat16"))

    result = check(backend, fn, **arguments(fn, x), dy=np.ones_like(x))

    # In bfloat16, a sum of ones stops at 256.
    assert (values(result.grads["bias"]) == 2048).all()


@every_norm
def test_the_variance_may_exceed_the_range_of_float16(backend, fn, layout):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE, "float16", spread=2000))))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("activation", "z"),
    [
        *((name, z) for name in ("sigmoid", "tanh") for z in (-20, 3, 20)),
        ("silu", -20),
        ("gelu_tanh", -5),
        ("gelu", -3),
    ],
)
def test_a_saturated_activation_has_a_small_gradient_that_is_still_right(backend, activation, z):
    x, dy = noise((4, 37)), noise((4, 37), seed=9)
    weight, bias = np.full(37, 0.1, np.float32), np.full(37, z, np.float32)
    given = arguments(layer_norm, x, weight=weight, bias=bias, activation=activation)

    result = evaluate(backend, layer_norm, **given, dy=dy)

    # With no allowance for terms that cancel, which `check` would make.
    for name, expected in oracle.Truth("layer_norm", **given).gradients(dy).items():
        assert_close(result.grads[name], expected.value, gradient=True)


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
    if fn in (batch_norm, instance_norm, group_norm):
        channels = others.all((0, 2, 3))
        found, wanted = (values(each.grads["weight"])[channels] for each in (result, expected))
        assert_close(found.astype(np.float32), wanted, gradient=True)


@pytest.mark.interpreter
def test_rstd_may_leave_the_range_of_float32(backend):
    x = np.full((1, 4096), 1e-30, np.float32)
    x[0, 0] = np.nextafter(x[0, 0], 1)

    y = backend.run(layer_norm, x, 4096, eps=0)

    np.testing.assert_allclose(values(y)[0, 0], 4095**0.5, rtol=2e-6)


@pytest.mark.interpreter
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_below_the_range_of_float32_is_still_returned(backend, axis):
    x = noise((40, 40)) * np.float32(1e-30)

    _, stats = backend.run(standardize, x, axis, return_stats=True)

    np.testing.assert_allclose(values(stats.var), x.astype(np.float64).var(axis), rtol=2e-6)
