"""A function of the statistics gives the center and the scale, and gradients flow through it."""

import numpy as np
import pytest

import anynorm
from anynorm import batch_norm, group_norm, instance_norm, layer_norm, normalize, standardize
from anynorm.testing import assert_close
from tests.support import (
    NORMS,
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    cropped,
    evaluate,
    every_other,
    fortran,
    noise,
    on_kernels,
    sweep_case,
    values,
)
from tests.support.coefficients import FUNCTIONS, graph_norm, response, standard, uncentered
from tests.support.masks import poisoned
from tests.support.segments import PACKED, offsets, packed_case

slow = pytest.mark.slow
X = channels_last(noise((3, 12, 5, 7), mean=0.2))


def mostly_slow(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=slow) for case in cases]


def check_own(backend, fn, coefficients=graph_norm, **given):
    """Only autograd differentiates the function."""
    gradients = backend.kind != "numpy"
    return check(backend, fn, **given, coefficients=coefficients, gradients=gradients)


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_any_function_of_the_statistics(backend, function):
    check_own(backend, instance_norm, function, **arguments(instance_norm, X))


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("fn", mostly_slow([*NORMS, normalize], layer_norm, group_norm))
def test_every_norm_takes_coefficients(backend, fn):
    x = noise((3, 12, 5, 7), mean=0.2)
    check_own(backend, fn, **{"input": x} if fn is normalize else arguments(fn, x))


@slow
@on_kernels
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize(("lane", "run"), [(19, 3), (3, 19), (70, 700)])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_sweep(backend, sweep, lane, run):
    fn, given = sweep_case(sweep, lane, run, mean=0.5)
    check_own(backend, fn, **given, activation="leaky_relu", negative_slope=given["bias"])


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("function", mostly_slow([response, standard], response))
@pytest.mark.parametrize("axes", mostly_slow([(2, 3), 1], (2, 3)), ids=str)
def test_statistics_that_are_not_centred(backend, function, axes):
    bias = noise((12, 1, 1), seed=2)
    check_own(backend, standardize, function, input=X, axes=axes, bias=bias, center=False)


@pytest.mark.interpreter
@on_kernels
def test_a_norm_without_parameters(backend):
    check_own(backend, instance_norm, input=X)


@on_kernels
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("function", [standard, graph_norm, uncentered], ids=lambda f: f.__name__)
@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (0, 1e30), (3, 0)])
def test_hard_values_cost_no_accuracy(backend, function, mean, spread):
    x = channels_last(noise((2, 12, 30, 11), mean=mean, spread=spread))
    check_own(backend, instance_norm, function, **arguments(instance_norm, x))


@on_kernels
def test_tiny_values_need_no_eps(backend):
    x = channels_last(noise(X.shape, spread=1e-25))
    given = arguments(instance_norm, x, eps=0.0)
    check_own(backend, instance_norm, lambda stats: (stats.mean, stats.var**-0.5), **given)


@on_kernels
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("dtype", mostly_slow(["bfloat16", "float16", "float64"]))
def test_every_dtype(backend, dtype):
    x = channels_last(noise(X.shape, dtype))
    check_own(backend, instance_norm, **arguments(instance_norm, x))


@pytest.mark.parametrize("layout", mostly_slow([cropped, fortran, every_other], every_other))
def test_any_layout(backend, layout):
    check_own(backend, instance_norm, **arguments(instance_norm, layout(X)))


FUSIONS = {
    "adds": {"pre_add": X[::-1], "residual": X * 2, "activation": "relu", "return_sum": True},
    "gates": {"gate": X[::-1], "pre_gate": X * 2, "weight_offset": 1.0, "return_sum": True},
    "broadcasts": {"pre_add": X[0, :, :1, :1], "residual": X[0], "activation": "silu"},
    "plain residual": {"residual": X * 2, "out_dtype": "bfloat16"},
    "mask": {"input": poisoned(X, X > -0.5), "mask": X > -0.5},
    "own weights": {"weight": X[:, :, 0, 0]},
}


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("fusion", mostly_slow(FUSIONS, "adds", "mask"))
def test_every_fusion(backend, fusion):
    given = arguments(instance_norm, X, **FUSIONS[fusion])
    dsum = noise(X.shape, seed=7) if "return_sum" in given else None
    check_own(backend, instance_norm, **given, dsum=dsum)


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("own", mostly_slow([False, True], False))
@pytest.mark.parametrize("kind", mostly_slow(PACKED, "instance"))
def test_with_segments(backend, kind, own):
    fn, given = packed_case(kind, own=own, mean=0.5)
    check_own(backend, fn, **given, activation="relu")


@pytest.mark.parametrize("shape", [(0, 12, 5), (3, 12, 0)])
def test_an_empty_input(backend, shape):
    check_own(backend, instance_norm, **arguments(instance_norm, noise(shape)))


@on_kernels
def test_results_have_the_same_bits_on_any_threads_and_alone(backend, set_threads):
    lengths = (3, 9000, 0, 70)
    fn, given = packed_case("instance", lengths, mean=0.5)
    given |= {"coefficients": graph_norm, "activation": "relu"}
    dy = noise(given["input"].shape, seed=9)
    set_threads(1)
    expected = evaluate(backend, fn, dy=dy, **given).arrays()

    set_threads(3)
    for name, array in evaluate(backend, fn, dy=dy, **given).arrays().items():
        assert_same_bits(array, expected[name], name)
    last = {"input": given["input"][-70:], "segments": offsets([70])}
    alone = evaluate(backend, fn, dy=dy[-70:], **given | last).arrays()
    for name in ("y", "dinput"):
        assert_same_bits(alone[name], expected[name][-70:], name)


def test_the_function_gets_the_statistics_of_the_plain_call(backend):
    seen, given = [], arguments(instance_norm, X)

    def spy(stats):
        seen.append(stats)
        return 0, 1

    _, returned = backend.run(instance_norm, **given, coefficients=spy, return_stats=True)
    moments = backend.run(anynorm.moments, instance_norm, **given, coefficients=spy)

    _, expected = backend.run(instance_norm, **given, return_stats=True)
    for stats in (*seen, returned, moments):
        assert (stats.count, stats.centered, len(seen)) == (35, True, 1)
        assert_same_bits(stats.mean, expected.mean)
        assert_same_bits(stats.var, expected.var)


@pytest.mark.interpreter(slow=True)
def test_given_and_running_statistics_go_through_the_function_as_constants(backend):
    mean, var = noise((12,), seed=3), np.abs(noise((12,), seed=4))
    given = arguments(batch_norm, X, training=False)

    check_own(backend, batch_norm, **given, stats=anynorm.Stats(None, mean, var))
    check_own(backend, batch_norm, **given | {"running_mean": mean, "running_var": var})


@pytest.mark.only("numpy", "torch")
@pytest.mark.interpreter(slow=True)
def test_running_statistics_move_as_ever_but_only_after_the_function(backend):
    given = arguments(batch_norm, X, running_mean=noise((12,)), running_var=np.ones(12))
    expected, placed = evaluate(backend, batch_norm, **given).arguments, backend.place(given)

    def reads_the_old_mean(stats):
        assert_same_bits(placed["running_mean"], given["running_mean"])
        return standard(stats)

    with pytest.raises(TypeError, match="must return a pair"):
        backend(batch_norm, **placed, coefficients=lambda stats: None)
    backend(batch_norm, **placed, coefficients=reads_the_old_mean)

    for name in ("running_mean", "running_var"):
        assert_close(placed[name], values(expected[name]))


@pytest.mark.only("numpy", "torch")
def test_a_function_that_works_in_place_changes_no_running_or_returned_statistics(backend):
    given = arguments(batch_norm, X, running_mean=noise((12,)), running_var=np.ones(12))
    expected, placed = evaluate(backend, batch_norm, **given).arguments, backend.place(given)
    _, plain = backend.run(batch_norm, **given, return_stats=True)

    def in_place(stats):
        center, scale = stats.mean, stats.var
        center *= 0.5
        scale += 1e-5
        scale **= -0.5
        return center, scale

    backend(batch_norm, **placed, coefficients=in_place)
    _, stats = backend.run(batch_norm, **given, coefficients=in_place, return_stats=True)

    for name in ("mean", "var"):
        assert_close(placed[f"running_{name}"], values(expected[f"running_{name}"]))
        assert_same_bits(getattr(stats, name), getattr(plain, name))


@pytest.mark.only("numpy", "torch")
def test_the_result_may_overwrite_the_input(backend):
    given = arguments(instance_norm, X, coefficients=graph_norm)
    placed = backend.place(given)

    backend(instance_norm, **placed, out=placed["input"])

    assert_same_bits(placed["input"], backend.run(instance_norm, **given))


@slow
def test_an_8_bit_output_has_its_scales_after_the_statistics(backend):
    x = noise((5, 40))
    options = {"out_dtype": backend.dtype("int8"), "out_scale": "row", "return_stats": True}

    y, stats, scales = backend.run(layer_norm, x, 40, coefficients=standard, **options)

    expected = backend.run(layer_norm, x, 40, **options)
    assert np.abs(values(y) - values(expected[0])).max() <= 1
    assert_same_bits(stats.var, expected[1].var)
    assert_close(scales, values(expected[2]))


@pytest.mark.only("cpu")
@pytest.mark.only("numpy", "torch")
def test_a_new_function_needs_no_new_routine(backend, monkeypatch):
    from anynorm._dispatch import cache

    check_own(backend, instance_norm, **arguments(instance_norm, X))
    monkeypatch.setattr(cache, "add", lambda *_: pytest.fail("a routine was written"))

    given = arguments(instance_norm, X)
    check_own(backend, instance_norm, lambda stats: graph_norm(stats, alpha=0.1), **given)


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("coefficients", "message"),
    [
        (1.0, "coefficients=1.0 must be a function"),
        (lambda stats: stats.mean, "must return a pair"),
        (lambda stats: (None, 1), "returned a NoneType as the center, but must return a number"),
        (lambda stats: (0, stats.var[:, :5]), r"scale of shape \(3, 5\), .* stats.mean, \(3, 12\)"),
        (lambda stats: (0, stats.var[None]), r"scale of shape \(1, 3, 12\)"),
        (lambda stats: (stats.mean * 1j, 1), "the center that coefficients returned has dtype"),
    ],
)
def test_a_wrong_function_is_refused_by_name(backend, coefficients, message):
    with pytest.raises((TypeError, ValueError), match=f"instance_norm: .*{message}"):
        backend.run(instance_norm, X, coefficients=coefficients)


@pytest.mark.only("cpu")
@pytest.mark.only("numpy", "torch")
def test_backward_and_prepare_refuse_it_and_explain_tells_its_passes(backend):
    with pytest.raises(ValueError, match=r"backward cannot differentiate .* coefficients"):
        backend.run(anynorm.backward, instance_norm, X, X, coefficients=standard)
    with pytest.raises(ValueError, match="prepare cannot take coefficients"):
        backend.run(anynorm.prepare, instance_norm, X, coefficients=standard)

    text = backend.run(anynorm.explain, instance_norm, X, coefficients=standard)

    assert "then coefficients" in text and "columns, apply" in text
    assert text.splitlines()[-1].count("copies: none") == 2
