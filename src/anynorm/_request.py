"""The path that all six functions share, from their arguments to their results."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypedDict

from ._arrays import Array, Arrays, find_kind, kind_of
from ._call import Call, describe, find_call
from ._plan import activations
from ._plan.problem import Settings, finite
from ._results import Stats

P = ParamSpec("P")


class Options(TypedDict, total=False):
    """The keywords of every function."""

    activation: str | Callable[[Any, Any], Any] | None
    negative_slope: float | Array
    residual: Array | None
    pre_add: Array | None
    return_sum: bool
    weight_offset: float
    out: Array | None
    out_dtype: Any
    stats: Stats | None
    return_stats: bool
    backend: str | None


class Request(NamedTuple):
    """A call's arguments in one form, unchecked."""

    settings: Settings
    arrays: Arrays  # By operand, `x` first; None where absent.
    options: Options
    momentum: Any = 0.0


def public(state: Callable[P, Request]) -> Callable[P, Any]:
    """Make a function that runs the request that `state` makes of its arguments."""

    @wraps(state)
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        request = state(*args, **kwargs)
        try:
            return run(request, *resolve(request))
        except (TypeError, ValueError) as error:
            raise named(state.__name__, error) from None

    return function


def named(function: str, error: Exception) -> Exception:
    error.args = (f"{function}: {error}",)
    return error


def resolve(request: Request) -> tuple[Call, Arrays]:
    """The checked call for a request, and its arrays, all of them readable."""
    settings, given, options, _ = request
    kind = kind_of(given["x"], "input")
    arrays = {name: array for name, array in given.items() if array is not None}
    if options:
        settings = _apply(options, settings, arrays)
    extras = options.get("return_sum", False), options.get("return_stats", False)
    descriptions = describe(kind, arrays)
    try:
        call = find_call(kind, settings, options.get("backend"), *extras, (*arrays,), descriptions)
    except TypeError:
        _check_hashable(settings, options)
        raise
    for name in call.unreadable:
        arrays[name] = kind.plain(arrays[name])
    return call, arrays


def run(request: Request, call: Call, arrays: Arrays) -> Any:
    momentum = finite("momentum", request.momentum) if call.problem.running else 0.0
    arrays = call.kind.run(call, arrays, momentum)
    if not (call.return_sum or call.return_stats):
        return arrays["y"]
    results = [arrays["y"]]
    if call.return_sum:
        results.append(arrays["sum"])
    if call.return_stats:
        results.append(call.stats(arrays, request.options.get("stats")))
    return tuple(results)


def check_stats(name: str, stats: Any) -> Stats:
    if not isinstance(stats, Stats):
        raise TypeError(f"{name} is a {type(stats).__name__}, but must be an anynorm.Stats")
    return stats


_OPERANDS = {"residual": "residual", "pre_add": "pre_add", "out": "y"}


def _apply(options: Options, settings: Settings, arrays: Arrays) -> Settings:
    """Sort the keywords into `arrays` and the settings."""
    changes: dict[str, Any] = {}
    value: Any
    for name, value in options.items():
        if name not in Options.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value is None:
            continue
        if name in _OPERANDS:
            arrays[_OPERANDS[name]] = value
        elif name == "stats":
            changes["centered"] = bool(check_stats(name, value).centered)
            arrays["mean"], arrays["var"] = value.mean, value.var
        elif name == "negative_slope" and find_kind(value):
            arrays["slope"] = value
        elif name == "activation" and callable(value):
            # Traced on every call: the function may close over a value that has changed.
            changes[name] = activations.trace(value)
        elif name in Settings._fields:
            changes[name] = value
    return settings._replace(**changes) if changes else settings


def _check_hashable(settings: Settings, options: Options) -> None:
    names = settings.define.__code__.co_varnames[1:]
    plain = {name: options.get(name) for name in ("backend", "return_sum", "return_stats")}
    values = dict(zip(names, settings.definition, strict=False)) | settings._asdict() | plain
    for name, value in values.items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"{name}={value!r} must be a plain number, string or flag") from None
