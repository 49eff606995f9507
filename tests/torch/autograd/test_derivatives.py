"""Higher derivatives, forward mode and `torch.func`, against finite differences in float64."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call, grad, hessian, jvp, vmap

import anynorm
from anynorm.testing import assert_close
from tests.torch.cases import check_through, differentiable, every_case, images, network

pytestmark = pytest.mark.sampled


def plain_norm(x, axes=-1, center=True):
    centered = x - x.mean(axes, keepdim=True) if center else x
    return centered / (centered.square().mean(axes, keepdim=True) + 1e-5).sqrt()


@every_case
def test_gradients_that_keep_their_graph_keep_the_promise(name, monkeypatch):
    plain = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: plain(*a, **k, create_graph=True))
    check_through(lambda fn: fn, name)


@every_case
def test_forward_mode_and_batched_gradients_are_right(name):
    function, leaves = differentiable(name)
    assert gradcheck(
        function, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )


@every_case
def test_second_derivatives_are_right(name):
    function, leaves = differentiable(name)
    assert gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


@every_case
def test_third_derivatives_are_right(name):
    function, leaves = differentiable(name)

    def gradient(*leaves):
        return torch.autograd.grad(function(*leaves).sin().sum(), leaves[0], create_graph=True)

    assert gradgradcheck(gradient, leaves, fast_mode=True)


def test_one_tensor_may_be_several_operands():
    def function(x):
        return anynorm.layer_norm(x, 5, residual=x, pre_add=x.sin(), activation="tanh")

    x = images(2, 5).double().requires_grad_()
    assert gradcheck(function, x) and gradgradcheck(function, x)


@pytest.mark.parametrize(
    ("norm", "axes", "center"),
    [
        (lambda x: anynorm.batch_norm(x, None, None, training=True), (0, 2), True),
        (anynorm.instance_norm, 2, True),
        (lambda x: anynorm.group_norm(x, 1), (1, 2), True),
        (lambda x: anynorm.layer_norm(x, 5), 2, True),
        (lambda x: anynorm.rms_norm(x, 5, eps=1e-5), 2, False),
        (lambda x: anynorm.standardize(x, 1), 1, True),
    ],
    ids=["batch", "instance", "group", "layer", "rms", "standardize"],
)
def test_jvp_of_jvp_is_that_of_the_plain_formula(norm, axes, center):
    x, u, v = (images(3, 4, 5, seed=seed).double() for seed in range(3))

    def second(function):
        return jvp(lambda x: jvp(function, (x,), (u,))[1], (x,), (v,))[1]

    assert_close(second(norm), second(lambda x: plain_norm(x, axes, center)), gradient=True)


def test_the_hessian_is_that_of_the_plain_formula():
    x = images(5).double()
    found = hessian(lambda x: anynorm.layer_norm(x, 5).sin().sum())(x)

    assert_close(found, hessian(lambda x: plain_norm(x).sin().sum())(x), gradient=True)


@every_case
def test_vmap_over_every_operand_equals_a_loop(name):
    function, leaves = differentiable(name)
    stacked = [torch.stack([leaf, leaf * 2 + 1], dim=-1) for leaf in leaves]
    looped = [function(*(operand[..., index] for operand in stacked)) for index in range(2)]

    assert_close(vmap(function, in_dims=-1)(*stacked), torch.stack(looped), scale=100)


def test_per_sample_gradients_equal_those_of_single_samples():
    model, x = network().eval().double(), images().double()
    parameters = dict(model.named_parameters())

    def loss(parameters, sample):
        return functional_call(model, parameters, sample[None]).sin().sum()

    found = vmap(grad(loss), in_dims=(None, 0))(parameters, x)
    loss(parameters, x[1]).backward()
    for name, parameter in parameters.items():
        assert_close(found[name][1], parameter.grad, gradient=True, scale=10)


def test_a_tensor_that_escaped_a_transform_is_not_read_by_a_kernel():
    escaped, x = [], images(3, 5)
    grad(lambda x: escaped.append(x * 1) or x.sum())(x)

    assert_close(anynorm.layer_norm(escaped[0], 5), plain_norm(x.double()))


def test_functionalize_sees_the_running_statistics_move():
    def function(x, mean, var):
        return anynorm.batch_norm(x, mean, var, training=True, momentum=1.0)

    x, mean = images(), torch.zeros(6)
    torch.func.functionalize(function)(x, mean, torch.ones(6))

    assert_close(mean, x.double().mean((0, 2, 3)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_loss_of_the_sum_alone_reaches_both_terms(create_graph):
    x, shift, weight = (t.requires_grad_() for t in (images(3, 5), images(5), images(5)))
    _, total = anynorm.layer_norm(x, 5, weight, pre_add=shift, return_sum=True)
    dx, dshift = torch.autograd.grad(total.sum(), (x, shift), create_graph=create_graph)

    assert (dx == 1).all() and (dshift == 3).all()
