"""PyTorch tensors, as `Framework` describes."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from ... import _system
from ..._plan.dtypes import FLOATS, ITEMSIZE
from ..._plan.operands import argument
from ..._plan.spec import TensorSpec, dense
from .. import Arrays, Facts, check_dtype
from .autograd import needs_gradient as needs_gradient
from .autograd import runner as runner
from .guards import matcher as matcher
from .guards import obstacle as obstacle
from .guards import route as route

NAME = "PyTorch tensor"

DTYPES = {name: getattr(torch, name) for name in ITEMSIZE}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

address = torch.Tensor.data_ptr
threads = torch.get_num_threads


def describe(tensor: torch.Tensor) -> Hashable:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.layout,
        tensor.is_neg(),
    )


def autocast(norm: str, arrays: Arrays) -> str | None:
    """Where autocast has a rule for a norm, that rule is float32 for every narrower dtype."""
    device = arrays["x"].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return None
    if any(getattr(arrays.get(name), "dtype", None) == torch.float64 for name in ("x", "pre_add")):
        return None
    operator = "aten::layer_norm" if norm == "standardize" else f"aten::{norm}_norm"
    key = "Autocast" + torch._C._dispatch_key_for_device(device)
    return "float32" if torch._C._dispatch_has_kernel_for_dispatch_key(operator, key) else None


def facts(name: str, description: Any) -> Facts:
    shape, strides, dtype, device, layout, negated = description
    if layout != torch.strided:
        raise TypeError(f"{name} has layout {layout}, but must be a dense (strided) tensor")
    known = check_dtype(name, dtype, _NAMES.get(dtype))
    if negated:
        return Facts(dense(tuple(shape), known), device, readable=False)
    return Facts(TensorSpec(tuple(shape), strides, known), device, readable=True)


def refuse(name: str, value: Any) -> TypeError:
    if not isinstance(value, torch.Tensor):
        return TypeError(
            f"{name} is a {type(value).__name__}, but must be a {NAME}, as the input is"
        )
    found = "is a nested tensor" if value.is_nested else f"has layout {value.layout}"
    return TypeError(f"{name} {found}, but must be a dense (strided) tensor")


def dtype_name(dtype: Any) -> str | None:
    name = _NAMES.get(dtype, dtype)
    return name if name in FLOATS else None


def allocator(spec: TensorSpec, device: torch.device) -> Callable[[], torch.Tensor]:
    shape, strides, dtype, nbytes = spec.shape, spec.strides, DTYPES[spec.dtype], spec.nbytes
    if device.type != "cpu":
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # Inductor's own way to allocate skips the dispatcher, and takes half the time.
    empty = partial(_empty_strided_cpu, shape, strides, dtype)
    if nbytes < _system.HUGE_PAGES_FROM:
        return empty

    def allocate() -> torch.Tensor:
        tensor = empty()
        _system.advise_huge_pages(tensor.data_ptr(), nbytes)
        return tensor

    return allocate


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_neg().contiguous()


def view(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    # `data` has a version counter of its own, so writing through it is as silent as a kernel.
    return tensor.data.as_strided(spec.shape, spec.strides)


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return widen(tensor).numpy(force=True)


def from_numpy(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(values))


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(dtype=torch.float64, copy=True)


def check_writable(operand: str, tensor: torch.Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{argument(operand)} is an inference tensor, so it is read-only outside inference mode"
        )
