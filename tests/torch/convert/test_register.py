"""`register` without a forward probes a user's own class."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import anynorm

from .common import assert_like_float64, converted, noise, shaken


class Textbook(nn.Module):
    def __init__(self, dim, eps=1e-3):
        super().__init__()
        self.eps, self.gain = eps, nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.gain


class WrittenOut(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(config.width))
        self.scale = nn.Parameter(torch.ones(config.width))

    def forward(self, x):
        var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) * (var + 1e-4).rsqrt() * self.scale + self.shift


class Unit(nn.Module):
    def forward(self, x):
        return F.normalize(x, dim=-1)


class Absolute(Textbook):
    def forward(self, x):
        return x / (x.abs().mean(-1, keepdim=True) + self.eps) * self.gain


class Config:
    width = 8


@pytest.mark.parametrize(
    ("stock", "words"),
    [(Textbook(8), "RMS norm"), (WrittenOut(Config), "layer norm"), (Unit(), "L2 norm")],
    ids=lambda each: type(each).__name__,
)
def test_a_class_with_a_known_formula_is_converted_once_it_is_registered(stock, words):
    assert type(converted(shaken(stock))) is type(stock)

    anynorm.nn.register(type(stock))
    ours = pickle.loads(pickle.dumps(converted(stock)))

    assert_like_float64(ours, stock, noise(3, 5, 8) / 30)
    assert f"{words}; ran on cpu" in anynorm.report(ours)


def test_a_class_with_another_formula_is_refused_and_stays_unknown():
    with pytest.raises(ValueError, match=r"Absolute cannot be converted, since .* no formula"):
        anynorm.nn.register(Absolute)

    assert type(converted(Absolute(8))) is Absolute


@pytest.mark.parametrize(("base", "words"), [(Textbook, "converted: 1"), (Absolute, "no formula")])
def test_a_class_that_cannot_be_built_is_probed_by_convert(base, words):
    class Picky(base):
        def __init__(self, table):
            super().__init__(table["width"])

    anynorm.nn.register(Picky)

    assert words in anynorm.report(converted(Picky({"width": 8})))


def test_registering_draws_none_of_the_callers_random_numbers():
    class Random(Textbook):
        def __init__(self, dim):
            super().__init__(dim)
            nn.init.normal_(self.gain)

    state = torch.get_rng_state()
    anynorm.nn.register(Random)

    assert torch.equal(torch.get_rng_state(), state)


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def notes_its_calls(self, x):
    self.last = float(x.detach().sum())
    return rms(x, self.eps) * self.gain


NEARLY = {
    "a least eps": lambda self, x: rms(x, max(self.eps, 0.2)) * self.gain,
    "heads of a fixed size": lambda self, x: (
        rms(x.unflatten(-1, (-1, min(32, x.shape[-1]))), self.eps).flatten(-2) * self.gain
    ),
    "a clamped weight": lambda self, x: rms(x, self.eps) * self.gain.clamp(-8, 8),
    "a clamped gate": lambda self, x, z: rms(x, self.eps) * self.gain * F.silu(z.clamp(max=20)),
    "another branch for inference": lambda self, x: (
        rms(x, self.eps) * self.gain * (1 if torch.is_grad_enabled() else 2)
    ),
    "a side effect": notes_its_calls,
}


@pytest.mark.parametrize("forward", NEARLY.values(), ids=NEARLY)
def test_a_class_that_is_nearly_a_known_norm_is_refused(forward):
    with pytest.raises(ValueError, match="no formula"):
        anynorm.nn.register(type("Nearly", (Textbook,), {"forward": forward}))


def test_a_rank_at_which_a_class_differs_takes_its_stock_forward():
    def forward(self, x):
        return rms(x, self.eps) * self.gain * (2 if x.dim() == 2 else 1)

    stock = shaken(type("ByRank", (Textbook,), {"forward": forward})(8))
    anynorm.nn.register(type(stock))

    for shape in [(3, 8), (3, 5, 8)]:
        assert_like_float64(converted(stock), stock, noise(*shape))


def test_an_activation_after_the_gate_stays_after_it():
    class GateThenAct(Textbook):
        def __init__(self, dim):
            super().__init__(dim)
            self.act = nn.SiLU()

        def forward(self, x, gate):
            return self.act(super().forward(x) * F.silu(gate))

    anynorm.nn.register(GateThenAct)

    assert "1 converted" in anynorm.verify(GateThenAct(8), noise(3, 8), noise(3, 8, seed=1))
