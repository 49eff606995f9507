"""What a norm across ranks needs of `torch.distributed`."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..protocol import Array
from . import compat


def group_name(group: Any) -> str:
    """Caches and compiled graphs know a group by name, so they keep no destroyed group alive."""
    if isinstance(group, dist.ProcessGroup):
        return compat.group_name(group)
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("process_group does not include this rank, but must")
    raise TypeError(
        f"process_group is a {type(group).__name__}, but must be a torch.distributed.ProcessGroup, "
        "such as torch.distributed.group.WORLD"
    )


def group_size(name: str | None) -> int:
    return compat.find_group(name).size()


def all_gather(ours: Array, name: str | None) -> Array:
    """Every rank's array, stacked along a new first axis. NumPy arrays give a NumPy array."""
    is_numpy, group = isinstance(ours, np.ndarray), compat.find_group(name)
    sent = torch.from_numpy(ours) if is_numpy else ours
    parts = sent.new_empty((group.size(), *sent.shape))
    # PyTorch 2.13 renamed it, and warns of the old name.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    gather(parts.view(-1), sent.view(-1), group)
    return parts.numpy() if is_numpy else parts


def plain_count(count: Array) -> Array | int:
    """The count over all ranks as an integer, unless another rank's mask makes it vary.

    On a device it stays an array, since reading it would make the host wait.
    """
    if type(count) not in (np.ndarray, torch.Tensor):
        return count  # It is being traced, and has no values.
    if isinstance(count, torch.Tensor) and not count.is_cpu:
        return count
    flat = count.reshape(-1)
    return int(flat[:1].sum()) if (flat == flat[:1]).all() else count
