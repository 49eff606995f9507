"""The classes of converted modules, which other tools take for the stock ones.

Tools find norms with `isinstance`, or by looking `type(module)` up in a table. So a converted class
is a subclass of its stock class, has the same name, and compares and hashes equal to it. Only `is`
tells them apart: in this package, never use `==`, `in` or a dictionary for that.
"""

import copyreg
import functools
import operator
import sys
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...compat import (
    CALLED_BY_BOTH,
    COMPOSABLE_WRAPPERS,
    before_replication,
    has_hook_on_last_node,
    own_buffers,
)
from ...guards import is_allocated
from ...recompute.scope import SCOPE_OF, become_scope
from ..premises.reach import premises_of_code
from . import routing, tracing
from .runs import masking, note_words, refuse_mask, was_refused

Forward = Callable[..., Any]

_UNPATCHED_CALL = nn.Module.__call__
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


# TorchScript takes the annotations of the first base that has any, so these classes declare none.
class Converted(metaclass=EqualToStock):
    """The first base of a converted class, which names its stock class with the keyword `stock`.

    The class's `forward` need handle only what kernels can run. All else gets the stock one.
    """

    def __init_subclass__(cls, stock: Any = None, **keywords: Any) -> None:
        # A hook of the stock class's, such as a registry, is not meant for its converted twin.
        if stock is None and "_stock" not in vars(cls):
            super().__init_subclass__(**keywords)
        if stock is not None:
            converted: Any = cls
            converted._stock = stock
            if "_premises" not in vars(cls):
                converted._premises = premises_of_code(stock, ignoring=CALLED_BY_BOTH)
            converted.forward = _either(converted.forward, stock, cls._takes_kernels)

    _takes_kernels = routing.takes_kernels

    def __prepare_scriptable__(self: Any) -> Any:
        refuse_mask(self, "TorchScript would compile its stock forward")
        inherited = getattr(super(), "__prepare_scriptable__", None)
        return self if inherited is None else inherited()

    def __setstate__(self: Any, state: Any) -> None:
        if isinstance(state, dict) and SCOPE_OF in state:
            become_scope(self, state)
        else:
            super().__setstate__(state)  # type: ignore[misc]

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Tracers patch this method of `Module`, and decide there by the class what to record.
        if nn.Module.__call__ is not _UNPATCHED_CALL and tracing.is_active():
            converted = core_class(type(self))
            if stock := stock_class(self):
                refuse_mask(self, "a tracer would record its stock forward")
                tracing.keep_stock_modules((*args, *kwargs.values()), stock_class)
                set_class(self, stock)
                try:
                    return self(*args, **kwargs)
                finally:
                    set_class(self, converted)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


before_replication(
    Converted,
    functools.partial(refuse_mask, reason="DataParallel runs replicas of it in other threads"),
)


def _either(ours: Forward, stock: Any, takes_kernels: Callable[[Any, Any], bool]) -> Forward:
    """A forward that runs `ours` where kernels can run, and otherwise that of the class `stock`."""
    # The function below cannot see this file's globals.
    base: Any = Converted
    replaced, masking_of, refuse = stock.forward, masking, refuse_mask
    after_refusal, premises_hold, run_stock = _after_refusal, routing.premises_hold, _run_stock

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may have kept this method since before `revert`.
        if not isinstance(self, base):
            refuse(self, "it is not converted")
        elif premises_hold(self):
            x = args[0] if args else next(iter(kwargs.values()), None)
            # The stock forward would ignore a mask, which the functions apply on any device.
            if takes_kernels(self, x) or masking_of(self) is not None:
                try:
                    return ours(self, *args, **kwargs)
                except (TypeError, ValueError) as error:
                    return after_refusal(self, error, stock.forward, args, kwargs)
        return run_stock(stock.forward, self, *args, **kwargs)

    # TorchScript compiles the source of `__wrapped__`, but takes its names from this function's
    # globals. Dynamo limits the compilations of a code object, so each class gets its own.
    scope = getattr(replaced, "__globals__", globals())
    either: Any = FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    functools.update_wrapper(either, replaced, assigned=())
    either.__doc__, either.__module__ = ours.__doc__, "anynorm.nn"
    either.is_converted = True
    return either


def _run_stock(forward: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() and has_hook_on_last_node(module):
        # Dynamo compiles no frame of PyTorch's own modules, so such a hook sees a stock node.
        from ...untraced import untraced

        return untraced(forward, module, *args, **kwargs)
    return forward(module, *args, **kwargs)


def _after_refusal(
    module: nn.Module, error: Exception, stock: Forward, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The stock forward's result, if only our function refuses the call. Otherwise raise `error`.

    PyTorch takes some settings and buffers that the functions do not, such as a negative eps.
    """
    if is_dynamo_compiling() or not was_refused(module, error) or masking(module) is not None:
        raise error
    buffers = {name: each for name, each in own_buffers(module).items() if each is not None}
    tensors = (*args, *kwargs.values(), *module.parameters(recurse=False), *buffers.values())
    if any(type(each) in (Tensor, nn.Parameter) and not is_allocated(each) for each in tensors):
        raise error  # Stock operators would read freed memory.
    counter = buffers.get("num_batches_tracked")
    count = None if counter is None else counter.clone()
    try:
        result = stock(module, *args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        if counter is not None and not counter.is_inference():
            counter.copy_(count)
        raise error from None
    note_words(module, f"its stock forward: {error}")
    return result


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
    if not isinstance(module, Converted):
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
