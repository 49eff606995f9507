"""Activations that users write: gradients at kinks, unusual constants, and the limits."""

import json
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from anynorm import backward, layer_norm
from anynorm._backends import reference
from anynorm._plan import activations
from anynorm._plan.programs import Program
from tests.support import noise, values

# Each formula, the z of one of its kinks, and its gradient there.
KINKS = {
    "elu": (lambda z, m: m.maximum(z, 0) + m.minimum(m.exp(z) - 1, 0), 0, 1),
    "elu, swapped": (lambda z, m: m.maximum(0, z) + m.minimum(0, m.exp(z) - 1), 0, 1),
    "elu, half swapped": (lambda z, m: m.maximum(0, z) + m.minimum(m.exp(z) - 1, 0), 0, 1),
    "elu, clamped": (lambda z, m: m.maximum(z, 0) + m.exp(m.minimum(z, 0)) - 1, 0, 1),
    "elu, negated": (lambda z, m: m.maximum(z, 0) - m.maximum(1 - m.exp(z), 0), 0, 1),
    "elu, one maximum": (lambda z, m: m.maximum(z, m.exp(m.minimum(z, 0)) - 1), 0, 1),
    "elu, where": (lambda z, m: m.where(z > 0, z, m.exp(m.minimum(z, 0)) - 1), 0, 1),
    "elu, other where": (lambda z, m: m.where(z >= 0, m.maximum(z, 0), m.exp(z) - 1), 0, 1),
    "elu, abs": (lambda z, m: (z + abs(z)) / 2 + m.minimum(m.exp(z) - 1, 0), 0, 1),
    "two wheres": (lambda z, m: m.where(z > 0, z, 0) + m.where(z < 0, m.tanh(z), 0), 0, 1),
    "identity": (lambda z, m: m.maximum(z, 0) - m.maximum(-z, 0), 0, 1),
    "leaky": (lambda z, m: m.maximum(z, 0) + 0.125 * m.minimum(z, 0), 0, 0.125),
    "leaky, one maximum": (lambda z, m: m.maximum(z / 8, z), 0, 0.125),
    "relu": (lambda z, m: m.maximum(z, 0), 0, 0),
    "relu, swapped": (lambda z, m: m.maximum(0, z), 0, 0),
    "abs": (lambda z, m: abs(z), 0, -1),
    "abs of a negation": (lambda z, m: abs(-z), 0, -1),
    "clamp": (lambda z, m: m.minimum(m.maximum(z, -1), 1), 1, 1),
    "clamp, swapped": (lambda z, m: m.maximum(-1, m.minimum(1, z)), -1, 0),
    "huber": (lambda z, m: m.minimum(abs(z), 1) ** 2 / 2 + m.maximum(abs(z) - 1, 0), -1, -1),
    "constants": (lambda z, m: z * m.maximum(m.exp(0), 1) + m.minimum(z, z), 0, 2),
    "a single where": (lambda z, m: m.where(z >= 0, z, z / 8), 0, 1),
    "a jump": (lambda z, m: m.where(z >= 0, 2 * z + 1, z) + m.maximum(z, 0), 0, 2),
}
ON_KERNELS = ["elu", "elu, half swapped", "elu, other where", "leaky", "huber", "constants"]


def operands(z):
    """With a weight of zero the activation sees the bias exactly, and dbias is its derivative.

    The first x_hat is negative, so that a bias of -0.0 is added to a product of -0.0.
    """
    bias = np.array(z, np.float32)
    x = np.arange(bias.size, dtype=np.float32)[None]
    return x, bias.size, np.zeros_like(bias), bias


def around(kink):
    return [-0.0, 0.0] if kink == 0 else [kink, kink]


def in_stock_operators(activation, z):
    """The values and the derivatives. Under `torch.func`, no kernel is run."""
    x, size, weight, bias = (torch.as_tensor(each) for each in operands(z))

    def function(bias):
        return layer_norm(x, int(size), weight, bias, activation=activation)

    y, pull_back = torch.func.vjp(function, bias)
    return y[0], pull_back(torch.ones_like(y))[0]


def derivative(backend, activation, z):
    dy = np.ones((1, len(z)), np.float32)
    return values(backend.run(backward, layer_norm, dy, *operands(z), activation=activation).bias)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ON_KERNELS)
def test_every_back_end_takes_the_left_derivative_at_a_kink(backend, name):
    activation, kink, expected = KINKS[name]

    np.testing.assert_allclose(derivative(backend, activation, around(kink)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", KINKS)
def test_every_spelling_has_its_left_derivative_in_the_program_and_under_autograd(name):
    activation, kink, expected = KINKS[name]
    z = [*around(kink), -2.5, -0.5, 0.5, 2.5]
    dy = np.ones((1, len(z)), np.float32)

    y = layer_norm(*operands(z), activation=activation, backend="reference")
    found = backward(layer_norm, dy, *operands(z), activation=activation, backend="reference").bias
    stock_y, stock_gradient = in_stock_operators(activation, z)

    assert found[:2].tolist() == [expected] * 2
    np.testing.assert_allclose(stock_gradient, found, rtol=1e-6)
    np.testing.assert_allclose(stock_y, y[0], rtol=1e-6)


def test_random_formulas_have_the_derivative_of_a_backward_difference():
    random = np.random.default_rng(0)

    def formula(z, m):
        terms = [z, -z, z - 1, 1 - 2 * z, m.exp(z) - 1, m.tanh(z), z * z + z, z * 0]
        for _ in range(6):
            a, b = (terms[index] for index in random.integers(len(terms), size=2))
            choices = [m.maximum(a, b), m.minimum(a, b), abs(a), a - b, a * b]
            choices += [m.where(a < b, a, b), m.where(a >= b, a, b)]
            terms.append(choices[random.integers(len(choices))])
        return sum(terms[-3:], m.maximum(z, 9))

    z, step = np.array([-0.0, 0.0, 1.0]), 1e-8
    for _ in range(200):
        activation = activations.define(activations.trace(formula))

        (at,), (below,) = (activation.value.run(reference.OPERATIONS, z=v) for v in (z, z - step))
        dz, _ = activation.gradient.run(reference.OPERATIONS, z=z, dy=np.ones(3))

        np.testing.assert_allclose(dz, (at - below) / step, rtol=1e-4, atol=1e-4)


def test_the_abs_of_zero_stays_positive_in_stock_operators():
    y, _ = in_stock_operators(lambda z, m: m.exp(-1 / abs(z)), [1.0, 0.0])

    assert y[1] == 0


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "hardswish"])
def test_a_built_in_activation_has_the_gradient_of_pytorchs_at_its_kinks(backend, name):
    z = torch.tensor([-0.0, 0, -3, 3, 6], requires_grad=True)
    (expected,) = torch.autograd.grad(getattr(F, name)(z).sum(), z)

    np.testing.assert_allclose(derivative(backend, name, z.tolist()), expected, rtol=1e-6)
    np.testing.assert_allclose(in_stock_operators(name, z.tolist())[1], expected, rtol=1e-6)


def test_a_nan_constant_gives_one_program():
    first, second = (
        activations.trace(lambda z, m: m.where(z < 0, float("nan"), z)) for _ in range(2)
    )

    assert first == second == Program.from_json(json.loads(json.dumps(first, allow_nan=False)))
    assert activations.define(first) is activations.define(second)


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_zero_constant_keeps_its_sign(backend, dtype):
    x = np.array([[-1, 1]], dtype)

    def signs(activation):
        return np.signbit(values(backend.run(layer_norm, x, 2, activation=activation)))[0].tolist()

    assert signs(lambda z, m: z * 0.0) == [True, False]
    assert signs(lambda z, m: z * -0.0) == [False, True]
    assert signs(lambda z, m: m.where(z < 0, 0.0, -0.0)) == [False, True]


def test_the_cache_of_definitions_is_bounded():
    for factor in range(300):
        activations.define(activations.trace(lambda z, m, factor=factor: z * factor))

    assert activations.define.cache_info().currsize < 300


def repeated(step, times):
    def activation(z, m):
        for _ in range(times):
            z = step(z)
        return z

    return activation


def endless(z, m):
    return endless(z, m)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (repeated(lambda z: z + 1, 513), "limit of 512 operations"),
        (repeated(lambda z: z * z, 10**12), "limit of 512 operations"),
        (endless, "recurses too deeply.*512 operations"),
        (lambda z, m: z * 10**400, r"beyond 1.798e\+308"),
        (lambda z, m: m.maximum(z, -(10**5000)), r"beyond 1.798e\+308"),
        (lambda z, m: z * -1e39, r"constant -1e\+39.*float32.*3.403e\+38"),
    ],
)
def test_an_activation_past_a_limit_is_refused(backend, activation, message):
    with pytest.raises(ValueError, match=message):
        backend.run(layer_norm, noise((2, 4)), 4, activation=activation)


def test_an_activation_at_the_limits_runs():
    x = np.array([[-1.0, 1.0]])
    options = {"eps": 0, "backend": "reference"}
    deepest = repeated(abs, 512 // 3)

    assert layer_norm(x, 2, activation=repeated(lambda z: z + 1, 512), **options)[0, 1] == 513
    assert backward(layer_norm, x, x, 2, None, x[0] * 0, activation=deepest, **options).bias[0] == 1
    assert layer_norm(x, 2, activation=lambda z, m: z * 1e300, **options)[0, 1] == 1e300
    for bound in (math.inf, float(np.finfo(np.float32).max)):
        clamp = {"activation": lambda z, m, bound=bound: m.minimum(z, bound)}
        assert layer_norm(x.astype(np.float32), 2, **clamp, **options)[0, 1] == 1


def test_a_compiled_call_shares_subexpressions_and_keeps_constants_and_kinks():
    def activation(z, m):
        # Written as a tree, this would have 2^40 nodes.
        z = repeated(lambda z: (z + z) / 2, 40)(z, m)
        return m.where(z > 5, math.nan, m.where(z < -5, -0.0, KINKS["elu"][0](z, m)))

    x, size, weight, bias = operands([0, 6, -6])
    x, weight, bias = map(torch.from_numpy, (x, weight, bias))
    run = torch.compile(
        lambda bias: layer_norm(x, size, weight, bias, activation=activation),
        backend="aot_eager",
        fullgraph=True,
    )

    y = run(bias.requires_grad_())[0]

    assert y[1].isnan() and y[2] == 0 and y[2].signbit()
    assert torch.autograd.grad(y[0], bias)[0].tolist() == [1, 0, 0]
