"""`gate` multiplies the result, and `pre_gate` the input, each through `gate_activation`."""

import numpy as np
import pytest
import torch

import anynorm
from anynorm import backward, batch_norm, group_norm, layer_norm, moments, rms_norm
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    check,
    evaluate,
    noise,
    on_kernels,
    oracle,
    sweep_case,
    transposed,
)
from tests.support.masks import with_mask

TOKENS = (2, 5, 37)
each_gate = pytest.mark.parametrize("keyword", ["gate", "pre_gate"])


def like(x, seed):
    """Noise in the shape, dtype and layout of `x`."""
    found = np.empty_like(x)
    found[...] = noise(x.shape, seed=seed, spread=2)
    return found


@pytest.mark.interpreter
@each_gate
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gated_rms_norm_follows_its_formula(backend, keyword, dtype):
    x = noise(TOKENS, dtype)

    check(backend, rms_norm, **arguments(rms_norm, x), **{keyword: like(x, 5)})


@pytest.mark.parametrize("gate_activation", [None, "leaky_relu", lambda z, m: m.sigmoid(z) * 2])
def test_both_gates_go_with_every_other_fusion(backend, gate_activation):
    x = noise(TOKENS)
    names = ("gate", "pre_gate", "pre_add", "residual")
    given = arguments(layer_norm, x) | {name: like(x, 5 + i) for i, name in enumerate(names)}
    options = {"activation": "tanh", "gate_activation": gate_activation, "negative_slope": 0.3}

    check(backend, layer_norm, **given, **options, return_sum=True, dsum=like(x, 20))


@on_kernels
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_gates_work_in_every_sweep(backend, sweep):
    for lane, run in [(3, 7), (50, 5), (130, 300)]:
        fn, given = sweep_case(sweep, lane, run)
        x = given["input"]

        check(backend, fn, **given, gate=like(x, 5), pre_gate=like(x, 6))


@pytest.mark.only("cpu")
@pytest.mark.only("numpy")
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_gates_are_right_for_every_tail_length(backend, sweep, dtype):
    # Fewer values than these can be nearly equal, and then magnify the rounding of their products.
    for lane, run in [*((n, 5) for n in range(5, 70)), *((19, n) for n in range(5, 35))]:
        fn, given = sweep_case(sweep, lane, run, dtype)
        x = given["input"]

        check(backend, fn, **given, gate=like(x, 5), pre_gate=like(x, 6))


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("shape", [(2, 1, 37), (2, 5, 1), (37,)], ids=str)
def test_a_gate_that_broadcasts_gets_a_summed_gradient(backend, shape):
    x = noise(TOKENS)
    operands = {"gate": noise(shape, seed=5), "pre_gate": noise(shape, seed=6)}
    operands |= {"pre_add": noise((5, 37), seed=7), "residual": noise(shape, seed=8)}

    check(backend, layer_norm, x, 37, **operands, gate_activation=None)


def test_a_gate_in_another_layout_is_right(backend):
    x, gate = noise(TOKENS), transposed(noise(TOKENS, seed=5))

    check(backend, layer_norm, x, 37, gate=gate, pre_gate=gate)


@pytest.mark.interpreter(slow=True)
def test_no_value_under_a_mask_reaches_a_gates_result(backend):
    x = noise((2, 6, 5, 7))
    given = arguments(group_norm, x, gate=like(x, 5), pre_gate=like(x, 6))

    check(backend, group_norm, **with_mask(given, "shared"))


def test_gates_go_with_frozen_statistics(backend):
    x = noise((2, 6, 5, 7))
    running = noise(6, seed=1), abs(noise(6, seed=2))

    check(backend, batch_norm, x, *running, gate=like(x, 5), pre_gate=like(x, 6))


@pytest.mark.interpreter
def test_the_sum_is_rounded_only_where_there_is_a_pre_add(backend):
    x, factor = noise(TOKENS, "bfloat16"), noise(TOKENS, "bfloat16", seed=5)
    options = {"pre_gate": factor, "gate_activation": None, "return_sum": True}
    exact = x.astype(np.float64) * factor.astype(np.float64)

    alone = check(backend, layer_norm, x, 37, **options, out_dtype="float32", gradients=False)
    added = check(backend, layer_norm, x, 37, **options, pre_add=x, out_dtype="float32")

    assert_same_bits(alone.sum, exact.astype(x.dtype))
    assert_same_bits(added.sum, (exact + x.astype(np.float64)).astype(x.dtype))


@on_kernels
def test_at_a_large_mean_the_bounds_hold_for_the_gated_input_as_it_is_computed(backend):
    x, pre_gate = noise(TOKENS, mean=1000), noise((2, 5, 1), seed=5, mean=3)
    found = evaluate(backend, layer_norm, x, TOKENS[-1:], pre_gate=pre_gate, return_sum=True)

    exact = oracle.Truth("layer_norm", input=x, normalized_shape=TOKENS[-1:], pre_gate=pre_gate)
    assert_close(found.sum, exact.sum)
    computed = oracle.Truth("layer_norm", input=found.sum, normalized_shape=TOKENS[-1:])
    assert_close(found.y, computed.y.value)


def test_a_pre_gate_widens_the_result_and_a_gate_does_not():
    x, wide = noise(TOKENS, "float16"), noise(37)

    assert rms_norm(x, 37, pre_gate=wide).dtype == np.float32
    assert rms_norm(x, 37, gate=wide).dtype == np.float16


@each_gate
def test_a_gates_gradient_can_be_asked_for_alone(backend, keyword):
    x, dy = noise(TOKENS), noise(TOKENS, seed=9)
    given = arguments(layer_norm, x, gate=like(x, 5), pre_gate=like(x, 6))

    alone = backend.run(backward, layer_norm, dy, **given, wrt=keyword)

    assert [name for name, each in vars(alone).items() if each is not None] == [keyword]
    expected = evaluate(backend, layer_norm, **given, dy=dy).grads[keyword]
    assert_close(getattr(alone, keyword), expected, gradient=True)


def test_moments_are_those_of_the_gated_input(backend):
    x = noise(TOKENS)
    given = {"input": x, "normalized_shape": 37, "pre_gate": like(x, 5)}

    alone = backend.run(moments, layer_norm, **given)

    assert_same_bits(alone.var, evaluate(backend, layer_norm, **given, return_stats=True).stats.var)


def test_the_sums_gradient_passes_through_the_product_if_the_result_is_unused():
    x, scale, skip = (torch.randn(4, 8, requires_grad=True) for _ in range(3))

    _, total = layer_norm(x, 8, pre_gate=scale, pre_add=skip, gate_activation=None, return_sum=True)
    total.sum().backward()

    assert torch.equal(x.grad, scale) and torch.equal(scale.grad, x) and (skip.grad == 1).all()


def test_a_gated_output_is_recomputed_with_the_same_bits():
    x, gate, scale, weight = (torch.randn(16, 16, requires_grad=True) for _ in range(4))

    def gradients():
        y = rms_norm(x, 16, gate=gate, pre_gate=scale) @ weight
        return torch.autograd.grad(y.square().sum(), (x, gate, scale, weight))

    with anynorm.recompute():
        found = gradients()

    assert all(map(torch.equal, found, gradients()))


def test_a_gate_activation_that_changes_is_traced_again():
    x, factor = noise(TOKENS), [1.0]
    options = {"gate": x, "gate_activation": lambda z, m: z * factor[0]}
    first = rms_norm(x, 37, **options)

    factor[0] = 2.0

    assert_same_bits(rms_norm(x, 37, **options), 2 * first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": noise((5, 3))}, r"gate has shape \(5, 3\), but must broadcast"),
        ({"pre_gate": noise((3, 2, 5, 37))}, "pre_gate has shape"),
        ({"gate_activation": "sliu"}, "gate_activation='sliu' must be None, a function"),
        ({"gate_activation": lambda z, m: m.cos(z)}, "gate_activation=.* or a function"),
        (
            {"activation": "leaky_relu", "negative_slope": noise(37), "gate": noise(37)}
            | {"gate_activation": "leaky_relu"},
            "needs a number as negative_slope",
        ),
    ],
)
def test_a_bad_gate_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rms_norm(noise(TOKENS), 37, **options)


def test_out_may_not_be_the_gate():
    x, gate = noise(TOKENS), noise(TOKENS, seed=1)

    with pytest.raises(ValueError, match="out overlaps gate"):
        rms_norm(x, 37, gate=gate, out=gate)
