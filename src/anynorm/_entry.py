"""The way from one of the six functions to its kernel, which is short for a repeated call.

A first call becomes a request, and is checked. It leaves a shortcut for arguments like its own.
Python frames and objects are few on that path: in a model they are all out of the caches, where
each costs microseconds.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from sys import modules
from typing import Any, ParamSpec

from ._arrays import Arrays
from ._backends import Run
from ._call import CACHED_CALLS, Call
from ._plan.problem import finite
from ._recogniser import Keywords, Recognise, recogniser
from ._request import Request, lookup, named, results
from ._shortcuts import Shortcuts

P = ParamSpec("P")
# From the arrays, the values of all the arguments and the keywords, to the results.
Finish = Callable[[Arrays, tuple[Any, ...], Keywords], Any]
Shortcut = tuple[Recognise, Run | None, Finish]  # With a launch if the call is nothing else.

_SHORTCUTS = Shortcuts[Shortcut](CACHED_CALLS)
# Raised by what is no array with definite sizes, and by keywords that are to be refused.
_UNREADABLE = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def public(
    state: Callable[P, Request],
    check: Callable[[Call], None] | None = None,
    original: Callable[P, Any] | None = None,
) -> Callable[P, Any]:
    """Make a function that runs the request that `state` makes of its arguments.

    A prepared one has a `check` for each new call, and shows tensor subclasses its `original`.
    """
    name, owner = state.__name__, check or state
    positions = state.__code__.co_varnames[: state.__code__.co_argcount]

    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (torch := modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            # Dynamo really runs an import that it meets, so this registers all that it needs.
            from ._compile.capture import record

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
        except _UNREADABLE:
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
                from ._arrays import detour

                return detour.take(original or function, args, kwargs, request)
            if check is not None:
                check(call)
            given = dict(zip(positions, args, strict=False)) | kwargs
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


def shortcut(function: Any, args: tuple[Any, ...], kwargs: Keywords) -> Shortcut | None:
    """The one that `function(*args, **kwargs)` would take, for a caller to keep at hand."""
    with suppress(*_UNREADABLE):
        key = (function.__wrapped__, args[0].nbytes, len(args), *kwargs)
        values = (*args, *kwargs.values())
        return next((each for each in _SHORTCUTS.get(key, ()) if each[0](values, kwargs)), None)
    return None


def _ways(name: str, call: Call, given: Keywords, request: Request) -> tuple[Run | None, Finish]:
    """How to run calls like this one. A matcher vouches that they need a gradient if it does."""
    watched = call.has_out or call.kind.needs_gradient(request[1])
    forward = partial(call.kind.run, call) if watched else call.forward
    at = list(given).index("momentum") if call.updates and "momentum" in given else None
    fixed = request[3] if call.updates and at is None else 0.0

    def finish(arrays: Arrays, values: tuple[Any, ...], kwargs: Keywords) -> Any:
        try:
            forward(arrays, fixed if at is None else finite("momentum", values[at]))
            return results(call, arrays, kwargs) if call.has_extras else arrays["y"]
        except (TypeError, ValueError) as error:
            raise named(name, error) from None

    return call.launch if call.is_bare and not watched else None, finish
