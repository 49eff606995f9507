"""Residuals and running statistics. `test_everywhere.py` has them in every norm."""

import itertools
import math

import numpy as np
import pytest

from anynorm._export.interface import NORMS, Function, functions
from anynorm._export.library import export
from anynorm._export.target import find_target
from tests.support import DTYPES

from .cases import LARGE, Case
from .library import Library, link_runner

TRAIN = Function("batch", "train", "float32", "relu", residual=True)
BACKWARD = Function("group", "backward", "float32", "silu", residual=True)
SIZES = 3, 2, 5, 35


def running(directory, function):
    export(directory, [function], find_target(None, None), openmp=False)
    return Library([function], link_runner(directory, [function]))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with running(tmp_path_factory.mktemp("train"), TRAIN) as found:
        yield found


def test_the_flag_only_adds_functions():
    plain, more = (functions(NORMS, DTYPES, [None, "relu"], flag) for flag in (False, True))
    assert [each for each in more if not each.residual] == plain
    assert len({each.name for each in more}) == 2 * len(plain)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("absent", [(), ("mean", "rstd")])
def test_a_residual_block_in_training_gives_pythons_bits(library, layout, absent):
    Case(TRAIN, SIZES, layout, absent).check(library)


def test_the_results_are_the_formulas_even_where_rstd_has_lost_the_variance(library):
    case = Case(TRAIN, SIZES, 1, eps=1.0, mean=0)
    case.arrays["x"] *= 1e-9
    case.arrays["running_var"][:] = 0
    given = {name: array.astype(np.float64) for name, array in case.arrays.items()}

    status, found = library.call(TRAIN, case.arrays, case.scalars)

    x, axes = given["x"], (0, 1)
    z = (x - x.mean(axes)) / np.sqrt(x.var(axes) + 1) * given["weight"] + given["bias"]
    assert status == 0
    np.testing.assert_allclose(found["y"], np.maximum(z + given["residual"], 0), atol=1e-6)
    np.testing.assert_allclose(found["running_var"], 0.2 * x.var(axes, ddof=1), rtol=1e-6)
    moved = 0.8 * given["running_mean"] + 0.2 * x.mean(axes)
    np.testing.assert_allclose(found["running_mean"], moved, rtol=1e-6)


@pytest.mark.parametrize("host", ["x", "residual"])
def test_the_result_may_replace_an_input(library, host):
    Case(TRAIN, SIZES, 0).check(library, inside={"y": (host, 0)})


def test_an_empty_input_moves_nothing(library):
    case = Case(TRAIN, (0, 2, 5, 35), 0)
    status, found = library.call(TRAIN, case.arrays, case.scalars)
    assert status == 0
    assert all(np.array_equal(found[n], case.arrays[n]) for n in ("running_mean", "running_var"))


def test_a_call_that_fails_moves_nothing(library):
    """`Library.call` checks that."""
    case = Case(TRAIN, SIZES, 0)

    def status(without=None, scalars=None, **options):
        arrays = {name: array for name, array in case.arrays.items() if name != without}
        return library.call(TRAIN, arrays, case.scalars | (scalars or {}), **options)[0]

    assert {status(name) for name in ("residual", "running_mean", "running_var")} == {1}
    assert status(scalars={"batch": 1, "size": 1}) == 2
    assert status(inside={"running_var": ("running_mean", 0)}) == 7
    assert status(inside={"running_mean": ("bias", 0)}) == 7
    assert status(inside={"y": ("residual", 4)}) == 7
    assert [status(mallocs=count) for count in range(3)] == [8, 8, 0]
    assert {status(scalars={"momentum": each}) for each in (math.nan, math.inf)} == {9}


@pytest.mark.slow
def test_each_gradient_may_replace_any_input_but_not_the_other(tmp_path):
    """With a costly activation, the first pass leaves its values in dx for the second."""
    shapes = [SIZES, LARGE[1], (1, 1, 4, 300_000)]
    with running(tmp_path, BACKWARD) as library:
        for sizes, layout in itertools.product(shapes, (0, 1)):
            case = Case(BACKWARD, sizes, layout)
            for first, second in itertools.permutations(("x", "dy", "residual"), 2):
                case.check(library, inside={"dx": (first, 0), "dresidual": (second, 0)})
            inside = {"dresidual": ("dx", 0)}
            assert library.call(BACKWARD, case.arrays, case.scalars, inside=inside)[0] == 7
