"""`register` measures the norms that people write out, and `report` recognizes them."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import anynorm
from anynorm.testing import assert_close

from .common import assert_like_float64, converted, noise

WIDTH = 8
SPEECH, IMAGE, TOKENS = (3, WIDTH, 11), (2, WIDTH, 5, 7), (3, 5, WIDTH)
TINY = 1e-3


class Affine(nn.Module):
    SHAPE = (-1,)

    def __init__(self, dim, eps=0.05):
        super().__init__()
        self.eps = eps
        self.gamma = nn.Parameter(1 + 0.3 * noise(dim, seed=1).view(self.SHAPE))
        self.beta = nn.Parameter(0.3 * noise(dim, seed=2).view(self.SHAPE))


def z_score(x, axes, eps):
    var, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) / (var + eps).sqrt()


class OverAllButTheBatch(Affine):
    def forward(self, x, tiny=0.02):
        y = z_score(x, torch.arange(1, x.dim()).tolist(), tiny)
        return (y.transpose(1, -1) * self.gamma + self.beta).transpose(1, -1)


class OverChannelsAndFrequencies(Affine):
    SHAPE = (1, -1, 1, 1)

    def forward(self, x, **ignored):
        return z_score(x, (1, 3), self.eps) * self.gamma + self.beta


class OverTimeAndLastChannels(Affine):
    def forward(self, x):
        return z_score(x, (1, 2), TINY) * self.gamma + self.beta


class OverTheBatch(Affine):
    def forward(self, x):
        return z_score(x, (0, 1), self.eps) * self.gamma + self.beta


class Transposed(Affine):
    def forward(self, x):
        y = F.layer_norm(x.transpose(1, -1), self.gamma.shape, self.gamma, self.beta, self.eps)
        return y.transpose(1, -1)


class TransposedAndCopied(Transposed):
    def forward(self, x):
        return super().forward(x).contiguous()


class Unbiased(Affine):
    def forward(self, x):
        centered = x - x.mean(-1, keepdim=True)
        return centered * (x.var(-1, keepdim=True) + self.eps).rsqrt() * self.gamma + self.beta


class UnbiasedDeviation(Affine):
    SHAPE = (-1, 1)

    def forward(self, x):
        std, mean = torch.std_mean(x, (1, 2), keepdim=True)
        return self.gamma * (x - mean) / (std + self.eps) + self.beta


class KeepsTheMean(Affine):
    def forward(self, x):
        return (
            x / (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt() * self.gamma + self.beta
        )


class RootThenEps(Affine):
    def forward(self, x):
        rms = x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5
        return x / (rms + self.eps) * (1 + self.gamma) + self.beta


class UnitTimesRoot(Affine):
    SHAPE = (1, -1, 1, 1)

    def forward(self, x):
        return F.normalize(x, dim=1) * x.shape[1] ** 0.5 * self.gamma + self.beta


class Response(Affine):
    SHAPE = (-1, 1)

    def forward(self, x):
        lengths = x.norm(dim=2, keepdim=True)
        return x + x * self.gamma * lengths / (lengths.mean(1, keepdim=True) + self.eps) + self.beta


class GroupsLast(nn.GroupNorm):
    def __init__(self, dim):
        super().__init__(2, dim)

    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class BatchLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = [
    (OverAllButTheBatch, SPEECH, "layer norm, over axes 1, 2 of 3"),
    slow(OverAllButTheBatch, IMAGE, "layer norm"),
    slow(OverChannelsAndFrequencies, IMAGE, "layer norm, over axes 1, 3 of 4"),
    slow(OverTimeAndLastChannels, TOKENS, "layer norm, over axes 1, 2 of 3"),
    slow(OverTheBatch, TOKENS, "layer norm, over axes 0, 1 of 3"),
    (Transposed, IMAGE, "layer norm, over axis 1"),
    slow(TransposedAndCopied, SPEECH, "layer norm, over axis 1"),
    slow(Unbiased, TOKENS, "layer norm with an unbiased variance,"),
    (UnbiasedDeviation, SPEECH, "an unbiased variance and eps outside the root"),
    slow(KeepsTheMean, TOKENS, "variance norm"),
    slow(RootThenEps, TOKENS, "RMS norm with eps outside the root"),
    slow(UnitTimesRoot, IMAGE, "L2 norm with eps as the least divisor"),
    slow(Response, SPEECH, "global response norm"),
    slow(GroupsLast, TOKENS, "group norm, channels last"),
    (BatchLast, TOKENS, "batch norm, channels last"),
]


def registered(cls, width=WIDTH):
    anynorm.nn.register(cls)
    return cls(width)


def variant(forward, base=Affine):
    return type("Variant", (base,), {"forward": forward})


@pytest.mark.parametrize(("cls", "shape", "words"), CASES)
def test_a_written_norm_runs_on_kernels_with_the_stock_results(cls, shape, words):
    stock, x = registered(cls), noise(*shape) / 3
    ours = pickle.loads(pickle.dumps(converted(stock)))

    assert_like_float64(ours, stock, x, steps=2)

    assert words in anynorm.report(ours) and "; ran on cpu\n" in anynorm.report(ours)
    for each in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)) * 2:  # Then by a shortcut.
        y, expected = ours(each), stock(each)
        assert y.stride() == expected.stride()
        torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("compiler", ["aot_eager", slow("anynorm"), slow("inductor")])
@pytest.mark.parametrize("cls", [OverAllButTheBatch, slow(Transposed), slow(UnbiasedDeviation)])
def test_a_written_norm_compiles_whole_for_any_length(cls, compiler):
    torch.compiler.reset()
    stock = registered(cls)
    compiled = torch.compile(converted(stock), fullgraph=True, dynamic=True, backend=compiler)

    for length in (11, 6):
        compiled.zero_grad()
        assert_like_float64(compiled, stock, noise(3, WIDTH, length))


@pytest.mark.parametrize("further", [(0.5,), (None,)])
def test_a_further_argument_that_is_given_has_its_stock_effect(further):
    stock = registered(
        variant(lambda self, x, f=2: z_score(x, -1, TINY) * self.gamma * (f or 3) + self.beta)
    )
    ours, x = converted(stock), noise(*TOKENS)

    assert torch.equal(ours(x, *further), stock(x, *further))
    assert "ran on its stock forward" in anynorm.report(ours)


CHANGES = {
    "a default": (
        OverAllButTheBatch,
        lambda patch, norm: patch.setattr(OverAllButTheBatch.forward, "__defaults__", (0.5,)),
    ),
    "a helper": (
        OverAllButTheBatch,
        lambda patch, norm: patch.setitem(globals(), "z_score", lambda x, *_: x),
    ),
    "the weight's shape": (
        UnbiasedDeviation,
        lambda patch, norm: [
            setattr(norm, name, nn.Parameter(noise(1, WIDTH))) for name in ("gamma", "beta")
        ],
    ),
    "eps": (UnbiasedDeviation, lambda patch, norm: setattr(norm, "eps", 2.0)),
}


@pytest.mark.parametrize(("cls", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_after_convert_has_its_stock_effect(monkeypatch, cls, change):
    stock, x = registered(cls), noise(2, WIDTH, WIDTH)
    ours = converted(stock)
    before = [ours(x) for _ in range(3)][-1]

    for norm in (stock, ours):
        change(monkeypatch, norm)

    assert not torch.allclose(stock(x), before, atol=1e-2)
    torch.testing.assert_close(ours(x), stock(x))


def layer(self, x):
    return z_score(x, -1, self.eps) * self.gamma + self.beta


def over_time(self, x):
    return z_score(x, (1, 2), self.eps) * self.gamma + self.beta


def without_zeros(self, x):
    mean = x.sum(-1, keepdim=True) / (x != 0).sum(-1, keepdim=True)
    return (x - mean) / (x.var(-1, keepdim=True) + self.eps).sqrt() * self.gamma + self.beta


def by_length(change):
    """An L2 norm that divides by `change(length)`."""
    return lambda self, x: x / change(x.norm(dim=-1, keepdim=True)) * self.gamma + self.beta


def by_first_frames(self, x):
    var, mean = torch.var_mean(x[:, :100], 1, keepdim=True)
    return (x - mean) / (var + self.eps).sqrt() * self.gamma + self.beta


def unless(is_left_alone):
    return lambda self, x: x if is_left_alone(x) else layer(self, x)


# No small random example tells any of these from a formula that anynorm has.
HIDDEN = {
    "a clamp far out": (lambda self, x: layer(self, x).clamp(-1e6, 1e6), "clamp"),
    "NaN as zero": (lambda self, x: layer(self, x.nan_to_num()), "nan_to_num"),
    "a branch for long inputs": (
        lambda self, x: layer(self, x) * (2 if x.shape[1] > 999 else 1),
        "sizes",
    ),
    "a branch for one sample": (
        lambda self, x: x if x.size(0) - 1 + 1 == 1 else over_time(self, x),
        "sizes",
    ),
    "a branch for square inputs": (
        lambda self, x: x if x.shape[-2] == x.shape[-1] else layer(self, x),
        "sizes",
    ),
    "a branch for infinities": (lambda self, x: x if x.isinf().any() else layer(self, x), "values"),
    "zeros as padding": (without_zeros, "applies ne,"),
    "a mean that omits NaN": (
        lambda self, x: (
            x / (x.square().nanmean(-1, keepdim=True) + self.eps).sqrt() * self.gamma + self.beta
        ),
        "nanmean",
    ),
    "ghost batches": (
        lambda self, x: (
            torch.cat([z_score(part, 0, self.eps) for part in x.split(16)]) * self.gamma + self.beta
        ),
        "split",
    ),
    "the first frames' statistics": (by_first_frames, "a part of an axis"),
    "a length of 1 for 0": (by_length(lambda n: torch.where(n == 0, 1, n)), "no formula"),
    "a floor far down": (by_length(lambda n: n.clamp_min(torch.finfo().tiny)), "no formula"),
    "a ceiling far up": (by_length(lambda n: n.clamp(1e-12, 1e18)), "clamp"),
    "a branch by len": (unless(lambda x: len(x) > 99), "sizes"),
    "a branch by seconds": (unless(lambda x: x.shape[1] / 16000 > 30), "sizes"),
    "a branch by a difference": (unless(lambda x: x.shape[1] - 512 > 0), "sizes"),
    "a branch by a quotient": (unless(lambda x: x.shape[1] // 512), "sizes"),
    "a branch by a negated size": (unless(lambda x: -x.shape[1] < -999), "sizes"),
    "a branch by int": (lambda self, x: x if int(x.shape[1]) > 999 else layer(self, x), "sizes"),
    "a branch by a root": (unless(lambda x: math.sqrt(x.shape[1]) > 99), "sizes"),
    "a branch by a shape's product": (unless(lambda x: x.shape[:2].numel() // 999), "sizes"),
    "a second eps": (
        lambda self, x: (
            (x - x.mean(-1, keepdim=True))
            / ((x.var(-1, keepdim=True) + 1e-9).sqrt() + 1e-6)
            * self.gamma
            + self.beta
        ),
        "no formula",
    ),
    "a gain by another axis": (
        lambda self, x: F.normalize(x, dim=-1) * x.shape[0] ** 0.5 * self.gamma + self.beta,
        "no formula",
    ),
}


@pytest.mark.parametrize(("forward", "words"), HIDDEN.values(), ids=HIDDEN)
def test_a_class_that_differs_only_on_other_inputs_is_refused(forward, words):
    with pytest.raises(ValueError, match=words):
        anynorm.nn.register(variant(forward))


@pytest.mark.slow
def test_an_unbiased_variance_is_found_in_a_wide_norm_too():
    stock = registered(Unbiased, width=16384)

    assert "unbiased" in anynorm.report(converted(stock))


def test_an_unbiased_variance_of_one_value_is_nan_as_in_the_stock_class():
    class OverTime(nn.Module):
        def forward(self, x):
            return (x - x.mean(2, keepdim=True)) / (x.std(2, keepdim=True) + 1e-3)

    anynorm.nn.register(OverTime)

    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert converted(OverTime())(noise(2, 3, 1)).isnan().all()


def test_a_constant_sample_has_the_stock_gradients_with_eps_outside_the_root():
    stock, x = registered(UnbiasedDeviation), noise(*SPEECH)
    x[1] = 2.0

    assert_like_float64(converted(stock), stock, x)


@pytest.mark.parametrize(
    ("cls", "axis"),
    [
        (OverAllButTheBatch, 2),
        slow(UnbiasedDeviation, 2),
        slow(OverTimeAndLastChannels, 1),
        slow(Response, 2),
    ],
)
def test_a_written_norm_over_time_leaves_padding_out(cls, axis):
    stock, x = registered(cls), noise(*SPEECH).movedim(2, axis)
    ours, lengths = converted(stock), torch.tensor([11, 4, 7])

    with anynorm.masked(ours, torch.arange(11) < lengths[:, None]):
        y = ours(x)

    for index, length in enumerate(lengths.tolist()):
        alone = copy.deepcopy(stock).double()(x[index, None].narrow(axis, 0, length).double())
        assert_close(y[index, None].narrow(axis, 0, length), alone, scale=2.0)


def test_a_class_that_wraps_a_stock_norm_needs_nothing_more():
    class TimeMajorNorm(nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.inner = nn.InstanceNorm1d(dim)

        def forward(self, x):
            return self.inner(x.transpose(1, 2)).transpose(1, 2)

    stock = registered(TimeMajorNorm)
    ours = converted(stock)

    assert_like_float64(ours, stock, noise(*TOKENS))
    assert anynorm.report(ours).endswith("1 InstanceNorm1d (inner): ran on cpu\nskipped: 0")


def holding_statistics():
    module = variant(lambda self, x: x - self.running_mean)(WIDTH)
    module.register_buffer("running_mean", torch.zeros(WIDTH))
    module.register_buffer("running_var", torch.ones(WIDTH))
    return module


@pytest.mark.parametrize(
    "module",
    [
        variant(lambda self, x: layer(self, x))(WIDTH),
        variant(lambda self, x: x * x.square().mean(-1, keepdim=True) ** -0.5)(WIDTH),
        variant(lambda self, x: F.group_norm(x, 2))(WIDTH),
        holding_statistics(),
    ],
)
def test_report_lists_an_unknown_class_by_what_it_computes_or_holds(module):
    assert "1 Variant (the model itself): its class is unknown" in anynorm.report(module)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * self.gamma + self.beta,
        lambda self, x: (x - self.mean) / self.std,
        lambda self, x: F.linear(x, F.normalize(self.gamma)),
        lambda self, x: torch.cat([x.mean(-1), x.std(-1)], 1),
        lambda self, x, target: (x - target).norm(),
    ],
    ids=["scale", "given statistics", "normalized weight", "pooling", "loss"],
)
def test_report_lists_no_other_layer(forward):
    assert anynorm.report(variant(forward)(WIDTH)).endswith("skipped: 0")
