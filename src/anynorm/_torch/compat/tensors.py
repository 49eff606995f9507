"""Tensors and their memory, and the modes that watch or transform their operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from .lookup import find, require

# What is watching or transforming the operators.

dispatch_modes = require("torch._C:_len_torch_dispatch_stack")
pre_dispatch_modes = require("torch._ops:_len_torch_dispatch_stack_pre_dispatch")
TorchDispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = require("torch.utils._python_dispatch:_disable_current_modes")
is_functorch_active = require("torch._C:_are_functorch_transforms_active")
_function_modes = require("torch.overrides:_get_current_function_mode_stack")
_DeviceMode = require("torch.utils._device:DeviceContext")
require("torch.autograd.forward_ad:_current_level")  # A variable, so it is read each time.
_forward_ad = torch.autograd.forward_ad


def is_forward_ad_active() -> bool:
    return getattr(_forward_ad, "_current_level", -1) >= 0


def has_function_mode() -> bool:
    """Whether a mode sees the calls of PyTorch's functions, other than to set a default device."""
    return any(type(mode) is not _DeviceMode for mode in _function_modes() or ())


# The state of this thread that bears on a call, and that `tensor_guard` does not see. Each is an
# expression for a guard, with the one value that it is about.
MODES = (
    ("{}()", torch.is_grad_enabled),
    ("{}()", dispatch_modes),
    ("{}._current_level", _forward_ad),
)


def modes() -> tuple[Any, ...]:
    """The present values of `MODES`."""
    return torch.is_grad_enabled(), dispatch_modes(), _forward_ad._current_level


# A variable that says whether a profiler is running, as an expression for a guard.
require("torch.autograd.profiler:_is_profiler_enabled")
PROFILING = "{}._is_profiler_enabled"


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


# The public class is itself an operator, which dispatch modes and tracers would see.
profiler_range = find("torch._C:_profiler._RecordFunctionFast") or torch.profiler.record_function

# Subclasses and autocast, which the fallback must follow too.

_is_torch_function_enabled = find("torch._C:_is_torch_function_enabled")
_disabled_torch_function = find("torch._C:_disabled_torch_function_impl")
_dispatch_key = find("torch._C:_dispatch_key_for_device")
_has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")

# The other arguments of each norm, for an input of shape (2, 2, 2).
_PROBE_ARGUMENTS = {
    "batch_norm": (None, None, None, None, True),
    "instance_norm": (),
    "group_norm": (1,),
    "layer_norm": ((2,),),
    "rms_norm": ((2,),),
}


def overrides_functions(cls: Any) -> bool:
    """Whether instances of `cls` may want to see calls through `__torch_function__`."""
    handler = getattr(cls, "__torch_function__", None)
    return cls is not Tensor and handler is not None and handler is not _disabled_torch_function


def awaits_torch_function(value: Any) -> bool:
    """Whether the `__torch_function__` of `value` has yet to see the current call."""
    if not overrides_functions(type(value)):
        return False
    if _is_torch_function_enabled is None or _disabled_torch_function is None:
        return has_torch_function((value,))  # Also true under a function mode.
    return _is_torch_function_enabled()


def autocast_widens(function: str, device: torch.device) -> bool:
    """Whether autocast, which is on for `device`, runs PyTorch's norm `function` in float32."""
    if _dispatch_key is not None and _has_kernel is not None:
        return _has_kernel(f"aten::{function}", "Autocast" + _dispatch_key(device.type))
    x = torch.zeros(2, 2, 2, dtype=torch.get_autocast_dtype(device.type), device=device)
    return getattr(nn.functional, function)(x, *_PROBE_ARGUMENTS[function]).dtype == torch.float32


# Memory.

_has_storage = require("torch._C:_has_storage")
_is_zero_tensor = require("torch:Tensor._is_zerotensor")
_is_functorch_wrapper = require("torch._C:_functorch.is_functorch_wrapped_tensor")
_is_functional_wrapper = require("torch:_is_functional_tensor")
_TensorGuards = require("torch._C._dynamo.guards:TensorGuards")
_storage_use_count = require("torch._C:_storage_Use_Count")
require("torch:UntypedStorage._cdata")
require("torch:Tensor._version")
require("torch:Tensor._base")

# Inductor's own way to allocate skips the dispatcher, and takes half the time.
empty_strided_cpu = require("torch._C._dynamo.guards:_empty_strided_cpu")
# A new tensor on another's storage, which autograd does not take for a view.
on_same_storage = require("torch._C._dynamo.guards:_reinterpret_tensor")
# The references to a tensor from C++, such as those of its views, and one for Python.
tensor_users = require("torch:Tensor._use_count")
# `assert_in_graph(condition, message)` has the device raise an error, so the host need not wait.
assert_in_graph = require("torch:_assert_async")


def has_own_memory(tensor: Tensor) -> bool:
    is_wrapper = _is_functorch_wrapper(tensor) or _is_functional_wrapper(tensor)
    return _has_storage(tensor) and not _is_zero_tensor(tensor) and not is_wrapper


def tensor_guard(tensors: Sequence[Tensor], fixed_strides: Sequence[bool]) -> Any:
    """A test that other tensors are like these in all but sizes and strides.

    One native call compares type, rank, dtype, device, requires_grad and dispatch keys, and the
    strides of the tensors marked in `fixed_strides`. The keys include the thread's own, which tell
    of autocast, inference mode, torch.func and the tracer. It refuses a tensor that is passed
    twice, and aborts the process on a nested one.
    """
    sizes = [[None] * tensor.ndim for tensor in tensors]
    strides = [
        list(tensor.stride()) if fixed else free
        for tensor, fixed, free in zip(tensors, fixed_strides, sizes, strict=True)
    ]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def use_counter(storage: torch.UntypedStorage) -> Callable[[], int]:
    """A native function that counts the tensors on `storage`, plus one for its Python object."""
    return partial(_storage_use_count, storage._cdata)


def version(tensor: Tensor) -> int:
    """Autograd's count of the writes to a tensor and its views."""
    return tensor._version


def version_watcher(tensor: Tensor) -> Tensor:
    """A tensor that always has the `version` of this one, but keeps none of its memory alive."""
    watcher = tensor.detach()
    watcher.data = watcher.new_empty(0)
    return watcher


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    found = tensor._base
    return tensor if found is None else found


def idle_gpu(cycles: int) -> None:
    """Queue a kernel that only waits. It serves the benchmark, so no norm depends on it."""
    torch.cuda._sleep(cycles)
