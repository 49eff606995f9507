"""A call whose reduced axes continue on the other ranks of a process group.

Forward takes this rank's moments, gathers everyone's, merges them and applies the result. Backward
does the same with its two sums. Each rank merges the same numbers in the same order, so all get the
same bits, which an all-reduce does not promise.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from ..._arrays.protocol import Array, Variables
from ..._backends.executor import Update
from ..._backends.protocol import DeviceBackend
from ..._dispatch.call import Call
from ..._plan.job import Job
from ..._plan.operands import MEANS, STATISTIC_GRADIENTS, STATISTICS, SUMS
from ..._plan.problem import Specs
from ..._plan.spec import dense
from ..._stats import merged, pairwise_sum, stacked
from ..._symbolic.routine import Variable
from .collectives import Counts, Exchange, all_gather, group_size

_MOMENTS = ("count", *STATISTICS)


class DistributedCall(Call):
    def moments(self, arrays: Variables) -> Variables:
        # Counts travel for each statistic even without a mask: another rank may have one.
        if backend := self._merging_backend():
            _, parts = self._run_and_gather(_with_count(self.problem.moments()), arrays, _MOMENTS)
            return self._merge(backend, parts, _MOMENTS, {})
        own = {"count": self.problem.norm.count, **super().moments(arrays)}
        shape, values = self.problem.norm.stats_shape, tuple(own[name] for name in _MOMENTS)
        ours = self.routine.call(stacked, self.framework, self.executor.device, shape, values)
        whole = self.routine.call(merged, self._gather(ours, "forward"))
        return {name: self.routine.evaluate("{}[{}]", whole, i) for i, name in enumerate(_MOMENTS)}

    def communication(self) -> str:
        ranks, norm = group_size(self.problem.group), self.problem.norm
        each, sums = 8 * prod(norm.stats_shape), 2 if norm.center else 1
        return (
            f"{ranks}; each sends {len(_MOMENTS) * each:,} bytes of moments before that kernel, "
            f"and {sums * each:,} bytes in backward, in one all-gather each"
        )

    def _normalize(
        self, arrays: Variables, keep_stats: bool, update: Update | None, checksum: bool
    ) -> Variables:
        moments = self.moments(arrays)
        return moments | super()._normalize(arrays | moments, keep_stats, update, checksum)

    def _differentiate(self, arrays: Variables, specs: Specs, wanted: Collection[str]) -> Variables:
        if self.problem.request.half is not None:
            return self._through_coefficients(arrays, specs, wanted)
        first, second = self.problem.backward_halves(specs, wanted)
        mean_of = {s: mean for s, mean in zip(SUMS, MEANS, strict=True) if s in first.outputs}
        # Even if no gradient here needs the sums, one on another rank may.
        found, parts = self._run_and_gather(first, arrays, list(mean_of))
        if not second.outputs:
            return found
        if backend := self._merging_backend():
            count, wanted_spec = arrays["count"], self.problem.statistics_specs(["count"])["count"]
            if specs["count"] != wanted_spec:  # A caller's own may have any strides and dtype.
                count = self.executor.allocate(wanted_spec)
                self.executor.assign(count, arrays["count"])
            found |= self._merge(backend, parts, mean_of.values(), {"count": count})
        else:
            means = self.routine.call(_means, parts, arrays["count"])
            for row, name in enumerate(mean_of.values()):
                found[name] = self.routine.evaluate("{}[0, {}, ...]", means, row)
        return found | self.executor.run(second, arrays | found)

    def _through_coefficients(
        self, arrays: Variables, specs: Specs, wanted: Collection[str]
    ) -> Variables:
        """Each rank's function has given only that rank's part of the statistics' gradients."""
        names = STATISTIC_GRADIENTS[0 if self.problem.norm.center else 1 :]
        shape, own = self.problem.norm.stats_shape, tuple(arrays[name] for name in names)
        ours = self.routine.call(stacked, self.framework, self.executor.device, shape, own)
        totals = self.routine.call(pairwise_sum, self._gather(ours, "backward"))
        for row, name in enumerate(names):
            arrays = arrays | {name: self.routine.evaluate("{}[0, {}, ...]", totals, row)}
        specs = {**specs, **self.problem.statistics_specs(names)}
        return super()._differentiate(arrays, specs, wanted)

    def _merging_backend(self) -> DeviceBackend | None:
        """The back end, if it merges in one kernel what would take dozens of stock ones."""
        backend, has_statistics = self.executor.backend, 0 not in self.problem.norm.stats_shape
        return backend if isinstance(backend, DeviceBackend) and has_statistics else None

    def _run_and_gather(
        self, job: Job, arrays: Variables, names: Sequence[str]
    ) -> tuple[Variables, Variable]:
        """The job's other outputs, and every rank's `names`, written where they are sent from."""
        shape = (len(names), *self.problem.norm.stats_shape)
        ours = self.executor.allocate(dense(shape, "float64"))
        rows = {name: self.routine.evaluate("{}[{}, ...]", ours, i) for i, name in enumerate(names)}
        if 0 in job.shape:
            self.routine.do("{}[...] = 0", ours)
        fresh = {name: spec for name, spec in job.fresh.items() if name not in rows}
        found = self.executor.run(replace(job, fresh=fresh), arrays | rows)
        return found, self._gather(ours, "forward" if names == _MOMENTS else "backward")

    def _gather(self, ours: Variable, direction: str) -> Variable:
        problem = self.problem
        centering = "" if problem.norm.center else "uncentered "
        name = f"{centering}{problem.request.function}(eps={problem.scalars.eps})"
        step = f"the {direction} pass of {name}"
        exchange: Exchange | Variable = Exchange(problem.group, step)
        if self.counts and direction == "backward":
            counts = self.routine.call(Counts, *self.counts)
            exchange = self.routine.call(Exchange, problem.group, step, counts)
        return self.routine.call(all_gather, ours, exchange)

    def _merge(
        self, backend: DeviceBackend, gathered: Variable, names: Collection[str], given: Variables
    ) -> Variables:
        """The named results of `merge_ranks`."""
        specs = self.problem.statistics_specs(names)
        found = {name: self.executor.allocate(spec) for name, spec in specs.items()}
        shape = (group_size(self.problem.group), len(names), *self.problem.norm.stats_shape)
        backend.merge_ranks(self.routine, gathered, shape, found | given, self.executor.device)
        return found


def _with_count(job: Job) -> Job:
    """A moments job that writes the count, whether or not it has a mask."""
    views, fresh = job.views | {"count": job.views["var"]}, job.fresh | {"count": job.fresh["var"]}
    return replace(job, views=views, outputs=tuple(fresh), fresh=fresh)


def _means(sums: Array, count: Array) -> Array:
    with np.errstate(all="ignore"):
        return pairwise_sum(sums) / count.clip(1, None)
