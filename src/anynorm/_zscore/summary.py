"""The arithmetic of a z-score: summarize pieces of an array, merge the summaries, and apply them.

A *slice* is the values that share a mean. With an eps of 0 the kernels compute in float64, which
holds the square of any narrower float. Wider data may have to be scaled first.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._api import moments
from .._stats import Stats, merged
from ..functional import standardize

# While a slice's mean square is within this factor of 1, no square that matters leaves float64.
_ORDINARY = 2.0**600
# The exponent of a slice with only zeros or no values. In a merge it yields to any other.
_NO_EXPONENT = -(1 << 20)
_BFLOAT16_EPS = 2.0**-7  # NumPy's `finfo` does not know that type.


class Options(NamedTuple):
    axes: tuple[int, ...]  # Not negative.
    ddof: float
    nan_policy: str
    dtype: np.dtype  # The result's.


class Summary(NamedTuple):
    """The statistics of each slice of a piece. The arrays broadcast against its real values."""

    count: Any
    mean: np.ndarray  # In units of 2 ** exponent.
    var: np.ndarray  # Biased, and in the square of those units.
    exponent: np.ndarray | None = None  # None is 0 everywhere.


def result_dtype(array: Any) -> np.dtype:
    """SciPy's, which computes in float64 on integers, and at least in that on masked arrays."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind in "biumM":
        return np.dtype(np.float64)
    if dtype.kind not in "fc" and dtype.name != "bfloat16":
        raise TypeError(f"zscore: a has dtype {dtype}, but must hold numbers")
    return np.promote_types(dtype, np.float64) if is_masked(array) else dtype


def is_masked(array: Any) -> bool:
    # The first test spares other programs the import of `numpy.ma`.
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


@np.errstate(all="ignore")
def summarize(piece: np.ndarray, options: Options) -> Summary:
    numbers = as_numbers(piece, options.dtype)
    values, counted = _real(numbers), _counted(piece, numbers, options.nan_policy)
    summary = _moments(values, counted, options.axes)
    if values.itemsize >= 8 and piece.dtype.kind in "fc":
        exponent = _exponent(summary, values, counted, options.axes)
        if (scaled := _scaled(values, exponent)) is not values:
            summary = _moments(scaled, counted, options.axes)
        summary = summary._replace(exponent=exponent)
    if options.nan_policy == "raise" and not np.isfinite(summary.mean).all():
        raise ValueError("zscore: the input contains nan values or infinities (nan_policy='raise')")
    return summary


@np.errstate(all="ignore")
def merge(parts: Sequence[Summary]) -> Summary:
    """The summary of pieces that continue each other's slices."""
    if len(parts) == 1:
        return parts[0]
    stacked = np.empty((len(parts), 3, *parts[0].mean.shape), parts[0].mean.dtype)
    for row, part in zip(stacked, parts, strict=True):
        row[0], row[1], row[2] = part.count, part.mean, part.var
    if all(part.exponent is None for part in parts):
        return Summary(*merged(stacked))
    exponents = np.stack(
        np.broadcast_arrays(*(0 if part.exponent is None else part.exponent for part in parts))
    ).astype(np.int32)
    largest = exponents.max(axis=0)
    stacked[:, 1] = np.ldexp(stacked[:, 1], exponents - largest)
    stacked[:, 2] = np.ldexp(stacked[:, 2], 2 * (exponents - largest))
    return Summary(*merged(stacked), largest)


@np.errstate(all="ignore")
def finish(summary: Summary, options: Options) -> Summary:
    """`summary` with the variance to divide by, which is NaN where a slice has no z-score."""
    mean, var = summary.mean, _over_parts(summary.var)
    if options.ddof:
        var = var * _correction(summary.count, options.ddof)
    varies = var > _over_parts(np.square(mean * _eps(options.dtype)))
    if not varies.all():
        var = np.where(varies, var, np.nan)
    if var.shape != mean.shape:
        var = np.broadcast_to(var, mean.shape).copy()
    return summary._replace(var=var)


@np.errstate(all="ignore")
def apply(piece: np.ndarray, finished: Summary, options: Options, out: np.ndarray) -> None:
    """Write the z-scores into `out`. Values that did not count get theirs too, so NaN stays NaN."""
    values = _scaled(_real(as_numbers(piece, options.dtype)), finished.exponent)
    if values.itemsize > 8:
        np.divide(values - finished.mean, np.sqrt(finished.var), out=_real(out))
    else:
        stats = Stats(None, finished.mean.squeeze(options.axes), finished.var.squeeze(options.axes))
        standardize(values, options.axes, eps=0.0, stats=stats, out=_real(out))
    if out.dtype.kind == "c" and options.nan_policy == "omit":
        out[np.isnan(out)] = complex(np.nan, np.nan)


@np.errstate(all="ignore")
def try_in_one_call(values: np.ndarray, options: Options, out: np.ndarray) -> bool:
    """Summarize and apply whole slices of real floats in one kernel, which is up to twice as fast.

    The statistics show afterwards whether that was right. If not, `out` must be written again.
    """
    correction = _correction(prod(values.shape[axis] for axis in options.axes), options.ddof)
    weight = np.asarray(correction**-0.5) if options.ddof else None
    _, stats = standardize(values, options.axes, weight, eps=0.0, out=out, return_stats=True)
    mean, var = stats.mean, stats.var
    if options.nan_policy != "propagate" and not np.isfinite(mean).all():
        return False
    if values.itemsize == 8 and not _is_ordinary(mean * mean + var).all():
        return False
    # Where slices are short this is a third of the time, so it works in place.
    mean *= mean
    mean *= _eps(options.dtype) ** 2 / correction
    is_constant = var <= mean
    # Equal values have come out as 0 / 0, but nearly equal ones must be NaN too.
    return not (is_constant.any() and (is_constant & (var > 0)).any())


def _correction(count: Any, ddof: float) -> np.ndarray:
    """The factor from the biased variance to the one with `ddof`."""
    return np.where(count > ddof, np.divide(count, count - ddof), np.nan)


def _eps(dtype: np.dtype) -> float:
    """As in SciPy, a slice is constant if its deviation is at most this times its mean."""
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else _BFLOAT16_EPS


def _is_ordinary(mean_square: np.ndarray) -> np.ndarray:
    return (mean_square > 1 / _ORDINARY) & (mean_square < _ORDINARY)


def as_numbers(piece: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The piece as a plain array of `dtype`. A time that is missing becomes NaN."""
    plain = np.asarray(piece)
    numbers = plain.astype(dtype, copy=False)
    if plain.dtype.kind in "mM":
        numbers[np.isnat(plain)] = np.nan
    return numbers


def _real(numbers: np.ndarray) -> np.ndarray:
    """A view with one more axis, for the *parts* of each number: two if it is complex, else one."""
    return numbers[..., None].view(numbers.real.dtype)


def _over_parts(squares: np.ndarray) -> np.ndarray:
    return squares if squares.shape[-1] == 1 else squares[..., :1] + squares[..., 1:]


def _counted(piece: np.ndarray, numbers: np.ndarray, nan_policy: str) -> np.ndarray | None:
    """Which values count, or None if all do."""
    counted = None
    if nan_policy == "omit" and piece.dtype.kind not in "biu":
        counted = numbers == numbers
    if is_masked(piece):
        unmasked = ~np.ma.getmaskarray(piece)
        counted = unmasked if counted is None else counted & unmasked
    return None if counted is None or counted.all() else counted[..., None]


def _moments(values: np.ndarray, counted: np.ndarray | None, axes: tuple[int, ...]) -> Summary:
    if values.itemsize > 8:
        return _long_double_moments(values, counted, axes)
    stats = moments(standardize, values, axes, eps=0.0, mask=counted)
    shape = [1 if axis in axes else size for axis, size in enumerate(values.shape)]
    count = stats.count.reshape(shape) if isinstance(stats.count, np.ndarray) else stats.count
    return Summary(count, stats.mean.reshape(shape), stats.var.reshape(shape))


def _long_double_moments(
    values: np.ndarray, counted: np.ndarray | None, axes: tuple[int, ...]
) -> Summary:
    """No vector unit has this type, and whoever uses it needs its digits. So NumPy computes."""
    where = np.broadcast_to(True if counted is None else counted, values.shape)
    count = where.sum(axes, keepdims=True)

    def average(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axes, keepdims=True, where=where) / np.maximum(count, 1)

    mean = average(values)
    mean += average(values - mean)
    return Summary(count, mean, average((values - mean) ** 2))


def _exponent(
    summary: Summary, values: np.ndarray, counted: np.ndarray | None, axes: tuple[int, ...]
) -> np.ndarray | None:
    """That of each slice's largest value, or 0 where `summary` shows that it needs no scaling."""
    is_ordinary = _is_ordinary(_over_parts(summary.mean * summary.mean + summary.var))
    if is_ordinary.all():
        return None
    magnitudes = abs(values) if counted is None else np.where(counted, abs(values), 0)
    largest = magnitudes.max((*axes, -1), keepdims=True, initial=0)
    exponent = np.where(largest == 0, _NO_EXPONENT, np.frexp(largest)[1])
    return np.where(is_ordinary | ~np.isfinite(largest), 0, exponent)


def _scaled(values: np.ndarray, exponent: np.ndarray | None) -> np.ndarray:
    """`values` in units of 2 ** exponent, which is exact."""
    if exponent is None or ((exponent == 0) | (exponent == _NO_EXPONENT)).all():
        return values
    return np.ldexp(values, -exponent)
