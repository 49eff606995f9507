"""What code outside the graph may do to tensors that only a fused call would save."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import anynorm
from tests.torch.cases import assert_same_step, images

from .test_backend import Rewritten, channels_last, gn, llama, ln, rms


def written_out_layer_norm(x):
    deviation = x - x.mean(-1, keepdim=True)
    return deviation / (deviation.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()


def returns_its_residual(x, r):
    residual = r * 2
    return F.silu(gn(x * 2) + residual), residual


PROGRAMS = {
    "residual": lambda x, r: (F.silu(gn(x * 2) + r),),
    "returned residual": returns_its_residual,
    "written-out norm": lambda x, r: (written_out_layer_norm(x) + r,),
    "smaller term": lambda x, r: (gn(x + r[:, :, :1, :1]),),
    "gate": lambda x, r: (ln(x * 2) * r.sigmoid(),),
    "channels-last instance norm": lambda x, r: (F.instance_norm(x) + r,),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_inputs_and_results_may_be_written_to_where_the_stock_model_allows_it(name):
    def gradients(run, dtype):
        leaves = [channels_last(images(seed=seed)).to(dtype).requires_grad_() for seed in (0, 1)]
        inputs = [leaf.clone() for leaf in leaves]
        y, *others = run(*inputs)
        for tensor in (*inputs, *others):
            tensor.mul_(3)
        return dict(enumerate(torch.autograd.grad(y.sin().sum(), leaves)))

    graph = Rewritten(PROGRAMS[name])

    assert_same_step(gradients(graph.run, torch.float32), gradients(PROGRAMS[name], torch.float64))
    assert len(graph.norms) == 1


@pytest.mark.parametrize("compiler", ["anynorm", "eager", "aot_eager"])
def test_a_compiled_module_keeps_a_copy_of_its_input_where_the_stock_one_does(compiler):
    def gradient(run, leaf):
        x = channels_last(leaf.requires_grad_())
        y = run(x)
        x.data.mul_(x.data)
        return {"x": torch.autograd.grad(y.sin().sum(), leaf)[0]}

    stock = nn.Sequential(nn.InstanceNorm2d(6), nn.Tanh())
    run = torch.compile(anynorm.convert(copy.deepcopy(stock)), backend=compiler, fullgraph=True)

    assert_same_step(gradient(run, images()), gradient(stock, images().double()))


def test_an_input_may_come_from_inference_mode_where_the_stock_model_allows_it():
    with torch.inference_mode():
        x = images()
    weight, exact = images(5).requires_grad_(), images(5).double().requires_grad_()
    Rewritten(llama).run(x, weight).sin().sum().backward()
    llama(images().double(), exact).sin().sum().backward()

    assert_same_step({"weight": weight.grad}, {"weight": exact.grad})


@pytest.mark.parametrize("function", [gn, ln, rms, lambda x: F.silu(gn(x) + x)])
def test_what_the_stock_operators_save_too_is_not_copied(function):
    graph = Rewritten(function)
    graph.run(images().requires_grad_())

    assert graph.operations == []
