"""`benchmark` tells what it has measured, and leaves no trace. No test here depends on a time."""

import copy
import itertools
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anynorm
from anynorm._torch.benchmark import comparison, routes, shares, timing
from anynorm._torch.benchmark.findings import Findings, Result
from anynorm._torch.benchmark.routes import COMPILE, CONVERT, STOCK
from anynorm._torch.benchmark.steps import Workload
from anynorm._torch.benchmark.timing import SpeedUp


@pytest.fixture(autouse=True)
def no_time_to_spend(monkeypatch):
    monkeypatch.setattr(comparison, "SECONDS", 0.0)
    monkeypatch.setattr(comparison, "_LONG_STEP", 1e9)  # However busy the machine is.
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.0)
    torch.compiler.reset()


@pytest.fixture
def only_convert(monkeypatch):
    monkeypatch.setattr(comparison, "ROUTES", [CONVERT])


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout())


def timed_routes(text):
    return [line.split()[0] for line in text.splitlines() if "x (" in line]


def state_of(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    return (
        [(id(type(m)), {name: id(v) for name, v in vars(m).items()}) for m in model.modules()],
        [None if tensor is None else tensor.tolist() for tensor in tensors],
        anynorm.report(model),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )


def test_a_model_that_trains_is_timed_by_every_route_and_left_as_it_was(capsys):
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)
    model(x.detach()).sum().backward()
    before = state_of(model)

    text = anynorm.benchmark(model, x)

    assert timed_routes(text) == ["convert", "compile", "convert+recompute", "compile+recompute"]
    assert text.startswith("Forward and backward")
    assert "Norms and their neighbours take" in text
    assert "Norms that no route takes: none" in text
    assert state_of(model) == before
    assert x.grad is None
    assert "preparing compile" in capsys.readouterr().err


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_without_training_there_is_no_backward_and_no_recompute(context, monkeypatch):
    monkeypatch.setattr(comparison, "ROUTES", [r for r in routes.ROUTES if not r.compiles])
    model = mlp().train(context is not torch.enable_grad)
    with context():
        text = anynorm.benchmark(model, torch.randn(4, 8))
    assert text.startswith("Forward only")
    assert timed_routes(text) == ["convert"]


def test_a_converted_model_keeps_its_exclusions_and_is_compared_with_stock(only_convert):
    model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    anynorm.convert(model, exclude="1", recompute=True)
    seen = set()
    model.register_forward_hook(lambda m, *_: seen.add(tuple(type(n) is nn.LayerNorm for n in m)))
    x = torch.randn(4, 8)
    before = state_of(model)

    text = anynorm.benchmark(model, x)

    assert seen == {(True, True), (False, True)}
    assert "1 LayerNorm (1), " in text
    assert "it is excluded" in text
    assert "converted already" in text
    assert state_of(model) == before


@dataclass
class Output:
    hidden: torch.Tensor
    ids: torch.Tensor


class Awkward(nn.Module):
    """It cannot be pickled or copied, and changes itself and its arguments."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 8, max_norm=0.5), nn.BatchNorm1d(8)
        self.call_norm = lambda x: self.norm(x)
        self.lock, self.history, self.calls = threading.Lock(), [], 0

    def forward(self, ids, *, cache, model):
        assert cache == {"keys": []}
        hidden = self.call_norm(self.embedding(ids.add_(1))) * random.random() * np.random.rand()
        cache["keys"].append(hidden)
        self.history.append(1)
        self.calls += 1
        return {"out": (Output(hidden, ids), None)}


def test_a_model_that_changes_itself_and_its_inputs_leaves_no_trace(only_convert):
    model, ids, cache = Awkward(), torch.arange(4), {"keys": []}
    before = state_of(model)

    text = anynorm.benchmark(model, ids, cache=cache, model="any keyword is the model's")

    assert text.startswith("Forward and backward")
    assert timed_routes(text) == ["convert"]
    assert state_of(model) == before
    assert (ids.tolist(), cache, model.history) == ([0, 1, 2, 3], {"keys": []}, [])


def test_the_graph_behind_an_input_is_left_for_the_user(only_convert):
    leaf = torch.randn(4, 8, requires_grad=True)
    x = leaf.exp()
    anynorm.benchmark(nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(8)), x)
    x.sum().backward()
    assert torch.equal(leaf.grad, x)


def test_lazy_modules_stay_lazy(only_convert):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    assert timed_routes(anynorm.benchmark(model, torch.randn(4, 8))) == ["convert"]
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(torch.randn(4, 3)).shape == (4, 8)


@pytest.mark.parametrize("call", [1, 5, 8])
def test_ctrl_c_leaves_the_model_as_it_was(call, only_convert):
    model, calls = mlp(), itertools.count(1)

    def interrupt(*_):
        if next(calls) == call:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    x, before = torch.ones(4, 8), state_of(model)
    with pytest.raises(KeyboardInterrupt):
        anynorm.benchmark(model, x)
    assert state_of(model) == before


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_route_that_fails_is_reported(good_calls, only_convert):
    model, calls = mlp(), itertools.count()

    def refuse(module, *_):
        if type(module[1]) is not nn.BatchNorm1d and next(calls) >= good_calls:
            raise RuntimeError("not this class")

    model.register_forward_hook(refuse)
    text = anynorm.benchmark(model, torch.randn(4, 8))
    assert "not timed: it failed with RuntimeError: not this class" in text


def test_bad_arguments_raise_errors_that_name_the_cause():
    with pytest.raises(TypeError, match="benchmark: model is a function"):
        anynorm.benchmark(lambda x: x, torch.ones(1))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        anynorm.benchmark(mlp(), torch.ones(4, 5))


def test_a_model_without_norms_gains_nothing():
    text = anynorm.benchmark(nn.Linear(8, 8), torch.randn(4, 8))
    assert timed_routes(text) == []
    assert "calls no norm" in text
    assert text.endswith("gains nothing in speed from anynorm.")


def test_long_steps_leave_routes_out_and_say_so(monkeypatch):
    monkeypatch.setattr(comparison, "_LONG_STEP", 1e-12)
    text = anynorm.benchmark(mlp(), torch.randn(4, 8))
    assert timed_routes(text) == ["convert"]
    assert "(no interval)" in text
    assert "a step is too long" in text
    assert "this line" not in text


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.response = nn.LocalResponseNorm(2)

    def forward(self, x):
        x = F.layer_norm(x, (8,))
        torch._dynamo.graph_break()
        return self.response(x)


def test_a_function_is_taken_by_the_back_end_and_an_unknown_norm_by_no_route():
    text = anynorm.benchmark(Broken().eval(), torch.randn(2, 4, 8))
    assert timed_routes(text) == ["compile"]
    assert "Norms that no route takes: 1\n  1 LocalResponseNorm (response), " in text
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Broken.forward.__code__)


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_the_users_compiled_code_is_neither_run_nor_compiled_again(how):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    model, x = nn.Sequential(Broken(), nn.LayerNorm(8)).eval(), torch.randn(2, 4, 8)
    if how == "wrapped":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model[0].compile(backend=backend)
    else:
        model[0].forward = torch.compile(model[0].forward, backend=backend)
    with torch.no_grad():
        expected, before = model(x), copy.copy(graphs)
        runs.clear()

        text = anynorm.benchmark(model, torch.randn(3, 4, 8))

        assert not runs
        assert torch.equal(model(x), expected)
    assert runs
    assert graphs == before
    assert timed_routes(text) == ["convert", "compile"]
    assert "compiled already" in text


def test_shares_count_a_norm_and_its_neighbours_forward_and_backward(monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8, elementwise_affine=False)

        def forward(self, x):
            return self.norm(x.tanh() + 1).relu().exp().sigmoid()

    ticks = itertools.count()  # So each operator takes one second in each direction.
    monkeypatch.setattr(shares, "clock", lambda devices: next(ticks))
    found = shares.measure_shares(Workload(Block(), (torch.ones(2, 8, requires_grad=True),), {}))
    assert found.norms == {("LayerNorm", "norm"): 2}
    assert found.neighbours == 4


def test_intervals_are_those_of_the_sign_test_or_of_students():
    assert SpeedUp.of(range(1, 7)) == (1, 3.5, 6)
    assert SpeedUp.of(range(1, 21)) == (6, 10.5, 15)
    margin = 4.303 / 3**0.5
    assert SpeedUp.of(np.exp([-1, 0, 1])) == pytest.approx(np.exp([-margin, 0, margin]))


def text_of(convert, compile, fault_share=0.0, excluded=()):
    found = Findings(is_converted=False, is_compiled=False, excluded=list(excluded))
    found.results = {
        STOCK: Result(1.0, None, 1e6, fault_share),
        CONVERT: Result(1.0, SpeedUp(*convert), 1e6),
        COMPILE: Result(1.0, SpeedUp(*compile), None),
    }
    return str(found)


@pytest.mark.parametrize(
    ("convert", "compile", "ending"),
    [
        ((1.1, 1.2, 1.3), (1.2, 1.25, 1.3), "    anynorm.convert(model)"),
        ((1.1, 1.2, 1.3), (1.4, 1.5, 1.6), '    model = torch.compile(model, backend="anynorm")'),
        ((0.99, 1.02, 1.03), (0.8, 0.9, 1.0), "gains nothing in speed from anynorm."),
        ((0.9, 1.3, 1.6), (0.8, 0.9, 1.0), "or a quieter machine."),
    ],
)
def test_a_line_is_recommended_only_if_its_interval_shows_a_gain(convert, compile, ending):
    assert text_of(convert, compile).endswith(ending)


def test_the_line_keeps_the_users_exclusions():
    text = text_of((1.1, 1.2, 1.3), (1, 1, 1), excluded=["head"])
    assert text.endswith("anynorm.convert(model, exclude=['head'])")


def test_page_faults_are_mentioned_from_a_twentieth_of_a_step():
    assert "MALLOC_MMAP_MAX_=0" in text_of((1, 1, 1), (1, 1, 1), fault_share=0.06)
    assert "Page faults" not in text_of((1, 1, 1), (1, 1, 1), fault_share=0.04)
