"""The public functions on JAX's arrays. Each call is a `jit` of its own, which is its cache."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import framework_of
from .._arrays.offsets import check_offsets
from .._arrays.protocol import Array, Arrays
from .._dispatch import coefficients, explicit
from .._dispatch.functions import Arguments
from .._dispatch.request import read_arrays, read_request
from .._dispatch.saved_counts import compare_counts
from .._plan.operands import OPERANDS, RUNNING, STATISTICS
from .._plan.problem import Problem
from .._plan.quantization import check_scale_array, refuse_gradient
from .._plan.request import Request
from .._plan.spec import TensorSpec
from .._stats import Grads, Stats
from . import stats
from .arrays import (
    BITS,
    as_operand,
    has_float64,
    is_concrete,
    reshaped,
    shape_as,
    spec_of,
    statistic_shape,
    varying_like,
)
from .primitive import bind
from .step import Result


def reroute(function: str, arguments: Arguments, arrays: Arrays, retry: Callable[[], Any]) -> Any:
    request, arrays = _read(function, arguments, arrays)
    if request.half == "moments":
        return _with_coefficients(request, arguments, arrays)
    return _forward(request, arrays, _given_count(arguments))


def _with_coefficients(request: Request, arguments: Arguments, arrays: Arrays) -> Any:
    """The function runs outside our `jit`, so it may be a new one each time, and hold tracers."""

    def second_half(values: Any, second: Arguments) -> Any:
        arrays = read_arrays(request.function, second)
        return _forward(*_read(request.function, second, arrays), None)

    found = _moments(request, arrays, _given_count(arguments))
    options = arguments | {"return_stats": False}
    result = coefficients.finish(second_half, (), options, ((), found), moves_running=False)
    if not request.return_stats:
        return result
    results = list(result) if isinstance(result, tuple) else [result]
    results.insert(2 if request.return_sum else 1, jax.lax.stop_gradient(found))
    return tuple(results)


def moments(function: str, arguments: Arguments) -> Stats[Any]:
    request, arrays = _read(function, arguments, read_arrays(function, arguments))
    return _moments(request._replace(is_tile=True, half=None), arrays, _given_count(arguments))


def differentiable_moments(request: Request, arrays: Arrays) -> Stats[Any]:
    """The statistics as a function `coefficients` gets them."""
    return _moments(request._replace(half="moments"), arrays, None)


def backward(
    function: str, arguments: Arguments, given: Arrays, saved: Stats[Any] | None, wrt: Any
) -> Grads[Any]:
    """`given` has `dy`, and any `dsum`."""
    request, arrays = _read(function, arguments, read_arrays(function, arguments))
    refuse_gradient(request)
    wanted = None if wrt is None else explicit.wanted_operands(wrt, arrays)
    given = {name: as_operand(name, given[name]) for name in ("dy", "dsum") if name in given}
    if saved is not None:
        given |= _saved_statistics(_problem(request, arrays), arrays, saved)
    gradients = _backward(request, wanted, arrays, given)
    return Grads(*map(gradients.get, explicit.OPERAND_BY_FIELD.values()))


def checked_problem(function: str, arguments: Arguments) -> Problem:
    problem = _problem(*_read(function, arguments, read_arrays(function, arguments)))
    _refuse_writes(problem)
    return problem


def _read(function: str, arguments: Arguments, arrays: Arrays) -> tuple[Request, Arrays]:
    if arguments.get("process_group") is not None:
        raise ValueError(
            "process_group is PyTorch's; in JAX, shard the input and let jit reduce across devices"
        )
    operands = {}
    for name, value in arrays.items():
        is_field = name in STATISTICS
        operands[name] = (
            stats.exact(arguments["stats"], name) if is_field else as_operand(name, value)
        )
    request = read_request(function, arguments, operands)
    if request.backend not in (None, "cpu", "reference"):
        raise ValueError(
            f"backend={request.backend!r} must be None, 'cpu' or 'reference' for JAX arrays"
        )
    if request.out_dtype == "float64" and not has_float64():
        raise ValueError("out_dtype=float64 needs JAX's option jax_enable_x64")
    request = request._replace(momentum=None)
    _check_values(request, operands)
    return request, operands


def _check_values(request: Request, arrays: Arrays) -> None:
    """Those that are known by now. Of a tracer's offsets, the kernels refuse wrong ones."""
    known = {
        n: arrays[n] for n in ("out_scale", "segments") if n in arrays and is_concrete(arrays[n])
    }
    if not known:
        return
    problem = _problem(request._replace(is_tile=True), arrays)  # That checks their shapes.
    if "out_scale" in known:
        check_scale_array(float(known["out_scale"].item()))
    if "segments" in known:
        check_offsets(
            framework_of(known["segments"], "segments"), known["segments"], problem.norm.shape[0]
        )


def _given_count(arguments: Arguments) -> Any:
    """A `Stats` that has only the count of `stats=`, so that an integer stays one across `jit`."""
    given = arguments.get("stats")
    return None if given is None else Stats(given.count, None, None)


def _problem(request: Request, arrays: Arrays) -> Problem:
    return Problem(request, {name: spec_of(arrays[name]) for name in OPERANDS if name in arrays})


def _refuse_writes(problem: Problem) -> None:
    if problem.has_out:
        raise ValueError("out cannot be given, since JAX arrays cannot be written to")
    if not problem.constant and "running_mean" in problem.specs:
        raise ValueError(
            "running_mean and running_var cannot be moved, since JAX arrays cannot be written to: "
            "pass None for them, and compute the new ones from what return_stats=True gives"
        )


@partial(jax.jit, static_argnums=0)
def _forward(request: Request, arrays: Arrays, given: Stats[Any] | None) -> Any:
    problem = _problem(request, arrays)
    _refuse_writes(problem)
    job, shape = problem.forward(), problem.norm.input_shape
    results = [
        _result(name, job.views[name]) for name in ("y", "sum", "row_scale") if name in job.outputs
    ]
    statistics = _statistics_results(problem) if request.return_stats else []
    outputs = bind(problem, "forward", _in_views(problem, arrays), results + statistics)
    found = {result.name: output for result, output in zip(results, outputs, strict=False)}

    returned = [found[name].reshape(shape) for name in ("y", "sum") if name in found]
    if request.return_stats:
        returned.append(_statistics(problem, arrays, given, statistics, outputs[len(results) :]))
    if problem.scales_rows:
        returned.append(found["row_scale"].reshape(problem.norm.stats_shape))
    return tuple(returned) if len(returned) > 1 else returned[0]


@partial(jax.jit, static_argnums=0)
def _moments(request: Request, arrays: Arrays, given: Stats[Any] | None) -> Stats[Any]:
    problem = _problem(request, arrays)
    if request.half is not None:
        _refuse_writes(problem)
    results = _statistics_results(problem)
    outputs = _reduce(problem, _in_views(problem, arrays), results) if results else []
    return _statistics(problem, arrays, given, results, outputs)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(
    request: Request, wanted: Collection[str] | None, arrays: Arrays, given: Arrays
) -> Arrays:
    problem = _problem(request, arrays)
    wanted = problem.differentiable if wanted is None else wanted
    job = problem.backward(
        {name: spec_of(array) for name, array in (arrays | given).items()}, wanted
    )
    # An operand that differs between devices makes all gradients do so.
    operands = _in_views(problem, {n: varying_like(a, *given.values()) for n, a in arrays.items()})
    if not problem.constant and "mean" not in given:
        results = _statistics_results(problem, [BITS])
        found = _reduce(problem, operands, results)
        operands |= {result.name: array for result, array in zip(results, found, strict=True)}
    for name in given.keys() & job.views:
        operands[name] = varying_like(reshaped(given[name], job.views[name].shape), operands["x"])
    read = (*problem.needed_by_backward, "count", "dy", "dsum")
    operands = {name: operands[name] for name in read if name in operands}
    results = [_result(name, job.views[name]) for name in job.outputs]
    gradients = bind(problem, "backward", operands, results) if results else []
    return {
        name[1:]: gradient.reshape(job.fresh[name].shape)
        for name, gradient in zip(job.outputs, gradients, strict=True)
    }


def _saved_statistics(problem: Problem, arrays: Arrays, saved: Stats[Any]) -> Arrays:
    """Those that backward can use: none, if their counts cannot be compared with the call's own."""
    explicit.check_saved(problem, saved)
    found = {name: stats.exact(saved, name) for name in STATISTICS}
    if problem.constant:
        return found
    names = ("mask", "segments") if problem.counting.is_array else ()
    counted_by = {name: arrays[name] for name in names if name in arrays}
    if saved.count is not None and all(map(is_concrete, [saved.count, *counted_by.values()])):
        compare_counts(problem, saved.count, jax.device_get(counted_by))
    elif problem.counting.is_array:
        return {}
    if isinstance(saved.count, jax.Array | np.ndarray):
        found["count"] = stats.exact(saved, "count")
    elif problem.counting.is_array and saved.count is not None:
        found["count"] = jnp.full(problem.norm.stats_shape, saved.count, float)
    return found


def _in_views(problem: Problem, arrays: Arrays) -> Arrays:
    """The operands as a step takes them. Running statistics that are used become given ones."""
    found = {
        name: varying_like(reshaped(array, problem.views[name].shape), *arrays.values())
        for name, array in arrays.items()
    }
    running = [found.pop(name) for name in RUNNING if name in found]
    if problem.frozen:
        found |= dict(zip(STATISTICS, map(jax.lax.stop_gradient, running), strict=True))
    return found


def _reduce(problem: Problem, operands: Arrays, results: list[Result]) -> list[Array]:
    read = {name: array for name, array in operands.items() if "moments" in OPERANDS[name].read_by}
    return bind(problem, "moments", read, results)


def _result(name: str, view: TensorSpec) -> Result:
    return Result(name, view.shape, view.dtype)


def _statistics_results(problem: Problem, dtypes: Collection[str] = ()) -> list[Result]:
    if problem.constant:
        return []
    shape = statistic_shape(problem.norm)
    return [
        Result(n, shape, dtype) for n in problem.statistics for dtype in dtypes or stats.dtypes()
    ]


def _statistics(
    problem: Problem,
    arrays: Arrays,
    given: Stats[Any] | None,
    results: list[Result],
    outputs: list[Array],
) -> Stats[Any]:
    """The call's `Stats`: the `outputs` for its `_statistics_results`, or the constant ones."""
    norm, found = problem.norm, dict[str, list[Array]]()
    if not problem.constant:
        for result, output in zip(results, outputs, strict=True):
            found.setdefault(result.name, []).append(reshaped(output, norm.stats_shape))
        return stats.made(found, norm.count, norm.center)
    for name, source in zip(STATISTICS, RUNNING if problem.frozen else STATISTICS, strict=True):
        forms = stats.in_every_dtype(jax.lax.stop_gradient(arrays[source]))
        found[name] = [jnp.broadcast_to(a, shape_as(a.dtype, norm.stats_shape)) for a in forms]
    return stats.made(found, None if given is None else given.count, norm.center)
