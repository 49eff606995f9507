"""Whether a module seems to be a norm, by its name, its code or its state. It is never run."""

import inspect
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..classes import TAILS, core_class, looks_like_a_norm
from ..compat import own_buffers, own_children
from .premises.bytecode import constants, reads

_NORM_FUNCTIONS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
_DEVIATIONS = {"var", "std", "var_mean", "std_mean", "norm", "vector_norm", "normalize"}
_SUMS, _ROOTS = {"mean", "sum"}, {"sqrt", "rsqrt", "sqrt_", "rsqrt_"}
# Layers with normalized weights, attention and pooling take statistics too.
_OF_OTHER_LAYERS = {
    *("linear", "matmul", "mm", "bmm", "einsum", "embedding", "softmax", "cat", "stack", "stft"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}
_MOST_FUNCTIONS = 16  # A norm's forward reaches few.
_OPERATIONS: weakref.WeakKeyDictionary[FunctionType, frozenset[str]] = weakref.WeakKeyDictionary()


def resembles_a_norm(module: nn.Module) -> bool:
    """Whether `module` should be probed and reported. A block that contains a norm should not."""
    if looks_like_a_norm(module):
        return True
    children = set(own_children(module)) - {"parametrizations"}
    cls = core_class(type(module))
    if children not in map(set, TAILS) or cls.__module__.startswith("torch."):
        return False
    if own_buffers(module).keys() >= {"running_mean", "running_var"}:
        return True
    return takes_statistics(cls) and _has_one_input(cls) and not _operations(cls) & _OF_OTHER_LAYERS


def takes_statistics(cls: Any) -> bool:
    """Whether the class's own code does, and does not leave that to a child."""
    found = _operations(cls)
    return bool(found & (_NORM_FUNCTIONS | _DEVIATIONS) or (found & _SUMS and found & _ROOTS))


def _has_one_input(cls: Any) -> bool:
    """A loss has two."""
    further = list(inspect.signature(cls.forward).parameters.values())[2:]
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in further
    )


def _operations(cls: Any) -> frozenset[str]:
    """The functions and methods that the forward names, itself or through its helpers."""
    forward = inspect.getattr_static(cls, "forward", None)
    if not isinstance(forward, FunctionType):
        return frozenset()
    if forward not in _OPERATIONS:
        functions = [forward]
        names: set[str] = set()
        for function in functions:
            names.update(_named_in(function))
            if len(functions) < _MOST_FUNCTIONS:
                functions += [each for each in _helpers(function, cls) if each not in functions]
        _OPERATIONS[forward] = frozenset(names)
    return _OPERATIONS[forward]


def _named_in(function: FunctionType) -> Iterator[str]:
    code = function.__code__
    for read in reads(code):
        if read.is_global:
            yield (read.variable, *read.attributes)[-1]
        else:  # `self.std` is a buffer or a child.
            yield from read.attributes[1 if read.variable == "self" else 0 :]
    if any(type(each) is float and abs(each) == 0.5 for each in constants(code)):
        yield "sqrt"  # As a power.


def _helpers(function: FunctionType, cls: Any) -> Iterator[FunctionType]:
    """The functions outside PyTorch that `function` may call."""
    found = [getattr(function, "__wrapped__", None)]
    for read in reads(function.__code__):
        if read.is_global:
            found.append(function.__globals__.get(read.variable))
        elif read.variable in ("self", "") and read.attributes:  # The latter may be `super()`.
            found += [vars(base).get(read.attributes[0]) for base in cls.__mro__]
    for each in found:
        each = each.__func__ if isinstance(each, staticmethod) else each
        if isinstance(each, FunctionType) and not (each.__module__ or "").startswith("torch."):
            yield each
