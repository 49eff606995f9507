"""`nn.SyncBatchNorm`, and calls across ranks under DDP and `torch.compile`."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anynorm
import examples.ranks
from anynorm._torch.compile.backend import compile_graph
from anynorm.testing import assert_close
from tests.support import assert_same_bits
from tests.torch.cases import assert_same_step, images, opcheck

from .processes import on_ranks


class Block(nn.Module):
    """A ResNet's, whose two last norms have payloads of one size: swapping them raises nothing."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.side = (nn.Conv2d(6, 4, 1, bias=False) for _ in range(2))
        self.main_norm, self.side_norm = norm(4), norm(4, momentum=None)

    def forward(self, x):
        return (self.main_norm(self.main(x)) + self.side_norm(self.side(x))).relu()


def train(model, run, x, dy, parameter_scale=1):
    x = x.clone().requires_grad_()
    model.zero_grad()
    (y := run(x)).backward(dy)
    gradients = {name: p.grad * parameter_scale for name, p in model.named_parameters()}
    return {"y": y.detach(), "dx": x.grad} | gradients | dict(model.named_buffers())


def train_with_ddp(shares, wrap):
    """Two steps, against those of one process with the whole batch in float64."""
    single = Block(nn.BatchNorm2d).double()
    model = anynorm.convert(nn.SyncBatchNorm.convert_sync_batchnorm(Block(nn.BatchNorm2d)))
    # Without the broadcast, equal buffers are the module's own doing.
    run = wrap(nn.parallel.DistributedDataParallel(model, broadcast_buffers=False))

    def mine(tensor):
        return tensor.split(shares)[dist.get_rank()]

    for seed in range(2):
        x, dy = images(sum(shares), 6, 3, 5, seed=seed) + 5, images(sum(shares), 4, 3, 5, seed=9)
        exact = train(single, single, x.double(), dy.double())
        exact |= {name: mine(exact[name]) for name in ("y", "dx")}
        found = train(model, run, mine(x), mine(dy), len(shares))
        assert_same_step(*({n: t for n, t in d.items() if t.numel()} for d in (found, exact)))
    return [buffer.numpy() for buffer in model.buffers()]


def eagerly(model):
    return model


def with_our_back_end(model):
    def backend(module, inputs):
        compiled = compile_graph(module, inputs)
        calls = [node.kwargs for node in module.graph.nodes if "process_group" in node.kwargs]
        # The first keeps its place before the second, which takes the add and the ReLU.
        assert [call.get("activation") for call in calls] == [None, "relu"]
        assert calls[1]["residual"] is not None
        return compiled

    return torch.compile(model, backend=backend)


def with_aot_autograd(model):
    return torch.compile(model, backend="aot_eager", dynamic=True)


def with_inductor(model):
    return torch.compile(model)


def with_both(model):
    return torch.compile(model, backend="anynorm", options={"inductor": True})


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shares", "wrap"),
    [
        ((3, 2), eagerly),
        ((3, 2), with_our_back_end),
        slow((3, 0, 1), eagerly),
        slow((3, 0, 1), with_our_back_end),
        slow((3, 0, 1, 2), with_aot_autograd),
        slow((3, 1), with_inductor),
        slow((3, 1), with_both),
    ],
)
def test_ddp_trains_as_one_process_would(shares, wrap):
    first, *others = on_ranks(len(shares), train_with_ddp, shares, wrap)

    for buffers in others:
        for found, expected in zip(buffers, first, strict=True):
            assert found.tobytes() == expected.tobytes()


def spread_norm(x, weight, mask, group):
    y, stats = anynorm.group_norm(
        x, 2, weight, mask=mask, process_group=group, return_stats=True, backend="reference"
    )
    return y, stats.count


def compile_whole(compiler, has_mask, checkpointed=False):
    rank, group = dist.get_rank(), dist.new_group()
    x, weight = images(2, 6, 3 + rank, seed=rank).requires_grad_(), images(6).requires_grad_()
    mask = images(2, 1, 3 + rank, seed=5) > 0 if has_mask else None

    def function(*operands):
        if not checkpointed:
            return spread_norm(*operands, mask, group)
        return checkpoint(spread_norm, *operands, mask, group, use_reentrant=False)

    results = []
    for run in (torch.compile(function, backend=compiler, fullgraph=True), function):
        y, count = run(x, weight)
        results.append([y, *torch.autograd.grad(y.sin().sum(), (x, weight))])
        if has_mask:
            results[-1].append(count)
        else:
            assert type(count) is int and count == 3 * (3 + 4)
    for found, eager in zip(*results, strict=True):
        assert_same_bits(found, eager)


@pytest.mark.parametrize(
    "arguments",
    [
        ("aot_eager", False),
        slow(("aot_eager", True)),
        slow(("aot_eager", True, True)),
        slow(("inductor", True, True)),
        slow(("anynorm", False)),
        slow(("anynorm", True)),
    ],
    ids=str,
)
def test_a_call_across_ranks_compiles_whole_and_gives_the_eager_bits(arguments):
    on_ranks(2, compile_whole, *arguments)


def check_the_operators():
    mask, group = images(2, 1, 4, seed=5) > 0, dist.group.WORLD
    leaves = images(2, 6, 4).requires_grad_(), images(6).requires_grad_()
    opcheck(lambda x, weight: spread_norm(x, weight, mask, group)[0], leaves)


@pytest.mark.slow
def test_the_operators_across_ranks_pass_opcheck():
    on_ranks(1, check_the_operators)


def fuse_and_evaluate():
    x = images(5, 4, 3, 5)
    model = nn.Sequential(nn.SyncBatchNorm(4), nn.SiLU())

    y = anynorm.convert(model)(x.split((3, 2))[dist.get_rank()])

    exact = nn.Sequential(nn.BatchNorm2d(4), nn.SiLU()).double()
    assert_close(y, exact(x.double()).split((3, 2))[dist.get_rank()])
    assert "ran on cpu with silu" in anynorm.report(model)
    if dist.get_rank() == 0:  # Evaluating needs no other rank.
        assert_close(model.eval()(x), exact.eval()(x.double()))


def test_convert_fuses_the_activation_and_eval_mode_is_local():
    on_ranks(2, fuse_and_evaluate)


def test_without_a_process_group_it_is_batch_norm():
    ours, stock, x = anynorm.nn.SyncBatchNorm(6), nn.BatchNorm2d(6).double(), images()

    assert_close(ours(x), stock(x.double()))
    assert_close(ours.running_var, stock.running_var)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    with pytest.raises(ValueError, match="at least 2D"):
        ours(images(6))


def test_a_device_without_a_back_end_gets_pytorchs_own_forward(monkeypatch):
    monkeypatch.setattr("anynorm._backends._DEFAULTS", {})
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    model = anynorm.convert(nn.Sequential(nn.SyncBatchNorm(3), nn.ReLU()))

    # Which, on the CPU that stands in for that device, ends in its own refusal.
    with pytest.raises(ValueError, match="SyncBatchNorm expected input tensor to be on"):
        model(torch.randn(2, 3, 4))


def test_pytorchs_class_converts_reverts_and_pickles():
    stock = nn.SyncBatchNorm(6, 0.1, None, process_group="a group")

    ours = anynorm.convert(copy.deepcopy(stock))

    assert type(ours) is anynorm.nn.SyncBatchNorm and repr(ours) == repr(stock)
    assert vars(ours).keys() == vars(anynorm.nn.SyncBatchNorm(6)).keys()
    assert b"anynorm.nn._" not in pickle.dumps(ours)
    assert pickle.loads(pickle.dumps(ours)).process_group == "a group"
    assert type(anynorm.revert(ours)) is nn.SyncBatchNorm


def run_the_example():
    examples.ranks.main()  # It asserts its own results.


def test_the_example_runs():
    on_ranks(2, run_the_example)


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, examples.ranks.__file__]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}

    output = subprocess.run(command, check=True, env=loopback, stdout=subprocess.PIPE, text=True)

    assert output.stdout.count("from one process") == 4
