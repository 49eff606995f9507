"""The arithmetic of means and variances.

Values are summed as deviations from a *pivot*, a guess at their mean. The variance is the mean
square of the deviations minus the square of their mean, which is accurate if the guess was close.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..jit.trace import Value
from .elementary import at_least
from .places import Position
from .sweep import Factors, Source, Sweep

# The mean of this many normal values misses by a whole deviation once in 16,000 times.
SAMPLES = 16
# Below this variance, float32 squares that underflowed could matter.
_SMALLEST = 1e-30


class Moments(NamedTuple):
    values: list[Value]  # The mean, the variance and, under a mask, the count.
    good: Value  # If false, the sums lost accuracy: take them again, about a better pivot.

    @property
    def mean(self) -> Value:
        return self.values[0]


def number_of_sums(sweep: Sweep) -> int:
    """How many sums `deviations` has terms for."""
    return (2 if sweep.formula.center else 1) + (1 if sweep.has_mask else 0)


def deviations(at: Position, value: Value, pivot: Value | None) -> list[Factors]:
    """The terms to sum: the squared deviation, the deviation if centring, and 1 under a mask."""
    deviation = at.masked(value if pivot is None else value - pivot)
    found: list[Factors] = [(deviation, deviation)]
    if pivot is not None:
        found.append((deviation,))
    if "mask" in at:
        found.append((at.ones(),))
    return found


def settle(sums: Sequence[Value], pivot: Value | None, count: Value, dtype: str) -> Moments:
    """Moments from the float64 totals of `deviations` that were summed in `dtype`."""
    code, counted = count.code, list(sums[1 if pivot is None else 2 :])
    per_count = 1 / (at_least(counted[0], 1) if counted else count.to("float64"))
    var = sums[0] * per_count
    smallest = _SMALLEST if dtype == "float32" else 0
    # Each case takes a single comparison: without mask registers, combining several takes longer
    # than all the arithmetic.
    if pivot is None:
        mean, good = code.like(0, var.type), _nan_if_infinite(var) >= smallest
    else:
        miss = sums[1] * per_count
        mean, var = pivot.to("float64") + miss, at_least(code.fma(-miss, miss, var), 0)
        # A pivot within one deviation of the mean lets the subtraction cost one bit at most. The
        # float nearest to the mean is always that close, because every value is a float too.
        good = code.fma(miss, miss, smallest) < _nan_if_infinite(var)
    return Moments([mean, var, *counted], good | (counted[0] < 1) if counted else good)


def _nan_if_infinite(value: Value) -> Value:
    return value.code.fma(value, 0, value)


def sample_step(count: Value) -> Value:
    """The distance between samples. It is rarely a power of two, as the widths of images are, so
    the samples do not all come from one column of an image."""
    return (count - 1) // (SAMPLES - 1)


def sampled_pivot(source: Source, place: Callable[[Value], Position], samples: Value) -> Value:
    """The mean of a few values, taken about the first so that a constant comes out exactly."""
    code = samples.code
    at = place(code.like(0, samples.type))
    first = at.masked(source(at))
    total, one = code.variable(0, first.type), code.like(1, first.type)
    seen = code.variable(at.masked(one))
    for index in code.range(1, samples):
        at = place(index)
        total.value += at.masked(source(at) - first)
        seen.value += at.masked(one)
    count = at_least(seen.value, 1) if "mask" in at else samples.to(first.type.element)
    return code.fma(total.value, 1 / count, first)


def better_pivot(found: Value, first: Value) -> Value:
    """The mean just found or, if that is not finite, the first value. It has the latter's type."""
    mean = found.to(first.type.element)
    return mean.code.where(abs(mean) < float("inf"), mean, first)


def merge(old: Sequence[Value], new: Sequence[Value], weight: Value) -> list[Value]:
    """Chan's formula on means and variances, where `new` is `weight` of all the values.

    Under a mask each side brings its count, and those decide the weight.

    `old` and the result have one more value at their end: what rounding has taken from the mean.
    Without it, a large mean would drift by a rounding with every merge.
    """
    *old, lost = old
    counts = [old[2] + new[2]] if len(old) > 2 else []
    if counts:
        weight = new[2] / at_least(counts[0], 1)
    code, rest = weight.code, 1 - weight
    delta = new[0] - old[0] - lost
    within = code.fma(old[1], rest, new[1] * weight)
    var = code.fma(delta * (weight * rest), delta, within)
    step = code.fma(delta, weight, lost)
    mean = old[0] + step
    return [mean, var, *counts, step - (mean - old[0])]
