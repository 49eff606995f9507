"""Whole models on the GPU's kernels, by every route, beside their stock selves."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

import anynorm
from anynorm import _backends
from anynorm._torch.compile import handover
from anynorm._torch.recompute import receipts
from tests.support.saved import counted_recomputations
from tests.torch.convert.common import converted, noise, shaken
from tests.torch.convert.test_whole_models import TRANSFORMERS

pytestmark = [pytest.mark.only("triton"), pytest.mark.interpreter(slow=True)]

STEPS = 5  # CUDA graphs warm up in the first, are recorded in the second, and are replayed after.
TOLERANCE = 1e-3  # Of a loss, a parameter or a running statistic, relative to 1 or to itself.


@pytest.fixture
def device(backend, monkeypatch, fresh_calls):
    """A module has no `backend=`, so without a GPU the CPU's default becomes Triton."""
    monkeypatch.setitem(_backends._DEFAULTS, backend.device_type, "triton")
    # The error of TF32 convolutions would hide the norms'.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(backend.device)


class Route(NamedTuple):
    converts: bool
    recompute: bool = False
    compiler: dict | None = None  # The keywords of `torch.compile`.
    has_cuda_graphs: bool = False

    def apply(self, model):
        if self.converts:
            anynorm.convert(model, recompute=self.recompute)
        return model if self.compiler is None else torch.compile(model, **self.compiler)


def back_end(**options):
    compiler = {"backend": "anynorm", "options": options or None}
    return Route(False, "recompute" in options, compiler, "triton.cudagraphs" in options)


INDUCTOR, CUDA_GRAPHS = {"backend": "inductor"}, {"mode": "reduce-overhead"}
ROUTES = {
    "convert": Route(True),
    "convert_recompute": Route(True, recompute=True),
    "convert_inductor": Route(True, compiler=INDUCTOR),
    "convert_inductor_recompute": Route(True, recompute=True, compiler=INDUCTOR),
    "convert_graphs": Route(True, compiler=CUDA_GRAPHS, has_cuda_graphs=True),
    "convert_graphs_recompute": Route(True, True, CUDA_GRAPHS, has_cuda_graphs=True),
    "backend": back_end(),
    "backend_recompute": back_end(recompute=True),
    "backend_inductor": back_end(inductor=True),
    "backend_graphs": back_end(inductor=True, **{"triton.cudagraphs": True}),
}


def network(channels, side):
    """Four kinds of norm. On images of 64 x 64, some are split and some are whole."""
    pixels = (side // 2) ** 2
    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.SiLU()),
        *(nn.Conv2d(channels, channels, 3, 2, 1), nn.GroupNorm(2, channels), nn.SiLU()),
        *(nn.Flatten(2), nn.LayerNorm(pixels), nn.Linear(pixels, 4)),
        *(nn.Flatten(), nn.RMSNorm(4 * channels, 1e-6), nn.Linear(4 * channels, 10)),
    )


def train(model, batches, labels, after_step=lambda: None):
    """The loss at each step. Each has other images, which a stale CUDA graph would not see."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for images in batches:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        after_step()
    return torch.tensor(losses)


@pytest.fixture
def made_again(monkeypatch):
    """Gets an item for each output that backward makes again, eagerly or in a compiled graph."""

    def counted(*arguments):
        made.append(None)  # CUDA graphs let no tensor of theirs be kept.
        return check(*arguments)

    check = receipts.check
    monkeypatch.setattr(receipts, "check", counted)
    with counted_recomputations() as made:
        yield made


@pytest.mark.parametrize("name", ROUTES)
def test_a_model_trains_as_the_stock_one_does_in_float64(
    device, launched, made_again, monkeypatch, name
):
    route, on_gpu = ROUTES[name], device.type == "cuda"
    batch, channels, side = (16, 32, 64) if on_gpu else (4, 4, 8)
    monkeypatch.setattr(handover, "_MOST_IN_CHANNELS_WITH_GRADIENT", 0)  # Kernels at any size.
    stock = network(channels, side).to(device, memory_format=torch.channels_last)
    model = copy.deepcopy(stock)
    batches = noise(STEPS, batch, 3, side, side).to(device)
    labels, launches = torch.arange(batch, device=device) % 10, []
    counters.clear()

    losses = train(route.apply(model), batches, labels, lambda: launches.append(len(launched)))
    expected = train(stock.double(), batches.double(), labels)

    found = {"losses": losses} | model.state_dict()
    exact = {"losses": expected} | stock.state_dict()
    torch.testing.assert_close(found, exact, rtol=TOLERANCE, atol=TOLERANCE, check_dtype=False)
    assert any("backward" in kernel for kernel in launched), launched
    assert bool(made_again) == route.recompute
    if route.has_cuda_graphs and on_gpu:
        assert not counters["inductor"]["cudagraph_skips"]
        assert launches[-1] == launches[-2], "a replay launches nothing from Python"
    else:
        assert launches[-1] > launches[-2]


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "backend"])
def test_a_mask_from_the_cpu_leaves_the_padding_out(device, launched, compiles):
    stock = shaken(nn.Sequential(nn.GroupNorm(2, 6), nn.InstanceNorm1d(6, affine=True))).to(device)
    model, x, lengths = converted(stock), noise(2, 6, 9).to(device), (9, 4)
    call = torch.compile(model, backend="anynorm", fullgraph=True) if compiles else model

    with anynorm.masked(model, torch.arange(9) < torch.tensor(lengths)[:, None]):
        y = call(x)

    stock.double()
    clips = [F.pad(stock(x[i, None, :, :n].double()), (0, 9 - n)) for i, n in enumerate(lengths)]
    torch.testing.assert_close(y, torch.cat(clips).float())
    assert launched


def assert_verified(model, *args, **kwargs):
    anynorm.verify(model, *args, **kwargs)
    ours = converted(model)
    ours(*args, **kwargs)
    report = anynorm.report(ours)
    assert "ran on triton" in report and "composite" not in report, report


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_verify_passes_a_model_of_every_norm(device, autocast):
    model, images = shaken(network(4, 8)).to(device), noise(4, 3, 8, 8).to(device)

    with torch.autocast(device.type, torch.bfloat16) if autocast else nullcontext():
        assert_verified(model, images)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_verify_passes_a_small_transformers_model(device, library, name):
    transformers, (settings, inputs) = library("transformers"), TRANSFORMERS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))

    assert_verified(shaken(model).to(device), **{k: v.to(device) for k, v in inputs.items()})


@pytest.mark.parametrize("name", ["test_efficientnet", "test_efficientnet_gn", "test_convnext"])
def test_verify_passes_a_small_timm_model(device, library, name):
    model = shaken(library("timm").create_model(name)).to(device, memory_format=torch.channels_last)

    assert_verified(model, noise(2, 3, 64, 64).to(device))
