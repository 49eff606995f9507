"""Planning stays cheap up to NumPy's highest rank, and what it takes for certain is true."""

import itertools
import random
from math import prod

import numpy as np
import pytest

import anynorm
from anynorm._symbolic.sizes import SizeTrace
from anynorm.testing import assert_close
from tests.support import noise

MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32


def symbols(examples):
    """Symbols with these values, their trace, and the list that gets its conditions."""
    conditions = []
    trace = SizeTrace(lambda definition: None, conditions.append, static=False)
    found = [trace.symbol("size", example) for example in examples]
    conditions.clear()
    return found, trace, conditions


def test_products_of_64_sizes_compare_without_a_condition():
    sizes, trace, conditions = symbols([2] * 64)
    reach = sum((size - 1) * prod(sizes[:axis]) for axis, size in enumerate(sizes))

    with trace.active():
        assert prod(sizes) > prod(sizes[1:]) > 1
        assert prod(sizes) > reach >= sum(sizes[:8])
    assert conditions == []


def test_a_comparison_that_records_no_condition_holds_for_all_sizes():
    rng, certain = random.Random(0), 0
    for _ in range(400):
        terms = [(rng.randint(-4, 4), rng.choices(range(3), k=rng.randint(0, 3))) for _ in range(4)]

        def value(sizes, terms=terms):
            return sum(factor * prod(sizes[i] for i in chosen) for factor, chosen in terms)

        sizes, trace, conditions = symbols([3, 4, 5])
        with trace.active():
            answer = value(sizes) > 0
        if not conditions:
            certain += 1
            assert {value(at) > 0 for at in itertools.product([2, 3, 50], repeat=3)} == {answer}
    assert certain > 100


@pytest.mark.parametrize("axes", [(-1,), tuple(range(0, 16, 2)), tuple(range(1, 16))], ids=len)
@pytest.mark.parametrize("layout", ["contiguous", "permuted", "strided"])
def test_an_array_of_the_highest_rank_gives_the_right_result(layout, axes):
    x = noise((2,) * 15 + (6,))
    if layout == "permuted":
        x = x.transpose(np.random.default_rng(0).permutation(16))
    elif layout == "strided":
        x = x[::-1, ..., ::2]
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(
        exact.var(axes, keepdims=True) + 1e-5
    )
    padded = x.reshape((1,) * (MOST_AXES - 16) + x.shape)

    y = anynorm.standardize(padded, tuple(axis % 16 - 16 for axis in axes), eps=1e-5)

    assert_close(y.reshape(x.shape), expected)
