"""What a training script does around a norm."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anynorm
from anynorm._torch import compat
from anynorm.testing import assert_close
from tests.support import assert_same_bits
from tests.torch.cases import (
    CPU,
    IMAGE,
    Tagged,
    assert_same_step,
    case,
    check_through,
    differentiable,
    every_case,
    exact_step,
    images,
    network,
    step,
)


def gradients(function, leaves):
    for leaf in leaves:
        leaf.grad = None
    function(*leaves).sin().sum().backward()
    return [leaf.grad for leaf in leaves]


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(name, reentrant):
    function, leaves = differentiable(name)
    found = gradients(partial(checkpoint, function, use_reentrant=reentrant), leaves)

    assert all(map(torch.equal, found, gradients(function, leaves)))


def test_selective_checkpointing_gives_the_same_gradients():
    function, leaves = differentiable("group")
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mean.dim])
    run = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)

    for found, expected in zip(gradients(run, leaves), gradients(function, leaves), strict=True):
        assert_close(found, expected, gradient=True)


@every_case
def test_saved_tensors_may_come_back_in_another_layout(name):
    def hooked(fn):
        pack, unpack = (lambda t: torch.stack([t, t], -1).detach()), (lambda t: t[..., 0])

        def run(**keywords):
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                return fn(**keywords)

        return run

    check_through(hooked, name)


def test_backward_keeps_one_large_tensor_and_nothing_outside_the_hooks():
    x, shift, residual = (images(seed=seed).requires_grad_() * 1 for seed in range(3))
    sizes, originals = [], [weakref.ref(t) for t in (x, shift, residual)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), lambda _: None):
        y, _ = anynorm.layer_norm(x, 5, pre_add=shift, residual=residual, return_sum=True)
    del x, shift, residual
    gc.collect()

    assert y.grad_fn is not None and sizes.count(IMAGE) == 1
    assert [original() for original in originals] == [None] * 3


@every_case
def test_inference_mode_gives_the_same_bits(name):
    fn, arguments = case(name)
    arguments |= {"return_sum": False, "return_stats": False}
    with torch.inference_mode():
        y = fn(**CPU.place(arguments))

    assert y.is_inference()
    assert_same_bits(y, fn(**CPU.place(arguments)))


@every_case
def test_the_output_may_be_changed_in_place(name):
    function, leaves = differentiable(name)
    found = gradients(lambda *leaves: function(*leaves).mul_(2).relu_(), leaves)

    assert all(map(torch.equal, found, gradients(lambda *a: (function(*a) * 2).relu(), leaves)))


def test_an_input_changed_before_backward_is_noticed():
    x = images().requires_grad_() * 1
    y = anynorm.layer_norm(x, 5)
    with torch.no_grad():
        anynorm.layer_norm(x, 5, out=x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_repeated_call_follows_each_change_of_its_arguments():
    x, weight = images(4, 4), images(4)
    anynorm.layer_norm(x, 4, weight)
    for other in (x.T, x._neg_view(), x.double(), x.clone().requires_grad_()):
        y = anynorm.layer_norm(other, 4, weight)

        assert (y.dtype, y.requires_grad) == (other.dtype, other.requires_grad)
        assert_close(y, anynorm.layer_norm(other.double(), 4, weight, backend="reference"))


def test_a_model_trains_under_autocast_with_the_stock_dtypes():
    dtypes = {}
    for nn in (anynorm.nn, torch.nn):
        model, seen = network(nn)[:-1], dtypes.setdefault(nn, [])
        for layer in model:
            layer.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y.dtype))
        with torch.autocast("cpu"):
            y = model(images())
        y.sum().backward()
        seen += [parameter.grad.dtype for parameter in model.parameters()]

    assert dtypes[anynorm.nn] == dtypes[torch.nn]


def test_a_repeated_call_follows_autocast(monkeypatch, fresh_calls):
    # As on a GPU, where autocast has a rule for layer norm.
    monkeypatch.setattr(compat.tensors, "_has_kernel", lambda *_: True)
    x, dtypes = images(13, 3).bfloat16(), []
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            dtypes.append(anynorm.layer_norm(x, 3).dtype)

    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("name", ["eps", "weight_offset"])
def test_a_tensor_is_refused_where_its_changes_and_gradient_would_be_lost(name):
    with pytest.raises(TypeError, match=f"layer_norm: {name}=.* must be a plain number"):
        anynorm.layer_norm(images(), 5, images(5), **{name: torch.tensor(0.5)})


def test_module_and_tensor_hooks_change_the_step_as_they_do_the_stock_one():
    def hooked(model):
        model[3].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        model[5].register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,))
        model[7].register_forward_hook(lambda _, __, y: y.register_hook(torch.sin) and None)
        model[7].weight.register_hook(lambda gradient: gradient * 3)
        return model

    exact = step(hooked(network(torch.nn).double()), images().double())
    assert_same_step(step(hooked(network()), images()), exact)


def test_a_model_trains_under_a_default_device():
    with torch.device("cpu"):
        assert_same_step(step(network(), images()), exact_step(images()))


@every_case
def test_a_subclass_sees_one_call_and_keeps_its_class(name):
    def tagged(fn):
        def run(input, **keywords):
            y, *rest = fn(input.as_subclass(Tagged), **keywords)
            assert type(y) is Tagged and y.tag == fn.__name__
            return y.as_subclass(torch.Tensor), *rest

        return run

    check_through(tagged, name)


def test_a_subclass_gets_an_error_that_names_the_function_once():
    with pytest.raises(ValueError, match=r"^group_norm: num_groups=4 must"):
        anynorm.group_norm(images().as_subclass(Tagged), 4)


def test_a_prepared_call_works_under_a_transform():
    x = images()
    prepared = anynorm.prepare(anynorm.layer_norm, x[0], 5)

    assert_close(torch.vmap(prepared)(x), anynorm.layer_norm(x.double(), 5))
