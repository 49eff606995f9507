"""Where a call of a norm function arrives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from sys import modules
from threading import get_ident
from typing import Any

from .._arrays import find_integration, pytorch
from .._symbolic.routine import Variable
from . import cache, coefficients
from .binding import Binding
from .call import Call
from .functions import FUNCTIONS, Arguments, Values, named
from .request import read_arrays, read_request
from .results import moves_running, results

# For a prepared function: it raises unless the call is the one that was prepared.
Check = Callable[[Call], None]
# From a call's function, values and options to the options that it is to run with.
Adjust = Callable[[str, Values, Arguments], Arguments]

_adjusters: dict[int, Adjust] = {}  # By thread. It is empty as a rule, which is quick to see.


@contextmanager
def adjusting(adjust: Adjust) -> Iterator[None]:
    """Pass this thread's eager calls of the norm functions through `adjust`."""
    outer, _adjusters[get_ident()] = _adjusters.get(get_ident()), adjust
    try:
        yield
    finally:
        if outer is None:
            del _adjusters[get_ident()]
        else:
            _adjusters[get_ident()] = outer


def dispatch(function: str, values: Values, options: Any, check: Check | None = None) -> Any:
    """Run the public `function`. `values` are its named parameters, in order.

    Little happens here before the cache is tried: in a model, this code is out of the processor's
    caches on every call, and each Python frame then costs microseconds.
    """
    if (torch := modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
        return pytorch().record(function, values, options)
    if _adjusters and (adjust := _adjusters.get(get_ident())):
        options = adjust(function, values, options)
    try:
        result = cache.try_run(check or function, values, options)
        return _first_call(function, values, options, check) if result is None else result
    except (TypeError, ValueError) as error:
        raise named(function, error) from None


def is_compiling() -> bool:
    torch = modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def _first_call(function: str, values: Values, options: Arguments, check: Check | None) -> Any:
    keywords = FUNCTIONS[function].keywords
    arguments = dict(zip(keywords, values, strict=True)) | options
    arrays = read_arrays(function, arguments)
    if (integration := find_integration(arrays["x"])) is not None:
        retry = partial(dispatch, function, values, options, check)
        result = integration.reroute(function, arguments, arrays, retry)
        if result is not NotImplemented:
            return result

    request = read_request(function, arguments, arrays)
    binding = Binding(keywords, values, options, arrays, request.backend, static=check is not None)
    with binding.tracing():
        call = binding.call(*binding.guard_arguments(request))
        if check is not None:
            check(call)
        if integration is not None and call.framework.needs_gradient(arrays):
            found = integration.recorded_forward(binding, call)
        else:
            found = call.forward(binding.arrays, binding.variables.get("momentum"))
        result = results(call.problem, found, binding.variables.get("stats"), call.routine.call)
        if options.get("coefficients") is not None:
            given, moves = map(Variable, ("values", "options")), moves_running(call.problem)
            run = partial(dispatch, function)
            result = call.routine.call(coefficients.finish, run, *given, result, moves)
    return binding.run(check or function, function, result)
