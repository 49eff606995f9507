"""Noticing where a forward could do something else on an input that no trial has.

Sums, products and roots that agree on random values agree on all. Much else does not: a clamp far
out, a mask of the zeros, a window of 300 frames or a branch for long sequences shows in no result
of a small example. So a forward may apply only the functions that are listed here.
"""

import operator
from collections.abc import Callable, Collection
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..premises.bytecode import Read, compares_numbers, reads

# Functions are named without their outer underscores.
_TREATS_ALL_INPUTS_ALIKE = {
    *("add", "iadd", "radd", "sub", "isub", "rsub", "subtract", "neg", "negative", "abs", "lerp"),
    *("mul", "imul", "rmul", "multiply", "addcmul", "addcdiv", "exp", "log", "reciprocal"),
    *("div", "idiv", "rdiv", "truediv", "itruediv", "rtruediv", "divide", "true_divide"),
    *("pow", "ipow", "rpow", "square", "sqrt", "rsqrt", "einsum", "matmul", "linalg_vecdot"),
    *("sum", "mean", "var", "std", "var_mean", "std_mean"),
    *("norm", "linalg_norm", "linalg_vector_norm", "normalize"),
    *("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "fused_rms_norm"),
    *("sigmoid", "tanh", "erf", "silu", "gelu", "softplus", "softsign", "dropout"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"),
    *("contiguous", "clone", "copy", "detach", "requires_grad", "cat", "stack", "unbind"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "tensor", "as_tensor"),
    *("ones", "zeros", "full", "ones_like", "zeros_like", "full_like"),
    *("new_ones", "new_zeros", "new_full", "new_tensor", "arange"),
}
_FLOORS = {"clamp_min", "maximum", "max", "relu"}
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
_GIVES_SIZES = {"shape", "size", "numel", "nelement"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PRODUCTS = ("mul", "truediv", "pow")
_ARITHMETIC = (*_PRODUCTS, "add", "sub", "floordiv", "mod")
# These make a plain number of a watched one. So does `int`, but that call is seen when it happens.
_PLAIN_BUILTINS = {"float", "round", "abs", "divmod", "range"}
_PLAIN_PACKAGES = {"math", "numpy"}
_ON_SIZES = "its forward may branch on its input's sizes"


def hidden_branch(
    module: nn.Module, inputs: list[Tensor], fixed: Collection[int], code: list[FunctionType]
) -> str | None:
    """Why trials cannot speak for all inputs, or None.

    The module has settled the sizes `fixed`, and its forward reaches the functions in `code`.
    """
    shapes = {inputs[0].shape, *(each.shape for each in module.parameters())}
    watcher = _BranchWatcher(inputs[0].numel(), shapes, fixed)
    with suppress(Exception), watcher:  # The class may refuse one of the two modes.
        module.forward(*inputs)
    if watcher.has_given_a_size and _may_compare_unwatched(code, watcher.has_lost_a_size):
        return watcher.branch or watcher.function or _ON_SIZES
    return watcher.branch or watcher.function


def _may_compare_unwatched(code: list[FunctionType], has_lost_a_size: bool) -> bool:
    """After `int(size)` or `math.sqrt(size)`, nothing tells which comparisons a size reaches."""
    loses_watch = has_lost_a_size or any(
        _gives_plain_number(read, function)
        for function in code
        for read in reads(function.__code__)
    )
    return loses_watch and any(compares_numbers(function.__code__) for function in code)


def _gives_plain_number(read: Read, function: FunctionType) -> bool:
    if not read.is_global:
        # The `numel` of a tensor is watched, but not that of a shape.
        is_of_a_shape = not read.variable or "shape" in read.attributes
        return "numel" in read.attributes and is_of_a_shape
    if read.variable not in function.__globals__:
        return read.variable in _PLAIN_BUILTINS
    value = function.__globals__[read.variable]
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] in _PLAIN_PACKAGES


class _BranchWatcher(TorchFunctionMode):
    def __init__(self, count: int, shapes: Collection[torch.Size], fixed: Collection[int]) -> None:
        super().__init__()
        self.branch: str | None = None
        self.function: str | None = None
        self.has_given_a_size = False  # One that differs between inputs.
        self.has_lost_a_size = False  # To `int`.
        self._count, self._shapes, self._fixed = count, shapes, fixed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_attribute = getattr(func, "__name__", "") == "__get__"
        name = getattr(func.__self__ if is_attribute else func, "__name__", "")
        if not is_attribute and (_has_tensors(result) or name == "__setitem__"):
            self._check(name.partition(".")[0].strip("_"), args, kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is None:
            return result
        if name in _READS_A_VALUE and (first.is_floating_point() or first.dtype is torch.bool):
            self.branch = "its forward may branch on its input's values"
        if name == "__len__" and result not in self._fixed:  # `len` would strip a `_Size`.
            self.branch = _ON_SIZES
        if name not in _GIVES_SIZES:
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self._watched(size) for size in result])
        return self._watched(result)

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in _TREATS_ALL_INPUTS_ALIKE or self.function is not None:
            return
        if name == "getitem":
            if not _takes_whole_axes(args[1]):
                self.function = "its forward takes a part of an axis"
            return
        has_ceiling = kwargs.get("max", args[2] if len(args) > 2 else None) is not None
        is_floor = name in _FLOORS or (name in ("clamp", "clip") and not has_ceiling)
        # The trials try the statistics at small sizes and at 0, so a floor under those does show.
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not (is_floor and all(map(self._is_statistic, tensors))):
            self.function = f"its forward applies {name}, whose effect a small example may hide"

    def _is_statistic(self, tensor: Tensor) -> bool:
        return tensor.numel() < self._count and tensor.shape not in self._shapes

    def _watched(self, size: int) -> Any:
        if size in self._fixed:
            return size
        self.has_given_a_size = True
        return _watch(size, self, is_product=True)


def _has_tensors(result: Any) -> bool:
    items = result if isinstance(result, tuple | list) else (result,)
    return any(isinstance(each, Tensor) for each in items)


def _takes_whole_axes(index: Any) -> bool:
    """An integer counts too. It drops the other entries of any example, which the trials see."""
    if isinstance(index, tuple):
        return all(map(_takes_whole_axes, index))
    if isinstance(index, slice):
        return index == slice(None)
    return index is None or index is ... or isinstance(index, int)


class _Watched:
    """A number from a size that other inputs do not share. It reports when it is compared."""

    watcher: _BranchWatcher
    is_product: bool  # Then it is 0 only for an empty input.

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        self.watcher.has_lost_a_size = True
        return int(_plain(self))

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]


class _Size(_Watched, int):
    __hash__ = int.__hash__


class _Ratio(_Watched, float):
    __hash__ = float.__hash__


def _watch(value: Any, watcher: _BranchWatcher, is_product: bool) -> Any:
    if not isinstance(value, int | float):
        return value
    number = _Size(value) if isinstance(value, int) else _Ratio(value)
    number.watcher, number.is_product = watcher, is_product
    return number


def _plain(value: Any) -> Any:
    """Without its watcher, a number mixes with the other type as usual."""
    return value.real if isinstance(value, _Size | _Ratio) else value


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[_Watched, Any], Any]:
    def compare(self: _Watched, other: Any) -> Any:
        # Tests for an empty input, and for two tensors of one shape, choose no formula.
        is_alike = isinstance(other, _Watched) and _plain(other) == _plain(self)
        if isinstance(other, int | float) and not is_alike:
            asks_if_empty = self.is_product and _plain(other) == 0
            if not asks_if_empty:
                self.watcher.branch = _ON_SIZES
        return function(_plain(self), _plain(other))

    return compare


def _arithmetic(name: str, is_reflected: bool) -> Callable[[_Watched, Any], Any]:
    def compute(self: _Watched, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        result = getattr(operator, name)(*map(_plain, operands))
        is_product = name in _PRODUCTS and all(getattr(n, "is_product", True) for n in operands)
        return _watch(result, self.watcher, is_product)

    return compute


for _name in _COMPARISONS:
    setattr(_Watched, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(_Watched, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(_Watched, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
