"""Every kernel and schedule, on arrays small enough for the interpreter."""

import numpy as np
import pytest
import torch

import anynorm
from anynorm import batch_norm, group_norm, layer_norm, rms_norm, standardize
from anynorm._backends.triton import tiles
from anynorm.testing import assert_close
from support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    sweep_case,
)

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


def test_a_training_step_reaches_every_kernel(backend, small_tiles, launched):
    if launched is None:
        pytest.skip("only the interpreter is watched")
    for sweep, lane, run in (("batch", 5, 3), ("batch-last", 3, 300)):
        _, given = sweep_case(sweep, lane, run)
        running = {"running_mean": given["bias"], "running_var": given["weight"] ** 2}
        check(backend, batch_norm, **given | running)

    assert launched == [
        *("forward", "update", "backward"),
        *("moments", "merge_moments", "apply", "update"),
        *("backward_sums", "merge_sums", "backward_apply", "merge_sums"),
    ]


@pytest.mark.parametrize("sweep", ["layer", "group", "group-last", "channels-first"])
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
    if backend.device == "cpu":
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
