"""PyTorch Geometric's norms, converted."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import anynorm
from anynorm.testing import assert_close

from .common import classes, converted, noise, shaken

WIDTH = 8
BATCH = torch.repeat_interleave(torch.tensor([5, 0, 1, 37, 2]))
SHUFFLED = BATCH[noise(len(BATCH), seed=3).argsort()]
TRACKING = {"affine": True, "track_running_stats": True}
NORMS = {
    "graph": ("GraphNorm", {"in_channels": WIDTH}),
    "instance": ("InstanceNorm", {"in_channels": WIDTH}),
    "tracking instance": ("InstanceNorm", {"in_channels": WIDTH, **TRACKING}),
    "layer": ("LayerNorm", {"in_channels": WIDTH}),
    "layer of nodes": ("LayerNorm", {"in_channels": WIDTH, "mode": "node"}),
    "pair": ("PairNorm", {"scale": 1.5}),
    "pair of nodes": ("PairNorm", {"scale": 1.5, "scale_individually": True}),
}
each_norm = pytest.mark.parametrize("kind", NORMS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def build(library):
    def build(kind):
        name, settings = NORMS[kind]
        return shaken(getattr(library("torch_geometric.nn"), name)(**settings, eps=0.1))

    return build


def step(model, x, *further):
    x = x.clone().requires_grad_()
    y = model(x, *further)
    return y, torch.autograd.grad(y, [x, *model.parameters()], noise(*y.shape, seed=7).to(y))


def assert_like_float64(ours, stock, *further, rows=len(BATCH)):  # noqa: B008
    """Two steps of training and one of evaluation give the outputs, gradients and buffers."""
    exact = copy.deepcopy(stock).double()
    for seed, training in enumerate((True, True, False)):
        x = noise(rows, WIDTH, seed=seed) + 1
        y, gradients = step(ours.train(training), x, *further)
        true_y, true = step(exact.train(training), x.double(), *further)
        assert_close(y, true_y, scale=2.0)
        for gradient, expected in zip(gradients, true, strict=True):
            assert_close(gradient, expected, gradient=True, scale=1.0)
        for buffer, expected in zip(ours.buffers(), exact.buffers(), strict=True):
            assert_close(buffer.detach_().float(), expected.detach_().double())


@each_norm
@pytest.mark.parametrize("further", [(BATCH,), (BATCH, 7), slow(())], ids=["batch", "size", "none"])
def test_a_graph_norm_gives_the_stock_results_on_kernels(build, kind, further):
    stock = build(kind)
    ours = converted(stock)

    assert_like_float64(ours, stock, *further)

    assert anynorm.report(ours).endswith("; ran on cpu\nskipped: 0")


@each_norm
def test_a_converted_graph_norm_passes_for_the_stock_one(build, kind):
    stock = build(kind)
    ours = converted(stock)

    assert repr(ours) == repr(stock) and list(ours.state_dict()) == list(stock.state_dict())
    assert classes(pickle.loads(pickle.dumps(ours))) == classes(ours) != classes(stock)
    assert classes(anynorm.revert(ours)) == classes(stock)


@pytest.mark.parametrize("kind", ["graph", "tracking instance", "layer", "pair"])
def test_an_unsorted_batch_gets_the_stock_forward_and_report_says_so(build, kind):
    stock = build(kind)
    ours = converted(stock)

    assert_like_float64(ours, stock, SHUFFLED)

    assert "its stock forward: its batch is not sorted" in anynorm.report(ours)


def test_a_batch_that_is_refilled_behind_pytorchs_back_is_read_again(build):
    stock, batch, x = build("graph"), BATCH.clone(), noise(len(BATCH), WIDTH)
    ours = converted(stock)

    for values in (BATCH, BATCH // 2, SHUFFLED):
        batch.numpy()[:] = values.numpy()
        torch.testing.assert_close(ours(x, batch), stock(x, batch))


@pytest.mark.parametrize(
    "further",
    [(BATCH, 3), (BATCH - 1,), (BATCH[1:],), (BATCH.float(),), (BATCH[None],)],
    ids=["too few graphs", "negative", "short", "float", "matrix"],
)
def test_a_wrong_batch_raises_as_in_the_stock_class(build, further):
    stock, x = build("graph"), noise(len(BATCH), WIDTH)
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as expected:
        stock(x, *further)

    with pytest.raises(expected.type):
        converted(stock)(x, *further)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("graph", "eps", 2.0),
        ("graph", "mean_scale", nn.Parameter(torch.tensor([0.5]))),
        ("layer", "mode", "node"),
        ("layer", "bias", None),
        ("pair", "scale_individually", True),
        ("tracking instance", "momentum", 0.7),
        ("tracking instance", "track_running_stats", False),
    ],
)
def test_a_setting_that_changes_after_convert_has_its_stock_effect(build, kind, name, value):
    stock, x = build(kind), noise(len(BATCH), WIDTH)
    ours = converted(stock)
    ours(x, BATCH), stock(x, BATCH)

    for norm in (stock, ours):
        setattr(norm, name, value)

    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(x, BATCH), stock.train(training)(x, BATCH))


def test_a_patch_of_the_library_is_seen_before_and_after_convert(build, library, monkeypatch):
    stock, x = build("graph"), noise(len(BATCH), WIDTH)
    ours, home = converted(stock), library("torch_geometric.nn.norm.graph_norm")
    scatter = home.scatter

    monkeypatch.setattr(home, "scatter", lambda *args, **kwargs: 2 * scatter(*args, **kwargs))

    assert torch.equal(ours(x, BATCH), stock(x, BATCH))
    assert "not the one that anynorm knows" in anynorm.report(converted(stock))


@pytest.mark.parametrize("kind", ["graph", "tracking instance", "layer", "pair"])
def test_a_model_may_write_to_the_input_as_with_the_stock_class(build, kind):
    def gradient(norm):
        x = noise(len(BATCH), WIDTH).requires_grad_()
        h = x.clone()
        h += norm(h, BATCH)
        return torch.autograd.grad(h, x, noise(*h.shape, seed=1))

    stock = build(kind)

    torch.testing.assert_close(gradient(converted(stock)), gradient(stock))


@pytest.mark.slow
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_result_has_the_stock_dtype(build, kind, dtype):
    stock, x = build(kind).to(dtype), noise(len(BATCH), WIDTH).to(dtype)

    assert converted(stock)(x, BATCH).dtype == dtype
    with torch.autocast("cpu"):
        assert converted(stock)(x, BATCH).dtype == copy.deepcopy(stock)(x, BATCH).dtype


@pytest.mark.parametrize(
    ("kind", "compiler", "fullgraph", "further"),
    [
        ("graph", "aot_eager", True, (SHUFFLED, 5)),
        slow("graph", "aot_eager", False, (BATCH,)),
        slow("graph", "aot_eager", True, (BATCH,)),
        slow("graph", "anynorm", True, (BATCH, 5)),
        slow("graph", "inductor", True, (SHUFFLED, 5)),
        slow("tracking instance", "inductor", True, (BATCH, 7)),
        *(slow(kind, "aot_eager", True, (SHUFFLED, 7)) for kind in NORMS),
        *(slow(kind, "aot_eager", True, ()) for kind in NORMS),
    ],
)
def test_a_graph_norm_compiles(build, kind, compiler, fullgraph, further):
    torch.compiler.reset()
    stock = build(kind)

    compiled = torch.compile(converted(stock), backend=compiler, fullgraph=fullgraph)

    assert_like_float64(compiled, stock, *further)


@pytest.fixture
def network(library):
    """A network of the library's own, with its arguments."""
    torch.manual_seed(0)
    model = library("torch_geometric.nn").GIN(WIDTH, WIDTH, 3, norm="graph_norm")
    edges = torch.randint(len(BATCH), (2, 100))
    return shaken(model), (noise(len(BATCH), WIDTH), edges), {"batch": BATCH}


def test_a_network_is_verified_and_recomputes_with_the_same_bits(network):
    model, inputs, keywords = network

    assert "5 converted modules agree" in anynorm.verify(model, *inputs, **keywords)

    plain, recomputing = (anynorm.convert(copy.deepcopy(model), recompute=r) for r in (False, True))
    for each in (plain, recomputing):
        each(*inputs, **keywords).square().sum().backward()
    assert re.search(r"5 GraphNorm .*: graph norm; ran on cpu\n", anynorm.report(recomputing))
    for found, expected in zip(recomputing.parameters(), plain.parameters(), strict=True):
        assert torch.equal(found.grad, expected.grad)


@pytest.mark.slow
def test_benchmark_times_a_network(network):
    model, inputs, keywords = network

    assert "convert" in anynorm.benchmark(model, *inputs, **keywords)


@pytest.mark.slow
def test_the_example_trains_to_the_stock_accuracy(library):
    library("examples.graph_classifier").main()
