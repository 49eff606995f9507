"""The four float types work in any mix, and each result has the type of what it belongs to."""

import numpy as np
import pytest

from anynorm import batch_norm, group_norm, layer_norm, rms_norm
from tests.support import (
    DTYPES,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    noise,
    to_numpy,
    values,
)

SHAPE = (2, 6, 5, 37)


@pytest.mark.parametrize(
    ("fn", "layout"),
    [
        (layer_norm, contiguous),
        (rms_norm, contiguous),
        (batch_norm, contiguous),
        (group_norm, channels_last),
        (layer_norm, channels_last),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_every_dtype_keeps_its_promise(backend, dtype, fn, layout):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE, dtype, mean=3))), dy=contiguous)


ROWS, COLUMNS = (layer_norm, contiguous), (group_norm, channels_last)
INTERPRETED = pytest.mark.interpreter


@pytest.mark.parametrize(
    ("fn", "layout", "x", "weight", "bias", "y"),
    [
        pytest.param(*ROWS, "bfloat16", "float32", "float32", None, marks=INTERPRETED),
        (*COLUMNS, "bfloat16", "float32", "float32", None),
        pytest.param(*ROWS, "float16", "bfloat16", "float32", "float32", marks=INTERPRETED),
        (*COLUMNS, "float32", "float16", "bfloat16", "bfloat16"),
        (*ROWS, "float32", "float64", "float32", None),
        (*COLUMNS, "bfloat16", "float16", "float16", "float64"),
        pytest.param(*ROWS, "float64", "float32", "bfloat16", "float16", marks=INTERPRETED),
    ],
)
def test_dtypes_mix_among_input_parameters_and_output(backend, fn, layout, x, weight, bias, y):
    given = arguments(fn, layout(noise(SHAPE, x)), weight, out_dtype=y)

    check(backend, fn, **given | {"bias": given["bias"].astype(DTYPES[bias])})


def test_a_wider_residual_does_not_widen_the_output(backend):
    given = arguments(layer_norm, noise((3, 37), "bfloat16"), residual=noise((3, 37), seed=3))

    check(backend, layer_norm, **given)


def through(backend, x, out_dtype):
    """The identity, so that only loading and storing are left."""
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    x, out_dtype = x.reshape(1, 1, -1), backend.dtype(out_dtype)
    return to_numpy(backend.run(batch_norm, x, zero, one, eps=0.0, out_dtype=out_dtype)).ravel()


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_half_value_is_read_exactly(backend, dtype):
    x = every_value(dtype)

    np.testing.assert_array_equal(values(through(backend, x, "float32")), values(x))


@pytest.mark.filterwarnings("ignore:(invalid value|overflow):RuntimeWarning")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_results_round_to_the_nearest_even_and_keep_nan(backend, dtype):
    exact = np.unique(values(every_value(dtype)))
    ties = ((exact[1:] + exact[:-1]) / 2).astype(np.float32)
    nans = np.array([0x7F80_0001, 0x7FFF_FFFF, 0xFFFF_FFFF], np.uint32).view(np.float32)
    large = np.float32([65519, 65520, 1e5, np.finfo(np.float32).max])
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), nans, large])

    y = through(backend, x, dtype)

    np.testing.assert_array_equal(values(y), values(x.astype(DTYPES[dtype])))


def test_rms_norm_rounds_once_after_the_weight(backend):
    given = arguments(rms_norm, noise((8, 64), "bfloat16"))

    y = backend.run(rms_norm, **given)
    wide = backend.run(rms_norm, **given, out_dtype=backend.dtype("float32"))

    assert_same_bits(y, to_numpy(wide).astype(DTYPES["bfloat16"]))
