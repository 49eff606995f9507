"""What a norm across ranks needs of `torch.distributed`."""

import hashlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..._arrays.protocol import Array
from .. import compat

# On the CPU, every exchange begins with a message of one size, whatever the call: gloo aborts the
# process if sizes differ. A payload that fits travels in it, and so needs no second collective.
_TEXT_BYTES = 232
_MESSAGE = np.dtype(
    [
        ("digest", np.float64),
        ("own_count", np.float64),
        ("saved_count", np.float64),
        ("text", f"S{_TEXT_BYTES}"),
        ("payload", np.float64, 2048),
    ]
)
_SAME_CALLS = (
    "every rank of process_group must make the same calls in the same order, backward included, "
    "with the same sizes on the axes that are not reduced"
)


class Counts(NamedTuple):
    """Numbers of values, each summed over all statistics. NaN stands for one that is not known."""

    own: float = np.nan  # Those of this rank's input.
    saved: float = np.nan  # Those behind `saved`, which must be all the ranks' own together.


class Exchange(NamedTuple):
    """What one all-gather is for. The ranks must agree on the step and the shape of its payload."""

    group: str | None
    step: str
    counts: Counts = Counts()


def group_name(group: Any) -> str:
    """Caches and compiled graphs know a group by name, so they keep no destroyed group alive."""
    if isinstance(group, dist.ProcessGroup):
        return group.group_name
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("process_group does not include this rank, but must")
    raise TypeError(
        f"process_group is a {type(group).__name__}, but must be a torch.distributed.ProcessGroup, "
        "such as torch.distributed.group.WORLD"
    )


def group_size(name: str | None) -> int:
    return compat.find_group(name).size()


def all_gather(ours: Array, exchange: Exchange) -> Array:
    """Every rank's float64 array, stacked along a new first axis. NumPy gives NumPy.

    It has a row for each field, shaped like the statistics. If the ranks have come here from
    different calls, all of them raise.
    """
    is_numpy, group = isinstance(ours, np.ndarray), compat.find_group(exchange.group)
    sent = torch.from_numpy(ours) if is_numpy else ours
    call = f"{exchange.step} with statistics of shape {tuple(sent.shape[1:])}"
    if sent.is_cpu:
        parts = _gather_on_host(sent.view(-1), call, exchange.counts, group)
    else:
        parts = _gather_on_device(sent.view(-1), call, group)
    parts = parts.contiguous().view(group.size(), *sent.shape)
    return parts.numpy() if is_numpy else parts


def _gather_on_host(payload: Tensor, call: str, counts: Counts, group: Any) -> Tensor:
    message = np.zeros(1, _MESSAGE)
    message["digest"], message["text"] = _digest(call), call.encode()
    message["own_count"], message["saved_count"] = counts
    fits = len(payload) <= message["payload"].size
    if fits:
        torch.from_numpy(message["payload"][0, : len(payload)]).copy_(payload)
    messages = _gather(torch.from_numpy(message.view(np.float64)), group).numpy()
    messages = messages.view(_MESSAGE)[:, 0]
    _check_agreement(messages)
    if fits:
        return torch.from_numpy(messages["payload"][:, : len(payload)])
    return _gather(payload, group)


def _check_agreement(messages: np.ndarray) -> None:
    """Every rank sees the same messages, and so raises the same error."""
    digests = messages["digest"].tolist()
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            first, other = (messages["text"][each].decode(errors="replace") for each in (0, rank))
            raise ValueError(f"rank 0 is in {first}, and rank {rank} in {other}, but {_SAME_CALLS}")
    whole = sum(messages["own_count"].tolist())
    for rank, saved in enumerate(messages["saved_count"].tolist()):
        if abs(saved - whole) > 0:  # This is false if either is NaN.
            raise ValueError(
                f"the counts of saved add up to {saved:.0f} on rank {rank}, but the ranks' inputs "
                f"have {whole:.0f} values: it must be the Stats that this very call returned"
            )


def _gather_on_device(payload: Tensor, call: str, group: Any) -> Tensor:
    """The device itself compares the calls, since reading anything would make the host wait."""
    digest = _digest(call)
    parts = _gather(torch.constant_pad_nd(payload, (0, 1), digest), group)
    compat.assert_in_graph((parts[:, -1] == digest).all(), f"anynorm: {_SAME_CALLS}")
    return parts[:, :-1]


def _gather(sent: Tensor, group: Any) -> Tensor:
    parts = sent.new_empty((group.size(), len(sent)))
    # PyTorch 2.13 renamed it, and warns of the old name.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    gather(parts.view(-1), sent, group)
    return parts


@lru_cache(1024)
def _digest(call: str) -> float:
    """48 bits, which a float64 holds exactly."""
    return float(int.from_bytes(hashlib.sha256(call.encode()).digest()[:6]))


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
