"""Comparing results with the tolerances that anynorm's accuracy promise gives."""

from typing import Any

import numpy as np

from ._arrays import framework_of as _framework_of
from ._plan.dtypes import FLOATS as _FLOATS

__all__ = ["assert_close"]


def assert_close(actual: Any, expected: Any, *, scale: Any = None, gradient: bool = False) -> None:
    """Check that `actual` is as close to `expected` as anynorm promises for its dtype.

    An output may be off by 2e-6 times the largest of `|expected|`, `scale` and 1. A gradient may be
    off by 1e-5 times the larger of `scale` and the largest value of `|expected|`. If both arrays
    are float64, those factors are 1e-13 and 1e-12.

    Each array that has a half type adds one rounding to the tolerance. NaNs and infinities must be
    in the same places.

    Args:
        actual: A NumPy array or PyTorch tensor of a float dtype.
        expected: Likewise, and of the same shape; ideally computed in float64.
        scale: A number, or an array that broadcasts. For an output, pass the largest of the weight,
            bias, residual and `x_hat * weight` if that exceeds 1; for float64, multiply it by
            `|mean| / std` where that exceeds 1. For a gradient, pass the size of any terms that
            cancel.
        gradient: Whether to use the tolerance for gradients.

    Raises:
        AssertionError: If the shapes or values differ. It names the first and the worst value.

    Example:
        >>> import anynorm, numpy as np
        >>> x = np.array([[1.0, 2.0, 6.0]])
        >>> exact = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
        >>> anynorm.testing.assert_close(anynorm.layer_norm(x.astype(np.float32), 3), exact)
        >>> anynorm.testing.assert_close(exact + 1e-3, exact)
        Traceback (most recent call last):
        AssertionError: 3 of 3 float64 values are off
          first at (0, 0): ...
    """
    import ml_dtypes  # Its import can take most of a second, so the package's leaves it out.

    (got, got_dtype), (want, want_dtype) = _read(actual, "actual"), _read(expected, "expected")
    if got.shape != want.shape:
        raise AssertionError(f"the shape is {got.shape}, but {want.shape} was expected")
    size = np.abs(np.where(np.isfinite(want), want, 0))
    exact = got_dtype == want_dtype == "float64"
    if gradient:
        allowed = (1e-12 if exact else 1e-5) * np.maximum(size.max(initial=0), _scale(scale, 0))
    else:
        allowed = (1e-13 if exact else 2e-6) * np.maximum(size, np.maximum(_scale(scale, 1), 1))
    for dtype in (got_dtype, want_dtype):
        if dtype in ("bfloat16", "float16"):
            info = ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))
            allowed = allowed + np.maximum(size, float(info.tiny)) * float(info.eps) / 2
    with np.errstate(all="ignore"):
        rounded = want.astype(getattr(ml_dtypes, got_dtype, got_dtype)).astype(np.float64)
        same = (got == rounded) | (np.isnan(got) & np.isnan(want))
        excess = np.where(same, 0, np.nan_to_num(np.abs(got - want) / allowed, nan=np.inf))
    wrong = excess > 1
    if not wrong.any():
        return

    def place(flat: np.intp) -> str:
        at = tuple(int(i) for i in np.unravel_index(flat, got.shape))
        limit = np.broadcast_to(allowed, got.shape)[at]
        return f"at {at}: {got[at]:.17g} for {want[at]:.17g}, allowed to differ by {limit:.3g}"

    raise AssertionError(
        f"{wrong.sum()} of {wrong.size} {got_dtype} values are off\n"
        f"  first {place(wrong.argmax())}\n  worst {place(excess.argmax())}"
    )


def _read(array: Any, name: str) -> tuple[np.ndarray, str]:
    """The array's values in NumPy, and the name of its own dtype."""
    array = np.asarray(array) if isinstance(array, np.generic) else array
    framework = _framework_of(array, f"assert_close: {name}")
    dtype = framework.dtype_name(array.dtype)
    if dtype is None or dtype not in _FLOATS:
        raise TypeError(f"assert_close: {name} has dtype {array.dtype}, but must have a float one")
    return framework.to_numpy(array), dtype


def _scale(scale: Any, default: float) -> Any:
    if scale is None:
        return default
    return np.abs(scale if np.isscalar(scale) else _read(scale, "scale")[0])
