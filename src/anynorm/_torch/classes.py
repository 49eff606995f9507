"""The classes of converted modules, which other tools take for the stock ones.

Tools find norms with `isinstance`, or by looking `type(module)` up in a table. So a converted class
is a subclass of its stock class, has the same name, and compares and hashes equal to it. Only `is`
tells them apart: in this package, never use `==`, `in` or a dictionary for that.
"""

import copyreg
import operator
import sys
from abc import ABCMeta
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from .compat import COMPOSABLE_WRAPPERS, own_children

M = TypeVar("M", bound=nn.Module)
# The children that may follow a plain norm, in their order.
TAILS = ((), ("drop", "act"), ("act",), ("activation",))
Forward = Callable[..., Any]


# Parametrizations, `fully_shard` and `replicate` give a module a new subclass of its class, named
# with one of these prefixes.
_WRAPPER_PREFIXES = ("Parametrized", "FSDP", "Replicate")


class _Bases(tuple[type, ...]):
    """A method resolution order. Dynamo resolves `super()` with `index`, so that must use `is`."""

    def index(self, cls: Any, *bounds: Any) -> int:
        return [id(base) for base in self].index(id(cls), *bounds)


class EqualToStock(ABCMeta):
    """The metaclass of converted classes."""

    # It derives from `ABCMeta` only so that a class can inherit from both kinds. That one's caches
    # would mix equal classes up.
    __new__ = type.__new__
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    def __eq__(cls, other: object) -> bool:
        if cls is other:
            return True
        if not (isinstance(other, type) and unconverted(cls) is unconverted(other)):
            return False
        # `fully_shard` and `replicate` keep a wrapper class for each class that they have met.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return not caller.startswith(COMPOSABLE_WRAPPERS)

    def __hash__(cls) -> int:
        return type.__hash__(unconverted(cls))

    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        return _Bases(vars(type)["__mro__"].__get__(cls))


def _reduce_class(cls: type) -> Any:
    """A class that `convert` has made cannot be found by name, so it pickles as the stock one."""
    is_made = "_adapter" in vars(cls)
    return (operator.getitem, ([unconverted(cls)], 0)) if is_made else cls.__qualname__


copyreg.pickle(EqualToStock, _reduce_class)


def unconverted(cls: type) -> type:
    """The stock class of a converted class. Any other class, a subclass too, is its own."""
    return vars(cls).get("_stock", cls)


def core_class(cls: type) -> Any:
    """`cls`, without the subclasses that PyTorch has wrapped around it."""
    inner = cls.__bases__[-1]
    is_wrapper = any(cls.__name__ == prefix + inner.__name__ for prefix in _WRAPPER_PREFIXES)
    return core_class(inner) if is_wrapper and "forward" not in vars(cls) else cls


def stock_class(module: nn.Module) -> Any:
    """The class that a converted module had, and None for any other."""
    if not isinstance(type(module), EqualToStock):
        return None
    return vars(core_class(type(module))).get("_stock")


def set_class(module: nn.Module, cls: Any) -> None:
    """Give `module` another core class, and point its saved methods at that class's forward."""
    saved = saved_forwards(module)
    module.__class__ = _with_core(type(module), cls)
    for name in saved:
        vars(module)[name] = MethodType(cls.forward, module)


def saved_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold the class's forward, as Accelerate saves it before wrapping it."""
    forward = _stock_forward(type(module).forward)
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and _stock_forward(value.__func__) is forward
    ]


def _stock_forward(forward: Any) -> Forward:
    return forward.__wrapped__ if getattr(forward, "is_converted", False) else forward


def _with_core(cls: type, core: type) -> type:
    """`core`, inside copies of the wrappers that `cls` has. Other modules may share those."""
    if core_class(cls) is cls:
        return core
    *mixins, inner = cls.__bases__
    return type(cls.__name__, (*mixins, _with_core(inner, core)), dict(vars(cls)))


def looks_like_a_norm(module: nn.Module) -> bool:
    """Whether `module` should be probed and reported.

    A block that merely contains a norm is not, even if it has "norm" in its name.
    """
    cls = core_class(type(module))
    named = any("norm" in base.__name__.lower() for base in cls.__mro__)
    normalizes_weights = cls.__module__.startswith("torch.nn.utils.")
    return (
        named
        and not normalizes_weights
        and set(own_children(module)) - {"parametrizations"} in map(set, TAILS)
    )


def checked(function: str, model: M) -> M:
    """Return `model`, or raise a `TypeError` that names `function` if it is not a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module"
        )
    return model
