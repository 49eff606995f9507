"""Whatever features are combined, a model has the stock model's outputs, gradients and buffers."""

import pytest

from . import cases
from .comparison import CompiledStockFails, StockFails, check
from .routes import ROUTES

QUICK = cases.quick()


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_every_pair_of_features_gives_the_stock_results(case):
    try:
        check(case)
    except CompiledStockFails as reason:
        pytest.skip(str(reason))


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.long(), ids=str)
def test_larger_combinations_give_the_stock_results(case):
    try:
        check(case)
    except StockFails as reason:
        pytest.skip(str(reason))


def covered(chosen):
    return set().union(*(cases.covered(case.features) for case in chosen))


@pytest.mark.parametrize("name", ["convert", "functions", "backend", "convert_aot"])
def test_the_quick_cases_have_every_feature_on_each_main_route(name):
    route = ROUTES[name]
    here = [case for case in QUICK if case.route == route]
    assert cases.singles(cases.suited(route)) <= covered(here)


def test_the_quick_cases_have_every_pair_of_features():
    assert set().union(*map(cases.pairs, ROUTES.values())) <= covered(QUICK)
