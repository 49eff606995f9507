"""Whether tensors may go to a kernel, which reads their memory behind PyTorch's back."""

from collections.abc import Callable, Iterable
from operator import call
from typing import Any

import torch
from torch import _C, Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from ..._backends.executor import default_backend
from ..._plan.operands import argument
from .. import Arrays

# A view of freed memory has its offset for an address. No offset is this large, and on most
# systems every real address is, which spares a closer look.
_SURELY_ALLOCATED = 1 << 40

_dispatch_modes, _grad_mode = _C._len_torch_dispatch_stack, torch.is_grad_enabled


def route(x: Tensor) -> str:
    """The back end that a norm of `x` would run on here and now, or "composite: <reason>"."""
    reason = obstacle({"x": x})
    return f"composite: {reason}" if reason else str(default_backend(x.device))


def obstacle(arrays: Arrays, backend: str | None = None) -> str | None:
    """Why these tensors need stock operators. What is no dense tensor is left to be refused."""
    if reason := transformation() or _observer():
        return reason
    for name, tensor in arrays.items():
        if isinstance(tensor, Tensor) and (reason := _lack(argument(name), tensor)):
            return reason
    return missing_backend(arrays["x"].device, backend)


def transformation() -> str | None:
    """What is under way that knows no operator of ours."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if is_exporting():
        return "the model is being exported or traced"
    return None


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def missing_backend(device: torch.device, backend: str | None) -> str | None:
    if device.type == "meta" or (backend is None and default_backend(device) is None):
        return f"device {device.type} has no back end"
    return None


def overriders(values: Iterable[Any]) -> list[Any]:
    """The values whose `__torch_function__` has yet to see this call."""
    if not _C._is_torch_function_enabled():
        return []
    return [value for value in values if _overrides(type(value))]


def matcher(arrays: Arrays) -> Callable[[Arrays], bool] | None:
    if any(_overrides(type(tensor)) for tensor in arrays.values()):
        return None
    tensors, grad_mode = list(arrays.values()), _grad_mode()
    alike = _guard(*tensors)
    if not alike(*tensors):  # It refuses a tensor that comes twice, as the input and `out` do.
        guards = list(map(_guard, tensors))

        def alike(*others: Tensor) -> bool:
            return all(map(call, guards, others))

    def matches(others: Arrays) -> bool:
        tensors = others.values()
        for tensor in tensors:
            if tensor.is_nested:  # The guard would abort the process.
                return False
        if not alike(*tensors) or _grad_mode() is not grad_mode:
            return False
        if _dispatch_modes() or forward_ad._current_level >= 0:
            return False
        for tensor in tensors:
            if tensor.data_ptr() < _SURELY_ALLOCATED and not _allocated(tensor):
                return False
        return True

    return matches


def check_allocated(arrays: Arrays) -> None:
    """Refuse freed memory, as FSDP leaves it. Stock operators would crash on some of it too."""
    for name, tensor in arrays.items():
        if not _allocated(tensor):
            raise ValueError(
                f"{argument(name)} has shape {tuple(tensor.shape)}, but its storage has been "
                "freed; it must have memory"
            )


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    """One call compares type, shape, strides, dtype, device, requires_grad and dispatch keys.

    That takes a sixth of the time of reading them in Python. The keys include the thread's own,
    which tell autocast, inference mode, torch.func and the tracer.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _overrides(cls: Any) -> bool:
    disabled = _C._disabled_torch_function_impl
    return cls is not Tensor and getattr(cls, "__torch_function__", disabled) is not disabled


def _observer() -> str | None:
    if _dispatch_modes() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return "a dispatch mode is watching the operators"
    return None


def _lack(name: str, tensor: Tensor) -> str | None:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"{name} is a {cls.__name__}, which runs operators its own way"
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return None
    if not _C._has_storage(tensor) or tensor._is_zerotensor() or _is_wrapper(tensor):
        return f"{name} has no memory of its own"
    check_allocated({name: tensor})
    return None


def _is_wrapper(tensor: Tensor) -> bool:
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def _allocated(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0
