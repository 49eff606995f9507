"""No route keeps more for backward than stock operators do."""

from functools import partial, wraps

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import anynorm
from anynorm._dispatch.request import KEEPS_OUTPUT
from anynorm.testing import assert_close
from tests.support import channels_last, check, contiguous, expanded, noise, oracle
from tests.support.saved import kept_bytes
from tests.torch.cases import CPU, images

SHAPE = (4, 6, 9, 10)
LARGE = 4 * np.prod(SHAPE)  # The bytes of one input.
# What the compile back end and `convert` pass for a stock ReLU, whose output nobody may write to.
STOCK_RELU = {KEEPS_OUTPUT: True}


def large_tensors(run):
    """How many tensors of the input's size `run()` keeps. Statistics and parameters round away."""
    return round(kept_bytes(run) / LARGE, 1)


def frozen_arguments(dtype="float32", **more):
    vectors = {n: noise((6,), seed=i) for i, n in enumerate(("weight", "bias", "running_mean"))}
    x = channels_last(noise(SHAPE, dtype, seed=5))
    return {"input": x, "running_var": noise((6,), seed=4) ** 2 + 1} | vectors | more


FROZEN = {
    "plain": {},
    "relu": {"activation": "relu"},
    "adds": {"pre_add": noise(SHAPE, seed=6), "residual": noise(SHAPE, seed=7)},
    "small adds": {
        "pre_add": noise((4, 6, 1, 1), seed=6),
        "residual": noise((6, 1, 1), seed=7),
        "activation": "relu",
    },
    "leaky": {"activation": "leaky_relu", "negative_slope": 0.2},
    "masked": {"mask": np.arange(10) < 7, "activation": "relu"},
}


def check_frozen(backend, function, name, layout):
    """Differentiate by all but the weight, whose gradient alone needs the input."""
    arguments = frozen_arguments(**FROZEN[name])
    placed, dy = backend.place(arguments), layout(noise(SHAPE, seed=9))
    names = [n for n in ("input", "bias", "pre_add", "residual") if n in placed]
    leaves, outputs = [placed[n].requires_grad_() for n in names], []

    kept = large_tensors(lambda: outputs.append(backend(function, **placed, **STOCK_RELU)))
    found = torch.autograd.grad(outputs, leaves, backend.array(dy))

    assert kept == ("activation" in arguments)
    truth = oracle.Truth("batch_norm", **arguments).gradients(dy, None)
    for each, gradient in zip(names, found, strict=True):
        assert_close(gradient, truth[each].value, scale=truth[each].scale, gradient=True)


@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_norm_keeps_no_input(backend, name):
    check_frozen(backend, anynorm.batch_norm, name, channels_last)


@pytest.mark.parametrize("layout", [contiguous, expanded])
@pytest.mark.parametrize("name", ["plain", "relu"])
def test_the_gradient_of_a_frozen_norm_may_come_in_any_layout(name, layout):
    check_frozen(CPU, anynorm.batch_norm, name, layout)


@pytest.mark.parametrize("name", FROZEN)
def test_nor_do_the_custom_operators_keep_a_frozen_norms_input(name):
    torch.compiler.reset()
    compiled = torch.compile(anynorm.batch_norm, backend="aot_eager", fullgraph=True)

    check_frozen(CPU, compiled, name, contiguous)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_frozen_norm_has_second_derivatives_and_lets_its_input_change(activation):
    arguments = CPU.place(frozen_arguments(input=noise((2, 6, 2))))
    arguments = {name: tensor.double() for name, tensor in arguments.items()}

    def block(x):
        h = x * 2
        h += anynorm.batch_norm(**arguments | {"input": h}, activation=activation, **STOCK_RELU)
        return h.square()

    x = arguments["input"].requires_grad_()
    assert torch.autograd.gradcheck(block, x) and torch.autograd.gradgradcheck(block, x)


def test_only_the_sum_of_a_frozen_norm_may_be_used():
    arguments = CPU.place(frozen_arguments(pre_add=noise(SHAPE, seed=6)))
    x = arguments["input"].requires_grad_()
    anynorm.batch_norm(**arguments, return_sum=True)[1].sum().backward()

    assert torch.equal(x.grad, torch.ones(SHAPE))


@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_relu_keeps_its_output_in_place_of_the_residual(backend, dtype):
    x, residual = noise(SHAPE, dtype), noise(SHAPE, dtype, seed=1)
    options = {"bias": noise((6,), seed=2), "residual": residual, "activation": "relu"}
    group_norm = wraps(anynorm.group_norm)(partial(anynorm.group_norm, **STOCK_RELU))
    check(backend, group_norm, x, 2, **options)

    x, options = backend.array(x).requires_grad_(), backend.place(options)
    run = partial(backend, group_norm, x, 2, **options)
    assert kept_bytes(run, ignored=[options["residual"]]) == kept_bytes(run)


@pytest.mark.parametrize("compiler", ["anynorm", "aot_eager"])
def test_a_residual_block_keeps_what_the_stock_one_keeps(compiler):
    def stock(x, residual):
        return F.relu(F.group_norm(x, 2) + residual).sin()

    def ours(x, residual):
        return anynorm.group_norm(x, 2, residual=residual, activation="relu", **STOCK_RELU).sin()

    torch.compiler.reset()
    inputs = [images(*SHAPE, seed=seed).requires_grad_() for seed in range(2)]
    compiled = torch.compile(stock if compiler == "anynorm" else ours, backend=compiler)

    assert large_tensors(lambda: compiled(*inputs)) == large_tensors(lambda: stock(*inputs)) == 2


@pytest.mark.parametrize(
    "activation", [torch.sigmoid, torch.tanh, F.leaky_relu_, F.leaky_relu, F.relu6, F.silu]
)
def test_the_back_end_fuses_no_activation_at_the_price_of_memory(activation):
    def block(x, residual):
        return activation(F.group_norm(x, 2) + residual).sin()

    torch.compiler.reset()
    inputs = [images(*SHAPE, seed=seed).requires_grad_() for seed in range(2)]
    compiled = torch.compile(block, backend="anynorm")

    assert large_tensors(lambda: compiled(*inputs)) <= large_tensors(lambda: block(*inputs))
    found = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    exact = torch.autograd.grad(block(*(each.double() for each in inputs)).sum(), inputs)
    for gradient, expected in zip(found, exact, strict=True):
        assert_close(gradient, expected, gradient=True)


@pytest.mark.parametrize(
    "block",
    [
        lambda x, other, constant: (F.group_norm(x, 2) + other) * constant,
        lambda x, other, constant: (F.group_norm(x, 2) + other) * constant[:, :1],
        lambda x, other, constant: F.group_norm(x * constant + other, 2),
    ],
)
def test_nor_does_it_fuse_a_gate_at_that_price(block):
    torch.compiler.reset()
    inputs = [images(*SHAPE, seed=seed).requires_grad_(seed < 2) for seed in range(3)]
    compiled = torch.compile(block, backend="anynorm")

    assert large_tensors(lambda: compiled(*inputs)) <= large_tensors(lambda: block(*inputs))


def test_a_changed_input_gets_autograds_error_and_advice():
    h = images().requires_grad_() * 2
    h += anynorm.rms_norm(h, 5)

    with pytest.raises(RuntimeError, match=r"(?s)an inplace operation.*rms_norm.*exclude="):
        h.sum().backward()
