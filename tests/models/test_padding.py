"""`masked` makes a converted model's norms leave padding out."""

import copy
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anynorm
from anynorm.testing import assert_close

LENGTH = 6  # Of 9 positions.
MASK = torch.arange(9).expand(2, 9) < LENGTH


@pytest.fixture
def example(library):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/padded_speech.py"))


def test_a_clip_has_the_same_logits_alone_and_in_a_padded_batch(library, example):
    transformers = library("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2Config(conv_dim=(8,) * 7, num_attention_heads=2, **sizes)
    clips = [example["chirp"](seconds) for seconds in (0.3, 0.2, 0.05)]

    found = example["errors"](transformers.Wav2Vec2ForCTC(config).eval(), clips)
    stock, masked = zip(*found, strict=True)

    assert min(stock[1:]) > 1e-3
    assert max(masked) < 1e-5


@pytest.mark.slow
def test_it_has_with_pretrained_weights(example, capsys):
    example["main"]()

    assert capsys.readouterr().out.count("with a mask") == len(example["SECONDS"])


def network():
    norms = nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True), nn.GroupNorm(2, 4)
    return nn.Sequential(*(layer for norm in norms for layer in (nn.Conv1d(4, 4, 1), norm)))


def step(model, run, x):
    """The output at the positions that count, and then the gradients and buffers."""
    y = run(x)[..., :LENGTH]
    (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum().backward()
    buffers = [each for each in model.buffers() if each.is_floating_point()]
    return [y.detach(), *(each.grad for each in model.parameters()), *buffers]


def watched(model):
    def run(x):
        with FlopCounterMode(display=False):  # Unmasked, this gets the stock forwards.
            return model(x)

    return run


ROUTES = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "dispatch mode": watched,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_padded_batch_trains_as_the_one_without_padding_does(route):
    stock, x = network(), torch.randn(2, 4, 9)
    model = anynorm.convert(copy.deepcopy(stock))
    expected = step(stock.double(), stock, x[..., :LENGTH].double())
    x[..., LENGTH:] = 1e3

    with anynorm.masked(model, MASK):
        found = step(model, ROUTES[route](model), x)

    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-4)


def test_a_checkpointed_region_is_masked_again_in_backward():
    model, x = anynorm.convert(network()), torch.randn(2, 4, 9, requires_grad=True)

    with anynorm.masked(model, MASK.numpy().astype(int)):
        (expected,) = torch.autograd.grad(model(x).sin().sum(), x)
        (found,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sin().sum(), x)

    assert torch.equal(found, expected) and not found[..., LENGTH:].any()


def test_a_function_chooses_each_norms_mask_and_layer_norm_gets_none():
    model = nn.Sequential(nn.GroupNorm(1, 4), nn.AvgPool1d(3), nn.GroupNorm(2, 4), nn.LayerNorm(3))
    x, asked = torch.randn(2, 4, 9), []

    def mask(module, x):
        asked.append(module)
        return MASK[:, ::3] if module is model[2] else None

    expected = model[3](anynorm.group_norm(model[:2](x), 2, mask=MASK[:, None, ::3]))
    with anynorm.masked(anynorm.convert(model), mask):
        assert_close(model(x), expected, scale=10)
    assert asked == [model[0], model[2]]


def test_the_block_leaves_nothing_behind_and_may_be_nested():
    norm, x = anynorm.convert(nn.GroupNorm(1, 4)), torch.randn(2, 4, 9)
    before = set(vars(norm))

    with pytest.raises(KeyError), anynorm.masked(norm, MASK):
        with anynorm.masked(norm, ~MASK):
            assert not norm(x)[..., :LENGTH].any()
        assert not norm(x)[..., LENGTH:].any()
        raise KeyError

    assert set(vars(norm)) == before and norm(x).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK[:, :5], r"1 has an input of shape \(2, 4, 9\), so its mask must have shape \(2, 9\)"),
        (MASK[:, None], r"but has \(2, 1, 9\)"),
        (MASK[:1], r"but has \(1, 9\)"),
        (MASK.float().log(), "must be boolean, or hold only 0 and 1"),
        (lambda module, x: "all", "the mask for 1 is a str, but must be an array"),
        (None, "mask is a NoneType"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused_before_any_statistic_moves(mask, message):
    model = anynorm.convert(network())

    with pytest.raises((TypeError, ValueError), match=message), anynorm.masked(model, mask):
        model(torch.randn(2, 4, 9))

    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_a_model_that_is_not_converted_is_refused():
    with pytest.raises(ValueError, match="no converted norm"), anynorm.masked(network(), MASK):
        pass


def test_a_second_thread_cannot_replace_the_mask():
    model = anynorm.convert(network())

    with anynorm.masked(model, MASK), ThreadPoolExecutor(1) as other:
        entering = other.submit(anynorm.masked(model, MASK).__enter__)
        with pytest.raises(RuntimeError, match="another thread is masking this model"):
            entering.result()


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
def test_a_compiled_model_follows_the_block_in_and_out(compiler):
    torch.compiler.reset()
    model, x = anynorm.convert(nn.Sequential(nn.GroupNorm(2, 4))), torch.randn(2, 4, 9)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)

    for _ in range(2):
        assert_close(compiled(x), model(x))
        with anynorm.masked(model, MASK):
            padded = compiled(x)
        assert_close(padded[..., :LENGTH], model(x[..., :LENGTH]))


@pytest.mark.parametrize(
    ("path", "args", "shape"),
    [
        ("timm.layers.FilterResponseNormAct2d", (4,), (2, 4, 3, 9)),
        (
            "diffusers.models.autoencoders.autoencoder_kl_minimax_h3.MiniMaxH3VideoGroupNorm",
            (2, 4),
            (2, 4, 2, 3, 9),
        ),
    ],
)
def test_a_written_out_norm_over_pixels_takes_the_mask(library, path, args, shape):
    module, _, name = path.rpartition(".")
    stock, x = getattr(library(module), name)(*args), torch.randn(shape)
    ours = anynorm.convert(copy.deepcopy(stock))

    with anynorm.masked(ours, MASK[0].expand(2, *shape[2:])):
        padded = ours(x)

    assert_close(padded[..., :LENGTH], stock.double()(x[..., :LENGTH].double()))


def test_what_would_lose_the_mask_warns_or_raises():
    model = anynorm.convert(nn.Sequential(nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)), exclude="1")

    with pytest.warns(UserWarning, match="padding still counts in 1,"), anynorm.masked(model, MASK):
        with pytest.raises(ValueError, match="0 cannot take a mask: a tracer"):
            torch.fx.symbolic_trace(model)
        with pytest.raises(ValueError, match="0 cannot take a mask: verify"):
            anynorm.verify(model, torch.randn(2, 4, 9))
