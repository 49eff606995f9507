"""A repeated call of a module is one generated routine, which notices whatever has changed."""

import copy
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anynorm

from .common import converted, noise, shaken

X = noise(4, 8, 6, 6)
NORMS = {
    "batch": lambda library: nn.BatchNorm2d(8),
    "eval batch": lambda library: nn.BatchNorm2d(8).eval(),
    "instance": lambda library: nn.InstanceNorm2d(8, affine=True),
    "group": lambda library: nn.GroupNorm(2, 8),
    "layer": lambda library: nn.LayerNorm(64),
    "RMS": lambda library: nn.RMSNorm(64),
    "with activation": lambda library: library("timm.layers").BatchNormAct2d(8),
    "with identity": lambda library: library("timm.layers").BatchNormAct2d(8, apply_act=False),
    "permuted": lambda library: library("timm.layers").LayerNorm2d(8),
    "Llama": lambda library: library("transformers.models.llama.modeling_llama").LlamaRMSNorm(64),
    "sequence": lambda library: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()),
}


def frames(function, *arguments):
    """The names of the Python functions that a call enters, and its result."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        result = function(*arguments)
    finally:
        sys.setprofile(None)
    return names, result


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("height", [2, 512], ids=["small", "4 MiB"])
def test_a_call_enters_no_more_python_frames_than_the_stock_one(library, name, records, height):
    stock, x = NORMS[name](library), noise(4, 8, height, 64).requires_grad_()
    ours = converted(stock)

    with torch.set_grad_enabled(records):
        for _ in range(3):
            y = ours(x)
            if records:
                y.backward(x.detach())
        (found, y), (expected, stock_y) = frames(ours, x), frames(stock, x)

    assert len(found) <= len(expected), found
    if records:
        found, expected = (frames(each.backward, x.detach())[0] for each in (y, stock_y))
        assert len(found) <= len(expected) + 3, found


def norm_of(model):
    return next(each for each in model.modules() if isinstance(each, nn.BatchNorm2d))


def activation_of(model):
    return next(each for each in model.modules() if isinstance(each, nn.LeakyReLU))


def doubled(module, args, y):
    return 2 * y


def replace_activation(model, patch):
    owner, name = (model, "2") if isinstance(model, nn.Sequential) else (model, "act")
    setattr(owner, name, nn.Mish())


def patch_function(model, patch):
    patch.setattr(F, "leaky_relu", lambda x, *settings: x.abs())


def patch_class(model, patch):
    patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x.cos())


def hook_all_modules(model, patch):
    hooks = nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, args, y: y + isinstance(module, nn.LeakyReLU))


CHANGES = {
    "eval": lambda model, patch: model.eval(),
    "eps": lambda model, patch: setattr(norm_of(model), "eps", 0.5),
    "momentum": lambda model, patch: setattr(norm_of(model), "momentum", 0.7),
    "no momentum": lambda model, patch: setattr(norm_of(model), "momentum", None),
    "no tracking": lambda model, patch: setattr(norm_of(model), "track_running_stats", False),
    "new weight": lambda model, patch: setattr(
        norm_of(model), "weight", nn.Parameter(noise(8).to(norm_of(model).bias.dtype))
    ),
    "no bias": lambda model, patch: setattr(norm_of(model), "bias", None),
    "new counter": lambda model, patch: setattr(
        norm_of(model), "num_batches_tracked", torch.tensor(7.0)
    ),
    "frozen weight": lambda model, patch: norm_of(model).weight.requires_grad_(False),
    "slope": lambda model, patch: setattr(activation_of(model), "negative_slope", 0.5),
    "other activation": replace_activation,
    "dropout": lambda model, patch: [setattr(each, "p", 1.0) for each in dropouts(model)],
    "hook on the norm": lambda model, patch: norm_of(model).register_forward_hook(doubled),
    "hook on the activation": lambda m, patch: activation_of(m).register_forward_hook(doubled),
    "hook on the dropout": lambda m, patch: dropouts(m)[0].register_forward_hook(doubled),
    "hook on all modules": hook_all_modules,
    "forward on the instance": lambda m, patch: setattr(activation_of(m), "forward", torch.sin),
    "patched function": patch_function,
    "patched class": patch_class,
}


def dropouts(model):
    return [each for each in model.modules() if isinstance(each, nn.Dropout)]


def step(model, x):
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.backward(X.cos().to(y.dtype))
    found = y.detach(), x.grad, *model.buffers(), *(each.grad for each in model.parameters())
    return [each.double() for each in found if each is not None]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["sequence", "timm"])
def test_a_change_after_many_calls_has_its_stock_effect(library, monkeypatch, change, kind):
    if kind == "timm":
        stock = library("timm.layers").BatchNormAct2d(8)
        stock.drop, stock.act = nn.Dropout(0.0), nn.LeakyReLU(0.1)
    else:
        stock = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.0), nn.LeakyReLU(0.1))
    ours, stock = converted(shaken(stock)), stock.double()
    for _ in range(3):
        step(ours, X), step(stock, X.double())
    assert "run_module_norm" not in frames(ours, X.clone().requires_grad_())[0]
    stock(X.double())

    for model in (ours, stock):
        CHANGES[change](model, monkeypatch)

    for _ in range(3):
        torch.testing.assert_close(step(ours, X), step(stock, X.double()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [np.float64, torch.tensor])
def test_a_dropout_whose_rate_is_no_python_number_comes_on(kind):
    model = converted(nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(), nn.Tanh()))
    model[1].p = kind(0.0)
    for _ in range(3):
        model(X)

    model[1].p += 1

    assert not model(X).any()


def test_like_modules_share_a_routine_but_not_their_settings():
    stock = nn.Sequential(*(nn.BatchNorm2d(8, momentum=each) for each in (0.1, 0.5, 0.9)))
    ours, stock = converted(shaken(stock)), stock.double()

    for _ in range(4):
        torch.testing.assert_close(step(ours, X), step(stock, X.double()), rtol=1e-3, atol=1e-3)


def test_a_mask_a_mode_and_a_profiler_are_noticed():
    norm, mask = converted(nn.GroupNorm(2, 8)), (torch.arange(6) < 4).expand(4, 6, 6)
    for _ in range(3):
        norm(X)

    with anynorm.masked(norm, mask):
        assert not norm(X)[..., 4:].any()
    with FlopCounterMode(display=False):
        assert "NativeGroupNorm" in norm(X).grad_fn.name()
    with torch.profiler.profile() as profile:
        norm(X)
    assert "anynorm.group_norm" in [event.name for event in profile.events()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_counter_moves_as_the_stock_one_does_under_checkpointing(reentrant):
    stock = nn.BatchNorm2d(8)
    ours = converted(stock)

    for norm in (stock, ours) * 4:
        x = X.clone().requires_grad_()
        checkpoint(norm, x, use_reentrant=reentrant).sum().backward()

    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_refused_call_moves_nothing():
    norm = converted(nn.BatchNorm1d(8))
    for _ in range(3):
        norm(noise(4, 8))
    before = copy.deepcopy(norm.state_dict())

    with pytest.raises(ValueError, match="more than 1 value"):
        norm(noise(1, 8))

    torch.testing.assert_close(norm.state_dict(), before)


def test_a_shortcut_keeps_nothing_of_its_model_alive():
    model = converted(nn.Sequential(nn.BatchNorm2d(8), nn.PReLU()))
    for _ in range(3):
        y = model(X)
    alive = [weakref.ref(each) for each in (y, *model.modules(), *model.parameters())]

    del model, y
    gc.collect()

    assert not any(each() is not None for each in alive)


def test_dynamo_traces_no_shortcut_below_a_frame_that_it_has_given_up(monkeypatch):
    stock = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.LayerNorm(8))
    ours, x = converted(stock), noise(4, 8).to_sparse()  # Dynamo takes no sparse input.
    for _ in range(3):
        ours(x)
    traced, frames_of_dynamo = [], torch._dynamo.convert_frame
    compile_frame = frames_of_dynamo._compile

    def noting(code, *args, **kwargs):
        traced.append(code.co_name)
        return compile_frame(code, *args, **kwargs)

    monkeypatch.setattr(frames_of_dynamo, "_compile", noting)

    y = torch.compile(ours, backend="eager")(x)

    torch.testing.assert_close(y, stock.double()(x.double()).float())
    assert traced and "routine" not in traced
