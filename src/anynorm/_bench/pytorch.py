"""A case on PyTorch tensors, and the two peers that PyTorch has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .cases import Case
from .contender import Contender, Settings, Step
from .data import Arrays, dtype_of
from .ours import named

Tensors = dict[str, torch.Tensor]

# In place where models write them so.
_ACTIVATIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    "relu": F.relu_,
    "relu6": partial(F.relu6, inplace=True),
    "leaky_relu": F.leaky_relu_,
    "silu": F.silu,
    "gelu": F.gelu,
}


class _PyTorch(Contender):
    version = str(torch.__version__)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        torch.set_num_threads(self.threads)


class Eager(_PyTorch):
    def forms(self, case: Case) -> list[str]:
        # Its instance norm returns contiguous output, so a model's gradient may well be too. With
        # one sample, version 2.13 is wrong for any other.
        drops_layout = case.op == "instance" and case.layout == "channels_last" and case.backward
        return ["as given", *["contiguous gradient"] * drops_layout]

    def build(self, case: Case, arrays: Arrays, form: str) -> Step:
        t = tensors(case, arrays)
        t |= {"dy": t["dy"].contiguous()} if form == "contiguous gradient" else {}
        return step(case, t, eager(case, t))


class Compiled(_PyTorch):
    def build(self, case: Case, arrays: Arrays, form: str) -> Step:
        # All cases share their code, so each would pay for the guards of those before it.
        torch.compiler.reset()
        t = tensors(case, arrays)
        return step(case, t, torch.compile(eager(case, t), dynamic=False, fullgraph=True))


def tensors(case: Case, arrays: Arrays, device: str = "cpu") -> Tensors:
    """On the CPU they share the arrays' memory."""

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
        y = norm(s, *arguments)
        if modulated:
            y = y * (1 + t["weight"]) + t["bias"]
        if "residual" in t:
            y += t["residual"]
        if activation:
            y = activation(y)
        if "slope" in t:
            y = F.prelu(y, t["slope"])
        return (y, s) if returns_sum else y

    return forward


def step(case: Case, t: Tensors, forward: Callable[[], Any]) -> Step:
    """`forward`, and in a backward case autograd after it."""
    leaves, seeds = ([t[name] for name in names] for names in (case.leaves, case.seeds))
    returns_sum = case.returns_sum

    def both() -> tuple[torch.Tensor, ...]:
        outputs = forward() if returns_sum else (forward(),)
        return *outputs, *torch.autograd.grad(outputs, leaves, seeds)

    def read(results: Any) -> Arrays:
        return {name: _array(tensor) for name, tensor in named(case, t, results).items()}

    return Step(both if case.backward else forward, read)


def _array(tensor: torch.Tensor) -> np.ndarray:
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(dtype_of(str(tensor.dtype).removeprefix("torch.")))
