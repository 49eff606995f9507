"""The way from one of the six functions to its kernel, which is short for a repeated call.

A first call becomes a request, and is checked. It leaves a shortcut for arguments like its own.
Python frames and objects are few on that path: in a model they are all out of the caches, where
each costs microseconds.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from sys import modules
from typing import Any, ParamSpec

from .._frameworks import Arrays
from .._plan.problem import finite
from .cache import UNREADABLE, Shortcuts
from .call import CACHED_CALLS, Call
from .guard import Keywords, Recognise, recogniser
from .request import Request, lookup, named, resolve, results

P = ParamSpec("P")
# From the arrays, the values of all the arguments and the keywords, to the results.
Finish = Callable[[Arrays, tuple[Any, ...], Keywords], Any]
Launch = Callable[[Arrays], object]
Shortcut = tuple[Recognise, Launch | None, Finish]  # With a launch if the call is nothing else.

_SHORTCUTS = Shortcuts[Shortcut](CACHED_CALLS)
_RESOLVED = Shortcuts[tuple[Recognise, Call]](CACHED_CALLS)


def public(
    state: Callable[P, Request],
    check: Callable[[Call], None] | None = None,
    original: Callable[P, Any] | None = None,
) -> Callable[P, Any]:
    """Make a function that runs the request that `state` makes of its arguments.

    A prepared one has a `check` for each new call, and shows tensor subclasses its `original`.
    """
    name, owner = state.__name__, check or state

    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (torch := modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            # Dynamo really runs an import that it meets, so this registers all that it needs.
            from .dynamo import record

            return record(name, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key: Any
        arrays = None
        try:
            x: Any = args[0] if args else kwargs["input"]
            key = (owner, x.nbytes, len(args), *kwargs) if kwargs else (owner, x.nbytes, len(args))
            for recognise, launch, finish in _SHORTCUTS.get(key, ()):  # noqa: B007
                if arrays := recognise(values, kwargs):
                    break
        except UNREADABLE:
            key = None
        if not arrays:
            return afresh(key, args, kwargs)
        if launch is None:
            return finish(arrays, values, kwargs)
        launch(arrays)
        return arrays["y"]

    def afresh(key: Any, args: Any, kwargs: Keywords) -> Any:
        request = state(*args, **kwargs)
        try:
            if (call := lookup(request)) is None:
                from . import fallback

                return fallback.take(original or function, args, kwargs, request)
            if check is not None:
                check(call)
            given = by_name(state, args, kwargs)
            launch, finish = _ways(name, call, given, request)
            if key is not None and (recognise := recogniser(call, given)):
                _SHORTCUTS.add(key, (recognise, launch, finish))
        except (TypeError, ValueError) as error:
            raise named(name, error) from None
        call.make_readable(arrays := request[1])
        return finish(arrays, tuple(given.values()), kwargs)

    # Dynamo limits recompilations per code object, which the six would otherwise share.
    function.__code__ = function.__code__.replace(co_name=name)
    return wraps(state)(function)


def resolved(
    state: Callable[..., Request], args: tuple[Any, ...], kwargs: Keywords, is_tile: bool = False
) -> tuple[Call, Arrays]:
    """`resolve` of the request that `state` makes of these arguments, with shortcuts of its own."""
    values = (*args, *kwargs.values())
    try:
        key = _key((state, is_tile), args, kwargs)
        for recognise, call in _RESOLVED.get(key, ()):
            if arrays := recognise(values, kwargs):
                return call, arrays
    except UNREADABLE:
        key = None
    request = state(*args, **kwargs)
    try:
        call, arrays = resolve(request, is_tile)
    except (TypeError, ValueError) as error:
        raise named(state.__name__, error) from None
    if key is not None and (test := recogniser(call, by_name(state, args, kwargs))):
        _RESOLVED.add(key, (test, call))
    return call, arrays


def by_name(state: Callable[..., Request], args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    return dict(zip(state.__code__.co_varnames, args, strict=False)) | kwargs


def shortcut(function: Any, args: tuple[Any, ...], kwargs: Keywords) -> Shortcut | None:
    """The one that `function(*args, **kwargs)` would take, for a caller to keep at hand."""
    with suppress(*UNREADABLE):
        key = _key(function.__wrapped__, args, kwargs)
        values = (*args, *kwargs.values())
        return next((each for each in _SHORTCUTS.get(key, ()) if each[0](values, kwargs)), None)
    return None


def _key(owner: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, ...]:
    """The functions that `public` makes have this written out, to spare a frame."""
    return owner, (args[0] if args else kwargs["input"]).nbytes, len(args), *kwargs


def _ways(name: str, call: Call, given: Keywords, request: Request) -> tuple[Launch | None, Finish]:
    """How to run calls like this one. A matcher vouches that they need a gradient if it does."""
    forward = call.framework.runner(call, request[1])
    at = list(given).index("momentum") if call.updates and "momentum" in given else None
    fixed = request[3] if call.updates and at is None else 0.0

    def finish(arrays: Arrays, values: tuple[Any, ...], kwargs: Keywords) -> Any:
        try:
            forward(arrays, fixed if at is None else finite("momentum", values[at]))
            return results(call, arrays, kwargs) if call.has_extras else arrays["y"]
        except (TypeError, ValueError) as error:
            raise named(name, error) from None

    if not call.is_bare:
        return None, finish
    # The framework gives `call.forward` itself where it has nothing to record.
    return call.launch if forward == call.forward else forward, finish
