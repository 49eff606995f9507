"""The operations of an activation, as vector code with no call into a maths library."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .trace import Code, Type, Value


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # The first part is short, so that whole multiples of it are exact.
    exp: Sequence[float]  # (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, lowest power first.
    erf_limit: float  # From here on erf rounds to 1.
    erf: Sequence[float]  # log(1 - erf(x)) / x, fitted for the least absolute error of erf.


# fmt: off
_FORMATS = {
    # The fits are good to 3e-9 (exp, relative) and 1.2e-7 (erf).
    "float32": _Format(
        "i32", 23, 127, (0.693359375, math.log(2) - 0.693359375),
        (0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672),
        4.0,
        (-1.12838572, -0.636508425, -0.103387184, 0.0206869329, -0.00186245096, -0.000197096891,
         4.82570776e-05),
    ),
    "float64": _Format(
        "i64", 52, 1023, (math.log(2), 2.3190468138462996e-17),
        [1 / math.factorial(power) for power in range(2, 14)],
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


def operations(code: Code, dtype: str) -> dict[str, Callable[..., Any]]:
    """What `Program.run` needs."""
    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
        "constant": lambda number: code.constant(Type(dtype), number),
        "div": operator.truediv,
        "where": code.where,
        "maximum": lambda a, b: (
            at_least(a, b) if b.is_constant else code.intrinsic("maximum", a, b)
        ),
        "minimum": lambda a, b: at_most(a, b) if b.is_constant else code.intrinsic("minimum", a, b),
        "exp": _exp,
        "sigmoid": lambda x: 1 / _exp(-x, plus=1),
        "tanh": _tanh,
        "erf": _erf,
    }


def at_least(x: Value, bound: Any) -> Value:
    """One instruction, and a NaN in `x` stays."""
    return x.code.where(x < bound, bound, x)


def at_most(x: Value, bound: Any) -> Value:
    return x.code.where(x > bound, bound, x)


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Estrin's scheme: these kernels wait for results more than they lack arithmetic units."""
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    terms = [x.code.fma(high, x, low) for low, high in pairs]
    terms += coefficients[2 * len(terms) :]
    return terms[0] if len(terms) == 1 else _polynomial(x * x, terms)


def _split_exp(x: Value) -> tuple[Value, Value, Value]:
    """`scale`, `r` and `p` with exp(x) = scale * (1 + r * p), for x within the exponent's range."""
    code, format = x.code, _FORMATS[x.type.element]
    # Adding this rounds to a whole number, and leaves it, biased, in the mantissa's low bits.
    shifter = 1.5 * 2**format.mantissa + format.bias
    shifted = code.fma(x, math.log2(math.e), shifter)
    whole = shifted - shifter
    r = code.fma(whole, -format.ln2[1], code.fma(whole, -format.ln2[0], x))
    scale = (shifted.view(format.integer) << format.mantissa).view(x.type.element)
    return scale, r, _polynomial(r, (1, *format.exp))


def _exp(x: Value, plus: float = 0) -> Value:
    # At these bounds the scale's bits are those of zero and of infinity.
    limit = _FORMATS[x.type.element].bias
    scale, r, p = _split_exp(at_most(at_least(x, -limit * math.log(2)), (limit + 1) * math.log(2)))
    rest = x.code.fma(r, p, 1)
    return x.code.fma(scale, rest, plus) if plus else scale * rest


def _expm1(x: Value) -> Value:
    """exp(x) - 1 without cancellation, for x from -80 to 0."""
    scale, r, p = _split_exp(x)
    return x.code.fma(scale, r * p, scale - 1)


def _tanh(x: Value) -> Value:
    e = _expm1(at_most(abs(x), 20) * -2)
    return x.code.intrinsic("copysign", e / (e + 2), x)


def _erf(x: Value) -> Value:
    format = _FORMATS[x.type.element]
    size = at_most(abs(x), format.erf_limit)
    return x.code.intrinsic("copysign", _expm1(size * _polynomial(size, format.erf)), x)
