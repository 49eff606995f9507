"""Conversions between dtypes, and the operations of activation programs."""

import operator
from collections.abc import Callable
from typing import Any

from ...._plan.dtypes import HALVES, QUANTIZED, WIDE_FORMATS
from ...._plan.programs import Program
from .source import Value


def convert(value: Value, dtype: str) -> Value:
    """Convert with a single rounding, to nearest even."""
    if value.dtype == dtype:
        return value
    if dtype in QUANTIZED:
        return _quantized(value, dtype).to("int8")
    # The interpreter truncates to bfloat16 and misreads its subnormals.
    by_bits = value.source.interpreted
    if value.dtype == "bfloat16" and by_bits:
        value = (value.to("int16", bitcast=True).to("int32") << 16).to("float32", bitcast=True)
    elif value.dtype in HALVES:
        value = value.to("float32")
    elif value.dtype == "float64" and dtype in HALVES:
        value = _round_to_odd(value)
    if dtype == "bfloat16" and by_bits:
        bits = value.to("int32", bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return rounded.where(value <= value, 0x7FC0).to("int16").to(dtype, bitcast=True)
    return value.to(dtype)


def _quantized(value: Value, dtype: str) -> Value:
    """The bytes of an 8-bit dtype in the low bits of wide integers, as `Quantized` describes."""
    limits, (bits, mantissa, bias) = QUANTIZED[dtype], WIDE_FORMATS[value.dtype]
    integer, is_number = f"int{bits}", value <= value
    if limits.mantissa is None:
        value = value.where(is_number, 0).call("minimum", limits.most).call("maximum", limits.least)
        return (value + 1.5 * 2.0**mantissa).to(integer, bitcast=True)

    size = value.call("abs").call("minimum", limits.most)
    exponent = size.to(integer, bitcast=True) >> mantissa
    exponent = exponent.call("maximum", bias + limits.least_exponent)
    large = ((exponent + (mantissa - limits.mantissa)) << mantissa).to(value.dtype, bitcast=True)
    steps = (size + large).to(integer, bitcast=True)
    magnitude = steps + ((exponent - (bias + limits.least_exponent)) << limits.mantissa)
    sign = (value.to(integer, bitcast=True) >> (bits - 8)) & 0x80
    if not limits.signed_zero:
        sign &= magnitude + 0x7F  # Any magnitude but 0 carries into the sign's bit.
    return magnitude.where(is_number, limits.nan) | sign


def _round_to_odd(value: Value) -> Value:
    """A float32 that rounds to any shorter type as the float64 `value` would."""
    near = value.to("float32")
    back = near.to("float64")
    truncated = near.to("int32", bitcast=True) - (value.call("abs") < back.call("abs")).to("int32")
    return (truncated | back.differs(value).to("int32")).to("float32", bitcast=True)


def high_and_low(value: Value) -> tuple[Value, Value]:
    """A float64 as the sum of a high and a low float32 part.

    Most cards are 64 times slower in float64, so the low part is read from the bits: it is the 29
    bits that the conversion rounded away, in units of the float64's last place.
    """
    high = value.to("float32")
    bits = value.to("int64", bitcast=True)
    high_bits = high.to("int32", bitcast=True)
    rest = bits.to("int32") - (high_bits << 29)
    exponent = (_exponent(bits) - (1023 - 127)).call("maximum", 0)
    power = ((exponent << 23) | ((high_bits >> 31) << 31)).to("float32", bitcast=True)
    low = rest.to("float32") * 2.0**-52 * power
    return high, low


def narrow_rsqrt(value: Value) -> Value:
    """The reciprocal root of a float64, in float32. The float64 may lie above float32's range."""
    bits = value.to("int64", bitcast=True)
    exponent = _exponent(bits)
    is_large = (exponent.like(1023 + 100) < exponent) & (exponent < 0x7FF)
    scaled = (bits - (160 << 52)).where(is_large, bits).to("float64", bitcast=True)
    root = scaled.to("float32").call("rsqrt")
    return (root * 2.0**-80).where(is_large, root)


def _exponent(bits: Value) -> Value:
    """The biased exponent in the bits of a float64."""
    return (bits >> 52).to("int32") & 0x7FF


def _sigmoid(z: Value) -> Value:
    return 1 / (1 + (-z).call("exp"))


def _tanh(z: Value) -> Value:
    # Triton has no portable tanh. Near zero 2 * sigmoid - 1 cancels, so a Taylor series is used.
    square = z * z
    series = square.call("fma", -17 / 315, 2 / 15).call("fma", square, -1 / 3)
    near_zero = z.call("abs") < (0.15 if z.dtype == "float32" else 0.015)
    return (series * square).call("fma", z, z).where(near_zero, 2 * _sigmoid(z + z) - 1)


_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    "div": operator.truediv,
    "where": lambda condition, a, b: a.where(condition, b),
    "maximum": lambda a, b: a.call("maximum", b, options=_KEEP_NAN),
    "minimum": lambda a, b: a.call("minimum", b, options=_KEEP_NAN),
    "exp": lambda z: z.call("exp"),
    "erf": lambda z: z.call("erf"),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}


def evaluate(program: Program, z: Value, **inputs: Value) -> list[Value]:
    inputs |= {name: z.source.activation_constant(name, z.dtype) for name in program.constant_names}
    return program.run(_OPERATIONS | {"constant": z.like}, z=z, **inputs)
