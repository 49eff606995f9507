"""Rounding to the 8-bit dtypes, by the method that `Quantized` describes."""

from ...._plan.dtypes import QUANTIZED, WIDE_FORMATS
from .trace import Value


def quantize(value: Value, dtype: str) -> Value:
    """The bytes of a float32 or float64 `value`, in the low bits of integers of its width."""
    code, limits = value.code, QUANTIZED[dtype]
    element, is_number = value.type.element, value.equals(value)
    bits, mantissa, bias = WIDE_FORMATS[element]
    integer = f"i{bits}"
    if limits.mantissa is None:
        value = code.where(is_number, value, 0)
        value = code.where(value < limits.most, value, limits.most)
        value = code.where(value > limits.least, value, limits.least)
        return (value + 1.5 * 2.0**mantissa).view(integer)

    size = code.where(abs(value) < limits.most, abs(value), limits.most)
    least = (bias + limits.least_exponent) << mantissa
    exponent = code.max(size.view(integer) & (-1 << mantissa), least)
    dropped = mantissa - limits.mantissa
    steps = (size + (exponent + (dropped << mantissa)).view(element)).view(integer)
    magnitude = code.where(is_number, steps + ((exponent - least) >> dropped), limits.nan)
    sign = (value.view(integer) >> (bits - 8)) & 0x80
    if not limits.signed_zero:
        sign &= magnitude + 0x7F  # Any magnitude but 0 carries into the sign's bit.
    return magnitude | sign
