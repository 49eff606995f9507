"""The mean and variance, of values or of chunks of them, with no float64 unless the call has it.

There are three passes over what a program holds.

1. Find the value of the largest magnitude. All else is scaled by a power of two that brings it near
   1, so no square overflows or underflows.
2. Sum the distances to that value, which gives a rough mean. A constant input gives itself.
3. Sum the distances to the rough mean, and their squares. The first sum gives the part of the mean
   that one float cannot hold. That is at most a standard deviation, so subtracting its square
   cancels little.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...._plan.dtypes import WIDE_FORMATS
from ..codegen.source import Value
from ..codegen.tiles import Sweep, Tile


class Moments(NamedTuple):
    mean: Value  # Both in float64.
    var: Value


class Summary(NamedTuple):
    """The moments of some values, in the compute dtype, whose range holds a deviation too."""

    high: Value  # The mean is high + low.
    low: Value
    deviation: Value  # The standard deviation; without centring, the root mean square.
    size: Value  # The number of values.

    def widened(self) -> Moments:
        deviation = self.deviation.to("float64")
        mean = self.high.to("float64") + self.low.to("float64")
        var = deviation * deviation
        return Moments(mean, var)


class Member(NamedTuple):
    """A full tile of single values, or of summaries of several. It is 0 where nothing counts."""

    value: Value
    is_valid: Value | None = None  # For single values, unless all are.
    low: Value | None = None  # For summaries, as are the rest.
    deviation: Value | None = None
    size: Value | None = None


def summarize(sweep: Sweep, read: Callable[[Tile], Member], count: Value, center: bool) -> Summary:
    """The summary of each statistic's members in the tiles of `sweep`, `count` values in all."""
    largest, scale, unscale = _largest(sweep, read)
    per_count = reciprocal(count)

    def means(origin: Value | None, powers: tuple[int, ...]) -> list[Value]:
        sums = sweep.totals(lambda at: _powers(read(at), scale, origin, powers))
        names = ["shift" if power == 1 else "mean_square" for power in powers]
        return [(each * per_count).named(name) for each, name in zip(sums, names, strict=True)]

    if not center:
        (square,) = means(None, (2,))
        return Summary(square.like(0), square.like(0), square.call("sqrt") * unscale, count)
    pivot = largest * scale
    rough = pivot + means(pivot, (1,))[0]
    shift, square = means(rough, (1, 2))
    deviation = shift.call("fma", -shift, square).call("sqrt")
    return Summary(rough * unscale, shift * unscale, deviation * unscale, count)


def reciprocal(count: Value) -> Value:
    """1 / count, or 1 for a count of 0, so that empty sums give means of 0."""
    return 1 / count.call("maximum", 1)


def _largest(sweep: Sweep, read: Callable[[Tile], Member]) -> tuple[Value, Value, Value]:
    """The number of the largest magnitude, the power of two that scales it, and its reciprocal."""
    dtype = sweep.context.compute
    bits, mantissa, bias = WIDE_FORMATS[dtype]

    def key(value: Value) -> Value:
        """With the sign rotated to the end, the bits order by magnitude, and NaN comes last."""
        unsigned = value.to(f"uint{bits}", bitcast=True)
        return (unsigned << 1) | (unsigned >> (bits - 1))

    def keys(at: Tile) -> list[Value]:
        member = read(at)
        magnitude = key(member.value)
        return [magnitude.call("maximum", key(member.deviation)) if member.deviation else magnitude]

    (top,) = sweep.totals(keys, "max")
    largest = ((top >> 1) | (top << (bits - 1))).to(dtype, bitcast=True)
    # Both powers of two must be normal numbers.
    exponent = (top >> (mantissa + 1)).to(f"int{bits}")
    exponent = exponent.call("maximum", 1).call("minimum", 2 * bias - 1)
    negated = 2 * bias - exponent
    scale = (negated << mantissa).to(dtype, bitcast=True)
    unscale = (exponent << mantissa).to(dtype, bitcast=True)
    return largest, scale, unscale


def _powers(
    member: Member, scale: Value, origin: Value | None, powers: tuple[int, ...]
) -> list[Value]:
    """The members' shares of the sums of the scaled distances to `origin`, or of their squares."""
    if origin is None:
        distance = member.value * scale
    else:
        offset = (-origin).where(member.is_valid, 0) if member.is_valid else -origin
        distance = member.value.call("fma", scale, offset)
    if member.low:
        distance = member.low.call("fma", scale, distance)
    terms = []
    for power in powers:
        term = distance if power == 1 else distance * distance
        if power == 2 and member.deviation:
            deviation = member.deviation * scale
            term = deviation.call("fma", deviation, term)
        terms.append(term * member.size if member.size else term)
    return terms
