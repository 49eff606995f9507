"""The public function: its arguments, as scientists pass them."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from .._api import outside_graphs
from .._plan.request import finite
from .blocks import zscore_in_blocks
from .summary import Options, is_masked, result_dtype

NanPolicy = Literal["propagate", "omit", "raise"]


@outside_graphs
def zscore(
    a: Any,
    axis: int | Sequence[int] | None = 0,
    ddof: float = 0,
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """Subtract the mean and divide by the standard deviation, as `scipy.stats.zscore` does.

    There is no eps: a slice that is constant, or has an infinity, gives NaN.

    Args:
        a: Real or complex numbers, in anything that NumPy can make an array of, or a Dask array.
            In a masked array, the masked values do not count.
        axis: The axis or axes that are reduced. None is all of them.
        ddof: The variance is the sum of squares over `count - ddof`.
        nan_policy: With "propagate", a NaN makes its whole slice NaN. With "omit" it does not
            count, and stays NaN. With "raise", a NaN or an infinity is a `ValueError`.

    Returns:
        A NumPy array of the shape of `a`; for a masked array a masked one, and for a Dask array a
        lazy one. Floats keep their dtype. Integers, booleans and masked arrays give float64.

    Example:
        >>> import anynorm
        >>> anynorm.zscore([1, float("nan"), 3], nan_policy="omit").tolist()
        [-1.0, nan, 1.0]
    """
    if nan_policy not in get_args(NanPolicy):
        raise ValueError(
            f"zscore: nan_policy={nan_policy!r} must be 'propagate', 'omit' or 'raise'"
        )
    ddof = finite("zscore: ddof", ddof)
    if _is_instance(a, "dask.array", "Array"):
        from .lazy import zscore_of_chunks

        dtype = result_dtype(a._meta)
        return zscore_of_chunks(a, Options(_axes(axis, a.ndim), ddof, nan_policy, dtype))
    array = _as_array(a)
    options = Options(_axes(axis, array.ndim), ddof, nan_policy, result_dtype(array))
    return zscore_in_blocks(array, options)


zscore.__module__ = "anynorm"  # Pickles name the public place.


def _is_instance(value: Any, module: str, name: str) -> bool:
    """This never imports the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_array(a: Any) -> np.ndarray:
    """A plain or a masked array, on the memory of `a` if it has any."""
    if isinstance(a, list | tuple) and any(map(_is_masked_array, a)):
        a = np.ma.stack(a)  # `asarray` would drop the masks.
    array = np.asanyarray(a)
    if not is_masked(array):
        array = np.asarray(array)
    if array.dtype != object:
        return array
    if isinstance(array, np.ma.MaskedArray):  # Assigning to an element would unmask it.
        return np.ma.MaskedArray(_as_floats(np.where(array.mask, np.nan, array.data)), array.mask)
    return _as_floats(array)


def _as_floats(array: np.ndarray) -> np.ndarray:
    # A table with columns of several kinds arrives as objects, with pandas' NA for what is missing.
    if "pandas" in sys.modules:
        array = array.copy()
        array[sys.modules["pandas"].isna(array)] = np.nan
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"zscore: a must hold numbers only: {error}") from None


def _is_masked_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_masked(value)


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    try:
        given = [operator.index(each) for each in (axis if np.ndim(axis) else [axis])]
    except TypeError:
        raise TypeError(f"zscore: axis={axis!r} must be an integer, several, or None") from None
    for each in given:
        if not -rank <= each < rank:
            raise np.exceptions.AxisError(each, rank, "zscore")
    axes = {each % rank for each in given}
    if len(axes) < len(given):
        raise ValueError(f"zscore: axis={axis!r} must not name an axis twice")
    return tuple(sorted(axes))
