"""The tuning of the kernels that hold whole statistics in registers, and read the input once.

Their tiles depend on the inner loops and the dtypes alone, never on the outer loops or the device's
size. So a sample is summed in one order, whatever the batch around it.

The numbers are derived from counts of registers and instructions; none comes from a timing.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import log2, prod
from typing import NamedTuple

from ...._plan.operands import GATES
from ...._plan.plan import Plan
from ...._plan.spec import ceil_div, round_up
from ..numbers import minimum
from . import classes, segments, split, streams
from .config import KernelConfig
from .streams import ACCESS, LINE, MOST_PADDING, SECTOR, halvings, next_power_of_two
from .tiling import MOST_IN_SEQUENCE, STATISTIC, Axis, Tiling

# All sizes are in float32 values.
MOST_VALUES = 16384  # In a program.
MOST_PER_THREAD = 64
THREADS = (128, 64, 256, 512)  # In order of preference.
MOST_TILES = 13  # Enough to cover a row of any length within MOST_PADDING.
MOST_CLASS_TILES = 16  # For a size class, which is a power of two or three times one.
LEAST_CUT = 32  # A shorter statistic is one tile.
LEAST_ODD_LANES = 4  # In a tile of lines that allow no wide access.
# Up to this count, rows of variable length make no wide access. Such lengths span many classes, and
# a kernel for the aligned ones would double each.
MOST_WITHOUT_ALIGNMENT = 768

# Each thread finishes each of its statistics itself, with a few float64 operations.
STATISTICS_PER_THREAD = 4


class ThreadPreference(NamedTuple):
    per_thread: int
    per_statistic: int  # The least values of one statistic in a thread that repay finishing it.


FORWARD = ThreadPreference(per_thread=32, per_statistic=12)
FORWARD_OF_CLASS = FORWARD._replace(per_statistic=16)  # Up to a third of them are padding.
BACKWARD = ThreadPreference(per_thread=16, per_statistic=6)
# Backward holds x_hat, dz and g for each value, or with a weight for each, x_hat, g, that weight
# and two running gradients. If these would take more registers than the two limits below, it holds
# only the gradients, and reads the rest again from the cache.
BACKWARD_REGISTERS = {False: 3, True: 5}  # By whether the plan is crosswise.
GATE_REGISTERS = 2  # For each gate: its own value, and the one that it multiplies.
HELD_IN_THREAD = 160
HELD_IN_PROGRAM = 40 << 10
REREADING_THREADS = 256  # More would have 128 registers each, of which the gradients take half.
REREADING_REGISTERS = 208  # For the gradients and the loads in flight, of a thread's 255.
MOST_REREAD = 8  # Values of a tile in a thread.

AMPLE_REGISTERS = 128  # The most that a thread can have in the largest program.
RESIDENT_THREADS = 512  # The threads of backward programs that fit on one multiprocessor.
PREFETCH_BYTES = 32 << 10  # Shared memory for prefetched rows. Every target has 48 KiB.


class Cut(NamedTuple):
    """One way to cut the statistics into tiles, and what each thread then holds."""

    outer: int  # The blocks of a tile.
    run: int
    lane: int
    access: int  # The values in one load.
    threads: int
    tiles: int
    per_statistic: int  # The values of one statistic in a thread.
    padding: float  # Along the loops that a model fixes.
    class_padding: float  # Beyond the most of a size class.

    @property
    def values(self) -> int:
        return self.outer * self.run * self.lane * self.tiles

    @property
    def per_thread(self) -> int:
        return self.values // self.threads


def classed_loops(plan: Plan) -> list[str]:
    """The variable loops that a statistic spans. A kernel holds enough tiles for a `size_class`."""
    spanned = ("run", "lane") if plan.key.sweep == "rows" else ("run",)
    return [name for name in plan.variable_loops if name in spanned]


def ignores_alignment(plan: Plan) -> bool:
    is_variable = plan.key.sweep == "rows" and "lane" in plan.variable_loops
    return is_variable and plan.count <= MOST_WITHOUT_ALIGNMENT


def candidates(plan: Plan) -> Iterator[KernelConfig]:
    """From the best on. There are none if a statistic does not fit in registers."""
    if plan.key.reduces_segments or plan.fold.size > 1 or plan.count > MOST_VALUES:
        return
    sizes = {name: classes.size_class(getattr(plan, name).size)[1] for name in classed_loops(plan)}
    model = classes.representative(plan, sizes)
    kept = [name for name in plan.variable_loops if name not in sizes]
    others = []
    for widest in _widest_accesses(plan, model):
        fitting = [cut for cut in _cuts(model, widest) if _fits(model, cut)]
        ranked = [_config(model, cut) for cut in sorted(fitting, key=partial(_cost, model))]
        if ranked:
            yield (best := classes.first_that_fits(plan, ranked, kept))
            others += [each for each in ranked if each != best]
    yield from others


def tiling(plan: Plan, config: KernelConfig, processors: int) -> Tiling:
    axes = tuple(
        _held_whole(axis) if axis.sums_into(STATISTIC) else axis
        for axis in streams.axes(plan, config)
    )
    found = Tiling(axes, config.threads, registers=config.registers, rereads=config.rereads)
    if not _sums_across_statistics(plan):
        return found
    gradient = plan.key.parameter_gradients[0]
    kept = [i for i, a in enumerate(axes) if a.sums_into(gradient) and not a.sums_into(STATISTIC)]
    if not kept:
        return found
    # Partial parameter gradients for every tile would be larger than the input, so each program
    # loops over several tiles and accumulates them.
    programs = processors * max(RESIDENT_THREADS // config.threads, 1)
    steps = minimum(ceil_div(found.programs, programs), split.GRADIENT_STEPS)
    # The loop stays even for one tile, so that a larger batch, which needs it, runs the same code.
    loop_axis = split.longest(axes, kept)
    steps = config.steps or (segments.STEPS if axes[loop_axis].segmentation else steps)
    return split.with_loops(found, (loop_axis,), steps)._replace(stages=config.stages)


def _held_whole(axis: Axis) -> Axis:
    least, most = classes.size_class(axis.size) if axis.variable else (0, axis.size)
    tiles = ceil_div(most, axis.block)
    return axis._replace(held=tiles, steps=tiles, least=least, whole=True)


def _sums_across_statistics(plan: Plan) -> bool:
    return plan.key.crosswise and bool(plan.key.parameter_gradients)


def _config(model: Plan, cut: Cut) -> KernelConfig:
    key, rereads = model.key, _rereads(model, cut)
    config = KernelConfig(cut.outer, cut.run, cut.lane, cut.access, cut.threads, rereads=rereads)
    if key.formula.step != "backward" and ("row_scale" in key.names or cut.access == 1):
        # It holds its outputs or their addresses too. Left to choose, ptxas spills some of those,
        # to fit more programs.
        return config._replace(registers=AMPLE_REGISTERS)
    if _sums_across_statistics(model) and key.sweep == "rows" and not rereads:
        prefetched = min(PREFETCH_BYTES // (cut.values * _bytes_read(model)), 2)
        return config._replace(stages=1 + prefetched)
    return config


def _widest_accesses(plan: Plan, model: Plan) -> Iterator[int]:
    """The heuristic's, and then any wider one that the lines allow."""
    is_variable, is_short = "lane" in plan.variable_loops, ignores_alignment(model)
    if is_short:
        yield 1
    widest = streams.alignment(plan.lane.size, ACCESS // streams.itemsize(plan, ["x"]), is_variable)
    if widest > 1 or not is_short:
        yield widest


def _cuts(plan: Plan, widest: int) -> Iterator[Cut]:
    run, lane = plan.run.size, plan.lane.size
    by_rows, itemsize = plan.key.sweep == "rows", streams.itemsize(plan, ["x"])
    classed = classed_loops(plan)
    most_tiles = MOST_CLASS_TILES if classed else MOST_TILES
    if any(getattr(plan, name).size % 3 == 0 for name in classed):
        most_tiles = 3 * MOST_TILES  # Such a class takes three tiles for each of the other loop's.
    if plan.count < LEAST_CUT:
        most_tiles = 1
    runs = halvings(next_power_of_two(run), ceil_div(run, most_tiles))
    # Such lines share their sectors with the next, so narrow tiles waste none. They leave a thread
    # enough values of its statistic to repay finishing it.
    is_odd = by_rows and widest < 4
    lanes = halvings(next_power_of_two(lane), LEAST_ODD_LANES if is_odd else SECTOR // itemsize)
    # A thread takes the values of one access from each tile, and in columns each is a statistic.
    narrow = min(widest, STATISTICS_PER_THREAD)
    accesses = sorted({widest, narrow}) if by_rows else [narrow]
    for run_block, lane_block in product(runs, lanes):
        tiles = ceil_div(run, run_block) * (ceil_div(lane, lane_block) if by_rows else 1)
        if tiles > most_tiles:
            continue
        paddings = {
            "run": round_up(run, run_block) / run,
            "lane": round_up(lane, lane_block) / lane,
        }
        class_padding = prod(paddings.pop(name) for name in classed)
        padding = prod(paddings.values())
        for access, threads in product(accesses, THREADS):
            # Triton spreads the threads along the lane, then the run, and then the outer loop.
            spread = min(threads, run_block * lane_block // access)
            if by_rows:
                in_sequence = run_block * lane_block // spread
            elif lane_block // access <= threads:
                in_sequence = run_block * lane_block // (spread * access)
            else:
                continue
            if in_sequence <= MOST_IN_SEQUENCE:
                blocks = _outer(plan, threads, spread, in_sequence * tiles), run_block, lane_block
                per_statistic = in_sequence * tiles
                yield Cut(*blocks, access, threads, tiles, per_statistic, padding, class_padding)


def _outer(plan: Plan, threads: int, spread: int, per_statistic: int) -> int:
    """The outer block: one that occupies every thread, and gives it several of very short rows."""
    if plan.key.sweep == "rows" and per_statistic <= STATISTICS_PER_THREAD:
        return threads // spread * STATISTICS_PER_THREAD
    return threads // spread


def _fits(plan: Plan, cut: Cut) -> bool:
    registers, key = streams.registers(plan), plan.key
    if cut.values * registers > MOST_VALUES or cut.per_thread * registers > MOST_PER_THREAD:
        return False
    if not _rereads(plan, cut):
        return True
    # It then works on one tile after another, so each should be small.
    if key.sweep == "columns" or cut.per_thread // cut.tiles > MOST_REREAD:
        return False
    if cut.access == 1:  # The addresses of the two readings would take all the registers.
        return False
    if not key.crosswise:
        return True
    # A centred norm is taken to have a bias, so that asking for its gradient changes no other.
    gradients = max(len(key.parameter_gradients), 2 if key.formula.center else 1)
    taken = cut.per_thread * (gradients * registers + _bytes_read(plan) / 4)
    has_room = cut.threads <= REREADING_THREADS and taken <= REREADING_REGISTERS
    return has_room and key.formula.activation is None and key.formula.gate_activation is None


def _bytes_read(plan: Plan) -> int:
    """For each position."""
    return sum(streams.itemsize(plan, [name]) for name in streams.reads(plan))


def _rereads(plan: Plan, cut: Cut) -> bool:
    if plan.key.formula.step != "backward":
        return False
    gates = sum(name in plan.key.names for name in GATES)
    each = BACKWARD_REGISTERS[plan.key.crosswise] + gates * GATE_REGISTERS
    each *= streams.registers(plan)
    if cut.access == 1 or "mask" in plan.key.names:
        each += 1  # The address of each value, or its flag.
    return cut.values * each > HELD_IN_PROGRAM or cut.per_thread * each > HELD_IN_THREAD


def _cost(plan: Plan, cut: Cut) -> tuple[float, ...]:
    """What a cut is judged by, from the most important on. Less is better."""
    preference = FORWARD_OF_CLASS if classed_loops(plan) else FORWARD
    if plan.key.formula.step == "backward":
        preference = BACKWARD
    enough_width = LINE if plan.key.sweep == "rows" else LINE // 2
    return (
        cut.class_padding,
        max(cut.padding, MOST_PADDING),
        -cut.access,
        _rereads(plan, cut),
        -min(cut.per_statistic, preference.per_statistic),
        -min(cut.lane * streams.itemsize(plan, ["x"]), enough_width),
        round(abs(log2(cut.per_thread * streams.registers(plan) / preference.per_thread))),
        cut.tiles,
        cut.outer,
        THREADS.index(cut.threads),
    )
