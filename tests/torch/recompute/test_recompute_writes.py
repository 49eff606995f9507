"""`recompute` gives the gradients that autograd would, whatever writes behind its back."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import anynorm
from anynorm._torch.recompute import hooks
from tests.torch.cases import images

from .test_recompute import (
    SHAPE,
    assert_same,
    check,
    gradients,
    leaves,
    norm,
    recomputing,
    sees_outer_hooks,
)


def through_data(tensor):
    tensor.data.mul_(-2)


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= -2


def in_one_place(tensor):
    tensor.data[1, 2, 3, 4] += 1


def by_other_data(tensor):
    tensor.data = tensor.data * -2


def by_transposed_data(tensor):
    tensor.data = tensor.data.as_strided(SHAPE, (1, 4, 24, 216))


WRITES = [through_data, through_numpy, in_one_place, by_other_data, by_transposed_data]
STEPS = {
    "nothing": lambda y: y,
    "view": lambda y: y.view(SHAPE),
    "relu": F.relu,
    "relu_": F.relu_,
    "silu": F.silu,
    "silu_": partial(F.silu, inplace=True),
    "cast": torch.Tensor.double,
    "relu_, cast": lambda y: y.relu_().double(),
}


def copying_hooks():
    return saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


@pytest.mark.parametrize(
    "outer", [nullcontext, pytest.param(copying_hooks, marks=sees_outer_hooks)]
)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("step", STEPS)
def test_a_hidden_write_to_an_output_gives_autograds_gradients(step, write, outer):
    def function(moment, x, weight, bias, factor):
        def reach(now, tensor):
            if now == moment:
                write(tensor)

        y = norm(x, weight, bias)
        reach("output, at once", y)
        z = STEPS[step](y)
        reach("output, after the step", y)
        reach("result, at once", z)
        loss = (z * factor).sum()
        reach("output, once saved", y)
        reach("result, once saved", z)
        loss = loss + (norm(factor, weight, bias) * x).sum()
        reach("result, after another norm", z)
        return loss

    for moment in (
        *("output, at once", "output, after the step", "output, once saved"),
        *("result, at once", "result, once saved", "result, after another norm"),
    ):
        run = partial(function, moment)
        with outer():
            assert_same(gradients(recomputing(run), leaves()), gradients(run, leaves()))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("through", [lambda y: y, torch.Tensor.detach], ids=["itself", "an alias"])
def test_an_output_may_be_written_to_after_the_block(through, write):
    def found(block):
        x, weight, bias, factor = inputs = leaves()
        with block():
            y = norm(x, weight, bias)
            loss, y = (y * factor).sum(), through(y)
        write(y)
        return torch.autograd.grad(loss, inputs)

    assert_same(found(anynorm.recompute), found(nullcontext))


def test_a_visible_write_to_a_saved_output_raises_autograds_error():
    x, weight, bias, factor = leaves()
    with anynorm.recompute():
        y = norm(x, weight, bias)
        loss = (y * factor).sum()
        y.add_(1)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Doubled(torch.autograd.Function):
    """It works in place without saying so, as outside kernels do."""

    @staticmethod
    def forward(ctx, y):
        y.data.mul_(2)
        return y

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def test_a_function_may_overwrite_an_output():
    def function(x, weight, bias, factor):
        return (Doubled.apply(norm(x, weight, bias)) * factor).sum()

    assert check(function) == 0


def test_what_a_function_returns_of_an_output_is_told_from_other_views():
    y = norm(*leaves()[:3])

    assert hooks._has_passed_python_function(Doubled.apply(y.mT).flatten(0, 1))
    assert not hooks._has_passed_python_function(y.mT.flatten(0, 1))


@pytest.mark.parametrize("write", [through_data, in_one_place, by_other_data])
@pytest.mark.parametrize("name", ["input", "pre_add", "residual", "gate"])
def test_a_hidden_write_to_an_ingredient_raises(name, write):
    x, weight, _, factor = leaves()
    operands = {"input": x * 1, name: images(*SHAPE, seed=9).requires_grad_() * 1}
    with anynorm.recompute():
        y = anynorm.group_norm(**operands, num_groups=2, weight=weight, activation="tanh")
        loss = (y * factor).sum()
    del y
    write(operands[name])

    with pytest.raises(RuntimeError, match=r"cannot make a norm's output again.*behind autograd"):
        loss.backward()


def test_a_hidden_write_to_a_mask_raises():
    x, weight, bias, factor = leaves()
    mask = images(4, 1, 1, 10) > 0
    loss = recomputing(lambda: (norm(x, weight, bias, mask=mask) * factor).sum())()
    mask.data.logical_not_()

    with pytest.raises(RuntimeError, match="cannot make a norm's output again"):
        loss.backward()


@pytest.mark.parametrize("write", [through_data, by_other_data])
def test_a_hidden_write_to_a_weight_or_an_unrelated_tensor_gives_autograds_gradients(write):
    def function(x, weight, bias, factor):
        weight, factor = weight * 1, factor * 1
        loss = (norm(x, weight, bias) * factor).sum()
        write(weight)
        write(factor)
        return loss, weight, factor

    def found(run):
        loss, *_held = run(*(inputs := leaves()))
        return torch.autograd.grad(loss, inputs)

    assert_same(found(recomputing(function)), found(function))


class Product(torch.autograd.Function):
    """Its backward shows its saved tensors to `look`, once it has done with them."""

    @staticmethod
    def forward(ctx, first, second, look):
        ctx.look = look
        ctx.save_for_backward(first, None, second, result := first * second)
        return result

    @staticmethod
    def backward(ctx, dy):
        first, _, second, _ = ctx.saved_tensors
        found = dy * second, dy * first, None
        ctx.look(first, second)
        return found


@pytest.mark.parametrize("kind", ["parameter", "buffer", "result", "result of its own class"])
def test_a_function_gets_back_the_very_tensor_that_it_saved(kind):
    x, weight, bias, factor = leaves()
    seen = []
    with anynorm.recompute():
        other = {
            "parameter": nn.Parameter(factor.detach()),
            "buffer": factor.detach(),
            "result": factor * 2,
            "result of its own class": Product.apply(factor, factor, lambda *_: None),
        }[kind]
        loss = Product.apply(other, norm(x, weight, bias), lambda first, _: seen.append(first))
    loss.sum().backward()

    assert seen[0] is other


def test_a_function_gets_back_the_attributes_of_an_output():
    x, weight, bias, factor = leaves()
    seen = []
    with anynorm.recompute():
        y = norm(x, weight, bias)
        y.scale = 3
        loss = Product.apply(y, factor, lambda first, _: seen.append(first.scale))
    del y
    loss.sum().backward()

    assert seen == [3]


@pytest.mark.parametrize("function_is_last", [False, True])
@pytest.mark.parametrize("step", ["relu", "silu", "cast"])
def test_a_backward_may_hold_on_to_an_output_or_overwrite_it(step, function_is_last):
    def function(look, x, weight, bias, factor):
        y = norm(x, weight, bias)
        terms = [lambda: Product.apply(y, factor, look), lambda: STEPS[step](y) * factor]
        return sum(term().sum() for term in (terms[::-1] if function_is_last else terms))

    held = []
    check(partial(function, lambda y, _: held.append(y)))
    check(partial(function, lambda y, _: y.data.zero_()))

    assert_same(*held)


@pytest.mark.parametrize(
    "operator",
    [
        torch.exp,
        lambda h: h.pow_(h.detach()),
        lambda h: (view := h.view(-1), h.add_(1), view.exp())[-1],
        lambda h: Product.apply(h, h, None),
    ],
    ids=["result", "result and copy", "result of a stale view", "function"],
)
def test_a_graph_that_is_dropped_is_freed_without_the_garbage_collector(operator):
    gc.disable()
    try:
        with anynorm.recompute():
            result = operator(leaves()[0] * 2)
        memory = StorageWeakRef(result.untyped_storage())
        del result

        assert memory.expired()
    finally:
        gc.enable()
