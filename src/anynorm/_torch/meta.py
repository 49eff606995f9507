"""Tensors that may have no memory and no definite sizes, as traced ones do.

Checks run on the sizes of the tracer's example, which leaves symbolic sizes free to vary.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._arrays import framework_of
from .._arrays.protocol import Arrays
from .._backends import NAMES
from .._backends.executor import Executor
from .._dispatch.request import describe
from .._plan.problem import Problem
from .._plan.request import Request
from .._plan.spec import Shape, TensorSpec
from . import compat


def layout(tensor: Tensor) -> TensorSpec:
    """The example's shape and strides. The dtype means nothing."""
    with compat.tracer_paused():
        return TensorSpec(example_sizes(tensor.shape), example_sizes(tensor.stride()), "float32")


def example_sizes(sizes: Iterable[Any]) -> Shape:
    return tuple(map(compat.example_size, sizes))


def check_traced(request: Request, arrays: Arrays) -> Problem:
    """The problem for the sizes of the tracer's example. Symbolic sizes stay free to vary."""
    x, trailing = arrays["x"], request.normalized_shape
    specs = {name: description.spec for name, description in describe(arrays).items()}
    problem = Problem(request._replace(normalized_shape=example_sizes(trailing)), specs)
    _assume_trailing_sizes(x, trailing)
    # A meta tensor stands in for one on any device, so it suits every back end.
    if request.backend is not None and not (x.is_meta and request.backend in NAMES):
        Executor(request.backend, framework_of(x, "input"), x.device, static=True)
    return problem


def _assume_trailing_sizes(tensor: Tensor, sizes: Shape) -> None:
    """Tell a tracer that the tensor's shape always ends in `sizes`, as the example's does."""
    with compat.tracer_paused():
        for size, actual in zip(sizes[::-1], tensor.shape[::-1], strict=False):
            if isinstance(same := actual == size, torch.SymBool):
                compat.assume(same)


def arrange(tensor: Tensor, order: Shape) -> Tensor:
    """The tensor, or a copy of it, without gaps and with its axes in `order`, outermost first."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(*map(order.index, range(len(order))))
