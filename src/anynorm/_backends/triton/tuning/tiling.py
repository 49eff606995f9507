"""How one kernel's loops are divided among Triton's programs.

A tile is a block of positions whose sides are powers of two, as Triton requires. A program may hold
several at one time, so that a row of 5,120 values is five tiles and not one of 8,192. A chunk is
all that one program covers of an axis: the tiles that it holds, or more along the axes that it
loops over.
"""

from functools import reduce
from math import prod
from typing import Literal, NamedTuple

from ...._plan.plan import Loop
from ...._plan.spec import ceil_div, round_up
from ..numbers import maximum, minimum

# The name of a virtual array with one element for each statistic and no gaps. Its strides are 0
# along the reduced loops, and only there.
STATISTIC = "statistic"
# A thread adds up at most this many values of a tile one after another, which bounds the error.
MOST_IN_SEQUENCE = 16


class Tier(NamedTuple):
    """The segments that one merge is for. Lengths are in steps of the loop that is cut."""

    chunk: int  # The length of the chunks whose partial results it merges.
    parts: int  # The partial results that each chunk has for one result.
    above: int  # The segments' lengths. Either bound is 0 if there is none.
    up_to: int


class Segmentation(NamedTuple):
    """How offsets cut an axis. `codegen/segments.py` tells how programs find their chunks."""

    segments: int
    rows: int
    steps_per_row: int
    strides: dict[str, int]  # From segment to segment, of the arrays that may differ among them.
    shared: tuple[str, ...]  # The gradients that are summed over all segments.
    tier: Tier | None = None  # In a merge, whose axis is that of the partial results.


class Axis(NamedTuple):
    """One loop of the plan, or its lane and fold merged so that loads and stores are wide."""

    loops: tuple[Loop, ...]
    block: int = 1  # Positions in a tile.
    held: int = 1  # Tiles that a program holds at one time. It loads them all before it uses one.
    steps: int = 1  # Tiles in a program's chunk: a multiple of `held`.
    contiguous: bool = False  # The compiler is told which arrays have stride 1 along it.
    multiple: int = 1  # The compiler is told that its size is divisible by this.
    # Its size and strides change with the batch, so the code must not depend on their values:
    # the compiler chooses the order of a sum from what it knows of them.
    batched: bool = False
    # Its size changes from call to call, so the code is the same whether the tiles fit it or not.
    variable: bool = False
    least: int = 0  # If it is variable and whole, a size that it has in all calls of the kernel.
    whole: bool = False  # One chunk covers it, in all calls of the kernel.
    role: Literal["outer", "run", "lane"] = "outer"
    segmentation: Segmentation | None = None  # With this, no chunk spans two segments.

    @property
    def size(self) -> int:
        return prod(loop.size for loop in self.loops)

    @property
    def tiles(self) -> int:
        return ceil_div(self.size, self.block)

    @property
    def chunks(self) -> int:
        if (cut := self.segmentation) is None:
            return 1 if self.whole else ceil_div(self.tiles, self.steps)
        if cut.tier is None:
            return cut.segments + self._windows
        return minimum(cut.segments, self._windows) if cut.tier.above else cut.segments

    @property
    def window(self) -> int:
        """If segments cut it, the stretch in which one program looks for a chunk or a segment."""
        tier = self.segmentation and self.segmentation.tier
        return (tier.above or tier.chunk) if tier else self.block * self.steps

    @property
    def programs_by_segment(self) -> int:
        """Those of `chunks` that stand for a segment. The others stand for a window."""
        cut = self.segmentation
        assert cut
        has_fewer_windows = cut.tier and cut.tier.above and self._windows < cut.segments
        return 0 if has_fewer_windows else cut.segments

    @property
    def _windows(self) -> int:
        cut = self.segmentation
        assert cut
        return cut.rows * cut.steps_per_row // self.window

    @property
    def padded(self) -> int:
        """The positions that are computed, those past the end included."""
        return round_up(self.size, self.block * self.held)

    def may_pass_end(self, place: int) -> bool:
        """Whether that one of the held tiles needs a mask, which costs a select in every sum."""
        if self.segmentation:
            return True
        if self.block == 1 and place == 0:
            return False
        if self.batched:
            return True
        if self.variable:
            return (place + 1) * self.block > self.least
        is_not_last = self.held == self.tiles and place < self.held - 1
        return self.padded > self.size and not is_not_last

    def stride(self, name: str) -> int | None:
        """The stride of an array along this axis, or None if its two loops have no common one."""
        first, last = self.loops[0], self.loops[-1]
        stride = last.strides[name]
        linear = first is last or first.size == 1 or first.strides[name] == stride * last.size
        return stride if linear else None

    def sums_into(self, result: str) -> bool:
        """Whether a program adds up its whole chunk of this axis for one element of `result`."""
        return len(self.loops) == 1 and self.loops[0].strides[result] == 0


class Tiling(NamedTuple):
    axes: tuple[Axis, ...]  # Outermost first.
    threads: int
    loop_axes: tuple[int, ...] = ()  # Those along which a program loops, outermost first.
    stages: int = 1  # Triton's `num_stages`: the depth of its prefetching into shared memory.
    reverse: bool = False  # Run the last chunk first, which the previous kernel left in the cache.
    registers: int | None = None  # The limit for each thread. By default ptxas chooses.
    rereads: bool = False  # Load the tiles again after their sums, since they outgrow registers.
    unit_axes: int = 0  # Further axes of size 1, in front of a tile's own.

    @property
    def programs(self) -> int:
        return prod(axis.chunks for axis in self.axes)

    @property
    def shape(self) -> list[int]:
        return [1] * self.unit_axes + [axis.block for axis in self.axes if axis.block > 1]

    @property
    def cut_axis(self) -> Axis | None:
        return next((axis for axis in self.axes if axis.segmentation), None)

    @property
    def padding(self) -> float:
        """The positions that are computed, over those that exist."""
        return prod(axis.padded / axis.size for axis in self.axes)

    @property
    def variable_padding(self) -> float:
        """The factor of `padding` that comes from the variable axes."""
        return prod(axis.padded / axis.size for axis in self.axes if axis.variable)

    def multiple(self, name: str) -> int:
        """A known divisor of the length of an array's contiguous lines.

        The compiler is never told that a stride of the array is divisible by more than this.
        """
        return max([axis.multiple for axis in self.axes if axis.stride(name) == 1], default=1)

    def size(self, result: str) -> int:
        """The number of elements of `result`, which must be dense; or those of one segment."""
        return prod(loop.size for a in self.axes for loop in a.loops if loop.strides[result])

    def is_per_segment(self, result: str) -> bool:
        """Whether each segment sums its own rows into its own elements of `result`."""
        return any(
            axis.segmentation and axis.sums_into(result) and result not in axis.segmentation.shared
            for axis in self.axes
        )

    def partial_sums(self, result: str) -> int:
        """The number of partial sums that the programs store for each element of `result`.

        If that `is_per_segment`, it is their number for each of the segment's chunks.
        """
        return prod(
            axis.chunks if axis.sums_into(result) else loop.size
            for axis in self._summed_axes(result)
            for loop in axis.loops
            if loop.strides[result] == 0
        )

    def has_partial_sums(self, result: str) -> bool:
        """Whether `result` needs a merge. The size of a variable axis does not decide that."""
        for axis in self._summed_axes(result):
            if (axis.variable or axis.segmentation) and not axis.whole and axis.sums_into(result):
                return True
        return self.partial_sums(result) > 1

    def reach(self) -> int:
        """An upper bound on every index and offset."""
        loops = [loop for axis in self.axes for loop in axis.loops]
        ends = (sum(loop.size * loop.strides[n] for loop in loops) for n in loops[0].strides)
        reach = reduce(maximum, ends, prod(loop.size for loop in loops))
        if (axis := self.cut_axis) and (cut := axis.segmentation):
            # Each segment has partial results as large as a row, at most.
            row = prod(other.size for other in self.axes if other is not axis)
            reach += cut.segments * reduce(maximum, cut.strides.values(), row)
        return reach

    def _summed_axes(self, result: str) -> list[Axis]:
        is_per_segment = self.is_per_segment(result)
        return [axis for axis in self.axes if not (is_per_segment and axis.segmentation)]
