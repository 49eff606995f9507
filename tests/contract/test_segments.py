"""Each segment of a packed input is normalized as a sample of its own."""

import numpy as np
import pytest

import anynorm
from anynorm import batch_norm, group_norm, instance_norm, layer_norm, standardize
from anynorm.testing import assert_close
from tests.support import (
    assert_same_bits,
    check,
    cropped,
    evaluate,
    every_other,
    flipped,
    fortran,
    noise,
    on_kernels,
    oracle,
    values,
)
from tests.support.masks import poisoned
from tests.support.segments import LENGTHS, PACKED, offsets, packed_case

pytestmark = pytest.mark.interpreter(slow=True)
slow = pytest.mark.slow
COMMON = ["instance", "group", "layer"]


def quick(*kinds):
    return [kind if kind in kinds else pytest.param(kind, marks=slow) for kind in PACKED]


@pytest.mark.interpreter
@pytest.mark.parametrize("own", [False, True], ids=["shared", "own"])
@pytest.mark.parametrize("kind", quick(*COMMON))
def test_segments_of_any_length_are_samples(backend, kind, own):
    fn, given = packed_case(kind, own=own)
    check(backend, fn, **given)


@pytest.mark.parametrize("lengths", [(1,), (7,), (0, 1, 0), (1, 1), (0, 0), ()], ids=str)
@pytest.mark.parametrize("kind", quick("group"))
def test_a_batch_may_have_one_row_or_none(backend, kind, lengths):
    fn, given = packed_case(kind, lengths, own=True)
    check(backend, fn, **given)


@slow
@pytest.mark.parametrize("kind", PACKED)
def test_there_may_be_a_single_channel(backend, kind):
    fn, given = packed_case(kind, channels=1, own=True)
    check(backend, fn, **given)


@pytest.mark.parametrize("kind", quick("instance"))
def test_one_parameter_may_be_shared_and_the_other_not(backend, kind):
    fn, given = packed_case(kind, own=True)
    check(backend, fn, **given | {"weight": given["weight"][0]})


def test_layer_norm_takes_parameters_with_every_axis(backend):
    x, weight = noise((sum(LENGTHS), 3, 12)), noise((len(LENGTHS), 1, 12), seed=1)
    check(backend, layer_norm, x, 12, weight, segments=offsets(), gradients=False)


@on_kernels
@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (0, 1e25), (3, 0)])
@pytest.mark.parametrize("kind", quick("instance", "group"))
def test_hard_values_cost_no_accuracy(backend, kind, mean, spread):
    fn, given = packed_case(kind, (3, 700, 0, 25), mean=mean, spread=spread)
    check(backend, fn, **given)


@on_kernels
@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(d, marks=slow) for d in ("float16", "float64"))]
)
@pytest.mark.parametrize("kind", quick("instance"))
def test_every_dtype(backend, kind, dtype):
    fn, given = packed_case(kind, dtype=dtype)
    check(backend, fn, **given)


@pytest.mark.parametrize("layout", [fortran, every_other, cropped, flipped])
@pytest.mark.parametrize("kind", quick("instance"))
def test_any_layout_of_any_operand(backend, kind, layout):
    fn, given = packed_case(kind, own=True)
    arrays = {name: layout(given[name]) for name in ("input", "weight")}
    if layout is every_other:
        arrays["segments"] = given["segments"].repeat(2)[::2]
    check(backend, fn, **given | arrays)


@pytest.mark.parametrize(
    "dtype", ["int32", *(pytest.param(d, marks=slow) for d in ("int8", "uint8", "uint64", ">i4"))]
)
def test_offsets_may_be_any_integers(backend, dtype):
    if backend.is_torch and dtype == ">i4":
        dtype = "int16"  # No tensor is byte-swapped.
    fn, given = packed_case("instance")
    expected = backend.run(fn, **given)
    segments = offsets(dtype=dtype)
    if backend.is_torch:
        segments = backend.array(offsets()).to(backend.dtype(dtype))

    y = backend(fn, **backend.place(given) | {"segments": segments})

    assert_same_bits(y, expected)


def fusions(x):
    like = {seed: noise(x.shape, seed=seed) for seed in (3, 4)}
    by_row = (len(x),) + (1,) * (x.ndim - 1)
    return {
        "adds": {"pre_add": like[3], "residual": like[4], "activation": "relu", "return_sum": True},
        "gates": {"gate": like[3], "pre_gate": like[4], "weight_offset": 1.0},
        "broadcasts": {"pre_add": like[3][0], "residual": noise(by_row), "activation": "silu"},
        "plain residual": {"residual": like[3][0]},
        "prelu": {"activation": "leaky_relu", "negative_slope": noise((12,), seed=5)},
    }


@pytest.mark.parametrize(
    "fusion",
    [
        "adds",
        *(pytest.param(f, marks=slow) for f in ("gates", "broadcasts", "plain residual", "prelu")),
    ],
)
@pytest.mark.parametrize("kind", quick("instance"))
def test_every_fusion(backend, kind, fusion):
    # The bounds are for a gated input as it is computed, which alone decides a single row's result.
    fn, given = packed_case(kind, (9, 0, 40, 17) if fusion == "gates" else LENGTHS, own=True)
    fused = fusions(given["input"])[fusion]
    dsum = noise(given["input"].shape, seed=7) if "return_sum" in fused else None
    check(backend, fn, **given | fused, dsum=dsum)


@pytest.mark.parametrize("kind", quick("instance"))
def test_a_mask_hides_values_of_a_segment(backend, kind):
    fn, given = packed_case(kind)
    mask = noise(given["input"].shape, seed=5) > -0.5
    check(backend, fn, **given | {"input": poisoned(given["input"], mask), "mask": mask})


@pytest.mark.parametrize("scale", ["row", pytest.param(0.05, marks=slow)])
def test_an_8_bit_output_is_that_of_each_segment_alone(backend, scale):
    fn, given = packed_case("layer", own=True)
    options = {"out_dtype": backend.dtype("int8"), "out_scale": scale}
    by_row = {name: given[name].repeat(LENGTHS, 0) for name in ("weight", "bias")}

    found = backend.run(fn, **given, **options)

    expected = backend.run(fn, given["input"], 12, **by_row, **options)
    for pair in zip(found, expected, strict=True) if scale == "row" else [(found, expected)]:
        assert_same_bits(*pair)


def test_the_result_may_overwrite_the_input(backend):
    fn, given = packed_case("instance")
    placed = backend.place(given)

    backend(fn, **placed, out=placed["input"])

    assert_same_bits(placed["input"], backend.run(fn, **given))


@on_kernels
@pytest.mark.parametrize("kind", quick(*COMMON))
def test_a_segment_has_the_same_bits_alone_as_in_any_batch(backend, set_threads, kind):
    lengths = (3, 1, 9000, 0, 70, 1, 600)
    fn, given = packed_case(kind, lengths, own=True, mean=3)
    dy, cuts = noise(given["input"].shape, seed=9), given["segments"]
    set_threads(3)
    together = evaluate(backend, fn, dy=dy, **given).arrays()

    for index in np.flatnonzero(lengths):
        rows, own = slice(*cuts[index : index + 2]), slice(index, index + 1)
        part = {name: given[name][own] for name in ("weight", "bias") if name in given}
        part |= {"input": given["input"][rows], "segments": offsets(lengths[own])}
        for name, alone in evaluate(backend, fn, dy=dy[rows], **given | part).arrays().items():
            is_by_row = len(together[name]) == len(dy)
            assert_same_bits(alone, together[name][rows if is_by_row else own], f"{name}, {index}")


BATCHES = {
    "one huge": (40_000,),
    "many tiny": (3, 0, 1, 2) * 2500,
    "both": (2, 1) * 1000 + (30_000,) + (0, 3) * 1000 + (9000, 9000, 5),
}


@pytest.mark.only("cpu")
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", quick("instance"))
def test_the_thread_count_changes_no_bit(backend, set_threads, kind, batch):
    fn, given = packed_case(kind, BATCHES[batch])
    dy = noise(given["input"].shape, seed=9)
    set_threads(1)
    expected = check(backend, fn, dy=dy, **given).arrays()

    for threads in (2, 7):
        set_threads(threads)
        assert f"on {threads} thread" in backend.run(anynorm.explain, fn, **given)
        for name, array in evaluate(backend, fn, dy=dy, **given).arrays().items():
            assert_same_bits(array, expected[name], name)


def test_moments_and_given_statistics_are_those_of_each_segment(backend):
    fn, given = packed_case("group")
    y, stats = backend.run(fn, **given, return_stats=True)

    found = backend.run(anynorm.moments, fn, **given)

    np.testing.assert_array_equal(values(found.count), np.outer(LENGTHS, [4, 4, 4]))
    assert_same_bits(found.mean, stats.mean)
    assert_same_bits(backend.run(fn, **given, stats=found), y)
    constants = anynorm.Stats(None, values(found.mean), values(found.var))
    check(backend, fn, **given, stats=constants)


def test_running_statistics_leave_out_segments_that_are_too_short(backend):
    fn, given = packed_case("instance")
    running = {"running_mean": np.zeros(12, np.float32), "running_var": np.ones(12, np.float32)}
    truth, lengths = oracle.Truth("instance_norm", **given), np.array(LENGTHS)

    found = evaluate(backend, fn, **given, **running, momentum=1.0).arguments

    unbiased = truth.var[lengths > 1] * (lengths / np.maximum(lengths - 1, 1))[lengths > 1, None]
    assert_close(found["running_mean"], truth.mean[lengths > 0].mean(0))
    assert_close(found["running_var"], unbiased.mean(0))
    check(backend, fn, **given, **running, use_input_stats=False)


def test_a_prepared_call_takes_other_offsets(backend):
    fn, given = packed_case("instance")
    placed, other = backend.place(given), backend.array(offsets(LENGTHS[::-1]))

    prepared = backend(anynorm.prepare, fn, **placed)

    expected = backend(fn, **placed | {"segments": other})
    assert_same_bits(prepared(placed["input"], segments=other), expected)


@pytest.mark.only("cpu")
def test_new_sizes_need_no_new_routine(backend, fresh_calls, monkeypatch):
    from anynorm._dispatch import cache

    def run(lengths):
        fn, given = packed_case("instance", lengths, own=True)
        evaluate(backend, fn, dy=given["input"], **given)

    run((5, 9, 300))
    monkeypatch.setattr(cache, "add", lambda *_: pytest.fail("a routine was written"))
    for lengths in [(2, 0, 41, 7), (1,) * 50, (900, 30)]:
        run(lengths)


@pytest.mark.only("cpu", "reference")
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([1, 3, 6], "runs from 1 to 6, but must run from 0 to the input's 6 rows"),
        ([0, 3, 7], "runs from 0 to 7"),
        ([0, 0, 0, 1, 1, 1], "not lengths or each row's segment"),
        ([0, 9, 6], "falls from 9 to 6 at index 2"),
        ([0, -(2**63), 6], "falls from 0 to -9223372036854775808 at index 1"),
    ],
)
def test_wrong_offsets_are_refused_before_anything_is_written(backend, wrong, message):
    x, segments = backend.array(noise((6, 12))), backend.array(np.array(wrong))
    out = backend.array(np.zeros((6, 12), np.float32))

    with pytest.raises(ValueError, match=f"instance_norm: segments .*{message}"):
        backend(instance_norm, x, segments=segments, out=out)

    assert not values(out).any()
    assert message in backend(anynorm.explain, instance_norm, x, segments=segments)


X, CUTS = noise((6, 4)), np.array([0, 2, 6])


@pytest.mark.parametrize(
    ("fn", "given", "message"),
    [
        (batch_norm, {"running_mean": None, "running_var": None}, "segments is for instance_norm"),
        (standardize, {"axes": 0}, "segments is for instance_norm, group_norm, layer_norm, rms"),
        (layer_norm, {"normalized_shape": (6, 4)}, "must leave out the first axis"),
        (layer_norm, {"normalized_shape": 4, "weight": X}, r"\(4,\) or \(2, 4\) .* in 2 segments"),
        (group_norm, {"num_groups": 2, "bias": X[:3]}, r"bias has shape \(3, 4\)"),
        (instance_norm, {"segments": CUTS[None]}, "must have one axis"),
        (instance_norm, {"segments": CUTS[:1]}, "offsets from 0 to the input's 6 rows"),
        (instance_norm, {"segments": CUTS * 1.0}, "must have an integer dtype"),
        (instance_norm, {"segments": [0, 2, 6]}, "segments is a list"),
        (instance_norm, {"input": X[:0]}, "runs from 0 to 6"),
    ],
)
@pytest.mark.only("cpu")
def test_what_makes_no_sense_is_refused_by_name(backend, fn, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        backend.run(fn, **{"input": X, "segments": CUTS} | given)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("mask", [None, X > 0], ids=["plain", "masked"])
def test_the_statistics_of_other_segments_are_refused_as_saved(backend, mask):
    given = backend.place({"input": X, "segments": CUTS, "mask": mask})
    stats = backend(anynorm.moments, instance_norm, **given)
    given["segments"] = backend.array(np.array([0, 4, 6]))

    with pytest.raises(ValueError, match="saved has a count of"):
        backend(anynorm.backward, instance_norm, given["input"], saved=stats, **given)
