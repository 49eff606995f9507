"""The tilings of the kernels that merge chunks' moments, or partial sums.

The number of those follows the sizes, so each merge has three blocks to choose from. For a sample's
statistics the number depends on the inner loops alone, and so does the order of additions.
"""

from ...._plan.plan import Loop, Plan
from ...._plan.spec import ceil_div
from . import split
from .tiling import Axis, Tiling

MOMENTS_MERGE_TILE = 2048  # Positions in a tile of chunks' moments.
MOMENTS_MERGE_STATISTICS = 32  # The most statistics in it.

MERGE_THREADS = 128
FLOAT64_THREADS = 32  # Float64 units are few, so such a merge spreads over many multiprocessors.
MERGE_PER_THREAD = 8  # Positions in a tile of partial sums, for each thread.
MERGE_PARTIAL_SUMS = 256  # The most partial sums of one result in a tile.
MOST_PARTIAL_SUMS = 4096  # If segments leave more of one result, blocks of them are summed first.
BLOCK_ROWS, BLOCK_WIDTH, BLOCK_STEPS = 32, 32, 8


def statistics_in_tile(plan: Plan, chunks: int) -> int:
    """How many statistics are merged together, if each has this many chunks."""
    return _moments_tile(plan, chunks)[0]


def moments(plan: Plan, statistics: Loop, chunks: Loop) -> Tiling:
    """The tiling that merges all the chunks of each statistic.

    It has the threads of `apply`, and a position for each of them. So Triton lays it out alike
    there and in a kernel of its own, and the size of the batch, which chooses, changes no bit.
    Triton also gives one layout to a kernel's tiles of one shape, so these have more axes than any
    of `apply`.
    """
    width, block = _moments_tile(plan, chunks.size)
    across = Axis((statistics,), width, batched=True)
    down = Axis((chunks,), block, contiguous=True, variable=True, whole=True)
    if block < MOMENTS_MERGE_TILE:
        return Tiling((across, down), split.STREAM_THREADS, unit_axes=2)
    down = down._replace(steps=ceil_div(chunks.size, block))
    return Tiling((across, down), split.STREAM_THREADS, loop_axes=(1,), unit_axes=2)


def sums(parts: Loop, results: Loop, in_float64: bool) -> Tiling:
    """The tiling that adds up all the partial sums of each result."""
    threads = FLOAT64_THREADS if in_float64 else MERGE_THREADS
    blocks = [max(MERGE_PARTIAL_SUMS // share, 2) for share in (32, 4)]
    block = next((each for each in blocks if parts.size <= 4 * each), MERGE_PARTIAL_SUMS)
    down = Axis((parts,), block, steps=ceil_div(parts.size, block), variable=True, whole=True)
    # A block above 1 has a mask, which idles the programs that only another merge needs.
    width = min(max(threads * MERGE_PER_THREAD // block, 2), threads)
    across = Axis((results,), width, contiguous=True, batched=True)
    return Tiling((down, across), threads, loop_axes=(0,))


def blocks(parts: Loop, results: Loop) -> Tiling:
    """The tiling that adds up each few hundred partial sums."""
    down = Axis((parts,), BLOCK_ROWS, steps=BLOCK_STEPS, variable=True)
    across = Axis((results,), BLOCK_WIDTH, contiguous=True, batched=True)
    return Tiling((down, across), MERGE_THREADS, loop_axes=(0,))


def _moments_tile(plan: Plan, chunks: int) -> tuple[int, int]:
    """The statistics and the chunks in a tile."""
    # A program of `apply` has one row, unless the rows are a batch norm's.
    most = 1 if plan.key.sweep == "rows" and not plan.pools_batch else MOMENTS_MERGE_STATISTICS
    blocks = [max(MOMENTS_MERGE_TILE // share, split.STREAM_THREADS // most) for share in (32, 8)]
    block = next((each for each in blocks if chunks <= each), MOMENTS_MERGE_TILE)
    return min(MOMENTS_MERGE_TILE // block, most), block
