"""Outputs in float8 and int8, with a given scale or one for each row."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from anynorm import backward, batch_norm, explain, group_norm, layer_norm, moments, rms_norm
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    noise,
    on_kernels,
    sweep_case,
    transposed,
    values,
)
from tests.support.arrays import QUANTIZED
from tests.support.masks import random_mask
from tests.support.quantized import assert_rounded, check_quantized, largest_of

each_dtype = pytest.mark.parametrize("dtype", QUANTIZED)
TOKENS = (2, 5, 37)


def stored(backend, z, dtype):
    """The 8-bit output for exactly the values `z`: with a weight of zero, y is the bias."""
    x = noise((1, z.size), z.dtype.name)
    options = {"out_dtype": backend.dtype(dtype), "out_scale": 1.0}
    return values(backend.run(layer_norm, x, z.size, np.zeros_like(z), z, **options))[0]


@pytest.mark.interpreter
@each_dtype
@pytest.mark.parametrize("compute", ["float32", "float64"])
def test_every_tie_rounds_to_even_and_its_neighbours_to_the_nearest(backend, dtype, compute):
    codes = np.arange(256, dtype=np.uint8).view(QUANTIZED[dtype])
    held = np.sort(values(codes)[np.isfinite(values(codes))])
    held = held[np.diff(held, prepend=-np.inf) > 0]  # Without the second zero.
    low, high = held[:-1], held[1:]
    ties = ((low + high) / 2).astype(compute)
    low_is_even = low.astype(QUANTIZED[dtype]).view(np.uint8) % 2 == 0
    cases = [
        (held.astype(compute), held),
        (ties, np.where(low_is_even, low, high)),
        (np.nextafter(ties, -np.inf), low),
        (np.nextafter(ties, np.inf), high),
    ]
    z, expected = map(np.concatenate, zip(*cases, strict=True))

    np.testing.assert_array_equal(stored(backend, z, dtype), expected)


@pytest.mark.interpreter
@each_dtype
def test_large_values_saturate_and_nan_stays_nan_or_becomes_zero(backend, dtype):
    z = np.array([1e5, 3e38, np.inf, -1e5, -3e38, -np.inf, np.nan, -np.nan, 1e-40, -1e-9], "f4")
    most = largest_of(dtype)
    least, nan = (-128, 0) if dtype == "int8" else (-most, np.nan)

    expected = [most, most, most, least, least, least, nan, nan, 0, 0]
    np.testing.assert_array_equal(stored(backend, z, dtype), expected)


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8"])
def test_an_add_and_rms_norm_give_each_row_its_scale(backend, dtype):
    x, skip = (noise(TOKENS, "bfloat16", seed=seed) for seed in (0, 5))
    given = arguments(rms_norm, x, pre_add=skip, return_sum=True, return_stats=True)

    _, total, stats, scales = check_quantized(backend, rms_norm, dtype, "row", **given)

    assert_same_bits(total, x + skip)
    assert stats.var.shape == scales.shape == TOKENS[:2]


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("shape", [(7, 1), (300, 50), (2, 40_001), (0, 5), (3, 0)], ids=str)
def test_rows_of_any_length_are_scaled(backend, set_threads, shape):
    set_threads(4)  # Two long rows would be split among them.
    given = arguments(layer_norm, noise(shape), gate=noise(shape, seed=5))

    check_quantized(backend, layer_norm, "int8", "row", **given)


def test_rows_are_scaled_in_any_layout_under_a_mask_and_with_given_statistics(backend):
    x = transposed(noise(TOKENS))
    out = transposed(np.zeros(TOKENS, np.int8))
    stats = moments(layer_norm, 2 * x, 37)

    for options in [{}, {"out": out}, {"mask": random_mask(x, "full")}, {"stats": stats}]:
        check_quantized(backend, layer_norm, "int8", "row", **arguments(layer_norm, x), **options)


@pytest.mark.interpreter
def test_a_row_of_zeros_has_scale_one_and_a_nan_makes_its_rows_scale_nan(backend):
    x, residual = noise((4, 9)), np.zeros((4, 9), np.float32)
    x[:2], residual[1], residual[2, 3] = 0, 1e-44, np.nan
    options = {"out_dtype": backend.dtype("int8"), "out_scale": "row"}

    y, scales = map(values, backend.run(rms_norm, x, 9, residual=residual, **options))

    np.testing.assert_array_equal(scales[:3], [1, 2.0**-126, np.nan])
    assert not y[:3].any() and abs(y[3]).max() == 127


@on_kernels
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_given_scale_works_in_every_sweep(backend, sweep):
    for lane, run in [(3, 7), (50, 5), (130, 300)]:
        fn, given = sweep_case(sweep, lane, run, "bfloat16")

        check_quantized(backend, fn, "float8_e4m3fn", 0.01, **given)


@pytest.mark.only("cpu")
@pytest.mark.only("numpy")
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_tail_length_is_stored(backend, sweep):
    for lane, run in [*((n, 3) for n in range(2, 67)), *((19, n) for n in range(2, 35))]:
        fn, given = sweep_case(sweep, lane, run, "bfloat16")

        check_quantized(backend, fn, "float8_e4m3fn", "row" if sweep == "layer" else 0.01, **given)


@pytest.mark.interpreter
def test_a_scale_that_is_an_array_is_read_on_every_call(backend):
    x = noise((2, 6, 5, 7))
    running = {"running_mean": noise(6), "running_var": abs(noise(6)), "activation": "relu"}
    for scale in (np.array(0.02, np.float32), np.array(0.5, np.float32), np.full((1, 1), 0.1)):
        check_quantized(backend, batch_norm, "int8", scale, input=x, **running)


@pytest.mark.only("cpu", "numpy")
def test_a_call_that_streams_gives_the_same_bits(backend, request):
    x = noise((600, 333), "bfloat16")
    options = {"out_dtype": backend.dtype("float8_e5m2"), "out_scale": "row"}
    expected = backend.run(rms_norm, x, 333, **options)
    request.getfixturevalue("small_machine")

    for found, wanted in zip(backend.run(rms_norm, x, 333, **options), expected, strict=True):
        assert_same_bits(found, wanted)


def test_the_oracle_notices_a_wrong_step():
    exact = np.array([1.0, 17.5, 300.0])

    assert_rounded(np.array([1, 18, 127], np.int8), exact, 1e-6)
    assert_rounded(np.array([1, 17, 127], np.int8), exact, 1e-6)
    with pytest.raises(AssertionError):
        assert_rounded(np.array([2, 18, 127], np.int8), exact, 1e-6)


def test_a_call_that_would_record_a_gradient_is_refused():
    x, options = torch.randn(2, 8), {"out_dtype": torch.int8, "out_scale": 0.1}
    weight = torch.ones(8, requires_grad=True)

    with torch.no_grad():
        y = rms_norm(x, 8, weight, **options)
    assert_close(y * 0.1, rms_norm(x, 8), scale=0.051 / 2e-6)
    with pytest.raises(ValueError, match="out_dtype=int8 has no gradient"):
        rms_norm(x, 8, weight, **options)
    with pytest.raises(ValueError, match="out_dtype=int8 has no gradient"):
        backward(rms_norm, x, x, 8, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_dtype": np.int8}, "out_dtype=int8 needs an out_scale"),
        ({"out_scale": 1.0}, "out_scale needs one of float8_e4m3fn, .*, int8"),
        ({"out_dtype": np.int8, "out_scale": 0}, "out_scale=0.0 must be positive"),
        ({"out_dtype": np.int8, "out_scale": np.nan}, "out_scale=nan must be finite"),
        ({"out_dtype": np.int8, "out_scale": "rows"}, "out_scale='rows' must be a number"),
        ({"out_dtype": np.int8, "out_scale": np.ones(2)}, "must have one value"),
        ({"out_dtype": np.int8, "out_scale": "row"}, "is for layer_norm and rms_norm only"),
        ({"out_dtype": np.uint8, "out_scale": 1.0}, "must be float64, float32"),
        ({"residual": np.zeros(7, ml_dtypes.float8_e5m2)}, "residual has dtype float8_e5m2"),
    ],
)
def test_a_bad_scale_or_dtype_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group_norm(noise((2, 6, 7)), 2, **options)


BAD_SCALES = [0.0, np.nan, -0.1, np.inf, 1e-42]


@pytest.mark.interpreter
def test_a_bad_scale_in_an_array_is_refused_before_anything_is_written(backend):
    if backend.device_type != "cpu":
        pytest.skip("the host would have to wait for the value")
    x, mean, var = backend.place((noise((4, 3)), np.zeros(3), np.ones(3)))
    scale, options = backend.array(np.float32([0.1])), {"out_dtype": backend.dtype("int8")}
    out = backend(batch_norm, x, mean, var, training=True, out_scale=scale, **options)
    before = values(out).copy(), values(mean).copy()

    for scale[0] in BAD_SCALES:
        with pytest.raises(ValueError, match=r"batch_norm: out_scale has the value .* positive"):
            backend(batch_norm, x, mean, var, training=True, out=out, out_scale=scale, **options)

    np.testing.assert_equal((values(out), values(mean)), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("route", ["mode", "vmap", "graph"])
def test_a_bad_scale_in_a_tensor_is_refused_on_every_route(route, dtype):
    x, scale = torch.from_numpy(noise((2, 4, 8))), torch.tensor(0.125, dtype=dtype)

    def quantize(x):
        return rms_norm(x, 8, out_dtype=torch.int8, out_scale=scale)

    def under_a_mode(x):
        with FlopCounterMode(display=False):
            return quantize(x)

    compiled = torch.compile(quantize, backend="aot_eager", fullgraph=True)
    run = {"mode": under_a_mode, "vmap": torch.vmap(quantize), "graph": compiled}[route]
    assert (run(x) - quantize(x)).abs().max() <= 1
    for value in BAD_SCALES:
        scale.fill_(value)
        with pytest.raises(ValueError, match="out_scale has the value"):
            run(x)


def test_explain_shows_the_row_scales():
    text = explain(rms_norm, noise(TOKENS), 37, out_dtype=np.int8, out_scale="row")

    assert "row_scale float32" in text and "output int8" in text
