"""What the tilings of rows and of columns share: tasks, and the copies of partial sums."""

from abc import ABC, abstractmethod
from math import prod

from ...._plan.dtypes import ITEMSIZE
from ...._plan.operands import STREAMS
from ...._plan.plan import Loop, Plan
from ...._plan.spec import ceil_div, round_up
from ..jit.conditionals import larger, smaller, where
from ..jit.instruction_sets import InstructionSet
from .geometry import Geometry, TableKind
from .loops import KEPT, REDUCED, counts, partial_sum_dtype, width

# The rounding errors of repeated values all have one sign, so a float32 accumulator takes only
# about 16 values. Gradients have a looser bound, so theirs may take twice as many.
TALLY_ROWS = 32

TASK_VALUES = 8192  # A task with fewer is not worth starting.
# Tasks that add to the same parameter gradients have a copy each of the partial sums.
COPY_RATIO = 40  # The input has at least this many times the bytes of all copies together.
COPY_BYTES = 256 << 10  # But a small input's copies may take this much, or it has too few tasks.
COPY_ADDS = 128  # The most additions to a float32 copy, which then loses 8e-6 at the very worst.


def even_step(size: int, most: int, multiple: int = 1) -> int:
    """The step that cuts `size` into equal pieces of about `most`."""
    return round_up(ceil_div(size, ceil_div(size, larger(most, 1))), multiple)


class Tiling(ABC):
    """Each loop is cut into pieces of `steps[loop]` indices. Pieces of the kept loops make tasks,
    and pieces of the reduced loops make chunks."""

    def __init__(self, plan: Plan, instruction_set: InstructionSet) -> None:
        self.plan, self.instruction_set, key = plan, instruction_set, plan.key
        self.width, self.gradients = width(key), key.parameter_gradients
        self.streams = [o for o in key.operands if o.name in STREAMS and o.access != "summed"]
        self.value_bytes = sum(ITEMSIZE[s.dtype] for s in self.streams if s.access != "uniform")
        self.rows = key.sweep == "rows"
        self.narrow = bool(self.gradients) and partial_sum_dtype(key) == "float32"
        single = Loop(1, dict.fromkeys(key.names, 0))
        loops = (single, *plan.outer, plan.run, plan.lane) if self.rows else (
            *plan.outer, plan.lane, plan.run, plan.fold)  # fmt: skip
        self.loops = dict(zip((*KEPT, *REDUCED), loops, strict=True))
        self.steps = dict.fromkeys(self.loops, 1)
        self.geometry = Geometry[int]({})  # The words that only this kind of sweep has.
        self.geometry.repeat, self.geometry.rest = 1, 0
        self.lengths: dict[TableKind, int] = {}  # The number of elements in each kind of table.
        self.statistics, self.entries = self._cut_tiles()
        self._cut_tasks()
        self.tasks = prod(self.pieces(loop) for loop in KEPT)
        self.chunks = prod(self.pieces(loop) for loop in REDUCED) + (self.geometry.rest > 0)
        self.tiles = ceil_div(self.loops["tile"].size, self.statistics)
        self.sums_per_partial = 2 + (counts(key) or "dslope" in self.gradients)
        self.sums_per_partial += "scale" in key.names and "dweight" in self.gradients
        self.lengths |= {
            "entry": self.entries,
            "partial": self.chunks * self.sums_per_partial * self.entries,
        }

    def for_shares(self, shares: int) -> "Tiling":
        """A tiling with the same results that has work for `shares` threads, if it can."""
        return self

    def pieces(self, loop: str) -> int:
        return ceil_div(self.loops[loop].size, self.steps[loop])

    def varies(self, loop: str) -> bool:
        """Whether each index of `loop` adds to other elements of the parameter gradients."""
        return bool(self.gradients) and self.loops[loop].strides[self.gradients[0]] != 0

    def copies(self) -> dict[str, int]:
        """How many copies of the parameter gradients' partial sums each loop calls for."""
        # Columns add their ordinary gradients once, after the chunks have merged.
        by_chunk = self.rows or self.plan.key.crosswise
        return {
            loop: where(self.varies(loop), 1, self.pieces(loop)) if by_chunk or loop in KEPT else 1
            for loop in self.loops
        }

    def gradient_bytes(self) -> int:
        copy = (
            len(self.gradients) * self.plan.parameters * ITEMSIZE[partial_sum_dtype(self.plan.key)]
        )
        return prod(self.copies().values()) * copy

    def summed(self) -> tuple[int, int]:
        """The size of a "summed" operand, and its copies: one for each piece of what it sums."""
        loop = "inner" if self.rows else "run"
        return self.plan.size // self.loops[loop].size, self.pieces(loop)

    def summed_bytes(self) -> int:
        return len(self.plan.key.summed) * prod(self.summed()) * 8

    @abstractmethod
    def _cut_tiles(self) -> tuple[int, int]:
        """Cut the reduced loops, and return the statistics and the table entries of a tile."""

    def _cut_tasks(self) -> None:
        """Grow the pieces until a task is worth starting, and the gradients' copies are few."""
        plan, steps = self.plan, self.steps
        steps["tile"] = self.statistics
        values = larger(plan.count, TASK_VALUES // COPY_ADDS) if self.narrow else plan.count
        for loop in reversed(KEPT):
            size = self.loops[loop].size
            steps[loop] *= larger(1, TASK_VALUES // (values * smaller(steps[loop], size)))
            values *= smaller(steps[loop], size)
        if self.gradients:
            self._limit_copies()

    def _limit_copies(self) -> None:
        """Make tasks larger until their copies of the partial sums fit a budget of memory."""
        plan, steps, copies = self.plan, self.steps, self.copies()
        x = next(s for s in self.streams if s.name == "x")
        used = self.gradient_bytes()
        # Clearing, filling and collecting a copy take as long as a few rows do. So a small input
        # gets one for 32 rows or so, and at least four.
        small = smaller(larger(plan.size // 4, 4 * used // prod(copies.values())), COPY_BYTES)
        budget = larger(small, plan.size * ITEMSIZE[x.dtype] // COPY_RATIO)
        if self.narrow:
            # No float32 copy may get more than COPY_ADDS additions. A row with its own weights adds
            # once, and other rows at most once for every two. The factor 2 makes up for rounding
            # down to a power of two below.
            rows = where(self.varies("tile"), COPY_ADDS, 2 * COPY_ADDS)
            budget = larger(budget, 2 * plan.size * len(self.gradients) * 4 // rows)
        for loop in reversed(KEPT):
            pieces = copies[loop]
            # A power of two of tasks divides evenly among most thread counts.
            allowed = 1 << (larger(1, pieces * budget // used).bit_length() - 1)
            multiple = self.statistics if loop == "tile" else 1
            step = round_up(ceil_div(self.loops[loop].size, allowed), multiple)
            steps[loop] = where((used > budget) & (pieces > 1), step, steps[loop])
            used = used // pieces * smaller(pieces, self.pieces(loop))
