"""Which norms Inductor gets as stock operators, and which stay kernels.

C++ takes long to compile. So where only the choice matters, Inductor traces as it always does, but
its graphs then run as they are. Accuracy is checked on the code that it generates.
"""

import copy

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import FakeTensorMode

import anynorm
from anynorm._plan.request import Request
from anynorm._torch import compat
from anynorm._torch.compile import handover
from anynorm._torch.meta import check_traced
from anynorm.testing import assert_close
from tests.torch.cases import assert_same_step, exact_step, images, network, step

pytestmark = pytest.mark.sampled

both_routes = pytest.mark.parametrize("route", ["convert", "back end"])


@pytest.fixture
def traced(monkeypatch):
    """`traced(route, model)` compiles it, and `traced.kernels` counts the forward kernels."""

    def inner_compile(graph, inputs, **_):
        targets = [str(node.target) for node in graph.graph.nodes]
        compiled.kernels += sum(t.startswith(("anynorm.forward", "anynorm.infer")) for t in targets)
        return make_boxed_func(graph.forward)

    def inductor(graph, inputs, options=None):
        return compile_fx(graph, inputs, inner_compile, {"force_disable_caches": True})

    def compiled(route, model, **keywords):
        if route == "convert":
            model = anynorm.convert(model) if isinstance(model, nn.Module) else model
            return torch.compile(model, backend=inductor, fullgraph=True, **keywords)
        options = {"inductor": True}
        return torch.compile(model, backend="anynorm", options=options, fullgraph=True, **keywords)

    compiled.kernels = 0
    monkeypatch.setattr(compat, "compile_with_inductor", inductor)
    return compiled


@both_routes
def test_small_norms_of_every_kind_train_without_kernels(traced, route):
    model = network(nn)
    found = step(model, images(), run=traced(route, model))

    assert traced.kernels == 0
    assert_same_step(found, step(network(nn).double(), images().double()))


def generated(route, model):
    if route == "convert":
        return torch.compile(anynorm.convert(model), fullgraph=True)
    return torch.compile(model, backend="anynorm", options={"inductor": True}, fullgraph=True)


class Norms(nn.ModuleList):
    def forward(self, x):
        return torch.stack([norm(x) for norm in self])


class WrittenOut(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Normalize(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x, dim=-1)


def every_norm(route):
    running = {"track_running_stats": True, "momentum": 0.3}
    norms = [nn.BatchNorm2d(6, **running), nn.InstanceNorm2d(6, **running), nn.GroupNorm(2, 6)]
    norms += [nn.LayerNorm((3, 5)), nn.RMSNorm(5, eps=1e-6)]
    return Norms(norms if route == "convert" else [*norms, WrittenOut(), Normalize()])


def extreme_inputs():
    outlier, uneven = images(), images()
    outlier[1, 2, 1, 3] = 1e25
    uneven[0] *= 1e22
    return [images() + 1e5, images() * 1e20, images() * 1e36, outlier, uneven]


def assert_same_buffers(model, exact):
    for found, expected in zip(model.buffers(), exact.buffers(), strict=True):
        torch.testing.assert_close(found, expected.to(found.dtype), rtol=1e-5, atol=0)


@pytest.mark.parametrize("route", ["back end", pytest.param("convert", marks=pytest.mark.slow)])
def test_inductors_code_for_a_norm_is_accurate_at_a_large_mean_or_magnitude(route):
    model = every_norm(route)
    exact, run = copy.deepcopy(model).double(), generated(route, model)
    for x in extreme_inputs():
        for norm in (*model[:2], *exact[:2]):
            norm.reset_running_stats()
        with torch.no_grad():
            assert_close(run(x), exact(x.double()))
        assert_same_buffers(model, exact)

    assert f"left: {len(model)}" in anynorm.report(run)


@pytest.mark.slow
@both_routes
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_inductors_gradients_are_accurate_at_a_large_magnitude(route, dtype, tolerance):
    model = every_norm(route).to(dtype)
    exact, run = copy.deepcopy(model).double(), generated(route, model)
    for size in (1.0, 1e15, 1e20):
        x, results = (images() * size).to(dtype), []
        for function, leaf in ((run, x.clone()), (exact, x.double())):
            y = function(leaf.requires_grad_())
            (dx,) = torch.autograd.grad(y, leaf, images(*y.shape, seed=1).to(y.dtype))
            results.append({"y": y, "dx": dx * size})
        assert_same_step(*results, tolerance)


@pytest.mark.slow
@both_routes
def test_inductors_code_for_small_norms_of_every_kind_trains_as_the_stock_model(route):
    model = network(nn)

    assert_same_step(step(model, images(), run=generated(route, model)), exact_step(images()))


@both_routes
def test_large_norms_keep_their_kernels_unless_their_statistics_are_fixed(traced, route):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.GroupNorm(2, 8), nn.LayerNorm(1 << 14)).eval()
    exact, x = copy.deepcopy(model).double(), images(9, 8, 1 << 14)
    run = traced(route, model)
    with torch.no_grad():
        assert_same_step({"y": run(x)}, {"y": exact(x.double())})

    assert traced.kernels == 2
    assert "left: 1\n  1 batch_norm (0): its statistics are fixed" in anynorm.report(run)


def test_where_sizes_vary_only_rows_go_by_the_example_and_nothing_is_compiled_again(traced):
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.LayerNorm(1024))
    exact, run = copy.deepcopy(model).double(), traced("convert", model, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (images(2, 8, 1024), images(130, 8, 1024)):
            assert_same_step({"y": run(x)}, {"y": exact(x.double())})

    assert traced.kernels == 1


@both_routes
def test_a_call_of_a_function_always_gets_the_bits_of_its_kernel(traced, route):
    def function(x):
        return anynorm.layer_norm(x, 5)

    assert torch.equal(traced(route, function)(images()), function(images()))
    assert traced.kernels == 1


def test_other_back_ends_keep_the_kernels_of_modules():
    model = anynorm.nn.LayerNorm(5)

    assert torch.equal(torch.compile(model, backend="aot_eager")(images()), model(images()))


@pytest.mark.slow
@both_routes
def test_inductor_keeps_its_own_layout_around_a_kernel(route):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.GroupNorm(4, 16), nn.Conv2d(16, 8, 1))
    exact, x = copy.deepcopy(model).double(), images(3, 8, 64, 64)
    run = generated(route, model)
    assert_same_step(step(model, x, run=run), step(exact, x.double()), 1e-3)
    with torch.profiler.profile(record_shapes=True) as profile:
        run(x)

    (call,) = [event for event in profile.events() if event.name == "anynorm::forward"]
    assert call.structured_input_strides[1][1] == 1  # Channels-last, although the model is not.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_a_gpu_rows_of_any_size_are_left_to_inductor(device):
    with FakeTensorMode():
        x = torch.empty(64, 64, 4096, device=device)
    requests = [Request(name, normalized_shape=(4096,)) for name in ("layer_norm", "rms_norm")]
    requests += [Request("standardize", axes=(2,)), Request("group_norm", num_groups=2)]
    reasons = [handover.reason(check_traced(each, {"x": x}), x, False) for each in requests]

    assert [bool(reason) for reason in reasons] == [device == "cuda"] * 3 + [False]
