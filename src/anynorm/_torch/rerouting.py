"""The way of a call whose tensors cannot go straight to a kernel. Nothing here is cached."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .._arrays.protocol import Arrays
from .._backends import missing_backend
from .._dispatch import coefficients
from .._dispatch.binding import fallback_reason
from .._dispatch.functions import FUNCTIONS, Arguments
from .._dispatch.request import read_request
from .._dispatch.results import moves_running, results
from . import checkpoints, compat, guards
from .fallback import stock_operators
from .meta import check_traced


def reroute(function: str, arguments: Arguments, arrays: Arrays, retry: Callable[[], Any]) -> Any:
    """The call's result, or `NotImplemented` if nothing keeps it from a kernel."""
    if overriders := guards.overriders(arrays.values()):
        # The `__torch_function__` of a tensor subclass, or of an FX proxy, must see the call.
        entry = FUNCTIONS[function]
        args, kwargs = entry.split(arguments)
        return torch.overrides.handle_torch_function(entry.public, overriders, *args, **kwargs)
    if not isinstance(arrays["x"], torch.Tensor):
        return NotImplemented
    if not fallback_reason(arrays, arguments.get("backend")):
        return NotImplemented
    if _first_run_took_kernels(function):
        with compat.without_dispatch_modes():
            return retry()
    return _fall_back(function, arguments, arrays)


def _first_run_took_kernels(function: str) -> bool:
    """Whether a dispatch mode is open around a checkpointed call's second run alone."""
    if compat.MISSING or not compat.dispatch_modes():
        return False
    return not checkpoints.takes_detour(function, has_cause=True, is_mode=True)


def _fall_back(function: str, arguments: Arguments, arrays: Arrays) -> Any:
    problem = check_traced(read_request(function, arguments, arrays), arrays)
    with compat.profiler_range(f"anynorm.{function}") if compat.is_profiling() else nullcontext():
        if problem.group is None:
            lack = missing_backend(arrays["x"].device, problem.request.backend)
            stock_operators.run(problem, arrays, has_backend=lack is None)
        else:
            # Stock operators would use this rank's values alone. A dispatch mode can see ours.
            from .operators import custom_ops

            reason = custom_ops.fallback_reason(arrays, problem.request.backend)
            if reason and not arrays["x"].is_meta:
                raise ValueError(
                    f"process_group needs the kernels, which cannot run, since {reason}"
                )
            custom_ops.run(problem, arrays)
    found = results(problem, arrays, arguments.get("stats"))
    if arguments.get("coefficients") is None:
        return found
    public = FUNCTIONS[function].public
    return coefficients.finish(
        lambda _, second: public(**second), (), arguments, found, moves_running(problem)
    )
