"""Three ways to split a norm across processes, each checked against one process in float64.

    GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 \\
        examples/ranks.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import anynorm


def mine(tensor, axis):
    """This rank's part. The parts need not be equal, and may be empty."""
    return tensor.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def report(what, found, exact):
    torch.testing.assert_close(found, exact.float())
    if dist.get_rank() == 0:
        print(f"{what}: at most {(found - exact).abs().max():.1e} from one process")


def split_batch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 3))
    single, batch = copy.deepcopy(model).double(), torch.randn(7, 3, 12, 12)
    model = anynorm.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    parallel = nn.parallel.DistributedDataParallel(model)

    # DistributedDataParallel averages the ranks' gradients, so this is the whole batch's mean loss.
    share = dist.get_world_size() / len(batch)
    (parallel(mine(batch, 0)).square().mean((1, 2, 3)).sum() * share).backward()

    single(batch.double()).square().mean().backward()
    report("batch split, gradient", model[0].weight.grad, single[0].weight.grad)
    report("batch split, running variance", model[1].running_var, single[1].running_var)


def split_space():
    volume = torch.randn(1, 8, 25, 16, 16)

    y = anynorm.group_norm(mine(volume, 2), 4, activation="silu", process_group=dist.group.WORLD)

    report("volume split in depth", y, mine(F.silu(F.group_norm(volume.double(), 4)), 2))


def split_hidden_axis():
    tokens, weight = torch.randn(2, 5, 64), torch.randn(64)
    x = mine(tokens, -1)

    y = anynorm.rms_norm(x, x.shape[-1], mine(weight, 0), 1e-6, process_group=dist.group.WORLD)

    report(
        "hidden axis split", y, mine(F.rms_norm(tokens.double(), (64,), weight.double(), 1e-6), -1)
    )


def main():
    torch.manual_seed(0)  # Every rank makes the same whole, to cut its part from and to check by.
    split_batch()
    split_space()
    split_hidden_axis()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
