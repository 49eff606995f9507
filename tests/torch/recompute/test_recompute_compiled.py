"""`recompute` under `torch.compile`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm._torch import compat
from anynorm._torch.operators import real
from tests.support import oracle
from tests.support.saved import kept_bytes
from tests.torch.cases import CPU, NAMES, case, images, step

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.skipif(
        torch.__version__ < "2.8",
        reason="PyTorch 2.7 hides the hooks that count bytes from inner ones",
    ),
]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Network(nn.Module):
    """Its four norms keep their inputs. The stock operators after them keep six tensors more."""

    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.third = nn.Sequential(nn.Conv2d(8, 8, 1), nn.LayerNorm(size), nn.Linear(size, size))
        self.last = nn.Sequential(nn.RMSNorm(size), nn.Linear(size, 2))

    def forward(self, x):
        return self.last(self.third(self.second(self.first(x))))


def outcome(size, prepare):
    """A step's results, and how many tensors of the input's size the next one keeps."""
    # Inductor may keep a channels-last copy of any other input.
    model, x = Network(size), images(4, 8, size, size).to(memory_format=torch.channels_last)
    run = prepare(model)
    results = copy.deepcopy(step(model, x, run=run.__call__))
    return results, round(kept_bytes(lambda: run(x), [x, *model.parameters()]) / x.nbytes)


def with_option(**options):
    return lambda model: torch.compile(model, backend="anynorm", options=options, fullgraph=True)


def with_convert(recompute, **keywords):
    return lambda model: torch.compile(anynorm.convert(model, recompute=recompute), **keywords)


def test_the_back_end_keeps_only_the_inputs_of_norms():
    (found, kept), (expected, _) = (outcome(32, with_option(recompute=r)) for r in (True, False))

    assert_same(found, expected)
    assert kept == 4


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, 192], ids=["norms that Inductor runs", "kernels"])
def test_the_back_end_recomputes_with_inductor(size):
    found, kept = outcome(size, with_option(inductor=True, recompute=True))
    expected, _ = outcome(size, with_option(inductor=True))

    assert_same(found, expected)
    assert kept == 4


@pytest.mark.parametrize(
    ("compiler", "most"),
    [
        ("anynorm", 4),
        pytest.param("aot_eager", 6, marks=pytest.mark.slow),
        pytest.param("inductor", 6, marks=pytest.mark.slow),
    ],
)
def test_a_converted_model_recomputes_when_it_is_compiled(compiler, most):
    found, kept = outcome(32, with_convert(True, backend=compiler, fullgraph=True))
    expected, plain = outcome(32, with_convert(False, backend=compiler, fullgraph=True))

    assert_same(found, expected)
    assert kept <= most and kept < plain


@pytest.mark.parametrize(
    "name",
    [n if n in ("rms", "group") else pytest.param(n, marks=pytest.mark.slow) for n in NAMES],
)
def test_the_custom_operators_recompute_with_every_keyword(name):
    def run(block):
        fn, arguments = case(name)
        placed = CPU.place(arguments) | {"return_stats": False}
        names = [n for n in oracle.OPERANDS if torch.is_tensor(placed.get(n))]
        factor = torch.ones_like(placed["input"], requires_grad=True)
        leaves = [factor, *(placed[n].requires_grad_() for n in names)]

        @torch.compile(backend="aot_eager", fullgraph=True)
        def loss():
            with block():
                found = fn(**placed)
            y, *rest = found if isinstance(found, tuple) else (found,)
            return (y * factor).sum() + sum(each.sum() for each in rest)

        gradients = torch.autograd.grad(loss(), leaves)
        running = [placed[n].clone() for n in ("running_mean", "running_var") if n in placed]
        return [*gradients, *running], kept_bytes(loss)

    (found, kept), (expected, plain) = run(anynorm.recompute), run(nullcontext)

    assert_same(found, expected)
    with_constant_statistics = ("instance-eval", "normalize-given")
    has_large_residual_or_no_input = name in ("standardize", "masked", *with_constant_statistics)
    assert kept == plain if has_large_residual_or_no_input else kept < plain


@pytest.mark.parametrize("compiler", ["anynorm", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_sizes_may_vary(compiler):
    def gradients(recompute):
        model = anynorm.convert(Network(16), recompute=recompute)
        run = torch.compile(model, backend=compiler, dynamic=True, fullgraph=True)
        for batch in (2, 5):
            run(images(batch, 8, 3 + batch, 16)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients(True), gradients(False))


@pytest.mark.parametrize("compiler", ["anynorm", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["break", "checkpoint inside", "checkpoint outside"])
def test_graph_breaks_and_checkpoints_keep_the_bits(compiler, way):
    def gradients(recompute):
        torch.compiler.reset()
        model = anynorm.convert(Network(16), recompute=recompute)
        second = model.second
        if way == "checkpoint outside":
            second = torch.compile(second, backend=compiler)

        block = anynorm.recompute if recompute else nullcontext

        def run(x):
            with block():
                x = model.first(x)
                if way != "break":
                    return model.third(checkpoint(second, x, use_reentrant=False))
            torch._dynamo.graph_break()
            with block():
                return model.third(second(x))

        if way != "checkpoint outside":
            run = torch.compile(run, backend=compiler)
        return step(model, images(4, 8, 16, 16), run=run)

    assert_same(gradients(True), gradients(False))
    assert compat.saved_tensors_hooks() is None


def test_a_graph_break_inside_the_block_keeps_the_bits():
    def gradients(block):
        model = anynorm.convert(Network(16))

        @torch.compile(backend="eager")
        def run(x):
            with block():
                x = model.first(x)
                torch._dynamo.graph_break()
                return model.third(x)

        return step(model, images(4, 8, 16, 16), run=run)

    assert_same(gradients(anynorm.recompute), gradients(nullcontext))
    assert compat.saved_tensors_hooks() is None


@pytest.mark.slow
def test_compiled_autograd_makes_outputs_again():
    models = [anynorm.convert(Network(16), recompute=each) for each in (True, False)]
    for model in models:
        loss = model(images(4, 8, 16, 16)).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="eager")(loss)

    assert_same(*([parameter.grad for parameter in model.parameters()] for model in models))


def kept_by_a_small_model(prepare, block=nullcontext):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(24, 24), nn.RMSNorm(24), nn.Linear(24, 24)), images(50, 24)
    run = prepare(model)

    def forward():
        with block():
            return run(x)

    return round(kept_bytes(forward, [x, *model.parameters()]) / x.nbytes)


@pytest.mark.slow
def test_inductors_cache_tells_a_graph_that_recomputes_from_one_that_does_not():
    kept = [kept_by_a_small_model(with_option(inductor=True, recompute=r)) for r in (0, 1, 0)]

    assert kept == [2, 1, 2]


def test_a_block_around_a_compiled_model_reaches_its_graph():
    prepare = with_convert(False, backend="aot_eager", fullgraph=True)
    model = prepare(nn.Sequential(nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 1)))
    x, storages = images(2, 4, 50).requires_grad_(), []

    for block in (nullcontext, anynorm.recompute, nullcontext):
        with block():
            y = model(x)
        saved = y.grad_fn.saved_tensors
        storages.append(sum(each.shape == x.shape for each in saved))

    assert storages == [2, 1, 2]


def test_a_block_reaches_a_graph_that_was_compiled_before_its_threads_first_block():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(test_a_block_around_a_compiled_model_reaches_its_graph).result()


@torch.library.custom_op("anynorm_tests::double_undeclared", mutates_args=())
def double_undeclared(x: torch.Tensor) -> torch.Tensor:
    """It doubles `x` in place, and returns ones."""
    x.data.mul_(2)
    return torch.ones_like(x)


double_undeclared.register_fake(torch.empty_like)
COMPILERS = ["anynorm", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_operator_may_write_to_an_output_without_declaring_it(compiler):
    x, factor = (images(8, 64, seed=seed).requires_grad_() for seed in (0, 1))

    @torch.compile(backend=compiler, fullgraph=True)
    def loss():
        with anynorm.recompute():
            y = anynorm.layer_norm(x, 64)
            return (y * (factor * double_undeclared(y.detach().view(-1)).view(8, 64))).sum()

    loss().backward()

    assert_same(factor.grad, 2 * anynorm.layer_norm(x, 64))


@pytest.mark.slow
def test_an_operator_may_write_to_the_output_of_a_norm_that_inductor_runs():
    x, factor = (images(8, 64, seed=seed).requires_grad_() for seed in (0, 1))
    norm = anynorm.convert(nn.LayerNorm(64), recompute=True)

    @torch.compile(fullgraph=True)
    def loss():
        y = norm(x)
        return (y @ (factor * double_undeclared(y.detach())).mT).sum()

    loss().backward()

    expected = 2 * nn.functional.layer_norm(x.double(), (64,)).sum(0).expand(8, 64)
    torch.testing.assert_close(factor.grad, expected.float())


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_hidden_write_to_a_compiled_norms_input_raises(compiler):
    x, factor = (images(8, 64, seed=seed).requires_grad_() for seed in (0, 1))

    @torch.compile(backend=compiler, fullgraph=True)
    def forward():
        with anynorm.recompute():
            return (anynorm.layer_norm(x, 64) @ factor.mT).sum()

    loss = forward()
    x.data[3, 5] += 1

    with pytest.raises(RuntimeError, match="cannot make a norm's output again"):
        loss.backward()


@pytest.mark.parametrize("compiler", COMPILERS[1:])
def test_a_compiled_norm_with_a_sum_makes_its_output_once_in_each_pass(compiler):
    x, other, factor = (images(8, 64, seed=seed).requires_grad_() for seed in range(3))

    @torch.compile(backend=compiler, fullgraph=True)
    def forward():
        with anynorm.recompute():
            y, total = anynorm.layer_norm(x, 64, pre_add=other, return_sum=True)
            return (y * factor + total).sum()

    with mock.patch.object(real, "_output_again", wraps=real._output_again) as again:
        loss = forward()
        assert again.call_count == 0
        loss.backward()
        assert again.call_count == 1


class OwnCall(Network):
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize("way", ["in place", "inside a function", "own call", "shallow copy"])
def test_a_recomputing_model_compiles_into_one_graph_however_it_is_called(way):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    original = (OwnCall if way == "own call" else Network)(8)
    model, x = anynorm.convert(original, recompute=True), images(4, 8, 8, 8)
    expected = model(x)
    if way == "shallow copy":
        model = copy.copy(model)
        model.forward = lambda x: Network.forward(model, x) * 2
        expected = expected * 2
    if way == "in place":
        model.compile(backend=backend, fullgraph=True)
        run = model
    else:
        subject = (lambda x: model(x)) if way == "inside a function" else model
        run = torch.compile(subject, backend=backend, fullgraph=True)

    assert_same(run(x), expected)
    assert len(graphs) == 1 and graphs[0].code.count("_recompute = True") == 4
