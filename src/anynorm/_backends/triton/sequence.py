"""From a plan to the kernels that run it, and the scratch memory between them."""

from dataclasses import replace
from typing import NamedTuple

from ..._plan.dtypes import ITEMSIZE
from ..._plan.operands import MEANS, STATISTICS, SUMS
from ..._plan.plan import Loop, Plan
from ..._plan.spec import ceil_div
from . import backward, forward, merge
from .schedule import LINE
from .source import Kernel
from .tiles import Context
from .tiling import STATISTIC


class Region(NamedTuple):
    """A scratch array's range of bytes."""

    dtype: str
    start: int
    stop: int


class Sequence(NamedTuple):
    """Kernels that are launched one after another."""

    kernels: tuple[Kernel, ...]
    scratch: dict[str, Region]  # The parts of one allocation.

    @property
    def scratch_bytes(self) -> int:
        return max((region.stop for region in self.scratch.values()), default=0)


def sequence(plan: Plan, processors: int, interpreted: bool) -> Sequence:
    """`processors` counts the device's multiprocessors."""
    key, compute = plan.key, plan.key.formula.compute
    dtypes = dict.fromkeys((*STATISTICS, *forward.PARTIALS), "float64")
    dtypes |= dict.fromkeys(MEANS, compute)
    dtypes |= {merge.partial(n): compute for n in (*MEANS, *SUMS, *key.parameter_gradients)}
    dtypes |= {operand.name: operand.dtype for operand in key.operands}
    step = backward if key.formula.step == "backward" else forward
    context = Context(dtypes, compute, interpreted)
    kernels = tuple(step.kernels(_number_statistics(plan), context, processors))

    scratch: dict[str, Region] = {}
    start = 0
    for kernel in kernels:
        for name in kernel.arrays:
            if name not in key.names and name not in scratch:
                size = kernel.partials.get(name, plan.size // plan.count)
                stop = start + size * ITEMSIZE[dtypes[name]]
                scratch[name] = Region(dtypes[name], start, stop)
                start = ceil_div(stop, LINE) * LINE
    return Sequence(kernels, scratch)


def _number_statistics(plan: Plan) -> Plan:
    """Add strides for `STATISTIC`, and for the scratch arrays that have a value per statistic."""
    formula = plan.key.formula
    # If the plan writes statistics or sums, those are dense, and `STATISTIC` takes their strides.
    output = "sum_gx" if formula.step == "backward" or formula.constant else "var"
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
