"""`verify` compares a compiled model with the stock eager one, and never with itself."""

import copy

import pytest
import torch
from torch import nn

import anynorm
from anynorm._torch.compile.fusion import rules
from tests.torch.cases import images


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(6, 4, 1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Dropout())


def wrapped(model):
    return torch.compile(model, backend="anynorm")


def in_place(model):
    model.compile(backend="anynorm")
    return model


def by_its_forward(model):
    model.forward = torch.compile(model.forward, backend="anynorm")
    return model


def in_part(model):
    return nn.Sequential(nn.Tanh(), wrapped(model))


class Block(nn.Module):
    """Dynamo compiles no forward of `torch.nn` in place."""

    def __init__(self):
        super().__init__()
        self.layers = model()

    def forward(self, x):
        return self.layers(x)


every_way = pytest.mark.parametrize("compile_", [wrapped, in_place, by_its_forward, in_part])


@every_way
def test_a_compiled_model_agrees_and_is_left_as_it_was(compile_):
    fast = compile_(Block())
    state = copy.deepcopy(fast.state_dict())

    assert anynorm.verify(fast, images()).startswith("The compiled graphs agree")
    torch.testing.assert_close(fast.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in fast.parameters())


@every_way
def test_a_wrong_fusion_is_found(compile_, monkeypatch):
    def wrong(match, node):
        return {"activation": "relu"} if node.target is nn.functional.leaky_relu else None

    monkeypatch.setattr(rules, "_activation", wrong)

    with pytest.raises(AssertionError, match="output 0"):
        anynorm.verify(compile_(Block()), images())


def test_a_converted_model_is_compared_through_any_back_end():
    def off_by_a_little(graph, inputs):
        return lambda *inputs: [y * 1.01 for y in graph(*inputs)]

    right, wrong = (
        torch.compile(anynorm.convert(Block()), backend=each) for each in ("eager", off_by_a_little)
    )

    assert anynorm.verify(right, images()).startswith("1 converted modules and the compiled")
    assert type(right.layers[1]) is anynorm.nn.BatchNorm2d
    with pytest.raises(AssertionError, match="output 0"):
        anynorm.verify(wrong, images())


@pytest.mark.parametrize(
    "build",
    [
        lambda: anynorm.convert(nn.Linear(5, 5)),
        lambda: anynorm.convert(model(), exclude="1"),
        lambda: wrapped(nn.Linear(5, 5)),
        lambda: torch.compile(model(), backend="eager"),
    ],
    ids=["no norm", "excluded", "compiled without a norm", "another back end"],
)
def test_a_model_of_which_anynorm_runs_nothing_is_refused(build):
    with pytest.raises(ValueError, match="nothing to compare"):
        anynorm.verify(build(), images())
