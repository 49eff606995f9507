"""From a plan to the kernels that run it, and the scratch memory between them."""

from dataclasses import replace
from typing import NamedTuple

from ..._plan.dtypes import ITEMSIZE
from ..._plan.job import Running
from ..._plan.operands import MEANS, STATISTICS, SUMS
from ..._plan.plan import Loop, Plan
from ..._plan.spec import round_up
from .codegen.source import Kernel
from .codegen.tiles import Context
from .kernels import backward, forward, merge, sums
from .kernels import running as running_statistics
from .tuning.streams import LINE
from .tuning.tiling import STATISTIC


class ScratchRange(NamedTuple):
    """A scratch array's range of bytes."""

    dtype: str
    start: int
    stop: int


class LaunchSequence(NamedTuple):
    """Kernels that are launched one after another."""

    kernels: tuple[Kernel, ...]
    scratch: dict[str, ScratchRange]  # The parts of one allocation.

    @property
    def scratch_bytes(self) -> int:
        return max((part.stop for part in self.scratch.values()), default=0)


def sequence(
    plan: Plan, processors: int, interpreted: bool, running: Running | None = None
) -> LaunchSequence:
    """The plan's kernels, which also update any `running` statistics.

    `processors` counts the device's multiprocessors.
    """
    key, compute = plan.key, plan.key.formula.compute
    totals = (*MEANS, *SUMS, *key.parameter_gradients, *key.summed, "row_scale")
    dtypes = dict.fromkeys((*STATISTICS, *merge.OWN), "float64")
    dtypes |= dict.fromkeys((*MEANS, *merge.CHUNKS, *map(sums.scratch_name, totals)), compute)
    dtypes |= {operand.name: operand.dtype for operand in key.operands}
    if running:
        dtypes |= running_statistics.dtypes(running)
    context, numbered = Context(dtypes, compute, interpreted), _number_statistics(plan)
    if key.formula.step == "backward":
        kernels = [*backward.kernels(numbered, context, processors)]
    else:
        kernels = [*forward.kernels(numbered, context, processors, running)]
    if running and not any(kernel.code.takes_momentum for kernel in kernels):
        kernels.append(running_statistics.kernel(running, interpreted))

    given = (*key.names, *(running.operands if running else ()))
    scratch: dict[str, ScratchRange] = {}
    start = 0
    for kernel in kernels:
        for name in kernel.arrays:
            if name not in given and name not in scratch:
                size = kernel.scratch.get(name, plan.size // plan.count)
                stop = start + size * ITEMSIZE[dtypes[name]]
                scratch[name] = ScratchRange(dtypes[name], start, stop)
                start = round_up(stop, LINE)
    return LaunchSequence(tuple(kernels), scratch)


def _number_statistics(plan: Plan) -> Plan:
    """Add strides for `STATISTIC`, and for the scratch arrays that have a value per statistic."""
    formula = plan.key.formula
    # What the plan writes for each statistic is dense, and `STATISTIC` takes its strides.
    output = "sum_gx" if formula.step == "backward" or formula.constant else "var"
    if "row_scale" in plan.key.names:
        output = "row_scale"
    written = output in plan.key.names
    reduced = [plan.run, plan.fold]
    if plan.key.sweep == "rows":
        reduced.append(plan.lane)
    loops, count = [], 1
    for loop in reversed(plan.loops):
        stride = 0
        if not any(loop is each for each in reduced):
            stride = (loop.strides[output] or 1) if written else count
            count *= loop.size
        added = dict.fromkeys((STATISTIC, *STATISTICS, *MEANS), stride)
        loops.append(Loop(loop.size, added | loop.strides))
    *outer, run, lane, fold = reversed(loops)
    return replace(plan, outer=tuple(outer), run=run, lane=lane, fold=fold)
