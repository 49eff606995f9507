"""Each norm function means what its definition says, forward and backward."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import anynorm
from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm.testing import assert_close
from tests.support import NORMS, arguments, channels_last, check, contiguous, noise, oracle, values


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", NORMS)
def test_every_norm_follows_the_formula(backend, fn, layout):
    # 3 channels per group and 35 pixels: every vector loop ends in a partial vector.
    check(backend, fn, **arguments(fn, layout(noise((2, 6, 5, 7), mean=3))))


@pytest.mark.parametrize("spatial", [(11,), (3, 2, 5), (2, 3, 2, 3)])
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [batch_norm, instance_norm, group_norm])
def test_there_may_be_any_number_of_spatial_axes(backend, fn, layout, spatial):
    check(backend, fn, **arguments(fn, layout(noise((3, 6, *spatial)))))


@pytest.mark.parametrize("fn", [batch_norm, group_norm, layer_norm])
def test_there_may_be_no_spatial_axis(backend, fn):
    check(backend, fn, **arguments(fn, noise((9, 6))))


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("groups", [1, 2, 3, 12, 36])
def test_any_divisor_of_the_channels_makes_groups(backend, groups, layout):
    x = layout(noise((2, 36, 3, 5)))

    result = check(backend, group_norm, **arguments(group_norm, x, num_groups=groups))

    assert result.stats.mean.shape == (2, groups)


@pytest.mark.parametrize("normalized_shape", [5, [4, 5], (3, 4, 5), torch.Size((2, 3, 4, 5))])
@pytest.mark.parametrize("fn", [layer_norm, rms_norm])
def test_layer_and_rms_norm_reduce_any_trailing_axes(backend, fn, normalized_shape):
    weight = noise(normalized_shape, seed=1)

    check(backend, fn, noise((2, 3, 4, 5)), normalized_shape, weight)


@pytest.mark.parametrize(
    "axes", [axes for n in range(1, 5) for axes in itertools.combinations(range(4), n)], ids=str
)
def test_standardize_reduces_any_set_of_axes(backend, axes):
    check(backend, standardize, noise((3, 4, 5, 6), mean=2), axes)


@pytest.mark.parametrize("axes", [None, -1, [2, 0], (-1, 0)], ids=str)
def test_axes_are_spelled_as_in_numpy(backend, axes):
    check(backend, standardize, noise((3, 4, 5)), axes)


@pytest.mark.parametrize("axes", [2, (0, 1)], ids=str)
@pytest.mark.parametrize(
    ("weight", "bias"),
    [((), ()), ((5,), (4, 1)), ((3, 1, 1), (3, 1, 1)), ((3, 4, 5), (5,))],
    ids=str,
)
def test_the_parameters_of_standardize_broadcast(backend, weight, bias, axes):
    check(backend, standardize, noise((3, 4, 5)), axes, noise(weight, seed=1), noise(bias, seed=2))


@pytest.mark.parametrize("axes", [0, 1])
def test_standardize_without_centring_divides_by_the_root_mean_square(backend, axes):
    result = check(backend, standardize, noise((9, 11), mean=2), axes, center=False)

    assert not values(result.stats.mean).any()


@pytest.mark.parametrize(("shape", "axes"), [((), None), ((1,), 0), ((5, 1), 1), ((5, 3), ())])
def test_standardize_accepts_one_value_per_statistic(backend, shape, axes):
    result = check(backend, standardize, noise(shape, mean=7), axes)

    assert not values(result.y).any()


@pytest.mark.parametrize("eps", [0.0, 1e-12, 0.5])
def test_eps_is_added_to_the_variance(backend, eps):
    check(backend, layer_norm, **arguments(layer_norm, noise((4, 9), spread=1e-3), eps=eps))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_the_default_eps_of_rms_norm_is_float32s_except_for_float64(backend, dtype):
    eps = np.finfo(dtype if dtype == "float64" else "float32").eps
    x = noise((3, 9), dtype, spread=np.sqrt(eps))

    y = backend.run(rms_norm, x, 9)

    assert_close(y, values(x) / np.sqrt(np.mean(values(x) ** 2, 1, keepdims=True) + eps))


@pytest.mark.parametrize("fn", NORMS[:5])
def test_the_oracle_means_what_pytorch_means(fn):
    given = arguments(fn, noise((2, 6, 5, 7), "float64"))
    tensors = {n: torch.tensor(v) if isinstance(v, np.ndarray) else v for n, v in given.items()}

    assert_close(oracle.Truth(fn.__name__, **given).y.value, getattr(F, fn.__name__)(**tensors))


def test_the_public_names_are_those_of_the_interface():
    around = {"backward", "explain", "moments", "prepare", "set_num_threads", "get_num_threads"}

    assert set(anynorm.__all__) == {fn.__name__ for fn in NORMS} | around | {
        "Stats",
        "Grads",
        "empty_cache",
        "normalize",
        "testing",
        "zscore",
    }
