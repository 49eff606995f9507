"""What a mask hides counts for nothing, forward and backward, in every statistic."""

import numpy as np
import pytest

import anynorm
from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm.testing import assert_close
from tests.support import (
    DTYPES,
    NORMS,
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    cropped,
    evaluate,
    every_other,
    expanded,
    flipped,
    fortran,
    noise,
    on_kernels,
    oracle,
    sweep_case,
    values,
)
from tests.support.masks import MASKS, poisoned, random_mask, with_mask

# One of each way to sum. Tests that keep to these and a shared mask share their compiled kernels.
SOME = ["group", "group-last"]
STRIDED = [fortran, every_other, cropped, flipped, expanded]


def mostly_slow(cases, quick):
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cases]


def check_masked(backend, fn, given, mask="shared"):
    """`check`, and that masked results are exactly zero."""
    given = with_mask(given, mask)
    result = check(backend, fn, **given)
    hidden = ~np.broadcast_to(given["mask"], given["input"].shape)
    zeros = [result.y, result.grads.get("residual"), "dsum" in given or result.grads["input"]]
    for array in zeros:
        if getattr(array, "shape", None) == hidden.shape:
            assert not values(array)[hidden].any()
    return result


def padding(lengths, size):
    return (np.arange(size) < np.array(lengths)[:, None])[:, None]


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", NORMS)
def test_every_norm_ignores_what_is_masked(backend, fn, layout):
    check_masked(backend, fn, arguments(fn, layout(noise((3, 6, 5, 7), mean=2))))


@on_kernels
@pytest.mark.parametrize("kind", mostly_slow(MASKS, ["full", "shared"]))
@pytest.mark.parametrize("sweep", mostly_slow(SWEEPS, ["layer", *SOME]))
def test_a_mask_may_broadcast_in_any_way(backend, sweep, kind):
    # Partial vectors, and statistics of several blocks.
    for lane, run in [(19, 3), (521, 67), (3, 2100)]:
        check_masked(backend, *sweep_case(sweep, lane, run, mean=3), kind)


@pytest.mark.slow
@on_kernels
@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["full", "shared"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_dtype_takes_a_mask(backend, sweep, kind, dtype):
    check_masked(backend, *sweep_case(sweep, 37, 21, dtype, mean=3), kind)


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", mostly_slow(STRIDED, [every_other, flipped]))
def test_a_mask_may_have_any_strides(backend, layout):
    x = noise((3, 6, 5, 7))

    check_masked(backend, group_norm, arguments(group_norm, x), layout(random_mask(x)))


@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (6, 1, 1), (3, 1, 1, 7)], ids=str)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_a_mask_may_span_any_axes(backend, layout, shape):
    mask = np.arange(1, 1 + np.prod(shape)).reshape(shape) % 3 != 0

    check_masked(
        backend, group_norm, arguments(group_norm, layout(noise((3, 6, 5, 7)))), np.asarray(mask)
    )


@pytest.mark.only("numpy")
def test_any_byte_but_zero_is_true(backend):
    x = noise((2, 6, 40))
    mask = random_mask(x)
    odd = (mask * np.resize(np.uint8([2, 128, 255]), mask.shape)).view(bool)

    found, expected = (backend(group_norm, x, 2, mask=m, return_stats=True) for m in (odd, mask))

    assert_same_bits(found[0], expected[0])
    assert_same_bits(found[1].count, expected[1].count)


@on_kernels
@pytest.mark.interpreter
@pytest.mark.parametrize("sweep", mostly_slow(SWEEPS, ["group"]))
def test_a_mask_goes_with_every_fusion(backend, sweep):
    fn, given = sweep_case(sweep, 19, 5)
    x = given["input"]
    given |= {
        "pre_add": (x[::-1] / 2).copy(order="K"),
        "return_sum": True,
        "dsum": noise(x.shape, seed=4),
        "residual": (x[::-1] + 1).copy(order="K"),
        "weight_offset": 0.5,
        "activation": "leaky_relu",
        "negative_slope": given["bias"] / 4,
    }

    check_masked(backend, fn, given, "full")


@pytest.mark.interpreter
@pytest.mark.parametrize("activation", mostly_slow([None, "sigmoid"], [None]))
def test_broadcast_operands_get_no_gradient_from_what_is_masked(backend, activation):
    extras = {"residual": noise((6, 1), seed=3), "pre_add": noise((2, 6, 1), seed=4)}

    given = arguments(instance_norm, noise((2, 6, 9)), activation=activation, **extras)
    check_masked(backend, instance_norm, given)


@pytest.mark.interpreter
def test_the_weights_of_masked_tokens_may_be_nan(backend):
    x = noise((2, 5, 9))
    given = arguments(layer_norm, x, weight=noise(x.shape, seed=1), bias=noise(x.shape, seed=2))

    check_masked(backend, layer_norm, given, padding([5, 2], 5).swapaxes(1, 2))


@pytest.mark.interpreter
@pytest.mark.parametrize("sweep", SOME)
def test_a_nan_that_counts_spoils_only_its_own_statistic(backend, sweep):
    fn, given = sweep_case(sweep, 9, 4)
    mask = random_mask(given["input"])
    given["input"].flat[-1] = np.nan

    y = values(check_masked(backend, fn, given, mask).y)

    assert np.isnan(y[-1, -1]).any()
    assert np.isfinite(y[0]).all()


@pytest.mark.interpreter
@pytest.mark.parametrize("eps", mostly_slow([1e-5, 0.0], [1e-5]))
@pytest.mark.parametrize("sweep", SOME)
def test_a_fully_masked_group_gives_zeros(backend, sweep, eps):
    fn, given = sweep_case(sweep, 9, 4, mean=5)
    mask = random_mask(given["input"])
    mask[0] = False

    result = check_masked(backend, fn, given | {"eps": eps}, mask)

    for array in (result.stats.count, result.stats.mean, result.stats.var):
        assert not values(array)[0].any()


@pytest.mark.interpreter
def test_a_mask_that_hides_everything_leaves_every_gradient_zero(backend):
    fn, given = sweep_case("group", 9, 4)

    result = check_masked(backend, fn, given, np.zeros((2, 1, 1, 9), bool))

    assert not any(values(gradient).any() for gradient in result.grads.values())


@on_kernels
@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (1e30, 1e26), (0, 1e30), (200.3, 0)])
@pytest.mark.parametrize("sweep", mostly_slow(SWEEPS, ["layer", *SOME]))
def test_a_large_mean_costs_no_accuracy_wherever_the_few_values_lie(backend, sweep, mean, spread):
    fn, given = sweep_case(sweep, 300, 70, mean=mean, spread=spread)
    x = given["input"]
    sparse = random_mask(x, "full") & (noise(x.shape, seed=5) > 1.8)
    late = np.zeros_like(sparse)
    late[tuple(slice(n * 9 // 10, None) if n > 3 else slice(None) for n in x.shape)] = True

    for pattern in (sparse, late):
        mask = np.empty_like(x, bool)
        mask[...] = pattern
        check_masked(backend, fn, given, mask)


@pytest.mark.interpreter
@pytest.mark.parametrize("sweep", SOME)
def test_a_constant_is_exactly_zero_whatever_is_masked(backend, sweep):
    fn, given = sweep_case(sweep, 37, 11, mean=200.3, spread=0)
    given = with_mask(given | {"bias": given["bias"] * 0}, "shared")
    del given["dy"]

    assert not values(backend.run(fn, **given)).any()


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [instance_norm, group_norm])
def test_a_padded_sample_has_the_results_that_it_has_alone(backend, fn, layout):
    x, dy, lengths = noise((2, 6, 1, 40), mean=3), noise((2, 6, 1, 40), seed=9), [40, 23]
    mask = padding(lengths, 40)[:, None]

    given = arguments(fn, layout(poisoned(x, mask)), mask=mask)
    padded = evaluate(backend, fn, **given, dy=layout(poisoned(dy, mask)))

    for index, length in enumerate(lengths):
        clip = np.s_[index : index + 1, ..., :length]
        alone = oracle.Truth(fn.__name__, **arguments(fn, x[clip]))
        dx = alone.gradients(dy[clip])["input"]
        assert_close(padded.y[clip], alone.y.value, scale=alone.y.scale)
        assert_close(padded.grads["input"][clip], dx.value, scale=dx.scale, gradient=True)


@pytest.mark.interpreter
def test_a_padded_batch_trains_as_its_clips_laid_end_to_end(backend):
    x, lengths = noise((3, 4, 9), mean=3), [9, 0, 5]
    mask = padding(lengths, 9)
    joined = np.concatenate([clip[:, :n] for clip, n in zip(x, lengths, strict=True)], axis=1)
    running = {"running_mean": noise(4, seed=3), "running_var": noise(4, seed=4) ** 2}

    result = check_masked(backend, batch_norm, arguments(batch_norm, x, **running), mask)

    exact = joined.astype(np.float64)
    for name, new in zip(running, (exact.mean(1), exact.var(1, ddof=1)), strict=True):
        assert_close(result.arguments[name], 0.9 * running[name].astype(np.float64) + 0.1 * new)


@pytest.mark.interpreter
def test_running_statistics_leave_out_instances_with_too_few_values(backend):
    # By channel: plenty; an empty instance; a single value; only single values; nothing.
    lengths = np.array([[7, 0, 1, 1, 0], [4, 5, 3, 1, 0], [2, 6, 0, 0, 0]])
    x, mask = noise((3, 5, 7), mean=2), np.arange(7) < lengths[..., None]
    before = {"running_mean": noise(5, seed=3), "running_var": noise(5, seed=4) ** 2}

    given = arguments(instance_norm, x, momentum=0.25, **before)
    after = check_masked(backend, instance_norm, given, mask).arguments

    for c in range(5):
        clips = [values(x)[n, c, : lengths[n, c]] for n in range(3)]
        means = [clip.mean() for clip in clips if clip.size > 0]
        variances = [clip.var(ddof=1) for clip in clips if clip.size > 1]
        for name, news in zip(before, (means, variances), strict=True):
            old = float(before[name][c])
            expected = 0.75 * old + 0.25 * np.mean(news) if news else old
            assert_close(after[name][c], np.float64(expected))


@pytest.mark.interpreter
def test_given_statistics_are_applied_only_where_values_count(backend):
    x = noise((3, 4, 9))
    running = {"running_mean": noise(4, seed=3), "running_var": noise(4, seed=4) ** 2 + 1}

    check_masked(backend, batch_norm, arguments(batch_norm, x, training=False, **running))


@pytest.mark.interpreter
def test_the_output_may_overwrite_a_masked_input(backend):
    x = noise((2, 6, 40), mean=3)
    x, mask = backend.place((poisoned(x, random_mask(x)), random_mask(x)))
    expected = backend(group_norm, x, 2, mask=mask)

    assert_same_bits(backend(group_norm, x, 2, mask=mask, out=x), expected)


@pytest.mark.interpreter
def test_an_empty_input_counts_nothing(backend):
    x, mask = noise((2, 6, 0)), np.ones((2, 1, 0), bool)

    y, stats = backend.run(group_norm, x, 2, mask=mask, return_stats=True)

    assert tuple(y.shape) == x.shape
    assert values(stats.count).tolist() == [[0, 0], [0, 0]]


@on_kernels
@pytest.mark.parametrize("kind", mostly_slow(MASKS, ["shared"]))
@pytest.mark.parametrize("sweep", mostly_slow(SWEEPS, ["layer", *SOME]))
def test_the_thread_count_changes_no_bit(backend, set_threads, sweep, kind):
    for lane, run in [(30_011, 2), (3, 30_011)]:
        fn, given = sweep_case(sweep, lane, run, mean=3)
        given = with_mask(given, kind)
        given["dy"] = given["dy"](noise(given["input"].shape, seed=9))

        results = []
        for threads in (1, 2, 7):
            set_threads(threads)
            results.append(evaluate(backend, fn, **given).arrays())

        for result in results[1:]:
            for name, array in result.items():
                assert_same_bits(array, results[0][name], name)


@on_kernels
@pytest.mark.interpreter
@pytest.mark.parametrize("sweep", ["layer", *SOME])
def test_neither_the_batch_nor_what_is_masked_changes_a_bit(backend, sweep):
    fn, given = sweep_case(sweep, 32, 16, mean=3)
    x, mask = given["input"], random_mask(given["input"], "full")
    last = {"input": poisoned(x, mask)[-1:], "mask": mask[-1:], "dy": poisoned(x * x, mask)[-1:]}

    both = evaluate(backend, fn, **given, mask=mask, dy=x * x).arrays()
    alone = evaluate(backend, fn, **given | last).arrays()

    for name in ("y", "dinput", "mean", "var"):
        assert_same_bits(alone[name], both[name][-1:], name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": np.ones((2, 1, 5), np.float32)}, TypeError, "mask has dtype .*float32, .* bool"),
        ({"mask": np.ones((2, 1, 5), np.int64)}, TypeError, "mask has dtype .*int64, .* bool"),
        ({"mask": [True] * 5}, TypeError, "mask is a list"),
        ({"mask": True}, TypeError, "mask is a bool"),
        ({"mask": np.ones((2, 5), bool)}, ValueError, r"mask has shape \(2, 5\), .* \(2, 3, 5\)"),
        ({"mask": np.ones((1, 2, 3, 5), bool)}, ValueError, "mask has shape .* broadcast"),
        ({"input": np.ones((2, 3, 5), bool)}, TypeError, "input has dtype .*bool, .* float16$"),
        ({"residual": np.ones(5, bool)}, TypeError, "residual has dtype .*bool"),
        ({"out_dtype": "bool"}, TypeError, "out_dtype='bool' must be"),
    ],
)
def test_a_wrong_mask_is_refused_before_anything_is_written(backend, change, error, message):
    written = {"running_mean": noise(3), "running_var": noise(3), "out": noise((2, 3, 5), seed=1)}
    given = backend.place({"input": noise((2, 3, 5)), "training": True} | written | change)

    with pytest.raises(error, match=f"^batch_norm: {message}"):
        backend(batch_norm, **given)

    for name, before in written.items():
        assert_same_bits(given[name], before, name)


@pytest.mark.parametrize("fn", mostly_slow([rms_norm, standardize], [standardize]))
def test_backward_counts_for_itself_if_nothing_was_saved(backend, fn):
    given = with_mask(arguments(fn, noise((3, 6, 5, 7), mean=2)), "shared")
    dy = given.pop("dy")(noise((3, 6, 5, 7), seed=9))
    dx = oracle.Truth(fn.__name__, **given).gradients(dy)["input"]

    found = backend.run(anynorm.backward, fn, dy, **given)

    assert_close(found.input, dx.value, scale=dx.scale, gradient=True)
