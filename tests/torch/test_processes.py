"""Other processes: ranks on loopback, a DataLoader's workers, and fresh interpreters."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import anynorm
from anynorm._dispatch.binding import fallback_reason
from anynorm.testing import assert_close
from tests.torch.ranks.processes import on_ranks

from .cases import assert_same_step, exact_step, images, network, step

RANKS = 2


def averaged_step(rank):
    steps = [exact_step(images(seed=seed)) for seed in range(RANKS)]
    names = dict(network().named_parameters())
    return steps[rank] | {name: sum(each[name] for each in steps) / RANKS for name in names}


def with_ddp(rank):
    model = network()
    found = step(model, images(seed=rank), run=torch.nn.parallel.DistributedDataParallel(model))
    assert_same_step(found, averaged_step(rank))


def with_fsdp(rank, mesh):
    from torch.distributed.fsdp import fully_shard

    model = network()
    # Each of these frees its weights after forward, and gathers them elsewhere for backward.
    for module in (model[1], model[3], model[7], model):
        fully_shard(module, mesh=mesh)
    found = step(model, images(seed=rank))
    found |= {name: p.grad.full_tensor() for name, p in model.named_parameters()}
    assert_same_step(found, averaged_step(rank))


def with_dtensor(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def run(x, weight):
        y = anynorm.layer_norm(x, 6, weight, activation="relu6")
        return y, *torch.autograd.grad(y.sin().sum(), (x, weight))

    x, weight = images(4, 6).requires_grad_(), images(6).requires_grad_()
    for axis in (0, 1):
        sharded = distribute_tensor(x, mesh, [Shard(axis)])
        found = run(sharded, distribute_tensor(weight, mesh, [Replicate()]))

        assert fallback_reason({"x": sharded}, None).startswith("input is a DTensor")
        for each, exact in zip(found, run(x.double(), weight.double()), strict=True):
            assert_close(each.full_tensor(), exact, gradient=True)


def rank_main():
    rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (RANKS,))
    with_ddp(rank)
    with_fsdp(rank, mesh)
    with_dtensor(mesh)


def test_ddp_fsdp_and_dtensor_give_the_results_of_one_process():
    on_ranks(RANKS, rank_main)


def normalize(samples):
    return anynorm.layer_norm(torch.stack(samples), 1024)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_dataloader_workers_give_the_same_bits(start):
    # Large enough that the parent has used its threads before the fork.
    samples = list(images(2, 512, 1024))
    expected = normalize(samples)
    loader = torch.utils.data.DataLoader(
        samples, 2, num_workers=1, collate_fn=normalize, multiprocessing_context=start, timeout=120
    )

    assert [torch.equal(batch, expected) for batch in loader] == [True]


FORK_AND_THEN_IMPORT = """
import os, signal, numpy as np, torch

torch.set_num_threads(2)
torch.ones(1 << 20).sin()  # This starts the OpenMP threads, which the child will lack.
if child := os.fork():
    raise SystemExit(os.waitpid(child, 0)[1] != 0)
signal.alarm(100)
import anynorm

anynorm.set_num_threads(2)
x = np.random.default_rng(0).standard_normal((512, 512), np.float32)
expected = anynorm.layer_norm(x.astype(np.float64), 512, backend="reference")
anynorm.testing.assert_close(anynorm.layer_norm(x, 512), expected)
anynorm.testing.assert_close(anynorm.layer_norm(torch.from_numpy(x), 512).numpy(), expected)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_may_be_the_first_to_import_anynorm():
    subprocess.run([sys.executable, "-c", FORK_AND_THEN_IMPORT], check=True)


FIRST_CALL = """
import sys
{imports}
graphs = torch._dynamo.utils.counters["stats"]
x = torch.randn(3, 5, requires_grad=True)
compiled = torch.compile(lambda x: {call}, backend="{backend}", fullgraph=True)
for _ in range(2):
    y = compiled(x)
    y.sum().backward()
import anynorm
anynorm.testing.assert_close(y, anynorm.layer_norm(x.double(), 5))
compiled(x)
assert graphs["unique_graphs"] == 1
"""


@pytest.mark.parametrize(
    ("imports", "call", "compiler"),
    [
        (
            "import anynorm; assert 'torch' not in sys.modules; import torch._dynamo",
            "anynorm.layer_norm(x, 5)",
            "aot_eager",
        ),
        ("import torch._dynamo, anynorm", "anynorm.layer_norm(x, 5)", "anynorm"),
        ("import torch._dynamo", "torch.nn.functional.layer_norm(x, (5,))", "anynorm"),
    ],
    ids=["anynorm first", "torch first", "entry point alone"],
)
@pytest.mark.slow
def test_the_first_call_may_be_a_compiled_one_and_needs_no_compiler(imports, call, compiler):
    script = FIRST_CALL.format(imports=imports, call=call, backend=compiler)
    nowhere = {"PATH": "", "CXX": "none", "CC": "none"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | nowhere)
