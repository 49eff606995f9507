"""The base of the converted classes, which chooses between the kernels and the stock forward."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ... import compat
from ...classes import EqualToStock, Forward, core_class, set_class, stock_class, unconverted
from ...compat import (
    CALLED_BY_BOTH,
    before_replication,
    has_hook_on_last_node,
    own_buffers,
)
from ...guards import is_allocated
from ...masks.lookup import masking, refuse_mask
from ...recompute.scope import SCOPE_OF, become_scope
from ...records import RECORDS, note_words
from ..premises.reach import premises_of_code
from . import routing, shortcuts, tracing
from .call import was_refused

_UNPATCHED_CALL = nn.Module.__call__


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
            if stock.__call__ is not nn.Module.__call__:
                converted._has_shortcuts = False
            converted.forward = _either(converted.forward, stock, cls._takes_kernels)
            converted._unpatched_forward = converted.forward

    _takes_kernels = routing.takes_kernels
    _has_shortcuts = True  # False if the forward does what `shortcuts` is not told of.
    _fuses = ""  # If it can apply an activation, where its weight lies: "channels" or "rows".
    _takes_mask = False  # Whether its statistics may span the spatial axes.
    _adapted_forward: Any  # Of another library's class: its forward, which may take an activation.

    def _can_fuse(self, x: Any) -> bool:
        """Whether `_normalize(x, **options)` does all that `forward(x)` does."""
        return True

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
        if is_dynamo_compiling():
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        if nn.Module.__call__ is _UNPATCHED_CALL:
            if kwargs or len(args) != 1 or not self._has_shortcuts:
                return super().__call__(*args, **kwargs)  # type: ignore[misc]
            if (record := RECORDS.get(id(self))) is not None:
                try:
                    for run, settings, _ in record.alone:
                        if (y := run((self, args[0]), settings)) is not None:
                            return y
                except ValueError:
                    pass  # The long way has the message, or gives the call to the stock forward.
            long_way = functools.partial(super().__call__, args[0])  # type: ignore[misc]
            return shortcuts.watching(self, args[0], (), long_way, runs_only_forward(self))
        # Tracers patch this method of `Module`, and decide there by the class what to record.
        if tracing.is_active():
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


def runs_only_forward(module: nn.Module) -> bool:
    """Whether a call runs the forward of a converted class, with no hook, override or wrapper."""
    is_modified = compat.may_have_hooks(module) or compat.overrides_call(module)
    return not is_modified and has_known_call(type(module))


def has_known_call(cls: Any) -> bool:
    """Whether `cls` has the `__call__` of `Module` and, if it is converted, our own forward.

    The premises cover the stock class's forward. A patch of `type(module)` passes them by.
    """
    if not issubclass(cls, Converted):
        return cls.__call__ is _UNPATCHED_CALL
    return (
        "_stock" in vars(cls)
        and cls.forward is vars(cls)["_unpatched_forward"]
        and cls.__call__ is Converted.__call__
        and has_known_call(unconverted(cls))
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
    shortcuts.forbid()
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
