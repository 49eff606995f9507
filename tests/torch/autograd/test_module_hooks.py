"""A hook of `register_backward_hook` on a module that ends in a converted norm."""

import copy

import pytest
import torch
from torch import nn

import anynorm
from tests.torch.cases import images

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")


def triple_first_gradient(module, inputs, outputs):
    return inputs[0] * 3, *inputs[1:]


def hooked(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), *layers)
    model.register_backward_hook(triple_first_gradient)
    return model


def gradient(model, dtype=torch.float32):
    x = images(3, 4, 8).to(dtype).requires_grad_()
    (model(x) * images(3, 4, 8, seed=1)).sum().backward()
    return x.grad.double()


def assert_has_stock_gradient(model, **options):
    expected = gradient(copy.deepcopy(model).double(), torch.float64)
    found = gradient(anynorm.convert(model, **options))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(8)], ids=str)
def test_the_hook_works_where_our_node_has_the_stock_gradients(norm):
    assert_has_stock_gradient(hooked(copy.deepcopy(norm)))


@pytest.mark.parametrize("norm", [nn.InstanceNorm1d(4, affine=True), nn.RMSNorm(8)], ids=str)
def test_the_hook_is_refused_where_it_would_see_other_gradients(norm):
    model = anynorm.convert(hooked(copy.deepcopy(norm)))

    with pytest.raises(RuntimeError, match=r"Sequential has .* register_backward_hook.*exclude="):
        gradient(model)
    assert_has_stock_gradient(hooked(copy.deepcopy(norm)), exclude=[type(norm)])


def test_the_hook_is_refused_around_a_fused_activation(library):
    model = anynorm.convert(nn.Sequential(library("timm.layers").BatchNormAct2d(4)))
    model.register_backward_hook(triple_first_gradient)

    with pytest.raises(RuntimeError, match="register_backward_hook"):
        model(images(3, 4, 5, 5).requires_grad_())


def test_other_hooks_on_our_node_run():
    calls, y = [], anynorm.convert(nn.RMSNorm(8))(images(3, 8))
    y.grad_fn.register_hook(lambda inputs, outputs: calls.append(len(outputs)))

    y.sum().backward()

    assert calls == [1]
