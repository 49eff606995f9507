"""`convert` fuses the activation after a norm, in any block that calls its layers in order."""

import io
import pickle
from functools import wraps

import pytest
import torch
from torch import nn

import anynorm

from .common import converted, noise, shaken

X = noise(4, 8, 6, 8)


class Stack(nn.Sequential):
    """It has the forward of `Sequential`."""


def assert_trains_as(stock, ours):
    stock = stock.double()
    for _ in range(3):
        results = []
        for model, x in ((ours, X.clone()), (stock, X.double())):
            y = model(x.requires_grad_())
            gradients = torch.autograd.grad(y, (x, *model.parameters()), X.cos().to(x.dtype))
            results.append([each.double() for each in (y, *gradients, *model.buffers())])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("block", [nn.Sequential, Stack])
@pytest.mark.parametrize(
    ("norm", "activation", "words"),
    [
        (nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(inplace=True), "leaky_relu"),
        (nn.BatchNorm2d(8), nn.PReLU(8), "leaky_relu"),
        (nn.GroupNorm(2, 8), nn.SiLU(), "silu"),
        (nn.LayerNorm(8), nn.GELU("tanh"), "gelu_tanh"),
        (nn.RMSNorm(8), nn.ReLU(), "relu"),
    ],
    ids=str,
)
def test_any_sequential_fuses(block, norm, activation, words):
    stock = shaken(converted(block(nn.Conv2d(8, 8, 1), norm, nn.Identity(), activation)))
    ours = converted(anynorm.revert(stock))

    assert_trains_as(stock, ours)
    assert f"converted: 1\n  1 {type(norm).__name__} (1): ran on cpu with {words}\n" in (
        anynorm.report(ours)
    )


def test_another_librarys_norm_fuses_too(library):
    llama = library("transformers.models.llama.modeling_llama").LlamaRMSNorm(8)
    frozen = library("torchvision.ops").FrozenBatchNorm2d(8)
    stock = shaken(nn.Sequential(llama, nn.SiLU(), frozen, nn.ReLU()))
    ours = converted(stock)

    assert_trains_as(stock, ours)
    assert "with silu" in anynorm.report(ours) and "with relu" in anynorm.report(ours)


def test_a_fusing_sequential_is_traced_as_the_stock_one():
    stock = nn.Sequential(nn.InstanceNorm2d(8), nn.PReLU())

    assert torch.fx.symbolic_trace(converted(stock)).code == torch.fx.symbolic_trace(stock).code


def test_prelu_after_a_layer_norm_keeps_its_own_axis():
    stock = shaken(nn.Sequential(nn.LayerNorm(8), nn.PReLU(8)))

    assert_trains_as(stock, converted(stock))


@pytest.mark.parametrize(
    ("layers", "exclude"),
    [((nn.ReLU(), nn.LayerNorm(8)), ()), ((nn.LayerNorm(8), nn.ReLU()), nn.LayerNorm)],
)
def test_a_sequential_with_nothing_to_fuse_keeps_its_class(layers, exclude):
    assert type(anynorm.convert(nn.Sequential(*layers), exclude=exclude)) is nn.Sequential


def test_a_fusing_sequential_is_sliced_pickled_and_reverted_as_any_other():
    model = anynorm.convert(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU()))
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    with torch.serialization.safe_globals([*map(type, model.modules()), set]):
        loaded = torch.load(file, weights_only=True)

    assert torch.equal(loaded(X), model(X))
    assert torch.equal(model[2](model[:2](X)), model(X))
    assert b"anynorm._" not in pickle.dumps(model)
    assert type(anynorm.revert(model)) is nn.Sequential


class Conv(nn.Module):
    """Like that of Ultralytics."""

    __module__ = "ultralytics.nn.modules.conv"

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def forward_fuse(self, x):
        return self.act(self.conv(x))


@pytest.mark.parametrize("is_known", [True, False])
def test_the_conv_block_of_ultralytics_fuses_while_its_forward_is_the_known_one(is_known):
    def other_forward(self, x):
        return self.act(self.conv(self.bn(x)))

    members = {"__module__": Conv.__module__} | ({} if is_known else {"forward": other_forward})
    stock = shaken(type("Conv", (Conv,), members)())
    ours = converted(stock)

    assert_trains_as(stock, ours)
    assert ("with silu" in anynorm.report(ours)) is is_known


def test_a_block_whose_norm_has_been_folded_is_not_reported():
    block = anynorm.convert(Conv())
    del block.bn
    block.forward = block.forward_fuse

    assert anynorm.report(block) == "converted: 0\nskipped: 0"


class Folded(Stack):
    def without_norm(self, x):
        return self[1](x)

    def extra_repr(self):
        return "folded"


def test_a_block_that_holds_its_own_bound_methods_is_pickled():
    block = anynorm.convert(Folded(nn.LayerNorm(8), nn.ReLU()))
    block.forward, block.describe = block.without_norm, block.extra_repr

    loaded = pickle.loads(pickle.dumps(block))

    assert torch.equal(loaded(X), X.relu())
    assert loaded.forward.__self__ is loaded
    assert loaded.describe() == "folded"


@pytest.mark.parametrize("bound", ["min_val", "max_val"])
def test_a_relu6_keeps_the_bounds_that_it_is_given(bound):
    stock = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU6())
    ours = converted(stock)
    assert_trains_as(stock, ours)
    assert "with relu6" in anynorm.report(ours)

    for model in (stock, ours):
        setattr(model[1], bound, 0.5)

    assert_trains_as(stock, ours)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (anynorm.nn.GroupNorm, "forward"),
        (anynorm.nn.GroupNorm, "__call__"),
        (nn.GroupNorm, "__call__"),
    ],
)
def test_a_patch_of_the_norms_class_is_called(monkeypatch, cls, method, is_alone):
    model = converted(nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()))
    model = model[0] if is_alone else model
    expected = [2 * model(X) for _ in range(3)]
    original = getattr(cls, method)

    monkeypatch.setattr(cls, method, wraps(original)(lambda self, x: original(self, x).mul_(2)))

    torch.testing.assert_close([model(X) for _ in range(3)], expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_an_activation_whose_call_is_patched_is_not_fused(monkeypatch, compiles):
    stock = nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU())
    ours = converted(stock)
    assert_trains_as(stock, ours)

    monkeypatch.setattr(nn.ReLU, "__call__", lambda self, x: x.sin())

    run = torch.compile(ours, backend="eager", fullgraph=True) if compiles else ours
    torch.testing.assert_close(run(X), stock(X.double()).float())


class GraphBreak(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x + 1


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_block_with_a_graph_break_is_compiled_even_if_it_has_run_eagerly():
    stock = shaken(nn.Sequential(GraphBreak(), nn.GroupNorm(2, 8), nn.SiLU()))
    ours = converted(stock)
    assert_trains_as(stock, ours)

    compiled = torch.compile(ours, backend="anynorm")

    assert_trains_as(stock, compiled)
    assert "fused: 1\n" in anynorm.report(compiled)
