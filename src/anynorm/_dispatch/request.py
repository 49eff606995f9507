"""Sorting a call's arguments into its arrays and a `Request`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import numpy as np

from .._arrays import find_framework, find_integration, framework_of, is_traced_size, pytorch
from .._arrays.protocol import AnyArray, Array, Arrays, Description
from .._plan import activations
from .._plan.dtypes import QUANTIZED
from .._plan.operands import COEFFICIENTS, OPERANDS, STATISTICS, argument
from .._plan.request import Request, finite
from .._stats import Stats
from .functions import FUNCTIONS, Arguments

ActivationName = Literal[
    "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish", "sigmoid", "tanh"
]


Activation = ActivationName | Callable[[Any, Any], Any] | None


class _SharedOptions(TypedDict, total=False):
    activation: Activation
    negative_slope: float | AnyArray
    residual: AnyArray | None
    pre_add: AnyArray | None
    gate: AnyArray | None
    pre_gate: AnyArray | None
    gate_activation: Activation
    weight_offset: float
    out: AnyArray | None
    out_dtype: Any
    stats: Stats[Any] | None
    mask: AnyArray | None
    segments: AnyArray | None
    coefficients: Callable[[Stats[Any]], tuple[Any, Any]] | None
    process_group: Any
    backend: Literal["cpu", "triton", "reference"] | None


class _ExtraResults(TypedDict, total=False):
    return_sum: bool
    return_stats: bool


class Options(_SharedOptions, total=False):
    """The keywords that all the norm functions share, apart from those that add a result."""

    out_scale: float | AnyArray | None


class RowScaleOptions(_SharedOptions, _ExtraResults):
    out_scale: Literal["row"]


class AllOptions(_SharedOptions, _ExtraResults, total=False):
    out_scale: float | AnyArray | Literal["row"] | None


OPERAND_BY_KEYWORD = {role.keyword: name for name, role in OPERANDS.items() if role.keyword}
# The keywords of the operands that only the second half of a call with coefficients gets.
_OF_SECOND_HALF = {f"_{name}": name for name in (*COEFFICIENTS, *STATISTICS, "count")}
OPERAND_BY_KEYWORD |= _OF_SECOND_HALF

# The keywords for the fields of `Request` that only this package passes.
KEEPS_OUTPUT, RECOMPUTE, IN_MODEL, DEAD = "_keeps_output", "_recompute", "_in_model", "_dead"
HALF = "_half"
RELAY = "_relay"  # This one is no field, and only autograd reads it: see `coefficients.py`.
_PRIVATE = {KEEPS_OUTPUT, RECOMPUTE, IN_MODEL, DEAD, HALF, RELAY, *_OF_SECOND_HALF}
_OPTIONS = AllOptions.__optional_keys__ | _PRIVATE

# The request's field for each argument that has another name, apart from a leading underscore.
_FIELDS = {
    "use_input_stats": "training",
    "dim": "axes",
    "stats": "stats_centered",
    "coefficients": "half",
}


def read_arrays(function: str, arguments: Arguments) -> Arrays:
    """The arguments that should be arrays, by operand, in the order of `OPERANDS`."""
    arrays = {"x": arguments["input"]}
    for keyword, value in arguments.items():
        if keyword not in _OPTIONS | set(FUNCTIONS[function].keywords):
            raise TypeError(f"got an unexpected keyword argument {keyword!r}")
        if is_operand(keyword, value):
            arrays[OPERAND_BY_KEYWORD[keyword]] = value
        elif keyword == "stats" and value is not None:
            arrays["mean"], arrays["var"] = check_stats(keyword, value).mean, value.var
            if function == "normalize":
                arrays["count"] = counts_of(value)
    return {name: arrays[name] for name in OPERANDS if name in arrays}


def read_request(function: str, arguments: Arguments, arrays: Arrays) -> Request:
    """The other arguments, as plain values."""
    framework, fields = framework_of(arrays["x"], "input"), {}
    for keyword, value in arguments.items():
        # None stands for the default of an option, and of an array.
        is_absent = value is None and (
            keyword in AllOptions.__optional_keys__ or keyword in OPERAND_BY_KEYWORD
        )
        if keyword == "gate_activation":  # Here it stands for a plain product.
            is_absent = False
        if not (is_absent or is_operand(keyword, value) or keyword == RELAY):
            fields[field_of(keyword)] = plain_value(keyword, value)
    if "out_dtype" in fields:
        fields["out_dtype"] = framework.dtype_name(fields["out_dtype"])
        if fields["out_dtype"] is None:
            raise TypeError(
                f"out_dtype={arguments['out_dtype']!r} must be float64, float32, bfloat16 or "
                f"float16, or one of {', '.join(QUANTIZED)}, as a {framework.NAME} has them"
            )
    elif "y" not in arrays:
        fields["out_dtype"] = framework.autocast(function, arrays)
    return Request(function, **fields)


def describe(arrays: Arrays) -> dict[str, Description]:
    """Check that all the arrays are of the input's framework and device, and have fit dtypes."""
    framework = framework_of(arrays["x"], "input")
    descriptions = {name: framework.describe(name, array) for name, array in arrays.items()}
    for name, description in descriptions.items():
        if description.device != descriptions["x"].device:
            raise ValueError(
                f"{argument(name)} is on device {description.device}, but must be on the input's, "
                f"{descriptions['x'].device}"
            )
    return descriptions


def is_operand(keyword: str, value: Any) -> bool:
    if keyword in ("negative_slope", "out_scale"):  # These may be numbers instead.
        return find_framework(value) is not None or find_integration(value) is not None
    return keyword in OPERAND_BY_KEYWORD and value is not None


def field_of(keyword: str) -> str:
    return _FIELDS.get(keyword, keyword).removeprefix("_")


def plain_value(keyword: str, value: Any) -> Any:
    """What the argument means now, as a value that cannot change later.

    A list, a tensor or the variables of an activation function can, so none is ever kept.
    """
    return _READERS[field_of(keyword)](keyword, value)


def check_stats(keyword: str, stats: Any) -> Stats[Any]:
    if not isinstance(stats, Stats):
        raise TypeError(f"{keyword} is a {type(stats).__name__}, but must be an anynorm.Stats")
    return stats


def counts_of(stats: Stats[Any]) -> Array:
    """An array with each statistic's count, which an L2 norm multiplies its mean square by."""
    if stats.count is None:
        raise ValueError("stats has count=None, but must tell how many values are behind it")
    framework = framework_of(stats.var, "stats.var")
    counts = framework.widen(stats.var < stats.var)  # Zeros, even at NaN.
    counts += stats.count
    return counts


def _integer(keyword: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{keyword} has the value {value!r}, but takes integers only") from None


def _integers(keyword: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items = value if isinstance(value, tuple | list | range) else (value,)
    # Reading a size that is being traced would specialise the graph on it.
    may_be_traced = keyword == "normalized_shape"
    return tuple(
        item if may_be_traced and is_traced_size(item) else _integer(keyword, item)
        for item in items
    )


def _number(keyword: str, value: Any) -> float:
    if find_framework(value):
        raise TypeError(f"{keyword}={value!r} must be a plain number, not an array")
    return finite(keyword, value)


def _flag(keyword: str, value: Any) -> bool:
    return bool(value)


def _name(keyword: str, value: Any) -> Any:
    """`Problem` and `Executor` refuse an unknown name, and list the known ones."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"{keyword}={value!r} must be a plain number, string or flag")
    return value


def _activation(keyword: str, value: Any) -> Any:
    return activations.trace(value, keyword) if callable(value) else _name(keyword, value)


def _half(keyword: str, value: Any) -> Any:
    """A call with coefficients begins with its first half."""
    if keyword == HALF:
        return value
    if not callable(value):
        raise TypeError(
            f"coefficients={value!r} must be a function from a Stats to (center, scale)"
        )
    return "moments"


def _scale(keyword: str, value: Any) -> float | str:
    return value if isinstance(value, str) else _number(keyword, value)


def _unchanged(keyword: str, value: Any) -> Any:
    return value


Reader = Callable[[str, Any], Any]


def _or_none(read: Reader) -> Reader:
    return lambda keyword, value: None if value is None else read(keyword, value)


_READERS: Mapping[str, Reader] = {
    "eps": _or_none(_number),
    "channel_axis": _integer,
    "num_groups": _integer,
    "normalized_shape": _integers,
    "axes": _or_none(_integers),
    "center": _flag,
    "training": _flag,
    "momentum": _unchanged,
    "stats_centered": lambda keyword, stats: bool(stats.centered),
    "process_group": lambda keyword, group: pytorch().group_name(group),
    "activation": _activation,
    "gate_activation": _or_none(_activation),
    "out_scale": _scale,
    "p": _number,
    "negative_slope": _number,
    "weight_offset": _number,
    "out_dtype": _unchanged,
    "return_sum": _flag,
    "return_stats": _flag,
    "backend": _name,
    "keeps_output": _flag,
    "recompute": _flag,
    "in_model": _flag,
    "dead": _name,
    "half": _half,
}
