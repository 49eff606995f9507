"""Every kernel and schedule, on arrays small enough for the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import anynorm
from anynorm import batch_norm, group_norm, layer_norm, rms_norm, standardize
from anynorm._backends.triton.codegen import tiles
from anynorm._backends.triton.tuning import split, whole
from anynorm._dispatch.call import Call
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    broadcast_case,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    sweep_case,
    values,
)
from tests.support.masks import with_mask
from tests.support.quantized import check_quantized, largest_of

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.only("triton"),
    pytest.mark.usefixtures("launched"),
]

ROWS = ("layer", "batch", "group")


def long_case(sweep, dtype="float32", length=1100, **noise_options):
    """With small tiles, a statistic has several chunks of several tiles, and a partial one last."""
    lane, run = (length, 2) if sweep in ROWS else (3, length // 4)
    return sweep_case(sweep, lane, run, dtype, **noise_options)


def with_every_fusion(given):
    x = given["input"]
    return given | {
        "pre_add": (x[::-1] / 2).copy(order="K"),
        "return_sum": True,
        "dsum": noise(x.shape, seed=4),
        "residual": noise(x.shape, "bfloat16", seed=5),
        "weight_offset": 0.5,
        "activation": "leaky_relu",
        "negative_slope": given["bias"] / 4,
    }


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_split_reduction_is_right(backend, small_tiles, sweep):
    fn, given = long_case(sweep, mean=1e5)
    # A slope gives each chunk another mean, so a wrong merge cannot hide.
    x = given["input"]
    x += np.linspace(0, 9, x.size, dtype=x.dtype).reshape(x.shape)

    assert "split" in backend.run(anynorm.explain, fn, **given)
    check(backend, fn, **given)


@pytest.mark.parametrize("sweep", ["layer", "layer-transposed", "group", "group-last"])
def test_a_split_reduction_takes_every_fusion(backend, small_tiles, sweep):
    fn, given = long_case(sweep, length=300)

    check(backend, fn, **with_every_fusion(given))


@pytest.mark.parametrize("sweep", ["layer", "group-last"])
def test_a_split_reduction_takes_both_gates(backend, small_tiles, sweep):
    fn, given = long_case(sweep, length=300)
    x = given["input"]

    check(backend, fn, **given, gate=x[::-1].copy(order="K"), pre_gate=np.cos(x))


@pytest.mark.parametrize("mask", [None, "full"])
def test_a_split_l2_norm_divides_by_the_root_of_all_its_values(backend, small_tiles, mask):
    given = {"input": noise((2, 700))}

    check(backend, anynorm.normalize, **(with_mask(given, mask) if mask else given))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_split_row_is_scaled_by_its_largest_output(backend, small_tiles, dtype):
    x = noise((3, 2, 1101))[..., :1100]  # With its gaps, a row of two axes is two loops.

    check_quantized(backend, layer_norm, dtype, "row", input=x, normalized_shape=1100)
    y, scales = backend.run(
        layer_norm, x, (2, 1100), out_dtype=backend.dtype(dtype), out_scale="row"
    )

    exact = layer_norm(x.astype(float), (2, 1100), backend="reference")
    assert_close(scales, abs(exact).max((1, 2)) / largest_of(dtype))
    assert (abs(values(y)).max((1, 2)) == largest_of(dtype)).all()


@pytest.mark.parametrize(("dtype", "spread"), [("float64", 1e150), ("bfloat16", 1e30)])
@pytest.mark.parametrize("sweep", ["layer", "group-last"])
def test_a_split_reduction_survives_an_outlier_as_its_pivot(
    backend, small_tiles, sweep, dtype, spread
):
    fn, given = long_case(sweep, dtype, length=600, spread=spread / 1e6)
    given["input"][(0,) * given["input"].ndim] = spread

    check(backend, fn, **given)


def test_a_split_reduction_need_not_center(backend, small_tiles):
    check(backend, rms_norm, **arguments(rms_norm, noise((2, 1100), spread=1e-30), eps=0.0))


@pytest.mark.parametrize("eps", [1e-5, 1e-100])
@pytest.mark.parametrize("sweep", ["group", "group-last"])
def test_a_constant_is_zero_across_chunks(backend, small_tiles, sweep, eps):
    fn, given = long_case(sweep, mean=200.3, spread=0)

    assert not backend.run(fn, given["input"], 2, eps=eps).any()


@pytest.mark.parametrize("sweep", ["layer", "layer-transposed"])
def test_a_program_sums_the_parameter_gradients_of_many_rows(backend, small_tiles, sweep):
    fn, given = sweep_case(sweep, *((30, 41) if sweep == "layer" else (70, 12)))

    check(backend, fn, **with_every_fusion(given))


@pytest.mark.parametrize("shape", [(1, 4, 1), (1, 1, 3), (2, 1, 3)], ids=str)
def test_a_weight_may_vary_along_the_lane_or_the_fold_alone(backend, small_tiles, shape):
    x, weight = noise((2, 40, 4, 3)), noise((shape[0], 1, *shape[1:]), mean=1)

    check(backend, standardize, x, (1, 3), weight, weight)


@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_a_split_reduction_may_run_in_place(backend, small_tiles, layout):
    x = backend.array(layout(noise((2, 4, 13, 15), mean=3)))
    expected = backend(group_norm, x, 2)

    assert_same_bits(backend(group_norm, x, 2, out=x), expected)


def with_running_statistics(given):
    return given | {"running_mean": given["bias"], "running_var": given["weight"] ** 2}


@pytest.mark.parametrize("sweep", ["batch", "batch-last", "group-last", "layer"])
def test_the_kernel_copies_given_statistics_for_backward(
    backend, small_tiles, launched, monkeypatch, sweep
):
    monkeypatch.delattr(Call, "_copy_constants")  # It would launch PyTorch's casts.
    fn, given = sweep_case(sweep, 24, 20, "bfloat16")
    taken = anynorm.moments(fn, **given)
    mean, var = backend.place((np.float16(taken.mean + 1), np.float32(taken.var)))
    given = backend.place(given) | {"stats": anynorm.Stats(taken.count, mean, var)}

    _, stats = backend(fn, **given, return_stats=True)

    assert_same_bits(stats.mean, mean.double())
    assert_same_bits(stats.var, var.double())
    assert launched == ["apply"]


def test_a_training_step_reaches_every_kernel(
    backend, small_tiles, launched, monkeypatch, fresh_calls
):
    _, vectors = sweep_case("batch-last", 2, 2)
    vectors["input"] = noise((5, 2))
    images = sweep_case("batch-last", 2, 300)[1]
    for given, cache in ((vectors, 0), (images, 1e9), (images, 0)):
        monkeypatch.setattr(split, "CACHE_BYTES", cache)
        fresh_calls()
        check(backend, batch_norm, **with_running_statistics(given))

    split_backward = ("backward_sums", "merge_sums", "backward_apply")
    assert launched == [
        *("forward", "update", "backward"),
        *("moments", "merge_apply", *split_backward),
        *("moments", "merge_moments", "apply", *split_backward),
    ]


@pytest.mark.parametrize(
    ("sweep", "lane", "run", "masked"),
    [
        ("layer", 1100, 2, False),
        ("batch", 300, 2, True),
        ("batch-last", 3, 300, False),
        ("group-last", 5, 40, True),  # The second group begins inside one program's columns.
    ],
)
def test_merging_in_apply_gives_the_bits_of_a_merge_of_its_own(
    backend, small_tiles, monkeypatch, fresh_calls, sweep, lane, run, masked
):
    fn, given = sweep_case(sweep, lane, run, mean=3)
    given = with_running_statistics(given) if fn is batch_norm else given
    given = (with_mask(given, "full") if masked else given) | {"dy": None, "return_stats": True}
    expected = check(backend, fn, **given, gradients=False).arrays()
    monkeypatch.setattr(split, "CACHE_BYTES", 0)
    fresh_calls()

    for name, actual in evaluate(backend, fn, **given).arrays().items():
        assert_same_bits(actual, expected[name], name)


@pytest.mark.parametrize("masked", [False, True])
def test_a_merge_moves_the_running_statistics_once(backend, small_tiles, masked):
    _, given = sweep_case("batch-last", 3, 300, mean=3)
    given = with_running_statistics(given) | {"momentum": 0.25}
    given = (with_mask(given, "shared") if masked else given) | {"dy": None}

    actual = evaluate(backend, batch_norm, **given).arrays()

    expected = evaluate(replace(backend, name="reference"), batch_norm, **given).arrays()
    for name in ("running_mean", "running_var"):
        assert_close(actual[name], expected[name])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("sweep", "lane", "run"),
    [("layer", 40, 3), ("layer-transposed", 5, 24), ("group", 300, 2), ("group-last", 3, 70)],
)
def test_saved_statistics_give_the_first_forwards_bits(
    backend, small_tiles, sweep, lane, run, dtype
):
    fn, given = sweep_case(sweep, lane, run, dtype, mean=1000)
    given |= {"activation": "silu", "pre_add": given["input"] / 3}
    first = evaluate(backend, fn, **given, return_stats=True)

    again = evaluate(backend, fn, **given, stats=first.stats)

    assert_same_bits(again.y, first.y)
    assert_same_bits(evaluate(backend, fn, **given).y, first.y)


@pytest.mark.parametrize("size", [1e-30, -3e-12, 1, -7e18, 1e30])
def test_a_float64_mean_and_variance_of_any_size_are_applied_in_float32(backend, size):
    # Just below and above a power of two, and at a tie between two float32s.
    power = np.sign(size) * 2.0 ** round(np.log2(abs(size)))
    mean = power * np.array([1 - 2.0**-40, 1 + 2.0**-40, 1 + 2.0**-24, 1.2345678901])
    x = np.float32(mean[:, None] * (1 + 2.0**-23 * np.arange(-2, 3)))
    stats = anynorm.Stats(5, mean, (mean * 1e-7) ** 2)

    y = backend.run(layer_norm, x, 5, stats=stats, eps=1e-16)

    rstd = stats.rstd(1e-16)[:, None]
    np.testing.assert_allclose(values(y), (x - mean[:, None]) * rstd, rtol=2e-6, atol=1e-44)


@pytest.mark.parametrize(
    ("sweep", "lane", "run"),
    [("layer", 200, 5), ("group", 32, 5), ("group", 96, 3), ("layer-transposed", 8, 40)],
)
@pytest.mark.slow
def test_a_statistic_may_be_held_as_several_tiles(backend, sweep, lane, run):
    fn, given = sweep_case(sweep, lane, run, mean=1e4)

    check(backend, fn, **with_mask(with_every_fusion(given), "shared" if run == 3 else "full"))


@pytest.mark.parametrize(("sweep", "lane", "run"), [("layer", 200, 9), ("group", 64, 3)])
def test_a_long_row_is_read_again_in_backward(
    backend, small_tiles, monkeypatch, launched, sweep, lane, run
):
    monkeypatch.setattr(whole, "HELD_IN_PROGRAM", 0)
    monkeypatch.setattr(whole, "MOST_WITHOUT_ALIGNMENT", 0)
    fn, given = sweep_case(sweep, lane, run, mean=3)

    check(backend, fn, **given, return_sum=True, dsum=given["input"] / 2)

    assert launched == ["forward", "backward", "merge_sums"]


@pytest.mark.parametrize(
    ("sweep", "lane", "run"),
    [("layer", 30, 9), ("layer", 600, 3), ("group", 20, 3), ("group-last", 3, 200)],
)
def test_a_broadcast_gradient_is_summed_in_the_kernel(
    backend, small_tiles, launched, sweep, lane, run
):
    fn, given = broadcast_case(sweep, lane, run)

    check(backend, fn, **given)

    # Summing it afterwards would take the moments of a full-sized gradient.
    assert sum(name in ("forward", "moments") for name in launched) == 1


@pytest.mark.parametrize("sweep", ["layer", "group", "group-last", "channels-first"])
@pytest.mark.slow
def test_a_sample_keeps_its_bits_in_a_batch_that_is_split(backend, small_tiles, sweep):
    fn, given = long_case(sweep, length=300)
    x, dy = given["input"], given["input"] ** 2

    both = evaluate(backend, fn, **given, dy=dy).arrays()
    alone = evaluate(backend, fn, **given | {"input": x[1:]}, dy=dy[1:]).arrays()

    for name in ("y", "dinput", "mean", "var"):
        assert_same_bits(alone[name], both[name][1:], name)


@pytest.mark.parametrize("sweep", ["layer", "group-last"])
def test_every_index_may_have_64_bits(backend, small_tiles, monkeypatch, sweep):
    monkeypatch.setattr(tiles, "NARROW_REACH", 0)
    fn, given = long_case(sweep, length=300)

    check(backend, fn, **given)


def test_offsets_past_two_to_the_32_do_not_wrap(backend, tmp_path):
    rows, stride = backend.array(noise((3, 40), "float16")), 2**31 + 8
    if backend.device_type == "cpu":
        # A file without data takes no memory, however little the machine has.
        memory = torch.from_file(str(tmp_path / "holes"), True, 2 * stride + 40, dtype=rows.dtype)
    else:
        memory = rows.new_empty(2 * stride + 40)
    x = memory.as_strided(rows.shape, (stride, 1)).copy_(rows)

    backend(layer_norm, x, 40, out=x)

    assert_close(x, layer_norm(rows, 40, backend="reference"))


def test_float64_is_rounded_to_a_half_type_once(backend):
    # Each is just past a tie of bfloat16, by less than float32 can tell.
    ties = np.array([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, -1 - 2**-8 - 2**-40])

    y = backend.run(layer_norm, np.zeros(3), 3, None, ties, out_dtype=torch.bfloat16)

    assert y.tolist() == [1 + 2**-7, 1 + 2**-7, -1 - 2**-7]
