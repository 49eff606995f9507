"""What is fused before and after the norm, forward and backward."""

import numpy as np
import pytest
import torch

from anynorm import backward, batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    broadcast_case,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    on_kernels,
    oracle,
    sweep_case,
    values,
)

SHAPE = (2, 6, 5, 7)
TOKENS = (2, 5, 37)
layouts = pytest.mark.parametrize("layout", [contiguous, channels_last])


@pytest.mark.interpreter
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_every_built_in_activation_follows_its_formula(backend, activation):
    # A weight of 3 reaches every piece of relu6 and hardswish.
    given = arguments(layer_norm, noise(TOKENS), weight=noise(37, mean=3))

    check(backend, layer_norm, **given, activation=activation)


@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "sigmoid", "tanh"])
def test_smooth_activations_are_accurate_from_tiny_to_huge(backend, activation, dtype):
    sizes = np.concatenate([np.linspace(0, 20, 2000), np.logspace(-30, 30, 200), [87, 89, 710]])
    z = np.concatenate([sizes, -sizes]).astype(dtype)
    # With a weight of zero the activation sees the bias exactly, and dbias is its derivative.
    x, dy = noise((1, z.size), dtype), np.ones((1, z.size), dtype)

    check(backend, layer_norm, x, z.size, np.zeros_like(z), z, activation=activation, dy=dy)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_no_activation_hides_a_nan(backend, activation):
    given = arguments(layer_norm, noise(TOKENS), activation=activation)
    given["bias"][4] = np.nan

    y = values(evaluate(backend, layer_norm, **given, return_stats=True).y)

    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(37) == 4, TOKENS))


@pytest.mark.parametrize("slope", [0.2, -1.5, 0, 3])
def test_leaky_relu_takes_any_slope(backend, slope):
    given = arguments(layer_norm, noise(TOKENS), activation="leaky_relu", negative_slope=slope)

    check(backend, layer_norm, **given)


@pytest.mark.interpreter
@layouts
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_residual_is_added_before_the_activation(backend, activation, layout):
    given = arguments(batch_norm, layout(noise(SHAPE)), residual=layout(noise(SHAPE, seed=3)))

    check(backend, batch_norm, **given, activation=activation)


@pytest.mark.parametrize("shape", [(), (7,), (6, 1, 1), (1, 6, 5, 7)], ids=str)
@pytest.mark.parametrize(
    ("operand", "layout"),
    [("pre_add", contiguous), ("pre_add", channels_last), ("residual", contiguous)],
)
def test_an_added_operand_broadcasts_and_its_gradient_is_summed(backend, operand, layout, shape):
    given = arguments(group_norm, layout(noise(SHAPE)), **{operand: noise(shape, seed=3)})

    check(backend, group_norm, **given)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("sweep", ["layer", "group", "group-last", "channels-first"])
def test_a_broadcast_gradient_is_summed_over_all_chunks(backend, sweep):
    for lane, run in [(19, 3), (35, 301), (20_003, 2)]:
        fn, given = broadcast_case(sweep, lane, run)
        check(backend, fn, **given)


@pytest.mark.interpreter
@layouts
def test_a_time_embedding_is_added_before_group_norm_and_silu(backend, layout):
    given = arguments(group_norm, layout(noise(SHAPE, "bfloat16")), activation="silu")

    check(backend, group_norm, **given, pre_add=noise((2, 6, 1, 1), "bfloat16", seed=3))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("fn", "x", "pre_add"),
    [
        (layer_norm, "float32", "float32"),
        (rms_norm, "bfloat16", "bfloat16"),
        (rms_norm, "bfloat16", "float32"),
        (rms_norm, "float16", "bfloat16"),
    ],
)
def test_the_sum_is_rounded_to_its_promoted_dtype_and_has_a_gradient(backend, fn, x, pre_add):
    given = arguments(fn, noise(TOKENS, x), pre_add=noise(TOKENS, pre_add, seed=3))
    dsum = noise(TOKENS, x if x == pre_add else "float32", seed=4)

    check(backend, fn, **given, return_sum=True, dsum=dsum)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sum_that_is_not_returned_is_rounded_all_the_same(backend, dtype):
    # With this mean the rounding is as large as a tenth of the spread.
    given = arguments(layer_norm, noise(TOKENS, dtype, mean=40), "float32", out_dtype="float32")

    check(backend, layer_norm, **given, pre_add=noise(TOKENS, dtype, seed=3))


def test_the_sum_without_pre_add_is_the_input(backend):
    given = arguments(layer_norm, noise(TOKENS), return_sum=True)

    check(backend, layer_norm, **given, dsum=noise(TOKENS, seed=4))


@pytest.mark.only("torch")
@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_either_output_may_go_unused(backend, used):
    given = arguments(layer_norm, noise(TOKENS), pre_add=noise(TOKENS, seed=3))
    incoming = [np.zeros(TOKENS, np.float32)] * 2
    incoming[used] = noise(TOKENS, seed=4)
    expected = oracle.Truth("layer_norm", **given).gradients(*incoming)["pre_add"]
    placed = backend.place(given)
    placed["pre_add"].requires_grad_()

    output = backend(layer_norm, **placed, return_sum=True)[used]
    (gradient,) = torch.autograd.grad(output, placed["pre_add"], backend.array(incoming[used]))

    assert_close(gradient, expected.value, gradient=True)


@pytest.mark.interpreter
def test_the_weight_offset_is_added_in_full_precision(backend):
    # Gemma's case. In bfloat16, 1 + weight would lose most of such a weight.
    weight = noise(37, "bfloat16", spread=0.01)

    check(backend, rms_norm, noise(TOKENS), 37, weight, weight_offset=1.0)


@pytest.mark.interpreter
def test_layer_norm_takes_a_weight_and_bias_for_each_sample(backend):
    # AdaLN's case: both are slices of one projection.
    modulation = noise((2, 1, 3 * 37), seed=1)
    weight, bias = modulation[..., :37], modulation[..., 37:74]

    check(backend, layer_norm, noise(TOKENS), 37, weight, bias, weight_offset=1.0)


@layouts
@pytest.mark.parametrize("fn", [instance_norm, group_norm])
def test_norms_with_channels_take_a_weight_and_bias_for_each_sample(backend, fn, layout):
    parameters = {"weight": noise((2, 6), seed=1), "bias": noise((2, 6), seed=2)}

    check(backend, fn, **arguments(fn, layout(noise(SHAPE)), **parameters), weight_offset=1.0)


@pytest.mark.interpreter
@layouts
@pytest.mark.parametrize("slopes", [1, 6])
def test_an_array_of_slopes_is_prelu_and_has_a_gradient(backend, slopes, layout):
    x, slope = layout(noise(SHAPE)), noise(slopes, seed=3)

    check(backend, instance_norm, x, activation="leaky_relu", negative_slope=slope)


OWN_ACTIVATIONS = {
    "quick_gelu": lambda z, m: z * m.sigmoid(1.702 * z),
    "elu": lambda z, m: m.where(z > 0, z, m.exp(m.minimum(z, 0)) - 1),
    "squared_relu": lambda z, m: m.maximum(z, 0) ** 2 / 8,
    "softsign_and_more": lambda z, m: z / (1 + abs(z)) - m.tanh(-z) * m.erf(1 - z),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("name", OWN_ACTIVATIONS)
def test_a_function_is_traced_into_the_kernel_and_differentiated(backend, name):
    given = arguments(layer_norm, noise(TOKENS), activation=OWN_ACTIVATIONS[name])

    check(backend, layer_norm, **given)


def test_a_traced_function_sees_the_present_value_of_what_it_closes_over(backend):
    factor = [1.0]
    given = arguments(layer_norm, noise(TOKENS), activation=lambda z, m: z * factor[0])

    for factor[0] in (1.0, 0.5):
        check(backend, layer_norm, **given, gradients=False)


@on_kernels
@pytest.mark.parametrize("sweep", SWEEPS)
def test_all_fusions_work_together_at_small_and_large_sizes(backend, sweep):
    for lane, run in ((19, 3), (37, 2003), (40_003, 2)):
        fn, given = sweep_case(sweep, lane, run)
        x = given["input"]
        pre_add, residual, dsum = (np.empty_like(x) for _ in range(3))
        for seed, each in enumerate((pre_add, residual, dsum), 3):
            each[...] = noise(x.shape, seed=seed)
        given |= {"pre_add": pre_add, "residual": residual, "weight_offset": 0.5}
        given |= {"activation": "leaky_relu", "negative_slope": given["bias"] / 4}

        check(backend, fn, **given, return_sum=True, dsum=dsum)


def test_an_overflow_in_the_branch_not_taken_spoils_no_gradient(backend):
    def elu(z, m):
        return m.where(z > 0, z, m.exp(z) - 1)

    case = layer_norm, noise((2, 50), seed=1), noise((2, 50)), 50, np.full(50, 200, np.float32)

    actual = backend.run(backward, *case, activation=elu)

    expected = backward(*case, activation=elu, backend="reference")
    assert_close(actual.input, expected.input, gradient=True)


@pytest.mark.only("torch")
def test_with_a_returned_sum_the_input_may_be_written_before_backward(backend):
    x, dy = backend.array(noise(TOKENS)).requires_grad_(), backend.array(noise(TOKENS, seed=9))
    expected = torch.autograd.grad(torch.layer_norm(x.double(), TOKENS[-1:]), x, dy.double())
    h = x * 1

    y, _ = backend(layer_norm, h, TOKENS[-1], return_sum=True)
    h.zero_()

    torch.testing.assert_close(torch.autograd.grad(y, x, dy), expected)
