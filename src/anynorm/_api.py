"""The functions that take one of the six, and then its arguments."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

from . import functional
from ._dispatch.call import Call
from ._dispatch.entry import by_name, public, resolved
from ._dispatch.request import Request, check_stats, is_compiling, named, require_memory, resolve
from ._explain import explanation
from ._frameworks import Array, Arrays, find_framework
from ._merge import stacked
from ._plan.operands import DIFFERENTIABLE, argument
from ._plan.problem import finite
from ._stats import Grads, Stats

Function = Callable[..., Any]
P = ParamSpec("P")
T = TypeVar("T")

_STATES = {getattr(functional, n): getattr(functional, n).__wrapped__ for n in functional.__all__}
_OPERANDS = {argument(name): name for name in DIFFERENTIABLE}
_FIELDS = [_OPERANDS[field.name] for field in fields(Grads)]


def _outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` from tracing the planner and the code generator."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_compiling():
            from ._dispatch.dynamo import untraced

            return untraced(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


@_outside_graphs
def backward(
    fn: Function,
    grad_output: Array,
    *args: Any,
    saved: Stats | None = None,
    grad_sum: Array | None = None,
    wrt: str | Iterable[str] | None = None,
    **kwargs: Any,
) -> Grads:
    """The gradients of `fn(*args, **kwargs)`, without autograd.

    `saved` is the forward's `Stats`, and spares recomputing them. `grad_sum` is the gradient of the
    sum that `return_sum` gives. `wrt` names the fields of `Grads` that are wanted; by default,
    those of every operand given. Running statistics are not updated.
    """
    call, arrays = resolved(_state("backward", fn), args, kwargs)
    try:  # Not `_errors_of`, whose generator every repeated call would pay for.
        wanted = call.differentiable if wrt is None else _wanted(wrt, arrays)
        given = {"x": arrays["x"], "dy": grad_output}
        if grad_sum is not None:
            given["dsum"] = grad_sum
        if saved is not None:
            given |= _saved(call, check_stats("saved", saved))
        if saved is None or (call.counted and saved.count is None):
            require_memory(given, call.backend.name)
            call.check_backward(given)
            arrays |= call.moments(arrays)
        arrays = {name: arrays.get(name) for name in call.needed_by_backward} | given
        if (differentiate := call.recall(wanted, arrays)) is None:
            require_memory(given, call.backend.name)
            call.remember(wanted, arrays, differentiate := call.differentiator(arrays, wanted))
        gradients = differentiate(arrays)
    except (TypeError, ValueError) as error:
        raise named(fn.__name__, error) from None
    return Grads(*map(gradients.get, _FIELDS))


@_outside_graphs
def moments(fn: Function, *args: Any, **kwargs: Any) -> Stats:
    """The statistics that `fn(*args, **kwargs)` would use, with no output computed.

    Those of a tensor's tiles add up to the whole tensor's, which `stats=` then applies to each
    tile. Running statistics are not updated.
    """
    call, arrays = resolved(_state("moments", fn), args, kwargs, is_tile=True)
    with _errors_of(fn):
        return call.stats(call.moments(arrays), kwargs.get("stats"))


@_outside_graphs
def explain(fn: Function, *args: Any, **kwargs: Any) -> str:
    """How `fn(*args, **kwargs)` would run, or why it is refused. Nothing is compiled or written."""
    state = _state("explain", fn)
    try:
        call, arrays = resolve(request := state(*args, **kwargs))
        call.check_writes(arrays)
        if call.updates:
            finite("momentum", request[-1])
    except (TypeError, ValueError) as error:
        return f"refused: {named(fn.__name__, error)}"
    return explanation(fn.__name__, call)


@_outside_graphs
def prepare(fn: Function, *args: Any, **kwargs: Any) -> Function:
    """Check and compile `fn(*args, **kwargs)` now, and return a function that runs it.

    That function takes `fn`'s arguments, with arrays of the same shapes, strides and dtypes. Any
    but the input may be left out, and stay as given here. If all its positional arguments are
    arrays, they replace the arrays given here, in order.
    """
    state = _state("prepare", fn)
    request = state(*args, **kwargs)
    with _errors_of(fn):
        prepared, arrays = resolve(request)
        prepared.check_writes(arrays)
        prepared.compile(keep_stats=prepared.framework.needs_gradient(arrays))
    expected = prepared.key
    positions = list(inspect.signature(state).parameters)
    bound = by_name(state, args, kwargs)
    slots = [name for name in (*positions, *kwargs) if find_framework(bound.get(name))]
    slots = list(dict.fromkeys(slots))
    del bound["input"]

    def check(found: Call) -> None:
        if found is not prepared and found.key != expected:
            raise ValueError(prepared.difference(found))

    checked = public(state, check, fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        names = slots if all(map(find_framework, args)) else positions
        if len(args) > len(names):
            raise TypeError(f"{fn.__name__}: was prepared for the arrays {', '.join(slots)} only")
        arguments = bound | dict(zip(names, args, strict=False)) | kwargs
        return (fn if is_compiling() else checked)(**arguments)

    return call


def _state(caller: str, fn: Function) -> Callable[..., Request]:
    if not callable(fn) or fn not in _STATES:
        choices = ", ".join(functional.__all__)
        raise TypeError(f"{caller}: fn={fn!r} must be one of anynorm's {choices}")
    return _STATES[fn]


@contextmanager
def _errors_of(fn: Function) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise named(fn.__name__, error) from None


def _saved(call: Call, saved: Stats) -> Arrays:
    if call.problem.given:
        raise ValueError("saved cannot be given together with stats, which are constants")
    call.problem.check_centering("saved", saved.centered)
    arrays, count = {"mean": saved.mean, "var": saved.var}, saved.count
    if not (type(count) is int or call.counted or call.problem.constant) and find_framework(count):
        raise ValueError(
            "saved has a count for each statistic, so the forward's mask must be given"
        )
    if not call.counted or count is None:
        return arrays
    if isinstance(count, Integral):
        count = stacked(call.framework, call.device, call.problem.norm.stats_shape, [count])[0, ...]
    return arrays | {"count": count}


def _wanted(wrt: str | Iterable[str], arrays: Arrays) -> tuple[str, ...]:
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    for name in names:
        if name not in _OPERANDS:
            raise ValueError(f"wrt has {name!r}, but may name only {', '.join(_OPERANDS)}")
        if name == "negative_slope" and "slope" not in arrays:
            raise ValueError("wrt has 'negative_slope', but that must then be given as an array")
    return tuple(operand for name, operand in _OPERANDS.items() if name in names)
