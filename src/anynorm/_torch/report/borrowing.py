"""Running a user's model without a trace: copying what it holds, and putting things back."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..classes import core_class, set_class

Classes = dict[str, type]  # By the module's name.


def set_up(model: nn.Module, classes: Classes) -> None:
    """Give the model these classes, and no gradients."""
    for name, cls in classes.items():
        set_class(model.get_submodule(name), cls)
    for parameter in model.parameters():
        parameter.grad = None


@contextmanager
def lent(model: nn.Module, classes: Classes) -> Iterator[None]:
    """Give the model these classes, and afterwards its present ones, gradients and buffers back."""
    present = [(module, core_class(type(module))) for module in model.modules()]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if _can_be_written(buffer)
    ]
    try:
        set_up(model, classes)
        yield
    finally:
        for module, cls in present:
            if core_class(type(module)) is not cls:
                set_class(module, cls)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, values in buffers:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(values)
            setattr(module, name, buffer)


@contextmanager
def same_random_numbers(model: nn.Module) -> Iterator[None]:
    """Restore Python's, NumPy's and PyTorch's generators, so that each run draws the same values.

    Models use all three: wav2vec2, for example, masks its input with NumPy's.
    """
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda}):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _can_be_written(buffer: Tensor) -> bool:
    """A lazy buffer has no values yet, and an expanded one has too few."""
    if nn.parameter.is_lazy(buffer):
        return False
    if buffer.layout != torch.strided:
        return True
    return all(step or size <= 1 for size, step in zip(buffer.shape, buffer.stride(), strict=True))


def copy_of(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy whose tensors are cut from their graphs, or `value` if it cannot be copied."""
    known = len(memo)
    try:
        with _CloningTensors():
            return copy.deepcopy(value, memo)
    except Exception:  # Whatever its class chooses to raise.
        for unfinished in list(memo)[known:]:
            del memo[unfinished]
        return value


class _CloningTensors(TorchFunctionMode):
    """A tensor's own deep copy refuses all but leaves, and takes the whole storage of a slice."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        tensor = args[0]
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        vars(clone).update(vars(tensor) | vars(clone))
        return clone if tensor.is_leaf else clone.clone()  # Only then may a model write to it.
