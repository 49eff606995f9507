"""A case on PyTorch tensors, for anynorm and for PyTorch's own operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._plan.dtypes import QUANTIZED
from .cases import Case
from .contender import TimedCall, name_results
from .data import Arrays, dtype_of

Tensors = dict[str, torch.Tensor]

# Those that models usually apply in place are in place here too.
_ACTIVATIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    "relu": F.relu_,
    "relu6": partial(F.relu6, inplace=True),
    "leaky_relu": F.leaky_relu_,
    "silu": F.silu,
    "gelu": F.gelu,
}


def tensors(case: Case, arrays: Arrays, device: str = "cpu") -> Tensors:
    """The arrays as tensors. On the CPU, no memory is copied."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, case.dtype)).to(device)

    return {name: tensor(a).requires_grad_(name in case.leaves) for name, a in arrays.items()}


def eager(case: Case, t: Tensors) -> Callable[[], Any]:
    """The forward pass, the way that models write it."""
    modulated, returns_sum = "modulation" in case.fused, case.returns_sum
    norm, arguments = case.norm(F, {} if modulated else t)
    if not case.fused:
        return partial(norm, t["x"], *arguments)
    activation = _ACTIVATIONS.get(case.activation)

    def forward() -> Any:
        s = t["x"] + t["pre_add"] if "pre_add" in t else t["x"]
        if "pre_gate" in t:
            s = s * F.silu(t["pre_gate"])
        y = norm(s, *arguments)
        if modulated:
            y = y * (1 + t["weight"]) + t["bias"]
        if "residual" in t:
            y += t["residual"]
        if activation:
            y = activation(y)
        if "slope" in t:
            y = F.prelu(y, t["slope"])
        if "gate" in t:
            y = y * F.silu(t["gate"])
        if case.quantized:
            y, scales = _quantize_rows(y, case.quantized)
            return (y, s, scales) if returns_sum else (y, scales)
        return (y, s) if returns_sum else y

    return forward


def _quantize_rows(y: torch.Tensor, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
    limits, y = QUANTIZED[dtype], y.float()
    scales = y.abs().amax(-1) / limits.most
    y = y / scales[..., None]
    y = y.round() if limits.mantissa is None else y
    return y.clamp(limits.least, limits.most).to(getattr(torch, dtype)), scales


def step(case: Case, t: Tensors, forward: Callable[[], Any]) -> TimedCall:
    """Wrap `forward` for timing. If the case has a backward pass, autograd follows it."""
    leaves, seeds = ([t[name] for name in names] for names in (case.leaves, case.seeds))
    returns_sum = case.returns_sum

    def both() -> tuple[torch.Tensor, ...]:
        outputs = forward() if returns_sum else (forward(),)
        return *outputs, *torch.autograd.grad(outputs, leaves, seeds)

    def read(results: Any) -> Arrays:
        return {name: _array(tensor) for name, tensor in name_results(case, t, results).items()}

    return TimedCall(both if case.backward else forward, read)


def _array(tensor: torch.Tensor) -> np.ndarray:
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(dtype_of(str(tensor.dtype).removeprefix("torch.")))
