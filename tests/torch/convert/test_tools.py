"""Whatever a tool does with the stock model, it does with the converted one."""

import copy
import io
import pickle
from abc import ABC

import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import fx, nn
from torch.ao import quantization
from torch.fx.experimental import optimization
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import anynorm

from .common import classes, converted, noise, shaken

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)

X = noise(4, 3, 5, 7)


def network():
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.InstanceNorm2d(6, affine=True)),
        *(nn.GroupNorm(2, 6), nn.LayerNorm(7), nn.Linear(7, 7)),
    )
    model(X)  # It moves the running statistics.
    return shaken(model).eval()


@pytest.fixture
def foreign(library):
    """A model with a norm of each kind that `convert` adapts."""
    timm, torchvision = library("timm.layers"), library("torchvision.ops")
    model = nn.Sequential(
        torchvision.Conv2dNormActivation(3, 6, 1),
        timm.BatchNormAct2d(6),
        torchvision.FrozenBatchNorm2d(6),
        library("torchvision.models.convnext").LayerNorm2d(6),
        timm.LayerNorm(7),
        library("transformers.models.llama.modeling_llama").LlamaRMSNorm(7),
        nn.RMSNorm(7),
    )
    model(X)
    return shaken(model).eval()


def names(model):
    return [type(module).__name__ for module in model.modules()]


def nodes(graph):
    return [f"{node.op} {node.name}" for node in graph.nodes]


def script(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(X)


def jit_trace(model):
    traced = torch.jit.trace(model, X[:2])
    return traced(X), [node.kind() for node in traced.inlined_graph.nodes()]


def symbolic_trace(model):
    traced = fx.symbolic_trace(model)
    return traced(X), nodes(traced.graph), classes(traced)[1:]


def fold_with_fx(model):
    folded = optimization.fuse(model)
    return folded(X), names(folded)


def export(model, strict=False):
    program = torch.export.export(model, (X,), strict=strict)
    return program.module()(X), [str(node.target) for node in program.graph.nodes if node.args]


def export_strictly(model):
    return export(model, strict=True)


def count_operations(model):
    with FlopCounterMode(display=False) as counter:
        return model(X), counter.get_flop_counts()


def per_sample_gradients(model):
    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).sin().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), X)


def forward_mode(model):
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(X, X.cos()))
        return tuple(torch.autograd.forward_ad.unpack_dual(dual))


def watch_functions(model):
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "norm" in function.__name__:
                seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    seen = []
    with Recording():
        return model(X), seen


def average_weights(model):
    averaged = torch.optim.swa_utils.AveragedModel(model)
    torch.optim.swa_utils.update_bn([X, X + 1], averaged)
    return averaged(X), averaged.state_dict()


def synchronize(model):
    return names(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def replicate(model):
    """As `DataParallel` does: each replica has its own weights, as plain attributes."""
    replica = model[-2]._replicate_for_data_parallel()
    for name, parameter in model[-2].named_parameters():
        setattr(replica, name, parameter * 2)
    return replica(X)


def prune_weights(model):
    prune.l1_unstructured(model[-2], "weight", 0.5)
    return model(X)


ANY_MODEL = [
    *(script, jit_trace, symbolic_trace, fold_with_fx, export, export_strictly),
    *(count_operations, per_sample_gradients, forward_mode, watch_functions),
    *(average_weights, synchronize, replicate, prune_weights),
]


def fuse_modules(model):
    fused = quantization.fuse_modules(model, ["0", "1", "2"])
    return fused(X), names(fused)


def quantize(model):
    model = quantization.QuantWrapper(copy.deepcopy(model[:-1]))
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(X)
    # A `Sequential` that had an activation to fuse keeps its converted class.
    return [each for each in classes(quantization.convert(model)) if each[0] != nn.Sequential]


def prepare_for_quantized_training(model):
    model = quantization.fuse_modules_qat(model.train(), ["0", "1", "2"])
    model.qconfig = quantization.default_qat_qconfig
    return names(quantization.prepare_qat(model))


def quantize_with_fx(model):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    prepared = prepare_fx(model, quantization.get_default_qconfig_mapping(), (X,))
    prepared(X)
    quantized = convert_fx(prepared)
    return quantized(X), classes(quantized)[1:]


def expanded_weights(model):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    call_for_per_sample_grads(model[3:])(noise(4, 6, 5, 7)).sin().sum().backward()
    return [parameter.grad_sample for parameter in model[3:].parameters()]


def onnx_with_a_dynamic_batch(model):
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (X[:2],), file := io.BytesIO(), **options)
    return ReferenceEvaluator(file.getvalue()).run(None, {"x": X.numpy()})


PYTORCH_MODEL = [
    *(fuse_modules, quantize, prepare_for_quantized_training, quantize_with_fx),
    *(expanded_weights, onnx_with_a_dynamic_batch),
]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "shape"):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    else:
        assert found == expected


def assert_same_outcome(tool, stock):
    ours = converted(stock)
    ours(X)  # The kernels' path is warm, and must still not be taken.
    before = classes(ours)

    assert_same(tool(ours), tool(stock))

    if tool is not synchronize:  # It replaces modules.
        assert classes(ours) == before


@pytest.mark.parametrize("tool", ANY_MODEL + PYTORCH_MODEL)
def test_a_tool_treats_pytorchs_norms_as_stock(tool):
    assert_same_outcome(tool, network())


@pytest.mark.parametrize("tool", ANY_MODEL)
def test_a_tool_treats_other_libraries_norms_as_stock(tool, foreign):
    assert_same_outcome(tool, foreign)


def test_a_converted_class_equals_its_stock_class_and_no_other():
    class Child(anynorm.nn.LayerNorm, ABC):
        pass

    ours = anynorm.nn.LayerNorm

    assert {nn.LayerNorm: "found"}[ours] == "found" and nn.LayerNorm in [ours]
    assert ours not in (nn.RMSNorm, anynorm.nn.RMSNorm, anynorm.nn.LayerNorm2d, Child, "LayerNorm")
    assert isinstance(Child(3), ours) and not isinstance(nn.LayerNorm(3), ours)


@pytest.mark.parametrize("prepare", [anynorm.convert, lambda m: pickle.loads(pickle.dumps(m))])
def test_opacus_refuses_batch_norm_and_clips_each_sample(library, prepare):
    opacus = library("opacus")
    stock = network().train()
    stock[1] = nn.BatchNorm2d(6, track_running_stats=False)
    ours = prepare(converted(stock))

    def gradients(model):
        assert not opacus.validators.ModuleValidator.is_valid(model)
        fixed = opacus.GradSampleModule(opacus.validators.ModuleValidator.fix(model))
        fixed(X).sin().mean().backward()
        return names(fixed), [parameter.grad_sample for parameter in fixed.parameters()]

    assert_same(gradients(ours), gradients(stock))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_timm_freezes_a_converted_batch_norm(library, norm):
    frozen = library("timm.layers").freeze_batch_norm_2d(converted(nn.Sequential(norm(3))))

    assert names(frozen) == ["Sequential", "FrozenBatchNorm2d"]


def test_torchvision_extracts_features(library, foreign):
    def extract(model):
        tools = library("torchvision.models.feature_extraction")
        extractor = tools.create_feature_extractor(model, ["0", "3"])
        return tools.get_graph_node_names(model), extractor(X)

    assert_same_outcome(extract, foreign)


def test_torchvisions_quantizable_model_fuses_its_blocks(library):
    models = library("torchvision.models.quantization")
    settings = {"inverted_residual_setting": [[1, 8, 1, 1]], "num_classes": 2}
    stock = models.mobilenet_v2(**settings).eval()
    ours = converted(stock)
    assert "fuse_model needs its stock class" in anynorm.report(ours)

    for model in (stock, ours):
        model.fuse_model()

    assert names(ours) == names(stock) and "BatchNorm2d" not in names(ours)


def test_fx_runs_a_hook_once_and_keeps_the_norm_of_a_constant():
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.queries = nn.LayerNorm(7), noise(7)
            self.norm.register_forward_hook(lambda module, args, y: y + 1)

        def forward(self, x):
            return self.norm(self.queries) * self.norm(x)

    assert_same_outcome(symbolic_trace, Queries())


def test_a_traced_model_shares_its_state_and_converts_again():
    model = converted(network())
    traced = anynorm.convert(fx.symbolic_trace(model))

    model.train()
    traced.recompile()
    traced(X)

    assert model[1].num_batches_tracked == 2
    assert "BatchNorm2d (1): ran on cpu" in anynorm.report(traced)


@pytest.mark.parametrize("tool", [torch.jit.script, fx.symbolic_trace])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_layer_norm_2d_scripts_and_traces(tool, order):
    model, x = shaken(nn.Sequential(anynorm.nn.LayerNorm2d(3))), X.to(memory_format=order)

    torch.testing.assert_close(tool(model)(x), model(x), check_stride=True)


def test_a_stock_forward_that_calls_its_base_exports_strictly(library):
    module = library("transformers.models.convnext.modeling_convnext")

    assert_same_outcome(export_strictly, nn.Sequential(module.ConvNextLayerNorm(7)))


def test_a_compiled_model_follows_convert_and_revert():
    def backend(graph, inputs):
        ours.append("anynorm" in graph.code)
        return graph

    def call(model):
        is_layer_norm = type(model) in (nn.RMSNorm, nn.LayerNorm) and type(model) == nn.LayerNorm  # noqa: E721
        return model(X) if is_layer_norm else X

    ours, model = [], nn.LayerNorm(7)
    compiled, y = torch.compile(call, backend=backend, fullgraph=True), model(X)

    for change in (nn.Module.eval, anynorm.convert, anynorm.revert):
        torch.testing.assert_close(compiled(change(model)), y)
    assert ours == [False, True]


@pytest.mark.parametrize("index", [4, 5, 6])
@pytest.mark.parametrize("converts_first", [True, False])
def test_a_parametrized_norm_converts_and_reverts(foreign, index, converts_first):
    stock = foreign[index]
    ours = converted(stock) if converts_first else copy.deepcopy(stock)
    for norm in (stock, ours):
        parametrize.register_parametrization(norm, "weight", nn.Tanh())

    torch.testing.assert_close(anynorm.convert(ours)(X), stock(X))
    assert "ran on cpu" in anynorm.report(ours)
    anynorm.verify(ours, X)

    parametrize.remove_parametrizations(anynorm.revert(ours), "weight")
    assert type(ours) is parametrize.type_before_parametrizations(stock)
    torch.testing.assert_close(ours(X), stock(X))


def test_a_later_patch_of_the_stock_class_is_followed(monkeypatch):
    norm = converted(nn.LayerNorm(7))
    norm(X)

    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: -x)

    assert torch.equal(norm(X), -X)


def test_a_lazy_norm_is_converted_by_its_first_call():
    ours, reverted = (anynorm.convert(nn.LazyBatchNorm2d()) for _ in range(2))
    anynorm.revert(reverted)

    torch.testing.assert_close(ours(X), reverted(X))

    assert type(ours) is anynorm.nn.BatchNorm2d and type(reverted) is nn.BatchNorm2d
