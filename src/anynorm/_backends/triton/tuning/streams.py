"""What a tiling must know of a plan's streams, and the axes that it gives the plan's loops."""

from collections.abc import Collection

from ...._plan.dtypes import ITEMSIZE
from ...._plan.operands import INPUT_STREAMS, OPERANDS, PER_STATISTIC, STREAMS
from ...._plan.plan import Plan
from ..numbers import minimum
from .classes import variable_loops
from .config import KernelConfig
from .tiling import STATISTIC, Axis, Segmentation

ACCESS = 16  # Bytes in the widest load.
LINE = 128  # Bytes in a cache line.
SECTOR = 32  # Bytes in the smallest memory transfer.

# Positions computed, over those that exist. Up to this, a tiling is judged by its other merits.
MOST_PADDING = 8 / 7 + 1e-9

MOMENTS_INPUTS = tuple(name for name in INPUT_STREAMS if "moments" in OPERANDS[name].read_by)


def streams(plan: Plan) -> list[str]:
    """The input-sized arrays, except the mask: its elements are small, and usually broadcast."""
    left_out = ("mask", *plan.key.summed)
    return [name for name in plan.key.names if name in STREAMS and name not in left_out]


def reads(plan: Plan) -> list[str]:
    """Those of `streams` that the plan reads. The moments' own come first."""
    present = streams(plan)
    return [name for name in dict.fromkeys((*MOMENTS_INPUTS, *INPUT_STREAMS)) if name in present]


def itemsize(plan: Plan, names: Collection[str]) -> int:
    """That of the narrowest of these arrays."""
    return min(ITEMSIZE[each.dtype] for each in plan.key.operands if each.name in names)


def registers(plan: Plan) -> int:
    """Those that one value takes."""
    return ITEMSIZE[plan.key.formula.compute] // 4


def axes(plan: Plan, config: KernelConfig) -> tuple[Axis, ...]:
    """The axes of a tile with the config's blocks.

    Its `outer` must fill the tile up to a position for each thread. Otherwise Triton would have two
    warps load the same position, and in an in-place call one of them might do so after the other
    has overwritten it.
    """
    outer = [loop for loop in plan.outer if loop.size > 1] or [plan.outer[-1]]
    cut = plan.loops[plan.key.segments.loop] if plan.key.segments else None
    if cut is None or cut is plan.run:
        # The innermost that fills a block, or else the longest.
        longest = max(reversed(outer), key=lambda loop: minimum(loop.size, config.outer))
        tiled = Axis((longest,), config.outer, batched=True)
    else:
        tiled = Axis((cut,), config.outer, batched=True, segmentation=_segmentation(plan))
    found = [Axis((loop,), batched=True) for loop in outer if loop is not tiled.loops[0]]
    found.append(tiled)
    line = tuple(loop for loop in (plan.lane, plan.fold) if loop.size > 1)
    for axis in (Axis((plan.run,), config.run, role="run"), Axis(line, config.lane, role="lane")):
        variable = axis.role in variable_loops(plan)
        if not variable and axis.size == 1:
            continue
        contiguous = any(axis.stride(name) == 1 for name in streams(plan))
        multiple = 1
        if axis.role == "run" and cut is plan.run:  # A segment may start anywhere.
            axis = axis._replace(segmentation=_segmentation(plan))
        elif contiguous:
            multiple = alignment(axis.size, config.access, variable)
        found.append(axis._replace(contiguous=contiguous, multiple=multiple, variable=variable))
    return tuple(found)


def _segmentation(plan: Plan) -> Segmentation:
    key, segments = plan.key, plan.segments
    assert key.segments and segments
    shared = key.parameter_gradients if key.segments.sums_gradients else ()
    by_row = STREAMS if key.reduces_segments else (*STREAMS, *PER_STATISTIC, STATISTIC)
    # A stride of 0 stays, so that a segment alone gets the code of a batch.
    strides = {n: each for n, each in segments.strides.items() if n not in (*by_row, *shared)}
    return Segmentation(segments.size, segments.rows, plan.steps_per_row, strides, shared)


def alignment(size: int, access: int, variable: bool = False) -> int:
    """The greatest power of two up to `access` that divides `size`. A variable one has all or 1."""
    divisors = [access] if variable else halvings(access, 2)
    return next((each for each in divisors if each == 1 or size % each == 0), 1)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def halvings(most: int, least: int) -> list[int]:
    """The powers of two from `most` down to `least`, and `most` in any case."""
    return [most >> k for k in range(most.bit_length()) if k == 0 or most >> k >= least]
