"""Noticing where a forward could do something else on an input that no trial has.

Sums, products and roots that agree on random values agree on all. A comparison breaks that: a
clamp far out, or a branch for long sequences, shows in no result of a small example.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_READS_A_VALUE = {
    "__bool__",
    "__float__",
    "__int__",
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
}
_HAS_A_THRESHOLD = {
    *("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "threshold", "relu", "relu6"),
    *("maximum", "minimum", "fmax", "fmin", "max", "min", "amax", "amin"),
    *("where", "masked_fill", "nan_to_num", "__setitem__", "index_put"),
}
_GIVES_SIZES = {"shape", "size", "numel", "nelement"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")


def hidden_branch(module: nn.Module, inputs: list[Tensor], fixed: Collection[int]) -> str | None:
    """Why trials cannot speak for all inputs, or None. The module has settled the sizes `fixed`."""
    shapes = {inputs[0].shape, *(each.shape for each in module.parameters())}
    watcher = _BranchWatcher(inputs[0].numel(), shapes, fixed)
    with suppress(Exception), watcher:  # The class may refuse one of the two modes.
        module.forward(*inputs)
    return watcher.reason


class _BranchWatcher(TorchFunctionMode):
    def __init__(self, count: int, shapes: Collection[torch.Size], fixed: Collection[int]) -> None:
        super().__init__()
        self.reason: str | None = None
        self._count, self._shapes, self._fixed = count, shapes, fixed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_attribute = getattr(func, "__name__", "") == "__get__"
        name = getattr(func.__self__ if is_attribute else func, "__name__", "")
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is None:
            return result
        if name in _READS_A_VALUE and (first.is_floating_point() or first.dtype is torch.bool):
            self.reason = "its forward may branch on its input's values"
        # The trials try the statistics at all sizes, so a floor under those does show.
        is_statistic = first.numel() < self._count and first.shape not in self._shapes
        if not {name, name.removesuffix("_")}.isdisjoint(_HAS_A_THRESHOLD) and not is_statistic:
            self.reason = f"its forward applies {name} to single values"
        if name not in _GIVES_SIZES:
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self._watched(size) for size in result])
        return self._watched(result)

    def _watched(self, size: int) -> int:
        return size if size in self._fixed else _Size(size, self)


class _Size(int):
    """A size that other inputs do not share. It tells its watcher when it is compared."""

    watcher: _BranchWatcher

    def __new__(cls, value: int, watcher: _BranchWatcher) -> "_Size":
        size = super().__new__(cls, value)
        size.watcher = watcher
        return size


def _comparison(method: Callable[[int, Any], Any]) -> Callable[[_Size, Any], Any]:
    def compare(self: _Size, other: Any) -> Any:
        # Tests for an empty input, and for two tensors of one shape, choose no formula.
        is_alike = isinstance(other, _Size) and int(other) == int(self)
        if isinstance(other, int | float) and other and not is_alike:
            self.watcher.reason = "its forward may branch on its input's sizes"
        return method(self, other)

    return compare


def _arithmetic(method: Callable[[int, Any], Any]) -> Callable[[_Size, Any], Any]:
    def compute(self: _Size, other: Any) -> Any:
        result = method(self, other)
        return _Size(result, self.watcher) if isinstance(result, int) else result

    return compute


for _name in _COMPARISONS:
    setattr(_Size, f"__{_name}__", _comparison(getattr(int, f"__{_name}__")))
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC)):
    setattr(_Size, f"__{_name}__", _arithmetic(getattr(int, f"__{_name}__")))
