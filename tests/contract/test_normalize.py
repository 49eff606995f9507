"""`normalize` divides by `max(norm, eps)`, with the L2 norm."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import anynorm
from anynorm import Stats, moments, normalize
from anynorm.testing import assert_close
from tests.support import channels_last, check, evaluate, noise, values
from tests.support.masks import with_mask

SHAPE = (2, 6, 5, 7)


@pytest.mark.interpreter
@pytest.mark.parametrize("dim", [1, -1, (0, 2)], ids=str)
def test_it_follows_its_formula_along_any_axes(backend, dim):
    weight, bias = noise((6, 1, 1), seed=1), noise((6, 1, 1), seed=2)

    check(backend, normalize, noise(SHAPE), dim=dim, weight=weight, bias=bias, activation="silu")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_it_takes_other_dtypes_and_long_statistics(backend, dtype):
    check(backend, normalize, channels_last(noise((2, 40_001, 1, 2), dtype)))


@pytest.mark.parametrize("dim", [1, (2, 3), (), None], ids=str)
def test_it_means_what_pytorchs_does(dim):
    x = channels_last(noise(SHAPE, "float64"))
    x = torch.from_numpy(x)

    found, expected = normalize(x, 2, dim, 3.0), F.normalize(x, 2, dim, 3.0)

    assert_close(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.interpreter
def test_eps_takes_the_place_of_a_shorter_norm_in_the_gradient_too(backend):
    x = noise((6, 37)) * np.array([0, 1e-20, 1e-3, 0.1, 1, 1e20], np.float32)[:, None]

    for row in range(6):  # Each is held to a tolerance of its own.
        for eps in (1e-12, 2.0):
            check(backend, normalize, x[row : row + 1], eps=eps)


def test_a_row_of_zeros_stays_zero_in_float16(backend):
    y = evaluate(backend, normalize, np.zeros((2, 9), np.float16)).y

    assert not values(y).any()


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("dim", [1, 3])
def test_the_norm_is_of_the_values_that_a_mask_leaves(backend, dim):
    check(backend, normalize, **with_mask({"input": noise(SHAPE), "dim": dim}, "full"))


@pytest.mark.interpreter(slow=True)
def test_the_statistics_of_tiles_add_up_to_the_whole_norm(backend):
    x = noise((3, 50))
    tiles = x[:, :13], x[:, 13:]
    whole = sum(moments(normalize, tile) for tile in tiles)

    found = [check(backend, normalize, tile, stats=whole).y for tile in tiles]

    assert_close(np.hstack(list(map(values, found))).astype(np.float32), normalize(x.astype(float)))


def test_each_call_reads_the_count_of_its_own_statistics():
    x = np.ones((1, 2))
    for count in (4, 16, np.array([25.0])):
        stats = Stats(count, np.zeros(1), np.ones(1), centered=False)

        assert_close(normalize(x, stats=stats), x / np.sqrt(count))


def test_its_output_is_recomputed_with_the_same_bits():
    x, weight = (torch.randn(2000, 8, requires_grad=True) for _ in range(2))
    mask = torch.rand(2000, 8) < 0.7

    def gradients():
        return torch.autograd.grad((normalize(x, mask=mask) * weight).sum(), (x, weight))

    with anynorm.recompute():
        found = gradients()

    assert all(map(torch.equal, found, gradients()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 1}, "p=1.0 must be 2"),
        ({"dim": 4}, r"dim=\(4,\) must be distinct axes"),
        ({"eps": None}, "eps=None must be a number"),
        ({"stats": Stats(None, *[np.ones((2, 5, 7))] * 2, False)}, "stats has count=None"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=f"normalize: {message}"):
        normalize(noise(SHAPE), **options)
