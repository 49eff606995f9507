"""`assert_close` allows what is promised and no more. Every other test leans on it."""

import numpy as np
import pytest
import torch

from anynorm.testing import assert_close
from tests.support import DTYPES


@pytest.mark.parametrize(
    ("dtype", "expected", "options", "allowed"),
    [
        ("float32", 0.0, {}, 2e-6),
        ("float32", 100.0, {}, 2e-4),
        ("float32", 0.0, {"scale": 10.0}, 2e-5),
        ("float32", 1e-3, {"gradient": True}, 1e-8),
        ("float32", 0.0, {"gradient": True, "scale": 1e-3}, 1e-8),
        ("float64", 0.0, {}, 1e-13),
        ("float64", 1.0, {"gradient": True}, 1e-12),
    ],
)
def test_the_tolerance_is_that_of_the_promise(dtype, expected, options, allowed):
    assert_close(np.array([expected + 0.9 * allowed], dtype), np.array([expected]), **options)
    with pytest.raises(AssertionError):
        assert_close(np.array([expected + 1.1 * allowed], dtype), np.array([expected]), **options)


@pytest.mark.parametrize(("dtype", "step"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_a_half_type_adds_one_rounding(dtype, step):
    one = np.ones(1, DTYPES[dtype])

    assert_close(one, np.array([1 + 0.5 * step]))
    with pytest.raises(AssertionError):
        assert_close(one, np.array([1 + 0.6 * step]))


def test_the_first_and_the_worst_position_are_named():
    with pytest.raises(
        AssertionError, match=r"2 of 4 .*\n.*first at \(0, 1\).*\n.*worst at \(1, 0\)"
    ):
        assert_close(torch.tensor([[0.0, 1], [5, 0]]), np.zeros((2, 2)))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_nans_and_infinities_must_be_in_the_same_places(odd):
    assert_close(np.float32([odd, 1]), np.array([odd, 1]))
    for actual, expected in ((odd, 1.0), (1.0, odd)):
        with pytest.raises(AssertionError):
            assert_close(np.float32([actual]), np.array([expected]))


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        assert_close(np.zeros((2, 1)), np.zeros(2))
