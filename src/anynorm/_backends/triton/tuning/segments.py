"""The tuning of the kernels for a packed input, whose segments' lengths the host does not know.

Nothing here depends on the rows or on the number of segments, so a segment is summed in one order,
whatever the batch around it. A tile has few rows, so that a short segment wastes little, and a
program loops over only as many tiles as its chunk has.

The numbers are derived from counts of instructions; none comes from a timing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._plan.plan import Loop, Plan
from ...._plan.spec import ceil_div, round_up
from . import classes
from .config import KernelConfig
from .streams import ACCESS, MOST_PADDING, SECTOR, halvings, next_power_of_two
from .tiling import STATISTIC, Axis, Segmentation, Tier, Tiling

WARP = 32
LEAST_THREADS = 64  # One of AMD's warps. With a smaller tile, its accesses would be narrower.
TILE_ROWS = 4  # A narrow tile has more, to occupy those.
STEPS = 32  # The tiles of a chunk.


class MergeTile(NamedTuple):
    most_chunks: int  # Of the segments that it merges; 0 for any number.
    results: int  # At most. Partial results fill the rest of its positions.
    positions: int
    per_thread: int


# Each tier of lengths has a merge of its own: no one tile suits both 1 chunk and 100,000.
MERGES = (
    MergeTile(most_chunks=1, results=128, positions=512, per_thread=4),
    MergeTile(most_chunks=256, results=16, positions=512, per_thread=4),
    MergeTile(most_chunks=0, results=8, positions=4096, per_thread=8),
)


def config(plan: Plan, itemsize: int, held: int, most_threads: int) -> KernelConfig:
    """For a streaming kernel whose run is cut. Each thread makes one access for each tile."""
    access, line = ACCESS // itemsize, plan.lane.size * plan.fold.size
    widest = WARP * access
    lane = _first_that_fits(
        line, halvings(min(next_power_of_two(line), widest), SECTOR // itemsize)
    )
    room = max(most_threads * access // (TILE_ROWS * lane), 1)
    channels = max(loop.size for loop in plan.outer)
    outer = _first_that_fits(channels, halvings(room, 1))
    threads = min(max(outer * TILE_ROWS * lane // access, LEAST_THREADS), most_threads)
    run = threads * access // (outer * lane)
    return KernelConfig(outer, run, lane, access, threads, along="run", held=held)


def merges(
    producer: Tiling, result: str, inputs: Sequence[str], outputs: Sequence[str]
) -> Iterator[Tiling]:
    """The tilings that merge each segment's partial results, one for each tier that may occur.

    `inputs` have a row for each partial result, and `outputs` one for each segment.
    """
    cut = producer.cut_axis
    assert cut and cut.segmentation
    size, parts = int(producer.size(result)), producer.partial_sums(result)
    outputs = (*outputs, STATISTIC)
    strides = dict.fromkeys(outputs, size) | {"segments": cut.segmentation.strides["segments"]}
    down = Loop(cut.chunks * parts, dict.fromkeys(inputs, size) | dict.fromkeys(outputs, 0))
    across = Loop(size, dict.fromkeys((*inputs, *outputs), 1))
    above = 0
    for tile in MERGES:
        tier = Tier(cut.window, parts, above, tile.most_chunks * cut.window)
        above = tier.up_to
        is_stored_directly = tile.most_chunks == 1 and not producer.has_partial_sums(result)
        if not is_stored_directly and tier.above < cut.size:
            segmentation = cut.segmentation._replace(strides=strides, shared=(), tier=tier)
            yield _merge(down, across, segmentation, tile)


def _merge(down: Loop, across: Loop, segmentation: Segmentation, tile: MergeTile) -> Tiling:
    assert segmentation.tier
    parts = segmentation.tier.parts
    width = min(next_power_of_two(across.size), tile.results)
    block = tile.positions // width
    if tile.most_chunks == 1:
        block = next((each for each in (4, 32) if parts <= each), 256)
        width = min(width, max(tile.positions // block, 1))
    steps = ceil_div((tile.most_chunks or classes.ENDLESS) * parts, block)
    axes = (
        Axis((down,), block, steps=steps, variable=True, segmentation=segmentation),
        Axis((across,), width, contiguous=True, batched=True),
    )
    return Tiling(axes, max(block * width // tile.per_thread, WARP), loop_axes=(0,))


def _first_that_fits(size: int, blocks: list[int]) -> int:
    return next((b for b in blocks if round_up(size, b) <= size * MOST_PADDING), blocks[-1])
