"""From a plan to the kernels that run it, and the scratch memory between them."""

from dataclasses import replace
from typing import NamedTuple

from ..._plan.dtypes import ITEMSIZE
from ..._plan.job import Running
from ..._plan.operands import COEFFICIENT_GRADIENTS, MEANS, STATISTICS, SUMS
from ..._plan.plan import OUTER_LOOPS, Loop, Plan
from ..._plan.spec import round_up
from .codegen.source import Kernel
from .codegen.tiles import Context
from .kernels import backward, forward, merge, sums
from .kernels import running as running_statistics
from .tuning import choice
from .tuning.streams import LINE, streams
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
        return next(reversed(self.scratch.values())).stop if self.scratch else 0


def sequence(
    plan: Plan, processors: int, interpreted: bool, running: Running | None = None
) -> LaunchSequence:
    """The plan's kernels, which also update any `running` statistics.

    `processors` counts the device's multiprocessors.
    """
    key, compute = plan.key, plan.key.formula.compute
    per_statistic = (*MEANS, *SUMS, *COEFFICIENT_GRADIENTS, "row_scale")
    totals = (*per_statistic, *key.parameter_gradients, *key.summed)
    dtypes = dict.fromkeys((*STATISTICS, *merge.OWN), "float64")
    partial = list(map(sums.scratch_name, totals))
    partial += list(map(sums.scratch_name, partial))  # The sums of blocks of those.
    dtypes |= dict.fromkeys((*MEANS, *merge.CHUNKS, *partial), compute)
    dtypes |= {operand.name: operand.dtype for operand in key.operands}
    if running:
        dtypes |= running_statistics.dtypes(running)
    context, plan = Context(dtypes, compute, interpreted), prepared(plan)
    tilings = choice.tilings(plan, choice.choose(plan), processors)
    if key.formula.step == "backward":
        kernels = [*backward.kernels(plan, tilings, context)]
    else:
        kernels = [*forward.kernels(plan, tilings, context, running)]
    if running and not any(kernel.code.takes_momentum for kernel in kernels):
        kernels.append(running_statistics.kernel(running, interpreted))

    given = (*key.names, *(running.operands if running else ()))
    scratch: dict[str, ScratchRange] = {}
    start, statistics = 0, plan.size // plan.count
    if plan.segments and key.reduces_segments:
        statistics *= plan.segments.size
    for kernel in kernels:
        for name in kernel.arrays:
            if name not in given and name not in scratch:
                size = kernel.scratch.get(name, statistics)
                stop = start + size * ITEMSIZE[dtypes[name]]
                scratch[name] = ScratchRange(dtypes[name], start, stop)
                start = round_up(stop, LINE)
    return LaunchSequence(tuple(kernels), scratch)


def prepared(plan: Plan) -> Plan:
    """The plan as the tuning and the kernels take it."""

    def inner(name: str) -> Loop:
        # As a plain integer, a size may choose the code. A trace then holds for no other.
        loop = getattr(plan, name)
        return loop if name in plan.variable_loops else Loop(int(loop.size), loop.strides)

    if plan.segments:
        plan = _with_usual_segments(plan)
    plan = replace(plan, run=inner("run"), lane=inner("lane"), fold=inner("fold"))
    is_one_image = plan.pools_batch and plan.variable_loops == ("lane",) and plan.run.size == 1
    if is_one_image and plan.key.sweep == "rows":
        # The planner drops a batch of one, which would give it kernels of its own.
        strides = plan.run.strides | dict.fromkeys(streams(plan), plan.size)
        plan = replace(plan, run=Loop(1, strides), variable_loops=("run", "lane"))
    return _number_statistics(plan)


def _with_usual_segments(plan: Plan) -> Plan:
    """The same plan, with the run cut if segments are reduced, and else an outer loop."""
    key, cut = plan.key, plan.key.segments
    assert cut and plan.segments
    # A segment alone must sum its parameters' gradients as it does if each has its own.
    cut = cut._replace(sums_gradients=cut.sums_gradients and plan.segments.size > 1)
    if plan.loops[cut.loop] is plan.lane:  # Each row has one value, and there is no other loop.
        if key.reduces_segments:
            plan = replace(plan, run=plan.lane, lane=plan.run)
            cut = cut._replace(loop=OUTER_LOOPS)
        else:
            plan = replace(plan, outer=(*plan.outer[:-1], plan.lane), lane=plan.outer[-1])
            cut, key = cut._replace(loop=OUTER_LOOPS - 1), key._replace(sweep="rows")
    key = key._replace(segments=cut)
    # What changes from call to call is the rows. A model fixes the shape of each.
    variable = ("run",) if key.reduces_segments else ()
    return replace(plan, key=key, variable_loops=variable, pools_batch=False)


def _number_statistics(plan: Plan) -> Plan:
    """Add strides for `STATISTIC`, and for the scratch arrays that have a value per statistic."""
    # What the plan writes for each statistic is dense, and `STATISTIC` takes its strides.
    written = ("row_scale",) if "row_scale" in plan.key.names else plan.key.written_statistics
    reduced = [plan.run, plan.fold]
    if plan.key.sweep == "rows":
        reduced.append(plan.lane)
    loops, count = [], 1
    for loop in reversed(plan.loops):
        stride = 0
        if not any(loop is each for each in reduced):
            stride = (loop.strides[written[0]] or 1) if written else count
            count *= loop.size
        added = dict.fromkeys((STATISTIC, *STATISTICS, *MEANS), stride)
        loops.append(Loop(loop.size, added | loop.strides))
    if segments := plan.segments:
        added = dict.fromkeys((STATISTIC, *STATISTICS, *MEANS), count)
        plan = replace(plan, segments=segments._replace(strides=added | segments.strides))
    *outer, run, lane, fold = reversed(loops)
    return replace(plan, outer=tuple(outer), run=run, lane=lane, fold=fold)
