"""The arithmetic of moments: sums about a pivot, the test of that pivot, and merging."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .elementary import at_least
from .sweep import Factors
from .trace import Value

SAMPLES = 16
# Below this mean square, float32 squares that underflowed could matter.
_SMALLEST = 1e-30


class Moments(NamedTuple):
    mean: Value
    var: Value
    good: Value  # If false, the sums lost accuracy: take them again, about a better pivot.


def deviations(value: Value, pivot: Value | None) -> list[Factors]:
    """The terms to sum. Without centring there is no pivot, and only the square."""
    if pivot is None:
        return [(value, value)]
    d = value - pivot
    return [(d,), (d, d)]


def settle(sums: Sequence[Value], pivot: Value | None, count: Value, dtype: str) -> Moments:
    """Moments from the float64 totals of `deviations` that were summed in `dtype`."""
    code, share = count.code, 1 / count.to("float64")
    square = sums[-1] * share
    good = square <= sys.float_info.max
    if dtype == "float32":
        good &= square >= _SMALLEST
    if pivot is None:
        return Moments(code.like(0, square.type), square, good)
    miss = sums[0] * share
    var = code.fma(-miss, miss, square)
    # A pivot within one deviation of the mean lets the subtraction cost one bit at most. The float
    # nearest to the mean is always that close, because every value is a float too.
    return Moments(pivot.to("float64") + miss, at_least(var, 0), good & (miss * miss < var))


def sample_step(count: Value) -> Value:
    """Spreads the samples over `count`, and avoids the powers of two that image widths have."""
    return (count - 1) // (SAMPLES - 1)


def sampled_pivot(value: Callable[[Value], Value], samples: Value) -> Value:
    """The mean of a few values, taken about the first so that a constant comes out exactly."""
    code = samples.code
    first = value(code.like(0, samples.type))
    total = code.variable(0, first.type)
    for index in code.range(1, samples):
        total.value += value(index) - first
    return code.fma(total.value, 1 / samples.to(first.type.element), first)


def better_pivot(found: Value, first: Value) -> Value:
    """The mean just found, or else the first value, in that one's type."""
    mean = found.to(first.type.element)
    return mean.code.where(abs(mean) < float("inf"), mean, first)


def merge(old: Sequence[Value], new: Sequence[Value], weight: Value) -> list[Value]:
    """Chan's formula on means and variances, where `new` is `weight` of all the values."""
    code, rest = weight.code, 1 - weight
    delta = new[0] - old[0]
    within = code.fma(old[1], rest, new[1] * weight)
    return [code.fma(delta, weight, old[0]), code.fma(delta * (weight * rest), delta, within)]
