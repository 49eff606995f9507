"""What the model tests share."""

import copy

import torch

import anynorm
from anynorm.testing import assert_close


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shaken(model):
    """Fresh norms have weight 1 and bias 0, which would hide a wrong formula."""
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters(), start=1):
            if parameter.dim() == 1 or bool((parameter == parameter.flatten()[0]).all()):
                parameter.add_(0.3 * noise(*parameter.shape, seed=seed))
    return model


def converted(model):
    return anynorm.convert(copy.deepcopy(model))


def classes(model):
    """With their identities, since a converted class equals its stock one."""
    return [(type(module), id(type(module))) for module in model.modules()]


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y, [x, *model.parameters()], noise(*y.shape, seed=7).to(y))
    return y, gradients


def assert_like_float64(ours, stock, x, steps=1):
    """`ours` has the outputs, gradients and buffers that `stock` has in float64."""
    exact = copy.deepcopy(stock).double()
    for index in range(steps):
        (y, gradients), (true_y, true) = step(ours, x + index), step(exact, (x + index).double())
        assert y.dtype == x.dtype
        assert_close(y, true_y, scale=2.0)  # The size of the shaken weights.
        for gradient, expected in zip(gradients, true, strict=True):
            assert_close(gradient, expected, gradient=True, scale=1.0)
    for buffer, expected in zip(ours.buffers(), exact.buffers(), strict=True):
        if buffer.is_floating_point():
            assert_close(buffer, expected)
        else:
            assert buffer == expected
