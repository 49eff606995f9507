"""A call whose reduced axes continue on the other ranks of a process group.

Forward takes this rank's moments, gathers everyone's, merges them and applies the result. Backward
does the same with its two sums. Each rank merges the same numbers in the same order, so all get the
same bits, which an all-reduce does not promise.
"""

from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np

from .._frameworks.protocol import Array, Variables
from .._frameworks.torch.collectives import all_gather, group_size
from .._plan.operands import MEANS, STATISTICS, SUMS
from .._plan.problem import Specs
from .._stats import merged, pairwise_sum, stacked
from .._symbolic.routine import Variable
from .call import Call

_MOMENTS = ("count", *STATISTICS)


class DistributedCall(Call):
    def moments(self, arrays: Variables) -> Variables:
        # Counts travel for each statistic even without a mask: another rank may have one.
        own = {"count": self.problem.norm.count, **super().moments(arrays)}
        whole = self.routine.call(merged, self._gather([own[name] for name in _MOMENTS]))
        return {name: self.routine.evaluate("{}[{}]", whole, i) for i, name in enumerate(_MOMENTS)}

    def communication(self) -> str:
        ranks, norm = group_size(self.problem.group), self.problem.norm
        each, sums = 8 * prod(norm.stats_shape), 2 if norm.center else 1
        return (
            f"{ranks}; each sends {len(_MOMENTS) * each:,} bytes of moments before that kernel, "
            f"and {sums * each:,} bytes in backward, in one all-gather each"
        )

    def _normalize(self, arrays: Variables, keep_stats: bool) -> Variables:
        moments = self.moments(arrays)
        return moments | super()._normalize(arrays | moments, keep_stats)

    def _differentiate(self, arrays: Variables, specs: Specs, wanted: Collection[str]) -> Variables:
        first, second = self.problem.backward_halves(specs, wanted)
        found = self.executor.run(first, arrays)
        mean_of = {s: mean for s, mean in zip(SUMS, MEANS, strict=True) if s in found}
        # Even if no gradient here needs the sums, one on another rank may.
        parts = self._gather([found[name] for name in mean_of])
        if not second.outputs:
            return found
        means = self.routine.call(_means, parts, arrays["count"])
        for row, name in enumerate(mean_of.values()):
            found[name] = self.routine.evaluate("{}[0, {}, ...]", means, row)
        return found | self.executor.run(second, arrays | found)

    def _gather(self, values: list[Any]) -> Variable:
        """Every rank's values, shaped (ranks, values, *statistics)."""
        shape, device = self.problem.norm.stats_shape, self.executor.device
        ours = self.routine.call(stacked, self.framework, device, shape, tuple(values))
        return self.routine.call(all_gather, ours, self.problem.group)


def _means(sums: Array, count: Array) -> Array:
    with np.errstate(all="ignore"):
        return pairwise_sum(sums) / count.clip(1, None)
