"""Other libraries' norm classes, one module at a time."""

import copy
import itertools
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import anynorm
from tests.support.checkout import ROOT

from .common import assert_like_float64, classes, converted, noise, shaken

IMAGE, TOKENS = (3, 8, 5, 7), (3, 5, 8)
LLAMA = "transformers.models.llama.modeling_llama.LlamaRMSNorm"
GEMMA = "transformers.models.gemma.modeling_gemma.GemmaRMSNorm"
CONVNEXT = "transformers.models.convnext.modeling_convnext.ConvNextLayerNorm"
BATCH_NORM_ACT = "timm.layers.BatchNormAct2d"
ADN = "monai.networks.blocks.ADN"
MONAI = {"in_channels": 8, "norm_dim": 2, "norm": "instance"}
TIMM_GRN = "timm.layers.grn.GlobalResponseNorm"
WAN = "diffusers.models.autoencoders.autoencoder_kl_wan.WanRMS_norm"


def modeling(model, name):
    return f"transformers.models.{model}.modeling_{model}.{name}"


# The class, its arguments, its input's shape, and what `report` then says.
CASES = [
    (LLAMA, (8, 0.1), {}, TOKENS, "RMS norm; ran on cpu"),
    (GEMMA, (8, 0.1), {}, TOKENS, "RMS norm with 1 + weight; ran on cpu"),
    ("transformers.models.t5.modeling_t5.T5LayerNorm", (8,), {}, TOKENS, "RMS norm;"),
    ("transformers.models.olmo2.modeling_olmo2.Olmo2RMSNorm", (8,), {}, TOKENS, "RMS norm;"),
    (CONVNEXT, (8,), {}, TOKENS, "layer norm;"),
    (CONVNEXT, (8,), {"data_format": "channels_first"}, IMAGE, "layer norm over channels;"),
    ("torchvision.models.convnext.LayerNorm2d", (8,), {}, IMAGE, "layer norm over channels;"),
    ("torchvision.ops.FrozenBatchNorm2d", (8,), {}, IMAGE, "frozen batch norm;"),
    ("torchvision.ops.Conv2dNormActivation", (8, 8, 1), {}, IMAGE, "cpu with relu"),
    ("timm.layers.LayerNorm2d", (8,), {}, IMAGE, "layer norm over channels;"),
    ("timm.layers.RmsNorm", (8,), {}, TOKENS, "RMS norm;"),
    ("timm.layers.RmsNorm2d", (8,), {}, IMAGE, "RMS norm over channels;"),
    ("timm.layers.GroupNorm1", (8,), {}, IMAGE, "group norm;"),
    (BATCH_NORM_ACT, (8,), {"act_layer": nn.ReLU6, "momentum": None}, IMAGE, "cpu with relu6"),
    (BATCH_NORM_ACT, (8,), {"act_layer": nn.Mish}, IMAGE, "batch norm; ran on cpu\n"),
    (BATCH_NORM_ACT, (8,), {"apply_act": False}, IMAGE, "batch norm; ran on cpu\n"),
    ("timm.layers.GroupNormAct", (8, 2), {"act_layer": nn.SiLU}, IMAGE, "cpu with silu"),
    ("timm.layers.LayerNormAct2d", (8,), {"act_layer": nn.Hardswish}, IMAGE, "with hardswish"),
    ("diffusers.models.normalization.RMSNorm", (8, 0.1), {"bias": True}, TOKENS, "RMS norm;"),
    ("diffusers.models.normalization.RMSNorm", (8, 0.1, False), {}, TOKENS, "RMS norm;"),
    ("diffusers.models.normalization.FP32LayerNorm", (8,), {}, TOKENS, "layer norm;"),
    (ADN, (), MONAI | {"act": "prelu", "dropout": 0.0}, IMAGE, "cpu with leaky_relu"),
    (ADN, (), MONAI | {"act": ("prelu", {"num_parameters": 8})}, IMAGE, "cpu with leaky_relu"),
    (ADN, (), MONAI | {"act": ("gelu", {"approximate": "tanh"})}, IMAGE, "cpu with gelu_tanh"),
    (ADN, (), MONAI | {"ordering": "AN", "act": "tanh"}, IMAGE, "ran on cpu\n"),
    (ADN, (), MONAI | {"act": "relu"}, IMAGE[1:], "ran on cpu\n"),
    (modeling("olmo", "OlmoLayerNorm"), (8,), {}, TOKENS, "layer norm; ran on cpu"),
    (modeling("detr", "DetrFrozenBatchNorm2d"), (8,), {}, IMAGE, "frozen batch norm; ran on cpu"),
    (modeling("cohere", "CohereLayerNorm"), ((5, 8),), {}, TOKENS, "layer norm; ran on cpu"),
    (modeling("chameleon", "ChameleonLayerNorm"), ((5, 8),), {}, TOKENS, "layer norm; ran on cpu"),
    (modeling("squeezebert", "SqueezeBertLayerNorm"), (5,), {}, TOKENS, "channels; ran on cpu"),
    (WAN, (8,), {"images": False}, (*IMAGE, 2), "scaled L2 norm over channels; ran on cpu"),
    (WAN, (8, False), {"bias": True}, TOKENS, "scaled L2 norm; ran on cpu"),
    ("diffusers.models.normalization.LpNorm", (), {}, TOKENS, "L2 norm; ran on cpu"),
    ("timm.layers.FilterResponseNormAct2d", (8,), {}, IMAGE, "over pixels; ran on cpu with relu"),
    ("timm.layers.SimpleNorm", (8,), {}, TOKENS, "variance norm with an unbiased variance"),
    (TIMM_GRN, (8,), {}, (3, 5, 7, 8), "response norm, over axes 1, 2 of 4; ran on cpu"),
    (TIMM_GRN, (8, 0.1, False), {}, IMAGE, "response norm, over axes 2, 3 of 4; ran on cpu"),
    (modeling("convnextv2", "ConvNextV2GRN"), (8,), {}, (3, 5, 7, 8), "of 4; ran on cpu"),
    ("diffusers.models.normalization.GlobalResponseNorm", (8,), {}, (3, 5, 7, 8), "ran on cpu"),
]
each_case = pytest.mark.parametrize(
    ("path", "args", "kwargs", "shape", "words"),
    CASES,
    ids=[f"{path.split('.')[0]}.{path.split('.')[-1]}" for path, *_ in CASES],
)


@pytest.fixture
def build(library):
    def build(path, *args, **kwargs):
        module, _, name = path.rpartition(".")
        return shaken(getattr(library(module), name)(*args, **kwargs))

    return build


@each_case
def test_an_adapter_gives_the_stock_results(build, path, args, kwargs, shape, words):
    stock, x = build(path, *args, **kwargs), noise(*shape)
    ours = converted(stock)

    assert_like_float64(ours, stock, x, steps=2)

    assert words in anynorm.report(ours)
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert ours(x).stride() == stock(x).stride()
    assert classes(copy.deepcopy(ours)) == classes(ours)
    assert classes(anynorm.revert(ours)) == classes(stock)
    assert vars(ours).keys() == vars(stock).keys()


@pytest.mark.parametrize(("path", "args", "kwargs", "shape", "words"), CASES[:4] + CASES[18:21])
def test_an_adapter_keeps_the_dtype_rule_of_its_class(build, path, args, kwargs, shape, words):
    for x_dtype, dtype in [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]:
        stock, x = build(path, *args, **kwargs).to(dtype), noise(*shape).to(x_dtype)

        assert converted(stock)(x).dtype == stock(x).dtype
        anynorm.verify(stock, x.requires_grad_())


def test_a_response_norm_has_the_stock_gradients_at_a_dead_channel(build):
    stock, x = build(TIMM_GRN, 8), noise(3, 5, 7, 8)
    x[0, ..., 2] = 0

    assert_like_float64(converted(stock), stock, x)


def test_modulated_group_norm_is_one_kernel(build):
    stock = build("diffusers.models.normalization.AdaGroupNorm", 5, 8, 2, "silu")
    ours = converted(stock)

    for batch in (3, 1):
        anynorm.verify(stock, noise(*IMAGE).requires_grad_(), noise(batch, 5))
    ours(noise(*IMAGE), noise(3, 5))

    assert "modulated group norm; ran on cpu" in anynorm.report(ours)


def rms(self, x):
    return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


VARIANTS = {
    "eps outside the root": lambda self, x: (
        self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)
    ),
    "eps by dtype": lambda self, x: nn.functional.rms_norm(
        x, (8,), self.weight, 1e-6 if x.dtype == torch.float32 else 1e-3
    ),
    "a literal eps outside the root": lambda self, x: (
        self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)
    ),
    "by rank": lambda self, x: self.weight * rms(self, x) * (2 if x.dim() == 3 else 1),
    "another default": lambda self, x, factor=2: self.weight * rms(self, x) * (factor or 1),
}


@pytest.mark.parametrize("forward", VARIANTS.values(), ids=VARIANTS)
def test_the_right_name_with_a_related_formula_keeps_its_own_results(build, monkeypatch, forward):
    stock = build(LLAMA, 8).eval()
    converted(stock)

    monkeypatch.setattr(type(stock), "forward", forward)
    ours = converted(stock)

    for shape, dtype in itertools.product([TOKENS, TOKENS[1:]], [torch.float32, torch.float64]):
        x = noise(*shape).to(dtype) * 1e-4
        torch.testing.assert_close(ours.to(dtype)(x), stock.to(dtype)(x))
    assert "cpu" in anynorm.report(ours)


IMPOSTORS = {
    "eps of the dtype": lambda self, x: nn.functional.rms_norm(x, (8,), self.weight),
    "weight first": lambda self, x: rms(self, self.weight * x),
    "weight unused": rms,
    "clamped": lambda self, x: self.weight * rms(self, x.clamp(-500, 500)),
    "detached": lambda self, x: self.weight * rms(self, x.detach()) + 0 * x,
    "dropout": lambda self, x: (
        self.weight * nn.functional.dropout(rms(self, x), 0.1, self.training)
    ),
    "gate added": lambda self, x, gate: self.weight * rms(self, x) + nn.functional.silu(gate),
    "raises": lambda self, x: x.no_such_method(),
}


@pytest.mark.parametrize("forward", IMPOSTORS.values(), ids=IMPOSTORS)
def test_the_right_name_with_another_formula_is_left_alone(build, monkeypatch, forward):
    norm = build(LLAMA, 8).eval()
    assert type(converted(norm)) is not type(norm)

    monkeypatch.setattr(type(norm), "forward", forward)

    assert type(converted(norm)) is type(norm)
    assert "skipped: 1" in anynorm.report(norm)


GATED = [
    (modeling("qwen3_next", "Qwen3NextRMSNormGated"), (8,), "a silu gate after it"),
    (modeling("mamba2", "Mamba2RMSNormGated"), (8, 4), "grouped RMS norm with a silu gate before"),
    (modeling("falcon_h1", "FalconH1RMSNormGated"), (8, 0.1, 2), "grouped RMS norm with a silu"),
]


class WithGate(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x[0], gate=x[1])


@pytest.mark.parametrize(("path", "args", "words"), GATED, ids=lambda each: str(each)[-24:])
def test_a_gated_norm_gives_the_stock_results_and_dtypes(build, path, args, words):
    stock, x = WithGate(build(path, *args)), noise(2, *TOKENS)
    ours = converted(stock)

    assert_like_float64(ours, stock, x)
    assert_like_float64(torch.compile(ours, fullgraph=True, backend="aot_eager"), stock, x)

    assert words in anynorm.report(ours) and "; ran on cpu\n" in anynorm.report(ours)
    for inputs in [(x[0], x[1].bfloat16()), (x[0].bfloat16(), x[1])]:
        assert ours.norm(*inputs).dtype == stock.norm(*inputs).dtype


def test_a_gate_that_is_left_out_or_broadcasts_is_treated_as_the_stock_class_treats_it(build):
    required, optional = (build(path, *args) for path, args, _ in GATED[:2])
    x, gate = noise(*TOKENS), noise(8, seed=1)

    assert_like_float64(converted(optional), optional, x)
    assert torch.equal(converted(required)(x, gate), required(x, gate))
    with pytest.raises((AttributeError, TypeError)):
        converted(required)(x)


def test_a_further_argument_that_is_no_gate_sends_the_call_to_the_stock_forward(build, monkeypatch):
    stock, x = build(LLAMA, 8), noise(*TOKENS)

    def forward(self, x, skip=None):
        return self.weight * rms(self, x if skip is None else x + skip)

    monkeypatch.setattr(type(stock), "forward", forward)
    ours = converted(stock)

    assert_like_float64(ours, stock, x)
    assert "stock" not in anynorm.report(ours)
    assert torch.equal(ours(x, x.flip(0)), stock(x, x.flip(0)))


def test_a_literal_eps_counts_and_an_attribute_that_is_ignored_does_not(build, monkeypatch):
    stock = build(LLAMA, 8, 0.1)

    def forward(self, x):
        return nn.functional.rms_norm(x, (8,), self.weight, 3e-7)

    monkeypatch.setattr(type(stock), "forward", forward)
    ours = converted(stock)

    assert_like_float64(ours, stock, noise(*TOKENS) * 1e-3)
    assert "ran on cpu" in anynorm.report(ours)


@pytest.mark.slow
def test_nearly_all_the_libraries_norm_classes_are_converted_and_none_wrongly():
    command = [sys.executable, "-m", "benchmarks.models.norm_classes"]

    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)

    assert float(re.search(r"compute a norm, or (.*)%", output.stdout)[1]) >= 97


def test_what_only_resembles_a_known_norm_is_left_alone(build):
    norm = build("timm.layers.EvoNorm2dS0", 8, 2)

    assert type(converted(norm)) is type(norm)


def test_a_probe_works_under_the_callers_modes_and_disturbs_nothing(build):
    norm, state, calls = build(GEMMA, 9).to("meta"), torch.get_rng_state(), []
    norm.register_forward_hook(lambda *args: calls.append(args))

    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        anynorm.convert(norm)

    assert "converted: 1" in anynorm.report(norm)
    assert torch.equal(torch.get_rng_state(), state) and not calls


def test_an_input_that_the_probe_did_not_cover_takes_the_stock_forward(build):
    stock, x = build(LLAMA, 8), torch.arange(16).view(2, 8)
    ours = converted(stock)

    assert torch.equal(ours(hidden_states=x), stock(x))
    assert "ran on its stock forward" in anynorm.report(ours)


@pytest.mark.parametrize(
    ("path", "kwargs", "child"),
    [(BATCH_NORM_ACT, {"num_features": 8}, "act"), (ADN, MONAI, "A"), (ADN, MONAI, "N")],
)
def test_a_hook_added_later_stops_the_fusion(build, path, kwargs, child):
    stock = build(path, **kwargs)
    ours = converted(stock)
    for model in (stock, ours):
        getattr(model, child).register_forward_hook(lambda module, args, y: y - 1)

    assert_like_float64(ours, stock, noise(*IMAGE))
    assert "with relu" not in anynorm.report(ours)


def test_an_activation_that_becomes_a_plain_function_still_runs(build):
    stock = build(BATCH_NORM_ACT, 8)
    ours = converted(stock)
    for model in (stock, ours):
        del model.act
        model.act = torch.sin

    assert_like_float64(ours, stock, noise(*IMAGE))


def test_dropout_before_the_activation_stops_the_fusion_in_training_only(build):
    model = converted(build(ADN, **MONAI, act="sigmoid", dropout=0.5))

    assert (model(noise(*IMAGE)) == 0.5).float().mean() > 0.4
    assert "with sigmoid" not in anynorm.report(model)
    assert not (model.eval()(noise(*IMAGE)) == 0.5).any()
    assert "with sigmoid" in anynorm.report(model)


@pytest.mark.parametrize(("act", "ran"), [(nn.SiLU, "cpu with silu"), (nn.Mish, "cpu\n")])
def test_timms_sync_batch_norm_keeps_its_activation(build, library, act, ran):
    stock = library("timm.layers").convert_sync_batchnorm(build(BATCH_NORM_ACT, 8, act_layer=act))
    ours = converted(stock)

    assert_like_float64(ours, stock, noise(*IMAGE))
    assert f"synchronized batch norm; ran on {ran}" in anynorm.report(ours)


def test_converting_to_sync_batch_norm_drops_no_activation(build, library):
    for model, synchronize in [
        (build(ADN, **MONAI | {"norm": "batch"}), nn.SyncBatchNorm.convert_sync_batchnorm),
        (build(BATCH_NORM_ACT, 8), library("timm.layers").convert_sync_batchnorm),
    ]:
        synchronized = synchronize(converted(model)).eval()

        assert any(isinstance(module, nn.SyncBatchNorm) for module in synchronized.modules())
        assert torch.equal(synchronized(noise(*IMAGE)), model.eval()(noise(*IMAGE)))


@pytest.mark.parametrize("case", [CASES[i] for i in (1, 5, 13, 21, -4)], ids=lambda case: case[0])
@pytest.mark.slow
def test_an_adapter_compiles_whole(build, case):
    path, args, kwargs, shape, _ = case
    torch.compiler.reset()
    stock = build(path, *args, **kwargs)
    compiled = torch.compile(converted(stock), fullgraph=True, dynamic=True, backend="aot_eager")

    assert_like_float64(compiled, stock, noise(*shape), steps=2)


@pytest.mark.slow
def test_a_converted_model_loads_in_a_fresh_process(build, tmp_path):
    parts = build(BATCH_NORM_ACT, 8), nn.GroupNorm(2, 8), build("timm.layers.RmsNorm", 7)
    model, x = anynorm.convert(nn.Sequential(*parts)).eval(), noise(*IMAGE)
    torch.save((model, x, model(x), anynorm.report(model)), tmp_path / "model.pt")
    code = """if True:
        import sys, torch, examples.model_libraries
        model, x, y, report = torch.load(sys.argv[1], weights_only=False)
        assert torch.equal(model(x), y)
        assert sys.modules["anynorm"].report(model) == report
    """
    command = [sys.executable, "-c", code, tmp_path / "model.pt"]

    subprocess.run(command, check=True, cwd=ROOT)
