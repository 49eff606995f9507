"""Making arrays, and reading any kind of them."""

import sys

import ml_dtypes
import numpy as np
import torch

DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in ("float64", "float32", "bfloat16", "float16")
}
QUANTIZED = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "int8")
}


def noise(shape, dtype="float32", *, seed=0, mean=0.0, spread=1.0):
    """Normal values, contiguous. Equal arguments give equal values."""
    z = np.random.default_rng(seed).standard_normal(shape)
    return np.asarray(mean + spread * z).astype(DTYPES[dtype])


def is_array(value):
    return isinstance(
        value, (np.ndarray, torch.Tensor, getattr(sys.modules.get("jax"), "Array", ()))
    )


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


def strides(array):
    """In elements, with 0 for an axis of size 1, whose stride means nothing."""
    found = to_numpy(array)
    pairs = zip(found.shape, found.strides, strict=True)
    return tuple(stride // found.itemsize if size > 1 else 0 for size, stride in pairs)


def to_numpy(array):
    """The same dtype, values and (where dense) strides."""
    if isinstance(array, torch.Tensor):
        integers, name = getattr(torch, f"int{8 * array.itemsize}"), dtype_name(array)
        return (
            array.detach()
            .view(integers)
            .numpy(force=True)
            .view((DTYPES | QUANTIZED).get(name, name))
        )
    return np.asarray(array)


def values(array):
    """A float64 NumPy copy."""
    return to_numpy(array).astype(np.float64)


def assert_same_bits(actual, expected, what=""):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    bits = f"u{actual.itemsize}"
    if not np.array_equal(actual.view(bits), expected.view(bits)):
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=what)
