"""`recompute` across ranks, and under DDP and FSDP."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import anynorm
from anynorm._dispatch import cache
from anynorm._torch.ranks import distributed
from tests.support.saved import counted_recomputations
from tests.torch.cases import images
from tests.torch.ranks.processes import on_ranks


def across_ranks(compiler):
    rank = dist.get_rank()
    x, factor = (images(3 + rank, 6, 4, 5, seed=rank + s).requires_grad_() for s in (0, 2))
    weight, mask = images(6).requires_grad_(), images(3 + rank, 1, 1, 5, seed=4) > -1
    options = {"training": True, "activation": "silu", "mask": mask, "backend": "reference"}

    def loss(running, block):
        with block():
            y = anynorm.batch_norm(x, *running, weight, **options, process_group=dist.group.WORLD)
            return (y * factor).sum()

    results, collectives = [], []
    for block in (anynorm.recompute, nullcontext):
        running = torch.ones(6), torch.ones(6)
        run = torch.compile(loss, backend=compiler, fullgraph=True) if compiler else loss
        cache.clear()
        with mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as gather:
            total = run(running, block)
            with torch.profiler.profile() as profile:
                gradients = torch.autograd.grad(total, [x, weight, factor])
            made = [event for event in profile.events() if event.name.endswith("_recompute")]
            collectives.append((gather.call_count, len(made)))
        results.append((gradients, running))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return collectives


@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_an_output_is_made_again_without_a_collective(compiler):
    assert on_ranks(2, across_ranks, compiler) == [[(2, 1), (2, 0)]] * 2


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def with_fully_shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def with_flat_parameters(model):
    def wrapped(module):
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"))

    for index, module in enumerate(model):
        model[index] = wrapped(module)
    return wrapped(model)


class Layers(nn.Sequential):
    """`fully_shard` remembers classes, and other tests have given it a stock `Sequential`."""


def trained(wrap, recompute):
    """Each block ends in a norm, whose output is needed while the block's parameters are away."""
    torch.manual_seed(0)
    blocks = [Layers(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3)]
    model = wrap(anynorm.convert(Layers(*blocks, nn.Linear(8, 2)), recompute=recompute))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with counted_recomputations() as made:
        for step in range(2):
            model(images(9, 8, seed=2 * step + dist.get_rank())).square().mean().backward()
            optimizer.step()
    local = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
    return local, len(made)


def train_both_ways(wrap):
    (found, made), (expected, _) = trained(wrap, True), trained(wrap, False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return made


@pytest.mark.parametrize("wrap", [with_ddp, with_fully_shard, with_flat_parameters])
def test_data_parallel_training_keeps_its_bits(wrap):
    assert on_ranks(2, train_both_ways, wrap) == [6, 6]
