"""The operations of an activation, as vector code with no call into a maths library."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ..jit.trace import Code, Type, Value

_LOG2_E = math.log2(math.e)


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    exp2: Sequence[float]  # (2^f - 1) / f for |f| <= 1/2, lowest power first.
    erf_limit: float  # From here on erf rounds to 1.
    erf: Sequence[float]  # log(1 - erf(x)) / x, fitted for the least absolute error of erf.


# fmt: off
_FORMATS = {
    # The fits are good to 1e-7 (2^f, relative) and 1.2e-7 (erf).
    "float32": _Format(
        "i32", 23, 127,
        (0.693147, 0.24022256, 0.055507187, 0.009670878, 0.0013266522),
        4.0,
        (-1.12838572, -0.636508425, -0.103387184, 0.0206869329, -0.00186245096, -0.000197096891,
         4.82570776e-05),
    ),
    "float64": _Format(
        "i64", 52, 1023,
        [math.log(2) ** power / math.factorial(power) for power in range(1, 14)],
        6.0,
        (-1.1283791670955632, -0.6366197723644808, -0.10277260336649684, 0.019128447657477742,
         0.00020919107727165886, -0.0016961953480115124, 0.000590113085249614,
         -2.5917924493809732e-05, -6.426990290789127e-05, 2.916293442924541e-05,
         -2.466611529985265e-06, -3.987853651383948e-06, 2.818898749418359e-06,
         -1.122001945174538e-06, 3.1566416085707453e-07, -6.597089410156975e-08,
         1.0262401514142324e-08, -1.1586564673912802e-09, 8.982181612355057e-11,
         -4.274732708188865e-12, 9.405366825089365e-14),
    ),
}
# fmt: on


def operations(
    code: Code, dtype: str, constants: Iterable[Value] = ()
) -> dict[str, Callable[..., Any]]:
    """The operations for `Program.run`. `constants` are those of the program, so none is NaN.

    They remember their results' operands, so that a product and a sum become one fused multiply-add
    and a product with a sigmoid becomes one division.
    """
    factors: dict[str, tuple[Value, Value]] = {}
    divisors: dict[str, Value] = {}
    numbers = {each.name for each in constants}

    def sigmoid(x: Value) -> Value:
        divisor = _exp(x, sign=-1, plus=1)
        divisors[(gate := 1 / divisor).name] = divisor
        return gate

    def mul(a: Value, b: Value) -> Value:
        if b.name in divisors:
            return a / divisors.pop(b.name)
        factors[(product := a * b).name] = a, b
        return product

    def add(a: Value, b: Value) -> Value:
        a, b = (a, b) if a.name in factors else (b, a)
        return code.fma(*factors[a.name], b) if a.name in factors else a + b

    def maximum(a: Value, b: Value) -> Value:
        if b.name in numbers:
            return at_least(a, b)
        if not b.is_constant:
            return code.intrinsic("maximum", a, b)
        # The bound is hidden from LLVM, which would compare and mask if it saw a zero.
        bits, type = f"i{b.type.bits}", Type(dtype, a.type.lanes)
        bound = code.entry.once(
            (b.name, type), lambda: code.like(b.view(bits).opaque().view(dtype), type)
        )
        return at_least(a, bound)

    def minimum(a: Value, b: Value) -> Value:
        is_number = b.is_constant or b.name in numbers
        return at_most(a, b) if is_number else code.intrinsic("minimum", a, b)

    return {
        **{name: getattr(operator, name) for name in ("sub", "neg", "lt", "le")},
        "mul": mul,
        "add": add,
        "constant": lambda number: code.constant(Type(dtype), number),
        "div": operator.truediv,
        "where": code.where,
        "maximum": maximum,
        "minimum": minimum,
        "exp": _exp,
        "sigmoid": sigmoid,
        "tanh": _tanh,
        "erf": _erf,
    }


def at_least(x: Value, bound: Any) -> Value:
    """One instruction, and a NaN in `x` stays."""
    return x.code.where(x < bound, bound, x)


def at_most(x: Value, bound: Any) -> Value:
    return x.code.where(x > bound, bound, x)


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    return reduce(lambda total, low: x.code.fma(total, x, low), reversed(coefficients))


def _split_exp2(a: Value, b: Any) -> tuple[Value, Value, Value]:
    """`scale`, `f` and `p` with 2^(a * b) = scale * (1 + f * p), within the exponent's range."""
    code, format = a.code, _FORMATS[a.type.element]
    # Adding this rounds to a whole number, and leaves it, biased, in the mantissa's low bits.
    shifter = 1.5 * 2**format.mantissa + format.bias
    shifted = code.fma(a, b, shifter)
    f = code.fma(a, b, shifter - shifted)
    scale = (shifted.view(format.integer) << format.mantissa).view(a.type.element)
    # The even and odd powers are summed apart, since latency limits this code more than throughput.
    square = f * f
    even, odd = (_polynomial(square, format.exp2[first::2]) for first in (0, 1))
    return scale, f, code.fma(odd, f, even)


def _exp(x: Value, sign: int = 1, plus: float = 0) -> Value:
    """exp(sign * x) + plus. Rounding log2(e) costs less than rounding `x` did."""
    # At these bounds the scale's bits are those of zero and of infinity.
    limit = _FORMATS[x.type.element].bias
    low, high = sorted(sign * bound / _LOG2_E for bound in (-limit, limit + 1))
    scale, f, p = _split_exp2(at_most(at_least(x, low), high), sign * _LOG2_E)
    rest = x.code.fma(f, p, 1)
    return x.code.fma(scale, rest, plus) if plus else scale * rest


def _exp2m1(a: Value, b: Any) -> Value:
    """2^(a * b) - 1 without cancellation, for a product from -100 to 0."""
    scale, f, p = _split_exp2(a, b)
    return a.code.fma(scale, f * p, scale - 1)


def _tanh(x: Value) -> Value:
    e = _exp2m1(at_most(abs(x), 20), -2 * _LOG2_E)
    return x.code.intrinsic("copysign", e / (e + 2), x)


def _erf(x: Value) -> Value:
    format = _FORMATS[x.type.element]
    size = at_most(abs(x), format.erf_limit)
    slope = _polynomial(size, [each * _LOG2_E for each in format.erf])
    return x.code.intrinsic("copysign", _exp2m1(size, slope), x)
