"""Every tuning number, and the tilings that follow from them.

A tiling that sums a statistic depends on the inner loops and the dtypes alone, never on the outer
loops or the device's size. So a sample is summed in one order, whatever the batch around it.

The numbers are derived from an H100's registers and latency; none comes from a timing.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from ..._plan.dtypes import ITEMSIZE
from ..._plan.operands import STREAMS
from ..._plan.plan import Loop, Plan
from ..._plan.spec import ceil_div
from .tiling import STATISTIC, Axis, Tiling

ACCESS = 16  # Bytes in the widest load.
LINE = 128  # Bytes in a cache line: the width of a tile of columns.
SECTOR = 32  # Bytes in the least transfer: the narrowest such tile.


class Resident(NamedTuple):
    """A tile that holds whole statistics in registers. Sizes are in float32 values."""

    per_thread: int
    least: int  # Short rows share a program up to this size.
    most: int  # 512 threads, which may have 128 registers each.


FORWARD = Resident(per_thread=32, least=2048, most=16384)
# Backward holds x_hat, g, the weight and two running parameter gradients.
BACKWARD = Resident(per_thread=16, least=1024, most=8192)
STATISTICS_PER_THREAD = 4  # Each is finished in float64; 32 of them spilled.
RESIDENT_THREADS = 512  # Of such programs, on one multiprocessor.
PREFETCH_BYTES = 32 << 10  # Of shared memory for the next rows. Every target has 48 KiB.

# A streaming program makes one access per thread and tile, and keeps this many on their way.
STREAM_THREADS = 256
LOADS_IN_FLIGHT = 4
STREAM_PROGRAMS = 8  # For each multiprocessor, before programs grow longer.
LEAST_STEPS = 8  # Tiles that share the cost of a program's statistics and sums.
REDUCE_STEPS = 32
REDUCE_CHUNKS = 256  # Of one statistic, before chunks grow longer: enough at batch 1.
GRADIENT_STEPS = 64  # Additions into one float32 accumulator; more would cost accuracy.
# Left alone, ptxas for sm_80 spills a float32 backward to get it down to 40 or 64 registers.
GRADIENT_REGISTERS = 128
# Masked moments keep a pivot and a count for each position. In a half type they would take up to
# 150 registers and leave no room for a second program, so they load only half as far ahead.
MASKED_REGISTERS = 128

MERGE_THREADS = 128
MERGE_TILE = 1024
MERGE_SLOTS = 256

# A mask has no say in a tiling: it is narrow, and mostly shared by many values.
_VALUES = tuple(name for name in STREAMS if name != "mask")


def whole(plan: Plan, processors: int) -> Tiling | None:
    """One read of the input, if a statistic's values fit in a program's registers."""
    key = plan.key
    sizes = BACKWARD if key.formula.step == "backward" else FORWARD
    words = ITEMSIZE[key.formula.compute] // 4
    per_thread, least, most = (size // words for size in sizes)
    run, lane = _power(plan.run.size), _power(plan.lane.size)
    itemsize, threads = _itemsize(plan, ["x"]), least // per_thread
    # What one thread holds of one statistic. Triton spreads a row over all the threads it can.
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
    # The partial gradients of one tile would be larger than the tile.
    programs = processors * (RESIDENT_THREADS // tiling.threads)
    steps = min(ceil_div(tiling.programs, programs), GRADIENT_STEPS)
    gradient = key.parameter_gradients[0]
    kept = [a.sums_into(gradient) and not a.sums_into(STATISTIC) for a in tiling.axes]
    loaded = size * sum(_itemsize(plan, [name]) for name in reads(plan))
    stages = 1 + min(PREFETCH_BYTES // loaded, 2) if key.sweep == "rows" else 1
    return _walk(tiling, kept, steps)._replace(stages=stages)


def reduce(plan: Plan, gradients: Sequence[str] = ()) -> Tiling:
    """Partial sums over chunks of each statistic, and of these parameter gradients."""
    backward = plan.key.formula.step == "backward"
    tiling = _streaming(plan, [n for n in reads(plan) if backward or n != "residual"])
    if "mask" in plan.key.names and not backward:
        unroll = min(tiling.unroll, _itemsize(plan, reads(plan)))
        tiling = tiling._replace(registers=MASKED_REGISTERS, unroll=unroll)
    summed = [all(map(axis.sums_into, (STATISTIC, *gradients))) for axis in tiling.axes]
    tiles = prod(axis.tiles for axis, sums in zip(tiling.axes, summed, strict=True) if sums)
    return _walk(tiling, summed, min(max(tiles // REDUCE_CHUNKS, LEAST_STEPS), REDUCE_STEPS))


def apply(plan: Plan, processors: int) -> Tiling:
    """The elementwise step, once the statistics and the sums over them are known."""
    key = plan.key
    tiling = _streaming(plan, [name for name in key.names if name in _VALUES])
    tiling = tiling._replace(reverse=not key.formula.constant, registers=_registers(plan))
    steps = ceil_div(tiling.programs, processors * STREAM_PROGRAMS)
    if not key.parameter_gradients:
        # Along a reduced axis the statistics stay in registers.
        shared = [axis.sums_into(STATISTIC) for axis in tiling.axes]
        return _walk(tiling, shared, min(steps, LEAST_STEPS))
    summed = [axis.sums_into(key.parameter_gradients[0]) for axis in tiling.axes]
    return _walk(tiling, summed, min(max(steps, LEAST_STEPS), GRADIENT_STEPS))


def merge(slots: Loop, results: Loop) -> Tiling:
    """Sums over all the rows of small arrays."""
    block = min(_power(slots.size), MERGE_SLOTS)
    down = Axis((slots,), block, steps=ceil_div(slots.size, block))
    across = Axis((results,), min(MERGE_TILE // block, MERGE_THREADS), contiguous=True)
    return Tiling((down, across), MERGE_THREADS, walked=0 if down.steps > 1 else None)


def reads(plan: Plan) -> list[str]:
    """The large inputs, but for the mask."""
    return [n for n in ("x", "pre_add", "residual", "dy", "dsum") if n in plan.key.names]


def _streaming(plan: Plan, streams: Sequence[str]) -> Tiling:
    itemsize = _itemsize(plan, streams)
    size = STREAM_THREADS * ACCESS // itemsize
    run, lane = _power(plan.run.size), _power(plan.lane.size * plan.fold.size)
    lane = min(lane, size if plan.key.sweep == "rows" else max(LINE // itemsize, size // run))
    unroll = LOADS_IN_FLIGHT // min(len(set(streams) & set(reads(plan))), 2)
    return Tiling(_axes(plan, size, min(run, size // lane), lane), STREAM_THREADS, unroll=unroll)


def _axes(plan: Plan, size: int, run: int, lane: int) -> tuple[Axis, ...]:
    """A tile of `size` positions. What the blocks `run` and `lane` leave goes to an outer loop.

    So no tile is smaller than its threads' accesses. Triton would have two warps load the same
    position, one of them perhaps after the other has overwritten it in place.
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


def _walk(tiling: Tiling, allowed: Sequence[bool], steps: int) -> Tiling:
    """Give each program about `steps` tiles of the longest allowed axis."""
    lengths = [axis.tiles * ok for axis, ok in zip(tiling.axes, allowed, strict=True)]
    tiles = max(lengths)
    # A whole tiling keeps its loop even for one tile, since a larger batch would have it.
    if tiles == 0 or (tiles == 1 and tiling.unroll > 1):
        return tiling._replace(unroll=1)
    walked = lengths.index(tiles)
    even = ceil_div(tiles, ceil_div(tiles, steps))
    axes = list(tiling.axes)
    axes[walked] = axes[walked]._replace(steps=ceil_div(even, tiling.unroll) * tiling.unroll)
    return tiling._replace(axes=tuple(axes), walked=walked)


def _registers(plan: Plan) -> int | None:
    limited = plan.key.parameter_gradients and _itemsize(plan, _VALUES) == 4
    return GRADIENT_REGISTERS if limited else None


def _itemsize(plan: Plan, names: Sequence[str]) -> int:
    return min(ITEMSIZE[each.dtype] for each in plan.key.operands if each.name in names)


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()
