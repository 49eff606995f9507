"""From the arrays that a forward pass has filled to what its function returns."""

from collections.abc import Callable, Mapping
from typing import Any

from .._arrays import pytorch
from .._plan.problem import Problem
from .._stats import Stats

# It applies a function to arguments: at once, or as `Routine.call`, when the routine runs.
Apply = Callable[..., Any]


def at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def results(problem: Problem, arrays: Mapping[str, Any], given: Any, apply: Apply = at_once) -> Any:
    """`y`, or the tuple `(y, sum, stats, row scales)` as far as those are asked for.

    The first half of a call with coefficients gives its relay and its statistics instead.
    """
    if problem.request.half == "moments":
        return arrays.get("relay", ()), statistics(problem, arrays, given, apply)
    found = [arrays["y"]]
    if problem.request.return_sum:
        found.append(arrays["sum"])
    if problem.request.return_stats:
        found.append(statistics(problem, arrays, given, apply))
    if problem.scales_rows:
        found.append(arrays["row_scale"])
    return tuple(found) if len(found) > 1 else found[0]


def moves_running(problem: Problem) -> bool:
    """For the first half of a call with coefficients, whether running statistics are to move."""
    return "running_mean" in problem.specs and not problem.constant


def statistics(problem: Problem, arrays: Mapping[str, Any], given: Any, apply: Apply) -> Any:
    """The `Stats` among the arrays. `given` is the `stats` argument."""
    if problem.given:
        count = apply(getattr, given, "count")
    elif problem.frozen:
        count = None
    elif problem.counting.varies:
        count = arrays["count"]
    elif problem.group is not None:
        count = apply(pytorch().plain_count, arrays["count"])
    else:
        count = problem.norm.count
    return apply(Stats, count, arrays["mean"], arrays["var"], problem.norm.center)
