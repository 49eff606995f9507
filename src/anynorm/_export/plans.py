"""Plans that are made at export time and hold for any sizes.

The plan of a dense call depends only on its layout, on which operands it has, on which sizes are 1
and, in batch norm, on whether the pixels are few. So each such case is planned once, with a
distinct prime for each size that is not 1. Every size and stride in that plan is then a product of
some of the primes, and at run time the same product of the call's real sizes takes its place.
"""

from collections.abc import Collection, Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

from .._plan import planner
from .._plan.job import Job
from .._plan.operands import RUNNING, STATISTICS
from .._plan.plan import KernelKey
from .._plan.problem import Problem
from .._plan.request import Request
from .._plan.spec import dense
from .interface import Function

# The prime that stands for each size. The number of channels is `groups` times `members`, and only
# group norm has more than one member.
FACTORS = {"batch": 101, "groups": 103, "members": 107, "size": 109}
FEW_PIXELS_FACTORS = FACTORS | {"size": 7}

# Values that can replace an absent weight or bias without changing a bit of any gradient. With
# them, one backward kernel with parameter gradients serves whether or not each parameter is given.
NEUTRAL = {"weight": 1.0, "bias": -0.0}


class PlanTemplate(NamedTuple):
    """A plan whose sizes and strides are filled in at run time."""

    key: KernelKey
    numbers: bytes  # The plan's sizes and strides, each as an index into `products`.


def products(factors: Mapping[str, Any]) -> list[Any]:
    """Zero, one, and then the products of the other subsets of the factors."""
    subsets = product(*((1, factors[name]) for name in FACTORS))
    return [0, *map(prod, subsets)]


def conditions(function: Function, step: str) -> list[str]:
    """The names of the conditions that select a call's template.

    "last" holds if the layout is channels-last, a factor's name if that factor is not 1, and an
    array's name if that array is given. "few_pixels" is the condition of `loops.folded`.
    """
    factors = [name for name in FACTORS if name != "members" or function.norm == "group"]
    arrays = [
        array.name
        for array in function.arrays
        if not array.required and array.extent != "statistics"
        if step == "backward" or not array.written
    ]
    if function.norm == "batch":
        return ["last", "few_pixels", *factors, *arrays]
    return ["last", *factors, *arrays]


def templates(function: Function, step: str) -> list[PlanTemplate | None]:
    """A template for each case, or None where the call must be refused.

    The binary digits of an index tell which `conditions` hold, with the first as the highest digit.
    """
    names = conditions(function, step)
    return [
        _template(function, step, {name for name, yes in zip(names, answers, strict=True) if yes})
        for answers in product((False, True), repeat=len(names))
    ]


def _template(function: Function, step: str, case: set[str]) -> PlanTemplate | None:
    """The template for the case in which exactly the conditions in `case` hold."""
    if case & {"dweight", "dbias"}:
        case = case | {array.name for array in function.arrays if array.name in NEUTRAL}
    elif step == "backward" and "dx" not in case:
        case = case | {"dx"}  # Nothing will run, but the same sizes must be refused.
    try:
        problem = _problem(function, case)
    except ValueError:
        return None
    plan = planner.plan(_job(problem, step, case))
    assert not plan.copies
    return PlanTemplate(plan.key, bytes(map(products(_primes(case)).index, plan.numbers)))


def _primes(case: Collection[str]) -> dict[str, int]:
    return FEW_PIXELS_FACTORS if "few_pixels" in case else FACTORS


def _problem(function: Function, case: Collection[str]) -> Problem:
    batch, groups, members, size = (n if name in case else 1 for name, n in _primes(case).items())
    channels, last = groups * members, "last" in case
    shape, axis = ((batch, size, channels), -1) if last else ((batch, channels, size), 1)
    parameter_shape: tuple[int, ...] = (channels,)
    # Any eps will do here, because the real one is passed at run time.
    request = Request(f"{function.norm}_norm", 1.0, axis, activation=function.activation)
    if function.norm in ("layer", "rms"):
        request = request._replace(function="standardize", axes=(axis,), center=function.center)
        parameter_shape += () if last else (1,)
    elif function.norm == "group":
        request = request._replace(num_groups=groups)
    else:
        request = request._replace(training=function.mode != "eval")
    names = [name for name in NEUTRAL if name in case]
    if function.mode == "eval":
        names += RUNNING
    parameters = dict.fromkeys(names, dense(parameter_shape, function.dtype))
    return Problem(request, {"x": dense(shape, function.dtype)} | parameters)


def _job(problem: Problem, step: Any, case: Collection[str]) -> Job:
    if step == "moments":
        return problem.moments()
    if step == "forward":
        # Always keeping the statistics changes no bit, and halves the number of kernels.
        return problem.forward(keep_stats=True)
    statistics = problem.statistics_specs(STATISTICS)
    wanted = [name for name in ("x", *NEUTRAL) if "d" + name in case]
    return problem.backward({**problem.specs, **statistics, "dy": problem.specs["x"]}, wanted)
