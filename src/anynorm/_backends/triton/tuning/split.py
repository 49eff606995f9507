"""The tilings of the kernels that stream through their arrays, and of those that merge.

A tiling that sums a statistic depends on the inner loops and the dtypes alone, never on the outer
loops or the device's size. So a sample is summed in one order, whatever the batch around it.

The numbers are derived from counts of registers and instructions, and from an H100's latency; none
comes from a timing.
"""

from collections.abc import Iterator, Sequence
from math import log2, prod
from typing import NamedTuple

from ...._plan.plan import Loop, Plan
from ...._plan.spec import ceil_div, round_up
from . import streams
from .streams import ACCESS, LINE, MOMENTS_INPUTS, MOST_PADDING, SECTOR, halvings, next_power_of_two
from .tiling import STATISTIC, Axis, Tiling

# In a streaming kernel, each thread makes one access to each array for each tile. "Steps" are the
# tiles that one program loops over.
STREAM_THREADS = 256
LOADS_IN_FLIGHT = 4  # The loads that a thread issues before it uses the first.
STREAM_PROGRAMS = 8  # Programs for each multiprocessor. Beyond that, each takes more steps.
LEAST_STEPS = 8  # Enough to amortize a program's final sums.
APPLY_STEPS = 16  # Enough to amortize a program's statistics.
REDUCE_STEPS = 32  # The most steps in a reduction.
REDUCE_CHUNKS = 256  # Chunks of one statistic that fill a GPU at batch 1. Beyond that, they grow.
GRADIENT_STEPS = 64  # Additions into one float32 accumulator; more would cost accuracy.
LEAST_SEARCHED = 256  # With fewer values in the inner loops, no other tile is tried.

# Moments need several passes over their values, so a program holds its whole chunk in registers.
MOMENTS_TILE = 8  # Values in a tile for each thread.
MOMENTS_ROWS = 32  # Values in a chunk of rows for each thread.
MOMENTS_COLUMNS = 8  # Values of each column in a chunk for each thread.

# Below this size of input a launch counts, and so `apply` merges the chunks' moments itself.
CACHE_BYTES = 32 << 20
MERGING_PROGRAMS = 2  # For each multiprocessor. Each repeats a merge, so they are few.
MOMENTS_MERGE_TILE = 2048  # Positions in a tile of chunks' moments.
MOMENTS_MERGE_STATISTICS = 32  # The most statistics in it.

MERGE_THREADS = 128
FLOAT64_THREADS = 32  # Float64 units are few, so such a merge spreads over many multiprocessors.
MERGE_PER_THREAD = 8  # Positions in a tile of partial sums, for each thread.
MERGE_PARTIAL_SUMS = 256  # The most partial sums of one result in a tile.


class TilePreference(NamedTuple):
    """What a streaming kernel would like its tiles to be. Less padding comes before all of it."""

    size: int  # Positions in a tile. This one is binding.
    itemsize: int
    held: int  # Tiles at one time, along an axis that sums into all of `results`.
    results: Sequence[str]
    width: int = LINE  # Bytes across a tile of columns.
    one_sample: bool = False  # Whether the tile must not span steps of an outer loop.


def moments(plan: Plan) -> Tiling:
    """The tiling for the moments of each chunk of each statistic."""
    itemsize = streams.itemsize(plan, set(MOMENTS_INPUTS) - {"mask"})
    per_thread = MOMENTS_ROWS if plan.key.sweep == "rows" else MOMENTS_COLUMNS * ACCESS // itemsize
    held = max(per_thread // (MOMENTS_TILE * streams.registers(plan)), 1)
    wanted = TilePreference(STREAM_THREADS * MOMENTS_TILE, itemsize, held, [STATISTIC], LINE // 2)
    return _streaming(plan, wanted)._replace(loop_axis=None)


def partial_sums(plan: Plan, gradients: Sequence[str] = ()) -> Tiling:
    """The tiling for backward's partial sums over chunks of each statistic, and of `gradients`."""
    tiling = _streaming(plan, _preference(plan, streams.reads(plan), [STATISTIC, *gradients]))
    tiles = prod(axis.tiles for axis in tiling.axes if axis.sums_into(STATISTIC))
    return _looped(tiling, min(max(tiles // REDUCE_CHUNKS, LEAST_STEPS), REDUCE_STEPS))


def apply(plan: Plan, processors: int, gradients: Sequence[str] = ()) -> Tiling:
    """The tiling of the elementwise kernel, which also sums `gradients`."""
    # Without a gradient to sum, the loop is along a reduced axis, so the statistics stay put.
    wanted = _preference(plan, streams.streams(plan), gradients[:1] or [STATISTIC])
    tiling = _streaming(plan, wanted)._replace(reverse=not plan.key.formula.constant)
    steps = _steps(tiling, processors * STREAM_PROGRAMS)
    if not gradients:
        return _looped(tiling, min(steps, APPLY_STEPS))
    if gradients[0] in plan.key.summed:  # Its order of additions must not depend on the batch.
        return _looped(tiling, APPLY_STEPS)
    return _looped(tiling, min(max(steps, LEAST_STEPS), GRADIENT_STEPS))


def is_cache_sized(plan: Plan) -> bool:
    return plan.size * streams.itemsize(plan, ["x"]) < CACHE_BYTES


def merging_apply(plan: Plan, processors: int, chunks: int) -> Tiling:
    """`apply`, for programs that first merge the `chunks` of each of their statistics."""
    wanted = _preference(plan, streams.streams(plan), [STATISTIC])
    # The more chunks a column has, the fewer columns a program takes.
    columns = MOMENTS_MERGE_TILE // next_power_of_two(ceil_div(chunks, plan.fold.size))
    width = min(max(columns * wanted.itemsize, SECTOR), LINE)
    tiling = _streaming(plan, wanted._replace(width=width, one_sample=True))
    return _looped(tiling._replace(reverse=True), _steps(tiling, processors * MERGING_PROGRAMS))


def merge_moments(statistics: Loop, chunks: Loop, by_rows: bool) -> Tiling:
    """The tiling that merges all the chunks of each statistic.

    It has the threads of `apply`, and a position for each of them. So Triton lays it out alike
    there and in a kernel of its own, and the size of the batch, which chooses, changes no bit.
    Triton also gives one layout to a kernel's tiles of one shape, so these have more axes than any
    of `apply`.
    """
    most = 1 if by_rows else MOMENTS_MERGE_STATISTICS
    block = min(max(next_power_of_two(chunks.size), STREAM_THREADS // most), MOMENTS_MERGE_TILE)
    across = Axis((statistics,), min(MOMENTS_MERGE_TILE // block, most), batched=True)
    down = Axis((chunks,), block, steps=ceil_div(chunks.size, block), contiguous=True)
    loop_axis = 1 if down.steps > 1 else None
    return Tiling((across, down), STREAM_THREADS, loop_axis, unit_axes=2)


def merge_sums(parts: Loop, results: Loop, in_float64: bool) -> Tiling:
    """The tiling that adds up all the partial sums of each result."""
    threads = FLOAT64_THREADS if in_float64 else MERGE_THREADS
    block = min(next_power_of_two(parts.size), MERGE_PARTIAL_SUMS)
    down = Axis((parts,), block, steps=ceil_div(parts.size, block))
    # A block above 1 has a mask, which idles the programs that only another merge needs.
    width = min(max(threads * MERGE_PER_THREAD // block, 2), threads)
    across = Axis((results,), width, contiguous=True, batched=True)
    return Tiling((down, across), threads, loop_axis=0 if down.steps > 1 else None)


def with_loop(tiling: Tiling, loop_axis: int, steps: int) -> Tiling:
    """Give each program about `steps` tiles of an axis."""
    axes = list(tiling.axes)
    axis = axes[loop_axis]
    even = ceil_div(axis.tiles, ceil_div(axis.tiles, steps))
    axes[loop_axis] = axis._replace(steps=round_up(even, axis.held))
    return tiling._replace(axes=tuple(axes), loop_axis=loop_axis)


def _preference(plan: Plan, names: Sequence[str], results: Sequence[str]) -> TilePreference:
    """One access to each of `names` for each thread and tile, and enough of them in flight."""
    itemsize = streams.itemsize(plan, names)
    held = LOADS_IN_FLIGHT // min(len(streams.reads(plan)), 2)
    return TilePreference(STREAM_THREADS * ACCESS // itemsize, itemsize, held, results)


def _streaming(plan: Plan, wanted: TilePreference) -> Tiling:
    """The tiling nearest to `wanted`. Its `loop_axis` is the one along which tiles are held."""

    def cost(tiling: Tiling) -> tuple[float, ...]:
        inner = [axis for axis in tiling.axes if not axis.batched]
        padding = prod(axis.padded / axis.size for axis in inner)
        held = prod(axis.held for axis in tiling.axes)
        width = tiling.axes[-1].block * wanted.itemsize
        # A thread has a statistic for each of its columns, and should use each for several tiles.
        reuses = 1 if tiling.loop_axis is None else tiling.axes[tiling.loop_axis].tiles
        return (
            max(padding, MOST_PADDING),
            -min(reuses, LEAST_STEPS) if plan.key.sweep == "columns" else 0,
            round(abs(log2(held / wanted.held))),
            -prod(axis.block for axis in inner),
            -width if plan.key.sweep == "rows" else abs(log2(width / wanted.width)),
            abs(held - wanted.held),
        )

    return min(
        (each for axes in _tiles(plan, wanted) for each in _holdings(axes, wanted)), key=cost
    )


def _tiles(plan: Plan, wanted: TilePreference) -> Iterator[tuple[Axis, ...]]:
    """The shapes that a tile may have."""
    run, line = plan.run.size, plan.lane.size * plan.fold.size
    is_searched = run * line >= LEAST_SEARCHED
    widest = min(next_power_of_two(line), wanted.size)
    narrowest = min(wanted.width, LINE // 2) // wanted.itemsize if is_searched else widest
    for lane in halvings(widest, narrowest):
        room = wanted.size // lane
        if not wanted.one_sample:
            longest = min(next_power_of_two(run), room)
            runs = halvings(longest, longest // 8 if is_searched else longest)
        else:
            runs = [room] if run > 1 or room == 1 else []
        for block in runs:
            yield streams.axes(plan, room // block, block, lane, ACCESS // wanted.itemsize)


def _holdings(axes: tuple[Axis, ...], wanted: TilePreference) -> Iterator[Tiling]:
    """The numbers of tiles that a program may hold of the longest axis that suits `wanted`."""
    suited = [i for i, axis in enumerate(axes) if all(map(axis.sums_into, wanted.results))]
    longest = max(suited, key=lambda i: axes[i].tiles, default=None)
    if longest is None or axes[longest].tiles == 1:
        yield Tiling(axes, STREAM_THREADS)
        return
    most = min(axes[longest].tiles, wanted.held + min(wanted.held - 1, 3))
    for held in range(min(ceil_div(wanted.held, 2), most), most + 1):
        axis = axes[longest]._replace(held=held, steps=held)
        yield Tiling((*axes[:longest], axis, *axes[longest + 1 :]), STREAM_THREADS, longest)


def _steps(tiling: Tiling, programs: int) -> int:
    """The tiles for each program, if there are to be about this many programs."""
    return ceil_div(prod(axis.tiles for axis in tiling.axes), programs)


def _looped(tiling: Tiling, steps: int) -> Tiling:
    return tiling if tiling.loop_axis is None else with_loop(tiling, tiling.loop_axis, steps)
