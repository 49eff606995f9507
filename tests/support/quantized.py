"""Holding an 8-bit output to the float64 oracle."""

import ml_dtypes
import numpy as np

from .arrays import QUANTIZED, dtype_name, values
from .oracle import Truth

_ACCURACY = 2e-6  # Of an output, relative to its scale.


def largest_of(dtype):
    return 127.0 if dtype == "int8" else float(ml_dtypes.finfo(QUANTIZED[dtype]).max)


def assert_rounded(actual, exact, slack):
    """Each value must be the rounding of some number within `slack` of the exact one."""
    dtype = dtype_name(actual)
    least = -128 if dtype == "int8" else -largest_of(dtype)

    def rounded(numbers):
        numbers = np.clip(numbers, least, largest_of(dtype))
        return values((np.rint(numbers) if dtype == "int8" else numbers).astype(QUANTIZED[dtype]))

    found = values(actual)
    assert found.shape == exact.shape
    assert ((rounded(exact - slack) <= found) & (found <= rounded(exact + slack))).all()


def check_quantized(backend, fn, dtype, scale, **given):
    """Run a case in NumPy arrays with an 8-bit output, compare that, and return the results."""
    truth = Truth(fn.__name__, **given).y
    results = backend.run(fn, **given, out_dtype=backend.dtype(dtype), out_scale=scale)
    y = results[0] if isinstance(results, tuple) else results
    if isinstance(scale, str):
        assert dtype_name(results[-1]) == "float32"
        scale = values(results[-1])[..., None]
        largest = np.abs(truth.value).max(-1, keepdims=True, initial=0)
        slack = _ACCURACY * truth.scale.max(-1, keepdims=True, initial=1)
        is_right = np.abs(scale * largest_of(dtype) - largest) <= slack
        assert np.where(largest == 0, scale == 1, is_right).all()
    assert dtype_name(y) == dtype
    assert_rounded(y, truth.value / scale, _ACCURACY * truth.scale / scale)
    return results
