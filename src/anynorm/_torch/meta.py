"""The layouts of tensors that may have no memory and no definite sizes, as traced ones do.

Checks run on the sizes of the tracer's example, which leaves symbolic sizes free to vary.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._plan.spec import Shape, TensorSpec
from . import compat


def layout(tensor: Tensor) -> TensorSpec:
    """The example's shape and strides. The dtype means nothing."""
    with compat.tracer_paused():
        return TensorSpec(example_sizes(tensor.shape), example_sizes(tensor.stride()), "float32")


def example_sizes(sizes: Iterable[Any]) -> Shape:
    return tuple(map(compat.example_size, sizes))


def assume_trailing_sizes(tensor: Tensor, sizes: Shape) -> None:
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
