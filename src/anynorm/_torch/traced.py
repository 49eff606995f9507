"""Checking a call on tensors that may have no memory and no definite sizes."""

from .._arrays import framework_of
from .._arrays.protocol import Arrays
from .._backends import NAMES
from .._backends.executor import Executor
from .._dispatch.request import describe
from .._plan.problem import Problem
from .._plan.request import Request
from . import meta


def check_traced(request: Request, arrays: Arrays) -> Problem:
    """The problem for the sizes of the tracer's example. Symbolic sizes stay free to vary."""
    x, trailing = arrays["x"], request.normalized_shape
    specs = {name: description.spec for name, description in describe(arrays).items()}
    problem = Problem(request._replace(normalized_shape=meta.example_sizes(trailing)), specs)
    meta.assume_trailing_sizes(x, trailing)
    # A meta tensor stands in for one on any device, so it suits every back end.
    if request.backend is not None and not (x.is_meta and request.backend in NAMES):
        Executor(request.backend, framework_of(x, "input"), x.device, static=True)
    return problem
