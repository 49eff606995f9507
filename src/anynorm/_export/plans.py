"""Plans that are made at export time and hold for any sizes.

The plan of a dense call depends only on its layout, on which operands it has, on which sizes are 1
and, in batch norm, on whether the pixels are few. So each such case is planned once, with a
symbol for each size that is not 1. Every size and stride in that plan is a product of some of the
symbols, which a C function evaluates for the sizes of its call.
"""

from collections.abc import Collection, Mapping
from itertools import compress, product
from math import prod
from typing import Any, NamedTuple

from .._plan import planner
from .._plan.job import Job
from .._plan.loops import FEW_PIXELS
from .._plan.operands import RUNNING, STATISTICS
from .._plan.plan import KernelKey
from .._plan.problem import Problem
from .._plan.request import Request
from .._plan.spec import dense
from .._symbolic.sizes import LEAST, SizeTrace, expression
from .interface import Function

# The sizes of a call. The number of channels is `groups` times `members`, and only group norm has
# more than one member.
FACTORS = ("batch", "groups", "members", "size")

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


def has_few_pixels(factors: Mapping[str, Any]) -> Any:
    """The condition of `loops.folded`, for symbolic sizes or for those of a C function."""
    return (factors["size"] <= FEW_PIXELS) & (factors["size"] < factors["batch"])


def conditions(function: Function, step: str) -> list[str]:
    """The names of the conditions that select a call's template.

    "last" holds if the layout is channels-last, a factor's name if that factor is not 1, and an
    array's name if that array is given. For "few_pixels", see `has_few_pixels`.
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
    cases = [
        _planned_as(function, step, frozenset(compress(names, answers)))
        for answers in product((False, True), repeat=len(names))
    ]
    planned = {case: _template(function, step, case) for case in set(cases)}
    return [planned[case] for case in cases]


def _planned_as(function: Function, step: str, case: frozenset[str]) -> frozenset[str]:
    """The case whose plan serves `case`."""
    if case & {"dweight", "dbias"}:
        return case | {array.name for array in function.arrays if array.name in NEUTRAL}
    if step == "backward" and "dresidual" not in case:
        return case | {"dx"}  # Without dx nothing will run, but the same sizes must be refused.
    return case


def _template(function: Function, step: str, case: Collection[str]) -> PlanTemplate | None:
    """The template for the case in which exactly the conditions in `case` hold."""
    assumed: set[str] = set()
    trace = SizeTrace(define=lambda _: None, require=assumed.add, static=False)
    examples = dict.fromkeys(FACTORS, FEW_PIXELS + 1)
    if "few_pixels" in case:
        examples["size"] = LEAST
    symbols = {name: trace.symbol(name, example) for name, example in examples.items()}
    with trace.active():
        if function.norm == "batch":
            has_few_pixels(symbols)  # This records the one comparison that the C function makes.
        checked = set(assumed)
        try:
            problem = _problem(function, case, symbols)
        except ValueError:
            return None
        plan = planner.plan(_job(problem, step, case))
    assert assumed == checked, f"the plan holds only if {assumed - checked}"
    assert not plan.copies
    known = [expression(each) for each in products(symbols)]
    return PlanTemplate(plan.key, bytes(known.index(expression(each)) for each in plan.numbers))


def _problem(function: Function, case: Collection[str], factors: Mapping[str, Any]) -> Problem:
    batch, groups, members, size = (factors[name] if name in case else 1 for name in FACTORS)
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
    streams = [array.name for array in function.arrays if array.name in ("x", "residual")]
    return Problem(request, dict.fromkeys(streams, dense(shape, function.dtype)) | parameters)


def _job(problem: Problem, step: Any, case: Collection[str]) -> Job:
    if step == "moments":
        return problem.moments()
    if step == "forward":
        # Always keeping the statistics changes no bit, and halves the number of kernels.
        return problem.forward(keep_stats=True)
    statistics = problem.statistics_specs(STATISTICS)
    wanted = [name for name in ("x", "residual", *NEUTRAL) if "d" + name in case]
    return problem.backward({**problem.specs, **statistics, "dy": problem.specs["x"]}, wanted)
