"""First calls of `backward` and `moments`, which run one pass of a norm by itself."""

from collections.abc import Hashable
from dataclasses import fields
from numbers import Integral
from typing import Any

from .._arrays import find_framework, find_staging, framework_of
from .._arrays.protocol import Arrays, Variables
from .._plan.operands import argument
from .._plan.problem import Problem
from .._plan.quantization import refuse_gradient
from .._stats import Grads, Stats
from .binding import Binding, read_for_kernels
from .call import Call
from .functions import Arguments, Function, Values
from .request import OPERAND_BY_KEYWORD, check_stats
from .results import statistics
from .saved_counts import check_count

# What `backward` passes after the function's own positional arguments.
_BACKWARD_KEYWORDS = ("grad_output", "saved", "grad_sum", "wrt")

OPERAND_BY_FIELD = {field.name: OPERAND_BY_KEYWORD[field.name] for field in fields(Grads)}


def moments(owner: Hashable, function: Function, args: Values, options: Arguments) -> Stats[Any]:
    arguments = function.arguments(*args, **options)
    if staging := find_staging(arguments["input"]):
        return staging.moments(function.name, arguments)
    request, arrays = read_for_kernels(function.name, arguments)
    request = request._replace(is_tile=True, half=None)
    binding = Binding(function.keywords[: len(args)], args, options, arrays, request.backend)
    with binding.tracing():
        call = binding.call(*binding.guard_arguments(request))
        found, given = call.moments(binding.arrays), binding.variables.get("stats")
        result = statistics(call.problem, found, given, call.routine.call)
    return binding.run(owner, f"{function.name}_moments", result)


def backward(owner: Hashable, function: Function, values: Values, options: Arguments) -> Grads[Any]:
    *args, grad_output, saved, grad_sum, wrt = values
    arguments = function.arguments(*args, **options)
    if arguments.get("coefficients") is not None:
        raise ValueError(
            "backward cannot differentiate the function given as coefficients; autograd can"
        )
    given = _backward_arrays(grad_output, grad_sum, saved, arguments.get("stats"))
    if staging := find_staging(arguments["input"]):
        return staging.backward(function.name, arguments, given, saved, wrt)
    request, operands = read_for_kernels(function.name, arguments, given)
    refuse_gradient(request)
    wanted = None if wrt is None else wanted_operands(wrt, operands)

    keywords = (*function.keywords[: len(args)], *_BACKWARD_KEYWORDS)
    binding = Binding(keywords, values, options, operands | given, request.backend)
    with binding.tracing():
        request, specs = binding.guard_arguments(request)
        call = binding.call(request, {name: specs[name] for name in operands})
        problem = call.problem
        if saved is not None:
            check_saved(problem, saved)
        check_count(binding, call, saved)
        added = _missing_statistics(binding, call, saved)
        specs |= problem.statistics_specs(added)
        read = (*problem.needed_by_backward, "dy", "dsum")
        gradients = call.backward(
            binding.arrays | added,
            {name: spec for name, spec in specs.items() if name in read},
            problem.differentiable if wanted is None else wanted,
        )
        result = call.routine.call(Grads, *map(gradients.get, OPERAND_BY_FIELD.values()))
    return binding.run(owner, f"{function.name}_backward", result)


def _missing_statistics(binding: Binding, call: Call, saved: Stats[Any] | None) -> Variables:
    """Write the steps that make whatever the backward pass needs and `saved` lacks as an array."""
    if saved is None:
        return call.moments(binding.arrays)
    if not call.problem.counting.is_array or "count" in binding.arrays:
        return {}
    if saved.count is None:
        return {"count": call.moments(binding.arrays)["count"]}
    counts = call.executor.allocate(call.problem.statistics_specs(["count"])["count"])
    # With `[...]`, PyTorch would fill a tensor without axes by a copy that the host waits for.
    call.routine.do("{}[None] = {}.count", counts, binding.variables["saved"])
    return {"count": counts}


def _backward_arrays(grad_output: Any, grad_sum: Any, saved: Any, stats: Any) -> Arrays:
    arrays = {"dy": grad_output}
    if grad_sum is not None:
        arrays["dsum"] = grad_sum
    if saved is not None:
        check_stats("saved", saved)
        if stats is not None:
            raise ValueError("saved cannot be given together with stats, which are constants")
        arrays |= {"mean": saved.mean, "var": saved.var}
        if find_framework(saved.count):
            arrays["count"] = saved.count
    return arrays


def check_saved(problem: Problem, saved: Stats[Any]) -> None:
    problem.check_centering("saved", saved.centered)
    if problem.frozen and saved.count is not None:
        raise ValueError(
            "saved has a count, so it was taken from an input, but this call uses the running "
            "statistics: pass the forward's own arguments, with training or use_input_stats"
        )
    if problem.counting.is_array:
        if not (saved.count is None or isinstance(saved.count, Integral)):
            framework_of(saved.count, argument("count"))  # It refuses what is no array.
    elif find_framework(saved.count):
        raise ValueError(
            "saved has a count for each statistic, so the forward's mask or segments must be given"
        )


def wanted_operands(wrt: Any, operands: Arrays) -> tuple[str, ...]:
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    for name in names:
        if name not in OPERAND_BY_FIELD:
            raise ValueError(f"wrt has {name!r}, but may name only {', '.join(OPERAND_BY_FIELD)}")
        if name == "negative_slope" and "slope" not in operands:
            raise ValueError("wrt has 'negative_slope', but that must then be given as an array")
    return tuple(operand for name, operand in OPERAND_BY_FIELD.items() if name in names)
