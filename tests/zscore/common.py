import warnings

import numpy as np
import scipy.stats


def scipys(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return scipy.stats.zscore(*args, **kwargs)


def values(shape, dtype="float32", mean=3.0, missing=0.0):
    generator = np.random.default_rng(0)
    x = generator.standard_normal(shape) + mean
    if np.dtype(dtype).kind == "c":
        x = x + 2j * generator.standard_normal(shape)
    x[generator.random(shape) < missing] = np.nan
    return x.astype(dtype)


def assert_near(actual, exact):
    """Within a few roundings of the result's dtype, and NaN in the same places."""
    assert actual.shape == exact.shape
    tolerance = max(2 * float(np.finfo(actual.dtype).eps), 1e-13)
    np.testing.assert_allclose(actual.astype(exact.dtype), exact, rtol=tolerance, atol=tolerance)


def assert_scipys(actual, a, *args, **kwargs):
    """`actual` has the type and dtype of SciPy's result, and the values of SciPy's in float64."""
    theirs, wide = scipys(a, *args, **kwargs), np.asarray(a)
    assert (type(actual), actual.dtype) == (type(theirs), theirs.dtype)
    assert_near(actual, scipys(wide.astype(np.result_type(wide, np.float64)), *args, **kwargs))
