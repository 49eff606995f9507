"""A call with `coefficients`, as two calls with that function between them.

The first half gives the statistics, and the second applies a center and a scale. Under autograd
each is a node, and the function's own operators lie between the two. The second node takes the sums
that the coefficients' gradients need. It leaves the input's gradient to the first, which by then
has those of the statistics too, and so writes it in one pass.

For that, the first half also returns a *relay*: tensors without memory, which the second half takes
as further inputs. As their gradients it hands back the `RELAYED` values. So the two nodes share
nothing but edges of the graph, and may even be compiled apart.

Dynamo traces this file.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from .._arrays.protocol import Array
from .._plan.spec import broadcasts
from .._stats import Stats
from .functions import Arguments, Values
from .request import HALF, RELAY

RELAYED = ("dy", "center", "scale", "dsum")  # The last only if the call returns its sum.

_OF_FIRST_HALF = ("coefficients", "stats", "process_group", "return_stats")


def finish(
    run: Callable[[Values, Arguments], Any],
    values: Values,
    options: Arguments,
    first_half: tuple[tuple[Array, ...], Stats[Any]],
    moves_running: bool,
) -> Any:
    """The call's result. `run` makes a call of the same norm function."""
    relay, stats = first_half
    # The function may work in place, as in `var += eps`, which no later reader must see.
    is_read_again = moves_running or options.get("return_stats")
    found = options["coefficients"](_copied(stats) if is_read_again else stats)
    if not isinstance(found, (tuple, list)) or len(found) != 2:
        raise TypeError(
            f"coefficients returned a {type(found).__name__}, but must return a pair: "
            "(center, scale)"
        )
    second = {keyword: options[keyword] for keyword in options if keyword not in _OF_FIRST_HALF}
    second[HALF] = "apply"
    if not (isinstance(found[0], (int, float)) and found[0] == 0):
        second["_center"] = _for_each_statistic("center", found[0], stats.var)
    second["_scale"] = _for_each_statistic("scale", found[1], stats.var)
    if relay:
        second[RELAY] = relay
    if moves_running:  # They move last, so the function sees the old ones, and may still fail.
        second["_mean"], second["_var"] = _detached(stats.mean), _detached(stats.var)
        second["_count"] = _for_each_statistic("count", stats.count, stats.var)
    result = run(values, second)
    if not options.get("return_stats"):
        return result
    results = result if isinstance(result, tuple) else (result,)
    place = 2 if options.get("return_sum") else 1
    returned = Stats(stats.count, _detached(stats.mean), _detached(stats.var), stats.centered)
    return (*results[:place], returned, *results[place:])


def _for_each_statistic(name: str, value: Any, like: Array) -> Array:
    if type(value) is type(like) and value.shape == like.shape:
        return value
    if isinstance(value, (int, float, Real)):  # Dynamo knows a symbolic number by the first two.
        return _full(like, value)
    if not hasattr(value, "shape") or isinstance(value, np.ndarray) != isinstance(like, np.ndarray):
        raise TypeError(
            f"coefficients returned a {type(value).__name__} as the {name}, but must return a "
            f"number or a {type(like).__name__}, as stats.mean is"
        )
    if not broadcasts(value.shape, like.shape):
        raise ValueError(
            f"coefficients returned a {name} of shape {tuple(value.shape)}, but it must broadcast "
            f"to that of stats.mean, {tuple(like.shape)}"
        )
    return _full(like, 0) + value


def _full(like: Array, number: Any) -> Array:
    if isinstance(like, np.ndarray):
        return np.full(like.shape, number, np.float64)
    if hasattr(like, "new_full"):
        return like.new_full(like.shape, number)
    return like.__array_namespace__().full_like(like, number)


def _copied(stats: Stats[Any]) -> Stats[Any]:
    return Stats(_copy(stats.count), _copy(stats.mean), _copy(stats.var), stats.centered)


def _copy(value: Any) -> Any:
    """Numbers and JAX's arrays cannot be written to."""
    if value is None or isinstance(value, int):  # Dynamo has no `hasattr` for a symbolic count.
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "requires_grad") else value


def _detached(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.detach()
