"""The planner's answers, in a form that holds for any sizes.

A dense call's plan depends on its layout, on which operands it has and on which sizes are 1, and on
nothing else. So each such case is planned once, with a prime for every other size. The sizes and
strides of that plan then factor into the call's own.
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

# The channels are `groups` times `members`, and only group norm has more than one member.
FACTORS = {"batch": 101, "groups": 103, "members": 107, "size": 109}

# What changes no bit of a gradient in place of an absent operand. With these, a backward that has
# parameter gradients needs one kernel for all four cases.
NEUTRAL = {"weight": 1.0, "bias": -0.0}


class PlanTemplate(NamedTuple):
    key: KernelKey
    numbers: bytes  # The plan's sizes and strides, each as an index into `products`.


def products(factors: Mapping[str, Any]) -> list[Any]:
    """Zero, one, and then the products of the other subsets of the factors."""
    subsets = product(*((1, factors[name]) for name in FACTORS))
    return [0, *map(prod, subsets)]


def questions(function: Function, step: str) -> list[str]:
    """What tells the cases apart: is the layout last, a factor over 1, an array given?"""
    factors = [name for name in FACTORS if name != "members" or function.norm == "group"]
    arrays = [
        array.name
        for array in function.arrays
        if not array.required and array.extent != "statistics"
        if step == "backward" or not array.written
    ]
    return ["last", *factors, *arrays]


def templates(function: Function, step: str) -> list[PlanTemplate | None]:
    """One for each case, whose answers are the binary digits of its index. None refuses it."""
    asked = questions(function, step)
    return [
        _template(function, step, {name for name, yes in zip(asked, answers, strict=True) if yes})
        for answers in product((False, True), repeat=len(asked))
    ]


def _template(function: Function, step: str, case: set[str]) -> PlanTemplate | None:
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
    return PlanTemplate(plan.key, bytes(map(products(FACTORS).index, plan.numbers)))


def _problem(function: Function, case: Collection[str]) -> Problem:
    batch, groups, members, size = (n if name in case else 1 for name, n in FACTORS.items())
    channels, last = groups * members, "last" in case
    shape, axis = ((batch, size, channels), -1) if last else ((batch, channels, size), 1)
    parameter_shape: tuple[int, ...] = (channels,)
    # The real eps is a run-time word.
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
