"""The arguments of the six functions in one form, and the checked call that they make."""

from collections.abc import Callable, Mapping
from sys import modules
from typing import Any, TypedDict

from .._frameworks import Array, Arrays, find_framework, framework_of
from .._plan import activations
from .._plan.problem import Settings
from .._stats import Stats
from .call import Call, find_call
from .checked import Checked, Choices, describe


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
    mask: Array | None
    process_group: Any
    backend: str | None


# A call's arguments in one form, unchecked: the first fields of `Settings`, the arrays by operand
# (`x` first, and only those present), the keywords and the momentum.
Request = tuple[tuple[Any, ...], Arrays, Options, Any]

_OPERANDS = {"residual": "residual", "pre_add": "pre_add", "mask": "mask", "out": "y"}


def is_compiling() -> bool:
    torch = modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def named(function: str, error: Exception) -> Exception:
    # A tensor subclass sends a call through its function twice.
    if not str(error).startswith(f"{function}: "):
        error.args = (f"{function}: {error}",)
    return error


def lookup(request: Request) -> Call | None:
    """The checked call for a request, or None if its tensors must take PyTorch's own way."""
    _, arrays, options, _ = request
    keywords(options, arrays)
    framework = find_framework(arrays["x"])
    if _overridden(arrays) or (framework and framework.obstacle(arrays, options.get("backend"))):
        return None
    return _find(request)


def resolve(request: Request, is_tile: bool = False) -> tuple[Call, Arrays]:
    """The checked call for a request that must reach a back end, and its arrays, all readable.

    A tile's call is good only for its moments.
    """
    _, arrays, options, _ = request
    keywords(options, arrays)
    require_memory(arrays, options.get("backend"))
    call = _find(request, is_tile)
    call.make_readable(arrays)
    return call, arrays


def require_memory(arrays: Arrays, backend: str | None) -> None:
    if reason := framework_of(arrays["x"], "input").obstacle(arrays, backend):
        raise ValueError(f"no kernel can run, since {reason}; the plain call uses stock operators")


def results(call: Checked, arrays: Arrays, options: Mapping[str, Any]) -> Any:
    found = [arrays["y"]]
    if call.return_sum:
        found.append(arrays["sum"])
    if call.return_stats:
        found.append(call.stats(arrays, options.get("stats")))
    return tuple(found) if call.has_extras else found[0]


def sort(request: Request) -> tuple[Settings, Choices, Arrays]:
    """A request's arguments, by what they are for."""
    head, arrays, options, _ = request
    for name in options:
        if name not in Options.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    given = {name: value for name, value in keywords(options, arrays) if value is not None}
    choices = Choices(**{name: given.pop(name) for name in Choices._fields if name in given})
    settings = Settings(*head, **given)
    for name in ("eps", "weight_offset"):
        # A tensor hashes by identity, so a call that was cached would miss a change of its value.
        if find_framework(value := getattr(settings, name)):
            raise TypeError(f"{name}={value!r} must be a plain number, not an array")
    framework = find_framework(arrays["x"])
    if framework and settings.out_dtype is None and "y" not in arrays:
        settings = settings._replace(out_dtype=framework.autocast(settings.define.__name__, arrays))
    return settings, choices, arrays


def check_stats(name: str, stats: Any) -> Stats:
    if not isinstance(stats, Stats):
        raise TypeError(f"{name} is a {type(stats).__name__}, but must be an anynorm.Stats")
    return stats


def keywords(options: Mapping[str, Any], arrays: Arrays) -> tuple[tuple[str, Any], ...]:
    """Put the keywords that are arrays among `arrays`, and return the rest."""
    rest = []
    for name, value in options.items():
        if value is None:
            pass
        elif name in _OPERANDS:
            arrays.setdefault(_OPERANDS[name], value)
            continue
        elif name == "activation" and callable(value):
            # Traced on every call: the function may close over a value that has changed.
            value = activations.trace(value)
        elif name == "negative_slope" and not hasattr(value, "is_integer") and _is_array(value):
            arrays.setdefault("slope", value)
            continue
        elif name == "stats":
            arrays.setdefault("mean", check_stats(name, value).mean)
            arrays.setdefault("var", value.var)
            name, value = "centered", bool(value.centered)
        elif name == "process_group":
            from .distributed import group_name

            value = group_name(value)
        rest.append((name, value))
    return tuple(rest)


def _is_array(value: Any) -> bool:
    return find_framework(value) is not None or hasattr(value, "__torch_function__")


def _overridden(arrays: Arrays) -> bool:
    if not modules.get("torch") or not hasattr(arrays["x"], "__torch_function__"):
        return False
    from .._frameworks.torch.guards import overriders

    return bool(overriders(arrays.values()))


def _find(request: Request, is_tile: bool = False) -> Call:
    settings, choices, arrays = sort(request)
    if is_tile:
        settings = settings._replace(spread=True)
    framework: Any = framework_of(arrays["x"], "input")
    descriptions = describe(framework, arrays)
    try:
        call = find_call(framework, settings, choices, tuple(arrays), descriptions)
    except TypeError:
        _check_hashable(settings, choices)
        raise
    if repr(call.settings.definition) != repr(settings.definition):
        settings.define(call.problem.norm.input_shape, *settings.definition)  # It may refuse them.
    return call


def _check_hashable(settings: Settings, choices: Choices) -> None:
    names = settings.define.__code__.co_varnames[1:]
    values = dict(zip(names, settings.definition, strict=False))
    for name, value in (values | settings._asdict() | choices._asdict()).items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"{name}={value!r} must be a plain number, string or flag") from None
