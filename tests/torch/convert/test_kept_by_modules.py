"""A converted module keeps no more than the stock one, and allows the writes that it allows."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.saved import kept_bytes

from .common import converted, noise

IMAGE = (2, 4, 12, 12)


@pytest.mark.parametrize(
    "activation",
    [nn.Identity(), nn.ReLU(), nn.LeakyReLU(0.1, True), nn.LeakyReLU(0.1), nn.SiLU(), nn.Tanh()],
    ids=str,
)
def test_a_frozen_batch_norm_keeps_no_more_than_the_stock_one(library, activation):
    norm = library("timm.layers.norm_act").FrozenBatchNormAct2d(4)
    norm.act = activation
    stock, x = nn.Sequential(norm, nn.Conv2d(4, 4, 1)), noise(*IMAGE).requires_grad_()
    ours = converted(stock)

    assert type(ours[0]) is not type(norm)
    assert kept_bytes(lambda: ours(x)) <= 1.02 * kept_bytes(lambda: stock(x))
    found, expected = (torch.autograd.grad(model(x).sum(), x) for model in (ours, stock))
    torch.testing.assert_close(found, expected)


def permissive_norms(library):
    """Stock norms that do not keep their input itself, each with such an input."""
    image, half = noise(*IMAGE), noise(3, 8).bfloat16()
    llama = library("transformers.models.llama.modeling_llama")
    return {
        "Llama": (llama.LlamaRMSNorm(8).bfloat16(), half),
        "RMS": (nn.RMSNorm(8).bfloat16(), half),
        "frozen": (library("torchvision.ops").FrozenBatchNorm2d(4), image),
        "instance": (nn.InstanceNorm2d(4), image.to(memory_format=torch.channels_last)),
        "group": (nn.GroupNorm(2, 4), image.transpose(2, 3)),
    }


def gradient(norm, x, in_place, run=lambda block, x: block(x)):
    def block(x):
        h = x * 2
        h = h.add_(norm(h)) if in_place else h + norm(h)
        return h.square().sum()

    x = x.clone().requires_grad_()
    run(block, x).backward()
    return x.grad


@pytest.mark.parametrize("name", ["Llama", "RMS", "frozen", "instance", "group"])
def test_the_input_may_change_after_the_call_if_the_stock_norm_allows_it(library, name):
    stock, x = permissive_norms(library)[name]
    expected, ours = gradient(converted(stock), x, in_place=False), converted(stock)
    torch.testing.assert_close(expected, gradient(stock, x, in_place=True), rtol=0.05, atol=0.05)

    for _ in range(3):
        assert torch.equal(gradient(ours, x, in_place=True), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_input_may_change_under_checkpointing(reentrant):
    norm, x = converted(nn.RMSNorm(8).bfloat16()), noise(3, 8).bfloat16()
    expected = gradient(converted(norm), x, in_place=False)

    def run(block, x):
        return checkpoint(block, x, use_reentrant=reentrant)

    for _ in range(2):
        assert torch.equal(gradient(norm, x, in_place=True, run=run), expected)


@pytest.mark.parametrize("name", ["Llama", "RMS", "instance", "group"])
@pytest.mark.parametrize("hidden", [False, True])
def test_the_input_may_first_change_in_a_later_step(library, name, hidden):
    stock, x = permissive_norms(library)[name]
    ours = converted(stock)
    expected = gradient(ours, x, in_place=False)

    leaf = x.clone().requires_grad_()
    h = leaf * 2
    y = h + ours(h)
    (h.data if hidden else h).mul_(-3)
    y.square().sum().backward()

    assert torch.equal(leaf.grad, expected)


def test_the_copy_takes_the_place_of_the_input():
    norm, x = converted(nn.RMSNorm(8, elementwise_affine=False)), noise(3, 8).bfloat16()
    x.requires_grad_()

    assert kept_bytes(lambda: norm(x * 2)) == x.nbytes


def test_a_sample_out_of_attention_trains_in_the_layout_that_the_stock_norm_gives_it():
    stock = nn.GroupNorm(2, 4)
    x = noise(1, 36, 4).transpose(1, 2).reshape(1, 4, 6, 6).requires_grad_()

    found, expected = converted(stock)(x), stock(x)

    assert found.stride() == expected.stride()
    torch.testing.assert_close(found, expected)
