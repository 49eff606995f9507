"""A call whose reduced axes continue on the other ranks of a process group.

Forward takes this rank's moments, gathers everyone's, merges them and applies the result. Backward
does the same with its two sums. Each rank merges the same numbers in the same order, so all get the
same bits, which an all-reduce does not promise.

Caches and compiled graphs know a group by its name, so that they keep no destroyed group alive.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._backends.executor import Run, Update
from .._frameworks import Array, Arrays
from .._merge import merged, stacked, total
from .._plan.operands import MEANS, STATISTICS, SUMS
from .._plan.spec import TensorSpec
from .call import Call
from .checked import describe

_MOMENTS = ("count", *STATISTICS)


def group_name(group: Any) -> str:
    if isinstance(group, dist.ProcessGroup):
        return group.group_name
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("process_group does not include this rank, but must")
    raise TypeError(
        f"process_group is a {type(group).__name__}, but must be a torch.distributed.ProcessGroup, "
        "such as torch.distributed.group.WORLD"
    )


def find_group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def plain_count(count: Array) -> Array | int:
    """The merged count as an integer, unless another rank's mask makes it differ."""
    if type(count) not in (np.ndarray, torch.Tensor) or getattr(count, "is_meta", False):
        return count  # It is being traced, and has no values.
    flat = count.reshape(-1)
    return int(flat[:1].sum()) if (flat == flat[:1]).all() else count


class Spread(Call):
    def compile(self, keep_stats: bool) -> tuple[Run, Update | None]:
        _ = self._moments
        return self.launch, self._update

    def forward(self, arrays: Arrays, momentum: float = 0.0, keep_stats: bool = False) -> Arrays:
        # What can be refused comes before the collective, and every write after it.
        apply, update = self.compile(keep_stats)
        if self.written:
            self.check_writes(arrays)
        arrays |= self.moments(arrays)
        apply(arrays)
        if update is not None:
            update(arrays, momentum)
        return arrays

    def moments(self, arrays: Arrays) -> Arrays:
        # Counts travel for each statistic even without a mask: another rank may have one.
        local = {"count": self.problem.norm.count} | super().moments(arrays)
        parts = self._gathered([local[name] for name in _MOMENTS])
        return dict(zip(_MOMENTS, merged(parts), strict=True))

    def check_backward(self, arrays: Arrays) -> None:
        facts = self.read(tuple(arrays), describe(self.framework, arrays))
        self.problem.backward({name: f.spec for name, f in facts.items()}, ())

    def backward_runner(self, specs: Mapping[str, TensorSpec], wanted: Collection[str]) -> Run:
        first, second = self.problem.halves(specs, wanted)
        sum_up = self.backend.runner(first)
        finish = self.backend.runner(second) if second.outputs else None
        names = [(s, m) for s, m in zip(SUMS, MEANS, strict=True) if s in first.outputs]

        def run(arrays: Arrays) -> None:
            sum_up(arrays)
            # Even if no gradient here needs the sums, one on another rank may.
            parts = self._gathered([arrays[name] for name, _ in names])
            if finish is not None:
                with np.errstate(all="ignore"):
                    means = total(parts) / arrays["count"].clip(1, None)
                arrays |= {name: means[0, row, ...] for row, (_, name) in enumerate(names)}
                finish(arrays)

        return run

    def communication(self) -> str:
        size, norm = find_group(self.group).size(), self.problem.norm
        each = 8 * int(np.prod(norm.stats_shape))
        return (
            f"{size}; each sends {len(_MOMENTS) * each:,} bytes of moments before that kernel, and "
            f"{(1 + norm.center) * each:,} bytes in backward, in one all-gather each"
        )

    def _gathered(self, values: list[Any]) -> Array:
        """Every rank's values, shaped (ranks, values, *statistics)."""
        ours = stacked(self.framework, self.device, self.problem.norm.stats_shape, values)
        is_numpy, group = isinstance(ours, np.ndarray), find_group(self.group)
        sent = torch.from_numpy(ours) if is_numpy else ours
        parts = sent.new_empty((group.size(), *sent.shape))
        # PyTorch 2.13 renamed it, and warns of the old name.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(parts.view(-1), sent.view(-1), group)
        return parts.numpy() if is_numpy else parts
