"""Where no kernel can run, a converted model runs the stock one's operators and no others."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anynorm
from anynorm import _backends
from anynorm._backends.cpu.jit import processor
from anynorm.testing import assert_close

from .common import converted, noise, shaken

X = noise(4, 6, 5, 7)


@pytest.fixture
def stock(library):
    model = nn.Sequential(
        library("torchvision.ops").Conv2dNormActivation(6, 6, 1),
        library("timm.layers").BatchNormAct2d(6),
        library("transformers.models.llama.modeling_llama").LlamaRMSNorm(7),
        *(nn.InstanceNorm2d(6), nn.GroupNorm(2, 6), nn.LayerNorm(7), nn.RMSNorm(7)),
    )
    return shaken(model)


@pytest.fixture
def without_fma(monkeypatch, fresh_calls):
    monkeypatch.setattr(processor, "runnable_instruction_sets", list)
    _backends.why_no_cpu_kernels.cache_clear()
    yield
    _backends.why_no_cpu_kernels.cache_clear()


def operators(function, *args, **kwargs):
    """The names of the operators that the call runs, other than views."""

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view:
                names.append(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    names = []
    with Recording():
        function(*args, **kwargs)
    return names


def profiled_step(model, x):
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x).sum().backward()
    return [(event.name, event.input_shapes) for event in profile.events()]


def test_a_device_without_a_back_end_runs_the_stock_operators(stock):
    ours, x = converted(stock).to("meta"), X.to("meta")

    assert profiled_step(ours, x) == profiled_step(stock.to("meta"), x)
    assert "device meta has no back end" in anynorm.report(ours)


def test_a_processor_without_kernels_runs_the_stock_operators(stock, without_fma):
    ours = converted(stock)

    assert "converted: 8" in anynorm.report(ours)
    assert profiled_step(ours, X) == profiled_step(stock, X)
    assert _backends.why_no_cpu_kernels() in anynorm.report(ours)


def test_a_compiled_model_without_kernels_has_the_stock_graph(stock, without_fma):
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.args])
        return graph

    graphs = []
    for model in (converted(stock), stock):
        torch.compile(model, backend=backend, fullgraph=True)(X)

    assert graphs[0] == graphs[1]


W, B = noise(6, seed=1), noise(6, seed=2)
# The function, its arguments after the input, and the operators that follow PyTorch's norm.
CALLS = {
    "plain": ("layer_norm", (7, noise(7)), {}, []),
    "fused": ("group_norm", (2, W, B), {"residual": X, "activation": "silu"}, ["add", "silu"]),
    "running": ("batch_norm", (W.abs(), B.abs(), W, B, True), {"activation": "relu"}, ["relu"]),
    "unit axes": ("batch_norm", (W, B.abs(), W.view(6, 1, 1, 1)), {}, ["mul"]),
    "modulated": ("group_norm", (3, noise(4, 6), noise(4, 6)), {}, ["mul", "add"]),
    "last axis": ("instance_norm", (None, None, noise(7)), {"channel_axis": -1}, ["clone"]),
    "any axes": ("standardize", (1, W.view(6, 1, 1)), {}, ["mul", "clone"]),
    "uncentered": ("standardize", (-1, None, noise(7)), {"center": False}, None),
}


@pytest.mark.parametrize(("name", "args", "options", "after"), CALLS.values(), ids=CALLS)
def test_a_function_runs_the_stock_norm_and_then_the_fused_parts(
    without_fma, name, args, options, after
):
    def call(**more):
        copies = [each.clone() if torch.is_tensor(each) else each for each in args]
        return getattr(anynorm, name)(X, *copies, **options, **more)

    found, expected = call(), call(backend="reference", out_dtype=torch.float64)
    ran = operators(call)

    assert_close(found, expected, scale=4)
    assert found.stride() == expected.stride()
    if after is not None:  # On the CPU, PyTorch itself writes RMS norm out.
        (index,) = [index for index, operator in enumerate(ran) if operator.endswith("_norm")]
        assert ran[index + 1 :] == after


def test_a_function_under_the_tracer_has_a_constant_shape():
    traced = torch.jit.trace(lambda x: anynorm.layer_norm(x, 7), X)

    assert "aten::size" not in [node.kind() for node in traced.graph.nodes()]


@pytest.mark.parametrize(
    ("norm", "x"),
    [
        (nn.RMSNorm(7, 0.1, dtype=torch.complex64), X.to(torch.complex64)),
        (nn.BatchNorm2d(6).eval(), X.to_mkldnn()),
        (nn.LayerNorm(7, eps=torch.tensor(0.1)), X),
    ],
    ids=["complex", "MKL-DNN", "eps"],
)
@torch.no_grad()
def test_what_only_pytorch_takes_goes_to_the_stock_forward(norm, x):
    ours = converted(norm)

    assert torch.equal(ours(x).to_dense(), norm(x).to_dense())
    assert "ran on its stock forward" in anynorm.report(ours)


def test_frozen_statistics_get_a_gradient_if_they_require_one(library):
    stock = library("torchvision.ops").FrozenBatchNorm2d(6)
    ours = converted(stock)
    ours(X)

    for norm in (stock, ours):
        norm.running_var.requires_grad_()
        norm(X).sin().sum().backward()

    assert torch.equal(ours.running_var.grad, stock.running_var.grad)


def test_a_default_device_does_not_stop_the_kernels():
    norm = converted(nn.LayerNorm(7))
    with torch.device("cpu"):
        norm(X)

    assert "ran on cpu\n" in anynorm.report(norm)


@pytest.mark.parametrize("shape", [(6, 1, 1, 1), (1, 6, 1, 1), (1, 6)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("watched", [False, True])
def test_batch_norm_takes_parameters_with_axes_of_size_one(shape, training, watched):
    def step(function, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (X, W, B)]
        parameters = [each.view(shape if dtype == torch.float32 else 6) for each in leaves[1:]]
        y = function(leaves[0], B.to(dtype, copy=True), W.to(dtype).abs(), *parameters, training)
        found.append((y.detach(), *torch.autograd.grad(y, leaves, X.cos().to(dtype))))

    found = []
    operators(step, anynorm.batch_norm, X.dtype) if watched else step(anynorm.batch_norm, X.dtype)
    step(F.batch_norm, torch.float64)

    for ours, exact in zip(*found, strict=True):
        assert_close(ours, exact, gradient=True)


def test_rms_norm_keeps_a_channels_last_input_as_pytorch_does():
    stock, x = shaken(nn.RMSNorm(7)), X.to(memory_format=torch.channels_last)

    torch.testing.assert_close(converted(stock)(x), stock(x), check_stride=True)


@contextmanager
def hooked(model):
    handles = [module.register_forward_hook(lambda *_: None) for module in model.modules()]
    yield
    for handle in handles:
        handle.remove()


WATCHERS = {
    "function mode": lambda model: BaseTorchFunctionMode(),
    "dispatch mode": lambda model: FlopCounterMode(display=False),
    "hooks": hooked,
}


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("around", ["forward", "backward", "both"])
def test_a_checkpointed_region_trains_whichever_run_is_watched(stock, watcher, around):
    def gradient(model, norm, x):
        def watching(name):
            return WATCHERS[watcher](model) if around == name else nullcontext()

        x = x.clone().requires_grad_()
        with watching("both"):
            with watching("forward"):
                y = checkpoint(lambda x: norm(model(x), 3), x, use_reentrant=False)
            with watching("backward"):
                y.backward(X.cos().to(y.dtype))
        return x.grad

    found = gradient(converted(stock), anynorm.group_norm, X)

    expected = gradient(stock.double(), F.group_norm, X.double())
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(6, affine=True), nn.RMSNorm(7)], ids=str)
def test_an_old_backward_hook_sees_what_it_sees_on_the_stock_module(norm):
    def gradient(norm):
        x = X.clone().requires_grad_()
        norm(x)
        norm.register_backward_hook(lambda module, into, out: (into[0].clamp(min=0), *into[1:]))
        return torch.autograd.grad(norm(x), x, X.cos())[0]

    assert torch.equal(gradient(converted(norm)), gradient(copy.deepcopy(norm)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("running_var", torch.ones(1).expand(6)),
        ("weight", nn.Parameter(noise(2, 3))),
        ("eps", torch.tensor(0.5)),
        ("num_batches_tracked", torch.tensor([2.5])),
    ],
)
def test_whatever_stock_takes_may_be_set_between_calls(name, value, training):
    stock = nn.BatchNorm2d(6, momentum=None).train(training)
    ours = converted(stock)

    for norm in (stock, ours):
        norm(X)
        setattr(norm, name, copy.deepcopy(value))

    torch.testing.assert_close(ours(X), stock(X))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
