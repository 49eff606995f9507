"""Every tuning number, and the tilings that follow from them.

A tiling that sums a statistic depends on the inner loops and the dtypes alone, never on the outer
loops or the device's size. So a sample is summed in one order, whatever the batch around it.

The numbers are derived from an H100's registers and latency; none comes from a timing.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from ..._plan.dtypes import ITEMSIZE
from ..._plan.operands import INPUT_STREAMS, OPERANDS, STREAMS
from ..._plan.plan import Loop, Plan
from ..._plan.spec import ceil_div
from .tiling import STATISTIC, Axis, Tiling

ACCESS = 16  # Bytes in the widest load.
LINE = 128  # Bytes in a cache line: the width of a tile of columns.
SECTOR = 32  # Bytes in the smallest memory transfer: the least width of a tile of columns.


class Resident(NamedTuple):
    """The sizes, in float32 values, of a tile that holds whole statistics in registers."""

    per_thread: int
    least: int  # Short rows share a program up to this size.
    most: int  # What 512 threads can hold, with 128 registers each.


FORWARD = Resident(per_thread=32, least=2048, most=16384)
# Backward holds x_hat, g, the weight and two running parameter gradients.
BACKWARD = Resident(per_thread=16, least=1024, most=8192)
STATISTICS_PER_THREAD = 4  # Each is finished in float64, and with 32 the registers spill.
RESIDENT_THREADS = 512  # The threads of such programs that fit on one multiprocessor.
PREFETCH_BYTES = 32 << 10  # Shared memory for prefetched rows. Every target has 48 KiB.

# In a streaming kernel, each thread makes one access to each array for each tile. "Steps" are the
# tiles that one program loops over.
STREAM_THREADS = 256
LOADS_IN_FLIGHT = 4  # The loads that a thread issues before it uses the first.
STREAM_PROGRAMS = 8  # Programs for each multiprocessor. Beyond that, each takes more steps.
LEAST_STEPS = 8  # Enough to amortize a program's statistics and final sums.
REDUCE_STEPS = 32  # The most steps in a reduction.
REDUCE_CHUNKS = 256  # Chunks of one statistic that fill a GPU at batch 1. Beyond that, they grow.
GRADIENT_STEPS = 64  # Additions into one float32 accumulator; more would cost accuracy.
# Left alone, ptxas for sm_80 spills a float32 backward to get it down to 40 or 64 registers.
GRADIENT_REGISTERS = 128
# Masked moments keep a pivot and a count for each position. In a half type they would take up to
# 150 registers and leave no room for a second program, so they are also unrolled half as much.
MASKED_REGISTERS = 128

MERGE_THREADS = 128
MERGE_TILE = 1024  # Positions in a tile.
MERGE_PARTIAL_SUMS = 256  # The most partial sums of one result in a tile.

MOMENTS_INPUTS = tuple(name for name in INPUT_STREAMS if "moments" in OPERANDS[name].read_by)
# The mask does not affect a tiling: its elements are small, and it is usually broadcast.
_VALUES = tuple(name for name in STREAMS if name != "mask")


def whole(plan: Plan, processors: int) -> Tiling | None:
    """The tiling that reads the input once, or None if a statistic does not fit in registers."""
    key = plan.key
    sizes = BACKWARD if key.formula.step == "backward" else FORWARD
    words = ITEMSIZE[key.formula.compute] // 4
    per_thread, least, most = (size // words for size in sizes)
    run, lane = _next_power_of_two(plan.run.size), _next_power_of_two(plan.lane.size)
    itemsize, threads = _itemsize(plan, ["x"]), least // per_thread
    # The values of one statistic that a thread holds. Triton spreads a row over as many as it can.
    held = max(gcd(plan.lane.size, ACCESS // itemsize), run * lane // threads)
    held = held if key.sweep == "rows" else 2 * run
    least = min(least, threads * held * STATISTICS_PER_THREAD)
    if key.sweep == "columns":
        roomy = min(LINE // itemsize, most // 4 // run)
        lane = min(lane, max(roomy, least // run, SECTOR // itemsize))
    if plan.fold.size > 1 or run * lane > most:
        return None
    size = max(run * lane, least)
    threads = max(size // per_thread, threads)
    # The largest programs cannot have more registers anyway; smaller ones may need them.
    registers = _registers(plan) if size == most else None
    tiling = Tiling(_axes(plan, size, run, lane), threads, registers=registers)
    if not (key.crosswise and key.parameter_gradients):
        return tiling
    # Partial parameter gradients for every tile would be larger than the input, so each program
    # loops over several tiles and accumulates them.
    programs = processors * (RESIDENT_THREADS // tiling.threads)
    steps = min(ceil_div(tiling.programs, programs), GRADIENT_STEPS)
    gradient = key.parameter_gradients[0]
    kept = [a.sums_into(gradient) and not a.sums_into(STATISTIC) for a in tiling.axes]
    loaded = size * sum(_itemsize(plan, [name]) for name in reads(plan))
    stages = 1 + min(PREFETCH_BYTES // loaded, 2) if key.sweep == "rows" else 1
    return _with_loop(tiling, kept, steps)._replace(stages=stages)


def reduce(plan: Plan, gradients: Sequence[str] = ()) -> Tiling:
    """The tiling for partial sums over chunks of each statistic, and of `gradients`."""
    backward = plan.key.formula.step == "backward"
    tiling = _streaming(plan, [n for n in reads(plan) if backward or n in MOMENTS_INPUTS])
    if "mask" in plan.key.names and not backward:
        unroll = min(tiling.unroll, _itemsize(plan, reads(plan)))
        tiling = tiling._replace(registers=MASKED_REGISTERS, unroll=unroll)
    summed = [all(map(axis.sums_into, (STATISTIC, *gradients))) for axis in tiling.axes]
    tiles = prod(axis.tiles for axis, sums in zip(tiling.axes, summed, strict=True) if sums)
    return _with_loop(tiling, summed, min(max(tiles // REDUCE_CHUNKS, LEAST_STEPS), REDUCE_STEPS))


def apply(plan: Plan, processors: int) -> Tiling:
    """The tiling of the elementwise kernel, which runs once all means and variances are known."""
    key = plan.key
    tiling = _streaming(plan, [name for name in key.names if name in _VALUES])
    tiling = tiling._replace(reverse=not key.formula.constant, registers=_registers(plan))
    steps = ceil_div(tiling.programs, processors * STREAM_PROGRAMS)
    if not key.parameter_gradients:
        # Along a reduced axis the statistics stay in registers.
        shared = [axis.sums_into(STATISTIC) for axis in tiling.axes]
        return _with_loop(tiling, shared, min(steps, LEAST_STEPS))
    summed = [axis.sums_into(key.parameter_gradients[0]) for axis in tiling.axes]
    return _with_loop(tiling, summed, min(max(steps, LEAST_STEPS), GRADIENT_STEPS))


def merge(partial_sums: Loop, results: Loop) -> Tiling:
    """The tiling that adds up all the partial sums of each result."""
    block = min(_next_power_of_two(partial_sums.size), MERGE_PARTIAL_SUMS)
    down = Axis((partial_sums,), block, steps=ceil_div(partial_sums.size, block))
    across = Axis((results,), min(MERGE_TILE // block, MERGE_THREADS), contiguous=True)
    return Tiling((down, across), MERGE_THREADS, loop_axis=0 if down.steps > 1 else None)


def reads(plan: Plan) -> list[str]:
    """The input-sized arrays that the plan reads, except the mask. The moments' own come first."""
    ordered = dict.fromkeys((*MOMENTS_INPUTS, *INPUT_STREAMS))
    return [name for name in ordered if name in _VALUES and name in plan.key.names]


def _streaming(plan: Plan, streams: Sequence[str]) -> Tiling:
    itemsize = _itemsize(plan, streams)
    size = STREAM_THREADS * ACCESS // itemsize
    run, lane = (
        _next_power_of_two(plan.run.size),
        _next_power_of_two(plan.lane.size * plan.fold.size),
    )
    lane = min(lane, size if plan.key.sweep == "rows" else max(LINE // itemsize, size // run))
    unroll = LOADS_IN_FLIGHT // min(len(set(streams) & set(reads(plan))), 2)
    return Tiling(_axes(plan, size, min(run, size // lane), lane), STREAM_THREADS, unroll=unroll)


def _axes(plan: Plan, size: int, run: int, lane: int) -> tuple[Axis, ...]:
    """The axes of a tile of `size` positions, with blocks of `run` and `lane` in those loops.

    An outer loop fills the rest of the tile, so that it is never smaller than its threads' accesses
    together. Otherwise Triton would have two warps load the same position, and in an in-place call
    one of them might do so after the other has overwritten it.
    """
    block = size // (run * lane)
    tiled = max(reversed(plan.outer), key=lambda loop: min(loop.size, block))
    axes = [
        Axis((loop,), batched=True) for loop in plan.outer if loop.size > 1 and loop is not tiled
    ]
    axes.append(Axis((tiled,), block, batched=True))
    inner = (plan.lane, plan.fold) if plan.fold.size > 1 else (plan.lane,)
    for axis in (Axis((plan.run,), run), Axis(inner, lane)):
        if axis.size > 1:
            contiguous = any(axis.stride(name) == 1 for name in _VALUES if name in plan.run.strides)
            multiple = gcd(axis.size, ACCESS // 2) if contiguous else 1
            axes.append(axis._replace(contiguous=contiguous, multiple=multiple))
    return tuple(axes)


def _with_loop(tiling: Tiling, allowed: Sequence[bool], steps: int) -> Tiling:
    """Give each program about `steps` tiles of the longest allowed axis."""
    lengths = [axis.tiles if ok else 0 for axis, ok in zip(tiling.axes, allowed, strict=True)]
    tiles = max(lengths)
    # A tiling from `whole` keeps its loop even for one tile, so that a larger batch, which needs
    # the loop, runs the same code.
    if tiles == 0 or (tiles == 1 and tiling.unroll > 1):
        return tiling._replace(unroll=1)
    loop_axis = lengths.index(tiles)
    even = ceil_div(tiles, ceil_div(tiles, steps))
    axes = list(tiling.axes)
    axes[loop_axis] = axes[loop_axis]._replace(steps=ceil_div(even, tiling.unroll) * tiling.unroll)
    return tiling._replace(axes=tuple(axes), loop_axis=loop_axis)


def _registers(plan: Plan) -> int | None:
    limited = plan.key.parameter_gradients and _itemsize(plan, _VALUES) == 4
    return GRADIENT_REGISTERS if limited else None


def _itemsize(plan: Plan, names: Sequence[str]) -> int:
    return min(ITEMSIZE[each.dtype] for each in plan.key.operands if each.name in names)


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
