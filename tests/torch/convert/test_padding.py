"""`masked` makes a converted model's norms leave padding out."""

import copy
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anynorm
from anynorm.testing import assert_close

from .common import noise

pytestmark = pytest.mark.sampled

LENGTH = 6  # Of 9 positions.
MASK = torch.arange(9).expand(2, 9) < LENGTH


@pytest.fixture
def example(library):
    return library("examples.padded_speech")


def test_a_clip_has_the_same_logits_alone_and_in_a_padded_batch(library, example):
    transformers = library("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2Config(conv_dim=(8,) * 7, num_attention_heads=2, **sizes)
    clips = [example.chirp(seconds) for seconds in (0.3, 0.2, 0.05)]

    found = example.errors(transformers.Wav2Vec2ForCTC(config).eval(), clips)
    stock, masked = zip(*found, strict=True)

    assert min(stock[1:]) > 1e-3
    assert max(masked) < 1e-5


@pytest.mark.slow
def test_it_has_with_pretrained_weights(example, capsys):
    example.main()

    assert capsys.readouterr().out.count("with a mask") == len(example.SECONDS)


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


class Again(torch.autograd.Function):
    """Checkpointing as libraries write it for themselves."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return None, x.grad


reentrant = partial(checkpoint, use_reentrant=True)
plain = partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "plain": plain,
    "own": Again.apply,
    "plain in reentrant": lambda f, x: reentrant(lambda x: plain(f, x).sin(), x),
    "reentrant in plain": lambda f, x: plain(lambda x: reentrant(f, x).sin(), x),
    "plain in plain": lambda f, x: plain(lambda x: plain(f, x).sin(), x),
    "reentrant in reentrant": lambda f, x: reentrant(lambda x: reentrant(f, x).sin(), x),
}


def gradient_of_two_batches(model, run, first, second, around_backward):
    """Each batch has its own block. One backward pass serves both."""
    x = noise(2, 4, 9).requires_grad_()
    with first:
        loss = (run(model, x) * noise(2, 4, 9, seed=1)).sum()
    with second:
        loss = loss + (run(model, 2 * x) * noise(2, 4, 9, seed=2)).sum()
    with around_backward:
        loss.backward()
    return x.grad


def checkpointed_cases():
    """Compiling takes seconds, so the quick set compiles each kind of checkpoint at most once."""
    quick = {("reentrant", True), ("plain", False), ("own", True), ("reentrant in plain", True)}
    for case in itertools.product(CHECKPOINTS, [False, True]):
        yield pytest.param(*case, False)
        yield pytest.param(*case, True, marks=() if case in quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "backward_has_a_block", "compiled"), list(checkpointed_cases()))
def test_a_checkpointed_region_gets_its_own_mask_again(name, backward_has_a_block, compiled):
    model = anynorm.convert(network()[2:])
    called = torch.compile(model, backend="anynorm") if compiled else model

    def gradient(run):
        third = anynorm.masked(model, ~MASK) if backward_has_a_block else nullcontext()
        first = anynorm.masked(model, MASK)
        return gradient_of_two_batches(called, run, first, nullcontext(), third)

    expected = gradient(lambda f, x: f(x).sin() if " in " in name else f(x))

    assert torch.equal(gradient(CHECKPOINTS[name]), expected)


@pytest.mark.parametrize("run", [reentrant, plain], ids=["reentrant", "plain"])
@pytest.mark.parametrize("kind", ["array", "function"])
def test_the_mask_may_go_on_to_the_next_batch_before_backward(run, kind):
    model, mask = anynorm.convert(network()), MASK.numpy().copy()

    @contextmanager
    def block(values):
        mask[:] = values
        with anynorm.masked(model, mask if kind == "array" else lambda module, x: mask):
            yield

    found, expected = (
        gradient_of_two_batches(model, each, block(MASK), block(~MASK), nullcontext())
        for each in (run, lambda f, x: f(x))
    )

    assert torch.equal(found, expected)


@pytest.mark.parametrize("run", [reentrant, plain], ids=["reentrant", "plain"])
def test_a_block_may_be_inside_a_checkpointed_region(run):
    model = anynorm.convert(network())

    def region(x):
        x = model(x)
        with anynorm.masked(model, MASK):
            return model(x)

    found, expected = (
        gradient_of_two_batches(region, each, *[nullcontext()] * 3)
        for each in (run, lambda f, x: f(x))
    )

    assert torch.equal(found, expected)


def test_a_second_run_that_cannot_be_traced_to_its_block_raises():
    model, x = anynorm.convert(network()), noise(2, 4, 9).requires_grad_()
    with anynorm.masked(model, MASK):
        y = x * 2
        y.register_hook(lambda dy: dy * model(dy))

    with pytest.raises(RuntimeError, match="call backward inside the block"):
        y.sum().backward()


def test_a_mask_lives_no_longer_than_the_graph_that_needs_it():
    model, x = anynorm.convert(network()), noise(2, 4, 9).requires_grad_()

    def mask(module, x):
        return MASK

    alive = weakref.ref(mask)
    with anynorm.masked(model, mask):
        y = plain(model, x)
    del mask, y

    assert alive() is None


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


def test_each_thread_has_its_own_block():
    model, x = anynorm.convert(nn.GroupNorm(2, 4)), noise(2, 4, 9)
    unmasked = model(x)

    def in_own_block():
        with anynorm.masked(model, ~MASK):
            return model(x)

    with anynorm.masked(model, MASK), ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(model, x).result(), unmasked)
        assert_close(other.submit(in_own_block).result()[..., LENGTH:], exact(x[..., LENGTH:]))
        assert_close(model(x)[..., :LENGTH], exact(x[..., :LENGTH]))


def exact(x):
    return nn.functional.group_norm(x.double(), 2)


def test_a_block_may_be_inside_a_compiled_function():
    model, x = anynorm.convert(nn.GroupNorm(2, 4)), noise(2, 4, 9)

    @torch.compile(backend="anynorm")
    def both(x):
        with anynorm.masked(model, MASK):
            y = model(x)
        return y, model(x)

    for padded, whole in (both(x), both(x)):
        assert_close(padded[..., :LENGTH], exact(x[..., :LENGTH]))
        assert_close(whole, exact(x))


def test_a_sigmoid_gives_the_same_fused_or_not(library):
    block = library("torchvision.ops").Conv2dNormActivation(
        4, 4, activation_layer=nn.Sigmoid, inplace=None
    )
    x, mask = noise(2, 4, 3, 9), MASK[:, None].expand(2, 3, 9)

    with anynorm.masked(anynorm.convert(block), mask):
        fused, separate = block(x), block[2](block[1](block[0](x)))

    assert torch.equal(fused, separate) and (fused[..., LENGTH:] == 0.5).all()


@pytest.mark.parametrize(
    "forward",
    [
        lambda module, x: anynorm.group_norm(x, 1),
        lambda module, x: anynorm.group_norm(x.mT, 1, channel_axis=-1).mT,
        lambda module, x: anynorm.standardize(x, (1, 2)),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_mask_reaches_the_functions_that_a_registered_forward_calls(forward, compiled):
    class Own(nn.Module):
        def forward(self, x):
            return nn.functional.group_norm(x, 1)

    anynorm.nn.register(Own, forward)
    norm, x = anynorm.convert(Own()), noise(2, 4, 9)

    with anynorm.masked(norm, MASK):
        padded = torch.compile(norm, backend="aot_eager")(x) if compiled else norm(x)

    assert_close(padded[..., :LENGTH], Own()(x[..., :LENGTH].double()))


def test_a_registered_forward_that_takes_no_mask_raises():
    class Own(nn.Module):
        def forward(self, x):
            return x - x.mean(-1, keepdim=True)

    anynorm.nn.register(Own, Own.forward)
    norm = anynorm.convert(Own())

    with pytest.raises(ValueError, match="none of anynorm's functions"), anynorm.masked(norm, MASK):
        norm(noise(2, 4, 9))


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

    with pytest.warns(UserWarning, match="padding may count in 1,"), anynorm.masked(model, MASK):
        with pytest.raises(ValueError, match="1 is not converted, so padding would count"):
            model(torch.randn(2, 4, 9))
        with pytest.raises(ValueError, match="0 cannot take a mask: TorchScript"):
            torch.jit.script(model)
        with pytest.raises(ValueError, match="0 cannot take a mask: DataParallel"):
            model[0]._replicate_for_data_parallel()
        with pytest.raises(ValueError, match="0 cannot take a mask: a tracer"):
            torch.fx.symbolic_trace(model)
        with pytest.raises(ValueError, match="0 cannot take a mask: verify"):
            anynorm.verify(model, torch.randn(2, 4, 9))
    assert not model[1]._forward_pre_hooks
