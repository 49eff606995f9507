"""The tuning of the kernels that stream through their arrays.

A tiling that sums a statistic depends on the inner loops and the dtypes alone, never on the outer
loops or the device's size. So a sample is summed in one order, whatever the batch around it.

The numbers are derived from counts of registers and instructions, and from an H100's latency; none
comes from a timing.
"""

from collections.abc import Iterator, Sequence
from math import log2, prod
from typing import Literal, NamedTuple

from ...._plan.plan import Plan
from ...._plan.spec import ceil_div, round_up
from ..numbers import maximum, minimum
from . import classes, segments, streams
from .config import KernelConfig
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
POOLED_PROGRAMS = 1024  # The same for all the statistics of a batch norm together.
GRADIENT_STEPS = 64  # Additions into one float32 accumulator; more would cost accuracy.
LEAST_SEARCHED = 256  # With fewer values in the inner loops, no other tile is tried.

# Moments need several passes over their values, so a program holds its whole chunk in registers.
MOMENTS_TILE = 8  # Values in a tile for each thread.
MOMENTS_ROWS = 32  # Values in a chunk of rows for each thread.
MOMENTS_COLUMNS = 8  # Values of each column in a chunk for each thread.

# The rows of a batch norm have two variable loops. One tile serves all their sizes: a few pixels of
# many channels, which a program moves along the pixels and then along the batch.
POOLED_PIXELS = 64
POOLED_ODD_PIXELS = 32  # If they allow no wide access, or the other would pad them too much.

# Below this size of input a launch counts, and so `apply` merges the chunks' moments itself.
CACHE_BYTES = 32 << 20
MERGING_PROGRAMS = 2  # For each multiprocessor. Each repeats a merge, so they are few.


class StreamingKernel(NamedTuple):
    """One kernel of a split schedule."""

    name: str
    role: Literal["moments", "reduce", "apply", "merge_apply"]
    gradients: Sequence[str] = ()  # Those that it sums.
    merged: int = 1  # For "merge_apply", the statistics that are merged together.

    @property
    def results(self) -> Sequence[str]:
        """What the loop that it steps along must sum into."""
        if self.role == "apply" and self.gradients:
            return self.gradients[:1]
        # Without a gradient to sum, the loop is along a reduced axis, so the statistics stay put.
        return [STATISTIC, *self.gradients]


class TilePreference(NamedTuple):
    """What a streaming kernel would like its tiles to be. Less padding comes before all of it."""

    threads: int  # These two are binding.
    size: int  # Positions in a tile.
    itemsize: int
    held: int  # Tiles at one time, along an axis that sums into all of `results`.
    results: Sequence[str]
    width: int = LINE  # Bytes across a tile of columns.
    one_sample: bool = False  # Whether the tile must not span steps of an outer loop.


def is_cache_sized(plan: Plan) -> bool:
    return plan.size * streams.itemsize(plan, ["x"]) < CACHE_BYTES


def fills_a_tile(plan: Plan) -> bool:
    """Whether `merge_apply` has a tile, which the inner loops must span alone."""
    wanted = _preference(plan, StreamingKernel("merge_apply", "merge_apply"), STREAM_THREADS)
    return any(_tiles(classes.representative(plan), wanted))


def is_pooled_rows(plan: Plan) -> bool:
    """Whether it is a batch norm with the channels between the batch and the pixels."""
    has_both = plan.variable_loops == ("run", "lane")
    return plan.pools_batch and has_both and plan.key.sweep == "rows" and not plan.key.summed


def candidates(plan: Plan, kernel: StreamingKernel, threads: int) -> Iterator[KernelConfig]:
    """The kernel's configs with this many threads, from the best on."""
    wanted = _preference(plan, kernel, threads)
    if plan.key.reduces_segments:
        # Its moments make their passes through the cache, not through registers.
        for held in halvings(wanted.held if kernel.role != "moments" else LOADS_IN_FLIGHT, 1):
            yield segments.config(
                plan, wanted.itemsize, held, max(threads // 2, segments.LEAST_THREADS)
            )
        return
    if is_pooled_rows(plan) and kernel.role != "moments":
        yield _pooled(plan, wanted)
    model, variable = classes.representative(plan), classes.variable_loops(plan)
    costs = dict(_configs(model, wanted))
    ranked = sorted(costs, key=costs.__getitem__)
    least_padded = [each for each in ranked if costs[each][0] == costs[ranked[0]][0]]
    best = classes.first_that_fits(plan, least_padded, variable)
    yield best
    ranked.remove(best)
    bound = classes.MOST_VARIABLE_PADDING
    yield from sorted(ranked, key=lambda each: classes.padding(plan, each, variable) > bound)


def tiling(plan: Plan, kernel: StreamingKernel, config: KernelConfig, processors: int) -> Tiling:
    axes = list(streams.axes(plan, config))
    loop_axes = _loop_axes(axes, config, kernel.results)
    for i in loop_axes:
        axes[i] = axes[i]._replace(held=config.held, steps=config.held)
    found = Tiling(tuple(axes), config.threads)
    if any(axes[i].segmentation for i in loop_axes):
        steps = config.steps or segments.STEPS
    elif kernel.role == "moments":
        return found
    else:
        steps = config.steps or _steps(plan, kernel, found, processors)
    follows_a_sweep = kernel.role in ("apply", "merge_apply") and not plan.key.formula.constant
    return with_loops(found._replace(reverse=follows_a_sweep), loop_axes, steps)


def with_loops(tiling: Tiling, loop_axes: tuple[int, ...], steps: int) -> Tiling:
    """Give each program about `steps` tiles of these axes, of the innermost first."""
    axes = list(tiling.axes)
    for i in reversed(loop_axes):
        axis = axes[i]
        even = steps if axis.segmentation else ceil_div(axis.tiles, ceil_div(axis.tiles, steps))
        axes[i] = axis._replace(steps=round_up(even, axis.held))
        steps = steps // even
    return tiling._replace(axes=tuple(axes), loop_axes=loop_axes)


def longest(axes: Sequence[Axis], among: Sequence[int]) -> int:
    """The one of these axes to loop along. One that segments cut counts as endless."""
    cut = [i for i in among if axes[i].segmentation]
    return cut[0] if cut else max(among, key=lambda i: axes[i].tiles)


def _preference(plan: Plan, kernel: StreamingKernel, threads: int) -> TilePreference:
    if kernel.role == "moments":
        itemsize = streams.itemsize(plan, set(MOMENTS_INPUTS) - {"mask"})
        by_rows = plan.key.sweep == "rows"
        per_thread = MOMENTS_ROWS if by_rows else MOMENTS_COLUMNS * ACCESS // itemsize
        held = max(per_thread // (MOMENTS_TILE * streams.registers(plan)), 1)
        size = threads * MOMENTS_TILE
        return TilePreference(threads, size, itemsize, held, kernel.results, LINE // 2)
    # One access to each array for each thread and tile, and enough of them in flight.
    names = streams.reads(plan) if kernel.role == "reduce" else streams.streams(plan)
    itemsize = streams.itemsize(plan, names)
    held = LOADS_IN_FLIGHT // min(len(streams.reads(plan)), 2)
    wanted = TilePreference(threads, threads * ACCESS // itemsize, itemsize, held, kernel.results)
    if kernel.role != "merge_apply":
        return wanted
    # The more chunks a column has, the fewer columns a program takes.
    fold = 1 if "fold" in plan.variable_loops else next_power_of_two(plan.fold.size)
    width = min(max(kernel.merged * fold * itemsize, SECTOR), LINE)
    return wanted._replace(width=width if plan.key.sweep == "columns" else LINE, one_sample=True)


def _pooled(plan: Plan, wanted: TilePreference) -> KernelConfig:
    channels, access = prod(loop.size for loop in plan.outer), ACCESS // wanted.itemsize

    def config(pixels: int, access: int) -> KernelConfig:
        blocks = halvings(max(wanted.size // pixels, 1), 1)
        outer = next(b for b in blocks if round_up(channels, b) <= channels * MOST_PADDING)
        lane = max(pixels, wanted.threads * access // outer)
        return KernelConfig(outer, 1, lane, access, wanted.threads, along="both")

    wide = config(POOLED_PIXELS, access)
    is_aligned = plan.lane.size % access == 0
    if is_aligned and classes.padding(plan, wide, ["lane"]) <= classes.MOST_VARIABLE_PADDING:
        return wide
    return config(POOLED_ODD_PIXELS, 1)


def _configs(
    model: Plan, wanted: TilePreference
) -> Iterator[tuple[KernelConfig, tuple[float, ...]]]:
    """Each config with what it is judged by, from the most important on. Less is better."""
    fixed = [loop for loop in ("run", "lane") if loop not in classes.variable_loops(model)]
    by_rows = model.key.sweep == "rows"
    for tile in _tiles(model, wanted):
        width = (tile.lane if tile.lane > 1 else tile.run) * wanted.itemsize
        for config, tiles in _holdings(model, tile, wanted):
            cost = (
                max(classes.padding(model, config, fixed), MOST_PADDING),
                # A thread has a statistic for each of its columns, and should use it several times.
                0 if by_rows else -min(tiles, LEAST_STEPS),
                round(abs(log2(config.held / wanted.held))),
                -config.run * config.lane,
                -width if by_rows else abs(log2(width / wanted.width)),
                abs(config.held - wanted.held),
                -tiles,
            )
            yield config, cost


def _tiles(model: Plan, wanted: TilePreference) -> Iterator[KernelConfig]:
    """The shapes that a tile may have."""
    run, line = model.run.size, model.lane.size * model.fold.size
    variable = classes.variable_loops(model)
    is_searched = run * line >= LEAST_SEARCHED
    widest = min(next_power_of_two(line), wanted.size)
    narrowest = min(wanted.width, LINE // 2) // wanted.itemsize if is_searched else widest
    if "lane" in variable:
        narrowest = min(narrowest, SECTOR // 2)
    for lane in halvings(widest, narrowest):
        room = wanted.size // lane
        if not wanted.one_sample:
            longest = min(next_power_of_two(run), room)
            shortest = longest // 8 if is_searched else longest
            runs = halvings(longest, 1 if "run" in variable else shortest)
        else:
            runs = [room] if run > 1 or room == 1 else []
        for block in runs:
            access = ACCESS // wanted.itemsize
            yield KernelConfig(room // block, block, lane, access, wanted.threads)


def _holdings(
    model: Plan, tile: KernelConfig, wanted: TilePreference
) -> Iterator[tuple[KernelConfig, int]]:
    """The ways to hold several tiles of a loop that suits `wanted`, each with that loop's tiles."""
    suited = [
        axis
        for axis in streams.axes(model, tile)
        if axis.tiles > 1 and all(map(axis.sums_into, wanted.results))
    ]
    if not suited:
        yield tile, 1
    elif not model.variable_loops:  # Otherwise it is not known which is the longest.
        suited = [max(suited, key=lambda axis: axis.tiles)]
    for axis in suited:
        most = min(axis.tiles, wanted.held + min(wanted.held - 1, 3))
        counts: Sequence[int] = range(min(ceil_div(wanted.held, 2), most), most + 1)
        if axis.variable:
            counts = halvings(wanted.held, 1)
        for held in counts:
            yield tile._replace(along=axis.role, held=held), axis.tiles


def _loop_axes(
    axes: Sequence[Axis], config: KernelConfig, results: Sequence[str]
) -> tuple[int, ...]:
    if config.along == "both":
        return len(axes) - 2, len(axes) - 1
    suited = [
        i
        for i, axis in enumerate(axes)
        if axis.role == config.along and all(map(axis.sums_into, results))
    ]
    return (longest(axes, suited),) if suited else ()


def _steps(plan: Plan, kernel: StreamingKernel, tiling: Tiling, processors: int) -> int:
    """The tiles for each program."""
    tiles = prod(axis.tiles for axis in tiling.axes)
    if kernel.role == "reduce":
        of_statistic = prod(axis.tiles for axis in tiling.axes if axis.sums_into(STATISTIC))
        steps = tiles // POOLED_PROGRAMS if is_pooled_rows(plan) else of_statistic // REDUCE_CHUNKS
        return minimum(maximum(steps, LEAST_STEPS), REDUCE_STEPS)
    if kernel.role == "merge_apply":
        return ceil_div(tiles, processors * MERGING_PROGRAMS)
    steps = ceil_div(tiles, processors * STREAM_PROGRAMS)
    if not kernel.gradients:
        return minimum(steps, APPLY_STEPS)
    if kernel.gradients[0] in plan.key.summed:  # Its order must not depend on the batch.
        return APPLY_STEPS
    return minimum(maximum(steps, LEAST_STEPS), GRADIENT_STEPS)
