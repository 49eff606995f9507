"""Asking for gradients: through `backward`, and through autograd."""

import itertools

import numpy as np
import pytest
import torch

from anynorm import Grads, Stats, backward, batch_norm, group_norm, instance_norm, layer_norm
from anynorm.testing import assert_close
from tests.support import (
    NORMS,
    arguments,
    assert_same_bits,
    channels_last,
    check,
    contiguous,
    evaluate,
    noise,
    oracle,
)

SHAPE = (2, 6, 5, 7)
DY = noise(SHAPE, seed=9)
NAMES = ("input", "weight", "bias")
SUBSETS = [names for n in (1, 2) for names in itertools.combinations(NAMES, n)]
ABSENT = [(), ("weight",), ("bias",), ("weight", "bias")]
SWEEPS = [(layer_norm, contiguous), (group_norm, contiguous), (group_norm, channels_last)]
sweeps = pytest.mark.parametrize(("fn", "layout"), SWEEPS)


def assert_gradients(found, names, fn, given):
    """`found` has the right gradient for each of `names`, and no other."""
    assert {name for name, gradient in found.items() if gradient is not None} == set(names)
    expected = oracle.Truth(fn.__name__, **given).gradients(DY)
    for name in names:
        assert_close(found[name], expected[name].value, scale=expected[name].scale, gradient=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("fn", NORMS)
def test_backward_recomputes_statistics_and_gives_every_operands_gradient(backend, fn):
    given = arguments(fn, noise(SHAPE))

    grads = backend.run(backward, fn, DY, **given)

    assert isinstance(grads, Grads)
    assert not isinstance(grads, tuple)
    assert_gradients(vars(grads), given.keys() & NAMES, fn, given)


@sweeps
@pytest.mark.parametrize("absent", ABSENT[1:], ids="-".join)
def test_weight_and_bias_are_each_optional(backend, fn, layout, absent):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE)), **dict.fromkeys(absent)))


@sweeps
@pytest.mark.parametrize("wrt", SUBSETS, ids="-".join)
def test_wrt_names_the_gradients_that_are_wanted(backend, fn, layout, wrt):
    given = arguments(fn, layout(noise(SHAPE)))

    grads = backend.run(backward, fn, layout(DY), **given, wrt=wrt)

    assert_gradients(vars(grads), wrt, fn, given)


def test_wrt_may_name_an_absent_bias(backend):
    given = arguments(layer_norm, noise(SHAPE))

    grads = backend.run(backward, layer_norm, DY, **given | {"bias": None}, wrt="bias")

    assert_gradients(vars(grads), ["bias"], layer_norm, given)


def test_statistics_saved_by_another_library_will_do(backend):
    given = arguments(instance_norm, noise(SHAPE))
    truth = oracle.Truth("instance_norm", **given)
    mean, rstd = truth.mean.astype(np.float32), ((truth.var + 1e-5) ** -0.5).astype(np.float32)

    grads = backend.run(
        backward, instance_norm, DY, **given, saved=Stats.from_rstd(mean, rstd, 1e-5)
    )

    assert_gradients(vars(grads), NAMES, instance_norm, given)


def test_backward_leaves_running_statistics_alone(backend):
    running = {"running_mean": noise(6), "running_var": noise(6, mean=9)}
    given = backend.place(arguments(batch_norm, noise(SHAPE), **running))

    backend(backward, batch_norm, backend.array(DY), **given)

    for name, before in running.items():
        assert_same_bits(given[name], before)


def test_gradients_that_are_equal_are_separate_arrays(backend):
    given = arguments(layer_norm, noise(SHAPE), pre_add=noise(SHAPE, seed=3), residual=DY)
    dy = backend.array(DY)

    grads = backend(backward, layer_norm, dy, **backend.place(given))
    grads.input[...] = grads.residual[...] = 0

    assert_same_bits(dy, DY)
    assert_gradients({"pre_add": grads.pre_add}, ["pre_add"], layer_norm, given)


@pytest.mark.only("torch")
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize(
    ("fn", "layout"),
    [
        # Nearly every mix is a kernel of its own.
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in SWEEPS))
        for pair in itertools.product(NORMS, (contiguous, channels_last))
    ],
)
def test_autograd_serves_any_mix_of_operands_and_requires_grad(backend, fn, layout):
    for absent, tracked in itertools.product(ABSENT, [*SUBSETS, NAMES]):
        given = arguments(fn, layout(noise(SHAPE)))
        given = {name: value for name, value in given.items() if name not in absent}
        if not given.keys() >= set(tracked):
            continue
        placed = backend.place(given)
        for name in tracked:
            placed[name].requires_grad_()

        backend(fn, **placed).backward(backend.array(layout(DY)))

        found = {name: placed[name].grad for name in given.keys() & NAMES}
        assert_gradients(found, tracked, fn, given)


@pytest.mark.only("torch")
@pytest.mark.parametrize("fn", NORMS)
def test_autograd_agrees_with_finite_differences(backend, fn):
    given = backend.place(arguments(fn, noise((2, 4, 3), "float64")))
    names = [name for name in NAMES if name in given]

    def function(*tensors):
        return backend(fn, **given | dict(zip(names, tensors, strict=True)))

    tensors = [given[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("options", "large"),
    [
        ({}, ["input"]),
        ({"activation": "relu"}, ["input"]),
        ({"residual": DY}, ["input"]),
        ({"residual": DY, "activation": "relu"}, ["input", "residual"]),
    ],
    ids=["plain", "relu", "residual", "residual-relu"],
)
def test_autograd_saves_no_large_array_but_the_input_and_residual(backend, options, large):
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        given = arguments(batch_norm, noise(SHAPE), **options)
        placed = evaluate(backend, batch_norm, **given, dy=DY).arguments

    found = sorted(tensor.data_ptr() for tensor in saved if tensor.numel() > SHAPE[1])
    assert found == sorted(placed[name].data_ptr() for name in large)


@pytest.mark.only("torch")
def test_eval_mode_gradients_ignore_later_changes_to_running_statistics(backend):
    running = {"running_mean": noise(6), "running_var": noise(6, mean=9), "training": False}
    given = arguments(batch_norm, noise(SHAPE), **running)
    placed = backend.place(given)
    tensors = [placed[name].requires_grad_() for name in NAMES]

    y = backend(batch_norm, **placed)
    backend(batch_norm, **placed | {"training": True, "momentum": 1.0})
    grads = torch.autograd.grad(y, tensors, backend.array(DY))

    assert_gradients(dict(zip(NAMES, grads, strict=True)), NAMES, batch_norm, given)
