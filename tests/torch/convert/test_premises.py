"""Whatever changes after `convert` has the effect that it has on the stock module."""

import copy
import gc
import threading
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import anynorm
from anynorm._torch.convert.probe.isolation import autocast
from anynorm.testing import assert_close

from .common import converted, noise, shaken

pytestmark = pytest.mark.sampled

OPTIONS = types.SimpleNamespace(factor=1)
IS_DOUBLED = False


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Plain(nn.Module):
    def __init__(self, width=8, eps=1e-5):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(width))

    def forward(self, x):
        return rms(x, self.eps) * self.weight


class Flexible(Plain):
    power = 1

    def __init__(self, width=8):
        super().__init__(width)
        self.register_parameter("bias", None)
        self.is_negated, self.factors, self.after, self.note = False, [1], None, "unread"
        self.config = types.SimpleNamespace(shift=0, scale=1)

    def _norm(self, x):
        return super().forward(x)

    def forward(self, x):
        config = self.config
        y = self._norm(x) ** self.power * self.factors[0] * config.scale + self.config.shift
        y = y * getattr(self, "extra", 1) * OPTIONS.factor * (2 if IS_DOUBLED else 1)
        y = y if self.bias is None else y + self.bias
        y = y if self.after is None else self.after(y)
        return -y if self.is_negated else y


def registered(cls, *args):
    anynorm.nn.register(cls)
    stock = shaken(cls(*args))
    ours = converted(stock)
    assert type(ours) is not cls
    return stock, ours


def with_forward(forward, base=Plain):
    return type("Norm", (base,), {"forward": forward})


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="eager")


each_route = pytest.mark.parametrize("route", [lambda m: m, compiled], ids=["eager", "compiled"])

CHANGES = {
    "flag": lambda m, patch: setattr(m, "is_negated", True),
    "dictionary": lambda m, patch: vars(m).update(is_negated=True),
    "new attribute": lambda m, patch: setattr(m, "extra", 3),
    "new buffer": lambda m, patch: m.register_buffer("extra", torch.full((8,), 3.0)),
    "parameter": lambda m, patch: m.register_parameter("bias", nn.Parameter(torch.ones(8))),
    "child": lambda m, patch: setattr(m, "after", nn.Tanh()),
    "list": lambda m, patch: m.factors.insert(0, 2),
    "config": lambda m, patch: setattr(m.config, "shift", 1),
    "config by another name": lambda m, patch: setattr(m.config, "scale", 2),
    "class attribute": lambda m, patch: patch.setattr(Flexible, "power", 2),
    "class attribute hidden": lambda m, patch: setattr(m, "power", 2),
    "method": lambda m, patch: patch.setattr(Flexible, "_norm", lambda self, x: x),
    "method of the instance": lambda m, patch: setattr(m, "_norm", torch.sin),
    "method of a base": lambda m, patch: patch.setattr(Plain, "forward", lambda self, x: x),
    "helper": lambda m, patch: patch.setitem(globals(), "rms", lambda x, eps: x),
    "global flag": lambda m, patch: patch.setitem(globals(), "IS_DOUBLED", True),
    "global object": lambda m, patch: patch.setattr(OPTIONS, "factor", 2),
    "operator": lambda m, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
}


@each_route
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_has_its_stock_effect(monkeypatch, change, route):
    (stock, ours), x = registered(Flexible), noise(3, 8)
    run = route(ours)
    before = run(x)

    for module in (stock, ours):
        change(module, monkeypatch)

    assert not torch.allclose(stock(x), before, atol=0.01)
    assert_close(run(x), stock.double()(x.double()), scale=2.0)


@each_route
def test_a_variable_of_a_closure_is_a_premise(route):
    factor = 1

    def forward(self, x):
        return rms(x, self.eps) * self.weight * factor

    (stock, ours), x = registered(with_forward(forward)), noise(3, 8)
    run = route(ours)
    run(x)

    factor = 2

    assert_close(run(x), stock.double()(x.double()), scale=4.0)


@each_route
def test_a_global_of_code_without_a_python_module_is_a_premise(route):
    def forward(self, x):
        return rms(x, self.eps) * self.weight * (2 if IS_DOUBLED else 1)

    namespace = {"rms": rms, "IS_DOUBLED": False, "__builtins__": __builtins__}
    stock, ours = registered(with_forward(types.FunctionType(forward.__code__, namespace)))
    run, x = route(ours), noise(3, 8)
    run(x)

    namespace["IS_DOUBLED"] = True

    assert_close(run(x), stock.double()(x.double()), scale=4.0)


def test_a_weight_that_the_forward_does_not_read_stays_without_effect():
    def forward(self, x):
        x = rms(x, self.eps)
        if self.elementwise_affine:
            x = x * self.weight + self.bias
        return x

    cls = with_forward(forward, nn.LayerNorm)
    anynorm.nn.register(cls)
    stock, x = cls(8, 1e-5, elementwise_affine=False), noise(3, 8)
    ours = converted(stock)

    stock.weight = ours.weight = nn.Parameter(noise(8))

    assert_close(ours(x), stock(x.double()))
    assert "ran on cpu" in anynorm.report(ours)


@pytest.mark.parametrize("place", ["table", "function"])
def test_an_activation_from_transformers_table_is_a_premise(library, place):
    modeling = library("transformers.models.qwen3_next.modeling_qwen3_next")
    stock, x, gate = modeling.Qwen3NextRMSNormGated(8), noise(3, 8), noise(3, 8, seed=1)
    ours = converted(stock)
    ours(x, gate)
    assert "ran on cpu" in anynorm.report(ours)

    if place == "table":
        patch = mock.patch.object(modeling, "ACT2FN", {"silu": torch.tanh})
    else:
        patch = mock.patch.object(F, "silu", torch.tanh)
    with patch:
        assert torch.equal(ours(x, gate), stock(x, gate))


def test_code_behind_a_switch_is_a_premise_only_if_it_can_run():
    def forward(self, x):
        if self.is_negated:
            return torch.neg(x)
        if self.eps or self.is_negated:
            x = torch.clone(x)
        return rms(x, self.eps) * self.weight

    _, ours = registered(with_forward(forward, Flexible))

    labels = {binding.label for binding in ours._premises.bindings}
    assert "torch.clone" in labels and "torch.neg" not in labels


def test_a_base_that_is_called_by_name_has_premises_too():
    cls = with_forward(lambda self, x: nn.LayerNorm.forward(self, x), nn.LayerNorm)
    anynorm.nn.register(cls)
    stock, x = cls(8, elementwise_affine=False), noise(3, 5, 8)
    ours = converted(stock)
    assert type(ours) is not cls

    stock.normalized_shape = ours.normalized_shape = (5, 8)

    assert torch.equal(ours(x), stock(x))


def test_report_names_the_change_and_kernels_return_once_it_is_undone():
    (_, ours), x = registered(Flexible), noise(3, 8)

    ours.is_negated = True
    ours(x)
    assert "its is_negated has changed since convert" in anynorm.report(ours)
    assert "on cpu" not in anynorm.report(ours)

    ours.is_negated = False
    ours(x)
    assert "on cpu" in anynorm.report(ours)


def test_a_change_of_eps_or_of_what_the_forward_never_reads_keeps_the_kernels():
    (stock, ours), x = registered(Flexible), noise(3, 8)

    for module in (stock, ours):
        module.eps, module.note, module.weight = 0.5, "other", nn.Parameter(noise(8))

    assert_close(ours(x), stock.double()(x.double()), scale=2.0)
    assert "stock" not in anynorm.report(ours)


def test_an_eps_that_the_class_limits_is_not_free_to_change():
    cls = with_forward(lambda self, x: rms(x, max(self.eps, 1e-6)) * self.weight)
    (stock, ours), x = registered(cls), noise(3, 8) * 1e-4

    stock.eps = ours.eps = 1e-12

    assert torch.equal(ours(x), stock(x))


def test_converting_again_probes_a_changed_module_again():
    (stock, ours), x = registered(Flexible), noise(3, 8)
    stock.bias = ours.bias = nn.Parameter(noise(8))

    anynorm.convert(ours)

    assert_close(ours(x), stock.double()(x.double()), scale=2.0)
    assert "RMS norm; ran on cpu\n" in anynorm.report(ours)


def test_a_deleted_setting_raises_as_it_does_in_the_stock_module():
    _, ours = registered(Flexible)

    del ours.is_negated

    with pytest.raises(AttributeError, match="is_negated"):
        ours(noise(3, 8))


def test_a_bias_of_another_dtype_promotes_as_in_the_stock_module():
    stock, _ = registered(Flexible)
    stock.bias, x = nn.Parameter(noise(8)), noise(3, 8)
    ours = converted(stock)

    stock.bias = ours.bias = nn.Parameter(noise(8).double())

    assert ours(x).dtype == torch.float64 and torch.equal(ours(x), stock(x))


def test_a_method_of_the_instance_is_not_probed_away():
    anynorm.nn.register(Flexible)
    module = Flexible()
    module._norm = torch.sin

    assert type(anynorm.convert(module)) is Flexible
    assert "its _norm has been replaced" in anynorm.report(module)


def test_testing_the_premises_does_not_compute_a_parametrized_weight():
    calls = []

    class Counted(nn.Module):
        def forward(self, weight):
            calls.append(weight)
            return weight

    _, ours = registered(Plain)
    nn.utils.parametrize.register_parametrization(ours, "weight", Counted())
    calls.clear()
    ours(noise(3, 8))

    assert len(calls) == 1 and "ran on cpu" in anynorm.report(ours)


PYTORCH = [
    (lambda: nn.BatchNorm1d(4), "batch_norm"),
    (lambda: nn.InstanceNorm1d(4), "instance_norm"),
    (lambda: nn.GroupNorm(2, 4), "group_norm"),
    (lambda: nn.LayerNorm(5), "layer_norm"),
    (lambda: nn.RMSNorm(5), "rms_norm"),
]


@pytest.mark.parametrize("owner", [F, torch], ids=["F", "torch"])
@pytest.mark.parametrize(("build", "name"), PYTORCH, ids=[name for _, name in PYTORCH])
def test_a_patched_function_of_pytorch_is_called(build, name, owner):
    x, early = noise(3, 4, 5), anynorm.convert(build())
    early(x)

    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as patch:
        late = anynorm.convert(build())
        early(x), late(x)
    late(x)

    assert patch.call_count == 2
    assert f"{name} has been replaced" in anynorm.report(late)
    assert "on cpu" in anynorm.report(late)


def test_a_function_that_is_patched_before_the_probe_is_called(monkeypatch):
    anynorm.nn.register(Plain)
    monkeypatch.setattr(torch, "rsqrt", mock.Mock(wraps=torch.rsqrt))

    module = anynorm.convert(Plain())
    module(noise(3, 8))

    assert torch.rsqrt.call_count == 1
    assert "torch.rsqrt has been replaced" in anynorm.report(module)


@each_route
@pytest.mark.parametrize(("owner", "name"), [(nn.ReLU, "forward"), (F, "relu")])
def test_a_patched_activation_is_not_fused(library, monkeypatch, owner, name, route):
    stock, x = library("timm.layers").BatchNormAct2d(4), noise(3, 4, 5, 2)
    run = route(converted(stock))
    run(x)

    leaky = {"forward": lambda self, x: x.sin(), "relu": lambda x, inplace: x.sin()}
    monkeypatch.setattr(owner, name, leaky[name])

    assert_close(run(x), stock.double()(x.double()))


def test_a_batch_norms_momentum_and_mode_may_change_and_keep_the_kernels(library):
    stock, x = library("timm.layers").BatchNormAct2d(4), noise(3, 4, 5, 2)
    ours = converted(stock)

    stock.momentum = ours.momentum = None
    ours(x), stock.double()(x.double())

    assert_close(ours.running_var, stock.running_var)
    assert_close(ours.eval()(x), stock.eval()(x.double()))
    assert "stock" not in anynorm.report(ours)


# What a probe sees.

BRANCHES = {
    "another eps": lambda self, x: (
        rms(x, self.eps if x.dtype == torch.float32 else 1e-3) * self.weight
    ),
    "a least eps": lambda self, x: (
        rms(x, self.eps if x.dtype == torch.float32 else max(self.eps, 1e-4)) * self.weight
    ),
    "a clamp": lambda self, x: (
        rms(x if x.dtype == torch.float32 else x.clamp(-9, 9), self.eps) * self.weight
    ),
    "by the weight": lambda self, x: (
        rms(x, self.eps) * (self.weight if self.weight.dtype == torch.float32 else 1 + self.weight)
    ),
}


@pytest.mark.parametrize("forward", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_for_other_dtypes_is_taken(forward):
    stock, ours = registered(with_forward(forward))
    x = noise(3, 8) * torch.tensor([[0.003], [1], [30]])

    ours(x)
    assert "ran on cpu" in anynorm.report(ours)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert torch.equal(ours.to(dtype)(x.to(dtype)), stock.to(dtype)(x.to(dtype)))


@pytest.mark.parametrize("device", [(), ("cpu",)])
def test_a_branch_for_autocast_is_taken(device):
    def forward(self, x):
        return rms(x, 1e-3 if torch.is_autocast_enabled(*device) else self.eps) * self.weight

    (stock, ours), x = registered(with_forward(forward)), noise(3, 8) * 0.003

    ours(x)
    assert "stock" not in anynorm.report(ours)
    with autocast(True):
        assert torch.equal(ours(x), stock(x))


@pytest.mark.parametrize(
    ("forward", "is_for_cpu"),
    [
        (lambda self, x: rms(x, 1e-3 if x.is_cuda else self.eps) * self.weight, True),
        (lambda self, x: rms(x, self.eps if x.device.type == "cpu" else 1) * self.weight, True),
        (lambda self, x: rms(x, self.eps) * self.weight.to(x.device), False),
    ],
)
def test_a_class_that_asks_for_the_device_is_trusted_on_the_cpu_only(forward, is_for_cpu):
    found = anynorm._torch.convert.probe.search.identify(with_forward(forward)())

    assert found.blueprint.is_for_cpu is is_for_cpu


def test_a_model_may_write_to_the_input_and_the_gate_that_the_stock_class_does_not_keep():
    cls = with_forward(lambda self, x, z: rms(x * 1, self.eps) * self.weight * z.sigmoid())
    gradients = []
    for module in registered(cls):
        leaf = noise(2, 3, 8).requires_grad_()
        x, gate = leaf[0] * 1, leaf[1] * 1
        y = module(x, gate)
        x += y
        gate += y
        gradients += torch.autograd.grad((x * gate).sum(), leaf)

    assert_close(gradients[1], gradients[0].double(), gradient=True, scale=10.0)


def test_report_gives_the_reason_why_register_has_refused_a_class():
    cls = with_forward(lambda self, x: x * self.weight)
    with pytest.raises(ValueError, match="no formula"):
        anynorm.nn.register(cls)

    text = anynorm.report(anynorm.convert(cls()))

    assert "register has refused" in text and "no formula" in text and "can add it" not in text


# What a probe leaves behind.


def test_a_probe_neither_draws_nor_rewinds_the_global_random_numbers():
    drawn = []

    def draw():
        drawn.append(torch.rand(()).item())

    class Random(Plain):
        def __init__(self, width):
            super().__init__(width)
            nn.init.trunc_normal_(self.weight)
            nn.init.kaiming_uniform_(torch.Tensor(2, 2))
            self.weight.data += torch.randn(width)
            thread = threading.Thread(target=draw)
            thread.start()
            thread.join()

    torch.manual_seed(5)
    anynorm.nn.register(Random)
    with pytest.raises(ValueError, match="random numbers"):
        anynorm.nn.register(with_forward(lambda self, x: F.dropout(x, 0.5, self.training)))
    draw()

    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in range(2)]


def test_a_probe_silences_its_own_warnings_and_no_other_threads():
    def warn():
        warnings.filterwarnings("always", "added meanwhile")
        warnings.warn("from another thread", stacklevel=1)

    class Noisy(Plain):
        def __init__(self, width):
            super().__init__(width)
            warnings.warn("from the probe", stacklevel=1)
            thread = threading.Thread(target=warn)
            thread.start()
            thread.join()

    with warnings.catch_warnings(record=True, action="always") as seen:
        before = list(warnings.filters)
        anynorm.nn.register(Noisy)

        assert warnings.filters[1:] == before
    assert [str(each.message) for each in seen] == ["from another thread"]


def test_a_probe_keeps_no_model_alive():
    anynorm.nn.register(Flexible)
    model = nn.Sequential(nn.Linear(8, 8), Flexible())
    model[1].parent = model[1].config.parent = model.get_submodule
    anynorm.convert(model)(noise(3, 8))
    assert "ran on cpu" in anynorm.report(model)
    weight = weakref.ref(model[0].weight)

    del model
    gc.collect()

    assert weight() is None


def test_a_class_that_logs_its_calls_is_refused_and_its_log_stays_empty():
    class Logging(Plain):
        def __init__(self, table):
            super().__init__(table["width"])
            self.shapes = []

        def forward(self, x):
            self.shapes.append(x.shape)
            return super().forward(x)

    anynorm.nn.register(Logging)
    module = anynorm.convert(Logging({"width": 8}))

    assert type(module) is Logging and module.shapes == []


def test_like_modules_share_one_class():
    stock, ours = registered(Flexible)

    assert type(converted(stock)) is type(copy.deepcopy(ours)) is type(ours)
