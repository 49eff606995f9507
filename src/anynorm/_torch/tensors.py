"""PyTorch tensors, as `Framework` describes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays.protocol import Arrays, Description, check_dtype, wrong_type
from .._plan.dtypes import ITEMSIZE, OUTPUT_DTYPES
from .._plan.operands import DIFFERENTIABLE, IN_SUM, argument
from .._plan.quantization import refuse_gradient
from .._plan.request import Request
from .._plan.spec import TensorSpec, dense
from .._symbolic.routine import Routine, Variable
from . import allocation, compat, guards, meta

NAME = "PyTorch tensor"
ADDRESS, LENGTH, STRIDES = guards.ADDRESS, "{}.numel()", "{}.stride()"
MAY_BE_READ_ONLY = "{}.is_inference()"

DTYPES = {name: getattr(torch, name) for name in ITEMSIZE}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SEEN_BY_AUTOGRAD = frozenset((*DIFFERENTIABLE, "y"))

fallback_reason = guards.fallback_reason
require_alike = guards.require_alike
is_fixed_vector = guards.is_fixed_vector
allocate, empty = allocation.allocate, allocation.empty
mark_written = torch.autograd.graph.increment_version
threads = torch.get_num_threads
profile = compat.profiler_range


def describe(operand: str, tensor: Any) -> Description:
    """A tensor that is being traced is described by the sizes of its example."""
    if not isinstance(tensor, Tensor):
        raise wrong_type(operand, tensor, NAME)
    if tensor.is_nested or tensor.layout != torch.strided:
        found = "is a nested tensor" if tensor.is_nested else f"has layout {tensor.layout}"
        raise TypeError(f"{argument(operand)} {found}, but must be a dense (strided) tensor")
    dtype = check_dtype(operand, tensor.dtype, _NAMES.get(tensor.dtype))
    shape, strides, _ = meta.layout(tensor)
    if tensor.is_neg():
        return Description(dense(shape, dtype), tensor.device, readable=False)
    return Description(TensorSpec(shape, strides, dtype), tensor.device, readable=True)


def dtype_name(dtype: Any) -> str | None:
    name = _NAMES.get(dtype) if isinstance(dtype, torch.dtype) else dtype
    return name if isinstance(name, str) and name in OUTPUT_DTYPES else None


def autocast(function: str, arrays: Arrays) -> str | None:
    """Where autocast has a rule for a norm, that rule is float32 for every narrower dtype."""
    device = arrays["x"].device
    if not guards.is_autocast_on(device):
        return None
    if any(getattr(arrays.get(name), "dtype", None) == torch.float64 for name in IN_SUM):
        return None
    stock = "layer_norm" if function in ("standardize", "normalize") else function
    return "float32" if compat.autocast_widens(stock, device) else None


def check_writable(operand: str, tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{argument(operand)} is an inference tensor, so it is read-only outside inference mode"
        )


def needs_gradient(arrays: Arrays) -> bool:
    return _first_that_requires_grad(arrays) is not None


def check_out(request: Request, arrays: Arrays) -> None:
    """If autograd would have to record the call, refuse `out` and an 8-bit output."""
    if (cause := _first_that_requires_grad(arrays)) is None:
        return
    refuse_gradient(request)
    if "y" in arrays:
        raise ValueError(
            f"out cannot be used while grad mode is on and {argument(cause)} requires grad"
        )


def stride_unit(dtype: str) -> int:
    return 1


def is_profiling(routine: Routine) -> Variable:
    return routine.read(compat.PROFILING, torch.autograd.profiler)


def plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def view(tensor: Tensor, spec: TensorSpec) -> Tensor:
    # `data` has a version counter of its own, so writing through it is as silent as a kernel.
    return tensor.data.as_strided(spec.shape, spec.strides)


def assign(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return widen(tensor).numpy(force=True)


def from_numpy(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values))


def from_buffer(buffer: Any, spec: TensorSpec) -> Tensor:
    return torch.frombuffer(buffer, dtype=DTYPES[spec.dtype]).view(spec.shape)


def widen(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.dtype is torch.float64:
        return tensor.detach().to(dtype=torch.float64, copy=True)
    return tensor.double()  # It takes half the time.


def _first_that_requires_grad(arrays: Arrays) -> str | None:
    if torch.is_grad_enabled():
        for name, tensor in arrays.items():
            if name in _SEEN_BY_AUTOGRAD and tensor.requires_grad:
                return name
    return None
