"""When the values of a run, or its error, count as right."""

import itertools
import re
from typing import NamedTuple

import torch

from .training import Run

# No ReLU's input is nearer to 0 than this, which is far more than float32's rounding moves it.
KINK_MARGIN = 3e-5
# A value may be off by this many times the stock model's own error, or its dtype's rounding.
ERROR_FACTOR = 8


class Refusal(NamedTuple):
    features: tuple[str, ...]
    message: str


# The combinations that anynorm answers with an error, where the stock model has a result.
REFUSALS: tuple[Refusal, ...] = ()


class StockFails(Exception):
    """PyTorch cannot run the combination, so there is nothing to compare with."""


class CompiledStockFails(StockFails):
    """Our run raises, but so does the stock model once it is compiled."""


def check(case):
    """Raise an error that tells how to run `case` again, unless it gives the stock results."""
    try:
        _check(case)
    except Exception as error:
        blocks = "".join(f"\n  {design}" for design in case.designs())
        error.add_note(f"Case {case}, with the blocks{blocks}\nTo run it again: {case.command}")
        raise


def _check(case):
    try:
        oracle = _oracle(case)
        stock = Run(case, oracle.seed).train()
    except RuntimeError as error:
        raise StockFails(f"the stock model raises: {error}") from error
    try:
        ours = Run(case, oracle.seed, is_ours=True).train()
    except Exception as error:
        if any(_is_refusal(each, case, error) for each in REFUSALS):
            return
        if case.route.backend:
            _compiled_stock(case, oracle.seed)
        raise

    assert ours.values.keys() == stock.values.keys()
    allowed = _allowed_errors(oracle.values, stock.values, case)
    wrong = _differences(ours.values, oracle.values, stock.values, allowed)
    for other in _other_right_values(case, oracle.seed) if wrong else ():
        still = _differences(ours.values, other, stock.values, allowed)
        wrong = {name: words for name, words in wrong.items() if name in still}
        if not wrong:
            break
    assert not wrong, "\n".join(f"{name} {words}" for name, words in wrong.items())

    # Without compilation only, since Inductor promises no bits and the rest would double the time.
    if not case.route.backend and (names := case.in_group("recompute")):
        kept = Run(case.without(*names), oracle.seed, is_ours=True).train().values
        changed = [name for name, value in ours.values.items() if not _same_bits(value, kept[name])]
        assert not changed, f"recompute changes the bits of {', '.join(changed)}"


def _same_bits(one, other):
    return one is other or torch.equal(one, other)


def _oracle(case):
    """The stock model in float64, on the first data that stay clear of every kink."""
    for seed in itertools.count(100 * case.seed, 10):
        run = Run(case, seed, torch.float64).train()
        if run.distance_to_kink > KINK_MARGIN:
            return run


def _is_refusal(refusal, case, error):
    return all(map(case.has, refusal.features)) and re.search(refusal.message, str(error))


def _compiled_stock(case, seed):
    backend = case.route.stock_backend
    if backend == "eager":
        # Dynamo's operator for checkpointing is right only if AOTAutograd comes next.
        case = case.without(*case.in_group("checkpoint"))
    try:
        return Run(case, seed, backend=backend).train()
    except Exception as error:
        raise CompiledStockFails(f"the stock model raises under {backend}: {error}") from error


def _other_right_values(case, seed):
    """What the stock model gives where `torch.compile` itself changes its results."""
    if not case.route.backend:
        return
    if names := case.in_group("checkpoint"):
        # Eager checkpointing moves the running statistics twice, and AOTAutograd once.
        once = Run(case.without(*names), seed, torch.float64).train().values
        yield {name: value for name, value in once.items() if "buffer" in name}
    yield _compiled_stock(case, seed).values


def _size(tensor):
    return tensor.double().square().mean().sqrt().item()


def _allowed_errors(oracle, stock, case):
    """For each value, as a root mean square.

    One value's error may be small by chance, and a gradient may be 0 in exact arithmetic, as that
    of a bias before a batch norm is. So a gradient's rounding goes by the size of a usual one too.
    """
    rounding = torch.finfo(torch.float16 if case.has("Autocast") else torch.float32).eps
    sizes = {name: _size(value) for name, value in oracle.items() if value is not None}
    usual = torch.tensor([size for name, size in sizes.items() if "gradient" in name]).median()
    allowed = {}
    for name, size in sizes.items():
        size = max(size, usual.item()) if "gradient" in name else size
        own_error = _size(stock[name] - oracle[name])
        allowed[name] = ERROR_FACTOR * max(own_error, rounding * size)
    return allowed


def _differences(ours, expected, stock, allowed):
    """Words for each of our values that is not the expected one, in the stock model's dtype."""
    found = {}
    for name, value in ours.items():
        if name not in expected:
            found[name] = "is not expected"
        elif value is None or expected[name] is None:
            if value is not expected[name]:
                found[name] = "is missing" if value is None else "should be None"
        elif stock[name] is not None and value.dtype != stock[name].dtype:
            found[name] = f"has dtype {value.dtype}, but should have {stock[name].dtype}"
        elif not (error := _size(value - expected[name])) <= allowed.get(name, 0):
            size, limit = _size(expected[name]), allowed.get(name, 0)
            found[name] = f"of size {size:.1e} is off by {error:.1e}, where {limit:.1e} is allowed"
    return found
