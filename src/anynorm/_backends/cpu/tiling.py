"""How a plan is cut into tasks, tiles and chunks, which decides the order of all additions.

Nothing here sees the thread count or this machine's caches, and the cuts of the reduced loops
depend on their extent alone. The sizes and strides may be traced: see `sizes.py`.
"""

from math import prod

from ..._plan.job import STREAMS
from ..._plan.plan import Loop, Plan
from ..._plan.spec import ITEMSIZE, ceil_div, round_up
from .jit.sizes import any_of, larger, smaller, where
from .kernels.frame import KEPT, REDUCED, counts, slot_dtype, width

# Repeated values all round one way, so a float32 accumulator takes about 16 of them and is then
# passed up a level: rows have 32 accumulators, and columns two levels before float64.
ROW_SEGMENT = 512
COLUMN_GROUP = 8  # Lines in flight. Beyond about this many streams, the prefetcher loses track.
COLUMN_SEGMENT = 17  # Groups.
TALLY_ROWS = 32  # Gradients are promised less, and may take twice this.

ROW_CHUNK = 16384  # Values; a redo finds them in L2.
ROW_TILE_BYTES = 32 << 10, 128 << 10  # From a common L1 up: larger ones are 10% faster.
ROW_TILES = 64  # They grow only while there are this many.
STRIDED_TILE_BYTES = 256 << 10  # Half a common L2.
COLUMN_BLOCK = 1024  # Lines about one pivot; a redo finds them in the last-level cache.
COLUMN_CHUNK = 256  # Lines at least. Sampling and merging then cost an eighth of a forward.
COLUMN_CHUNKS = 128  # Enough for many cores, and few enough for each of them to merge.
# Their tables still fit L1. Narrower tiles put two threads on one line, which measured far slower.
COLUMN_LANES = 1024
STAGED_LANES = 64
WIDENED_LANES = 256

TASK_VALUES = 8192
SLOT_RATIO = 40  # The input's bytes to those for partial sums of the parameter gradients.
SLOT_ADDS = 128  # To one float32 slot, which then loses 8e-6 at the very worst.
SLOT_BYTES = 256 << 10  # But a small input may use this much, or it would make too few tasks.


def _even_step(size: int, most: int, multiple: int = 1) -> int:
    """The step that cuts `size` into equal pieces of about `most`."""
    return round_up(ceil_div(size, ceil_div(size, larger(most, 1))), multiple)


class Cuts:
    def __init__(self, plan: Plan) -> None:
        self.plan, variant = plan, plan.variant
        self.width, self.gradients = width(variant), variant.parameter_gradients
        self.streams = [o for o in variant.operands if o.name in STREAMS and o.access != "summed"]
        self.value_bytes = sum(ITEMSIZE[s.dtype] for s in self.streams if s.access != "uniform")
        self.rows = variant.sweep == "rows"
        self.narrow = bool(self.gradients) and slot_dtype(variant) == "float32"
        single = Loop(1, dict.fromkeys(variant.names, 0))
        loops = (single, *plan.outer, plan.run, plan.lane) if self.rows else (
            *plan.outer, plan.lane, plan.run, plan.fold)  # fmt: skip
        self.loops = dict(zip((*KEPT, *REDUCED), loops, strict=True))
        self.steps = dict.fromkeys(self.loops, 1)
        self.words: dict[str, float] = {}
        self.tables: dict[str, int] = {}  # The number of elements in each sort of table.
        self.statistics, self.entries = self._cut_rows() if self.rows else self._cut_columns()
        self._cut_tasks()
        self.tasks = prod(self.pieces(loop) for loop in KEPT)
        self.chunks = prod(self.pieces(loop) for loop in REDUCED) + (self.words.get("rest", 0) > 0)
        self.tiles = ceil_div(self.loops["tile"].size, self.statistics)
        self.terms = 2 + (counts(variant) or "dslope" in self.gradients)
        self.tables |= {"entry": self.entries, "partial": self.chunks * self.terms * self.entries}

    def pieces(self, loop: str) -> int:
        return ceil_div(self.loops[loop].size, self.steps[loop])

    def varies(self, loop: str) -> bool:
        return bool(self.gradients) and self.loops[loop].strides[self.gradients[0]] != 0

    def slots(self) -> dict[str, int]:
        """Pieces that add to the same parameters need a copy each: the count along every loop."""
        # Columns add their ordinary gradients once, after the chunks have merged.
        by_chunk = self.rows or self.plan.variant.crosswise
        return {
            loop: where(self.varies(loop), 1, self.pieces(loop)) if by_chunk or loop in KEPT else 1
            for loop in self.loops
        }

    def gradient_bytes(self) -> int:
        slot = len(self.gradients) * self.plan.parameters * ITEMSIZE[slot_dtype(self.plan.variant)]
        return prod(self.slots().values()) * slot

    def summed(self) -> tuple[int, int]:
        """The size of a "summed" operand, and its slots: one for each piece of what it sums."""
        loop = "inner" if self.rows else "run"
        return self.plan.size // self.loops[loop].size, self.pieces(loop)

    def summed_bytes(self) -> int:
        return len(self.plan.variant.summed) * prod(self.summed()) * 8

    def _cut_rows(self) -> tuple[int, int]:
        plan, steps = self.plan, self.steps
        steps["inner"] = _even_step(plan.lane.size, ROW_CHUNK, 2 * self.width)
        steps["run"] = _even_step(plan.run.size, ROW_CHUNK // steps["inner"])
        group = larger(1, ROW_SEGMENT // steps["inner"])
        if plan.variant.formula.step == "backward" and not plan.variant.crosswise:
            parameters = [name for name in ("weight", *self.gradients) if name in plan.run.strides]
            group = where(any_of(plan.run.strides[name] != 0 for name in parameters), 1, group)
        # Several short rows make a tile, so that their square roots do not wait for each other.
        # With the run outside, they also join their short lines into long stretches of memory.
        between = abs(plan.outer[-1].strides["x"])
        outside = (abs(plan.run.strides["x"]) > between) & (between > 0)
        least, most = ROW_TILE_BYTES
        tile_bytes = smaller(larger(least, plan.size * self.value_bytes // ROW_TILES), most)
        tile_bytes = where(outside, STRIDED_TILE_BYTES, tile_bytes)
        statistics = smaller(larger(1, tile_bytes // (plan.count * self.value_bytes)), TALLY_ROWS)
        self.words["runs.outside"] = outside | (plan.run.size == 1)
        flush = TALLY_ROWS
        if self.gradients and plan.variant.crosswise:
            own, chunked = self.varies("tile"), self.pieces("run") * self.pieces("inner") > 1
            statistics = where(own, 1, where(chunked, TALLY_ROWS // 4, statistics))
            flush = where(own | chunked, 1, flush)
        self.tables["wide"] = 4 * round_up(statistics, 8)
        self.tables["tally"] = tally = steps["run"] * steps["inner"]
        self.words |= {"group": group, "flush": flush, "tally": tally, "tally.run": steps["inner"]}
        return statistics, round_up(statistics, 8)

    def _cut_columns(self) -> tuple[int, int]:
        plan, fold = self.plan, self.plan.fold.size
        repeat = self._repeat()
        run = plan.run.size // repeat
        self.loops["run"] = Loop(run, {n: s * repeat for n, s in plan.run.strides.items()})
        chunks = smaller(ceil_div(run, COLUMN_CHUNK), COLUMN_CHUNKS)
        # An even number of chunks, once there is enough to share, keeps a pair of threads level.
        chunks += chunks % 2 * (run > COLUMN_CHUNK // 2)
        self.steps["run"] = ceil_div(run, chunks)
        self.steps["inner"] = fold
        staged = [s.name for s in self.streams if s.access == "transposed"]
        most = STAGED_LANES if staged else COLUMN_LANES
        # Tiles of whole vectors, where the fold allows it.
        multiple = self._filling(fold)
        multiple = where(multiple * fold <= most, multiple, 1)
        statistics = smaller(_even_step(plan.lane.size, most // fold, multiple), plan.lane.size)
        entries = round_up(repeat * statistics * fold, self.width)
        block = _even_step(self.steps["run"], COLUMN_BLOCK)
        group = COLUMN_GROUP // (2 if plan.variant.formula.step == "backward" else 1)
        self.words |= {"repeat": repeat, "fold": fold, "block": block, "group": group}
        self.words["rest"] = plan.run.size % repeat
        for name in staged:
            across = where(fold > 1, plan.fold.strides[name], plan.lane.strides[name])
            self.words[f"{name}.across"] = across
        self.tables["stage"] = block * entries
        return statistics, entries

    def _repeat(self) -> int:
        """How many short lines to take as one, so that they fill whole vectors."""
        plan, lanes = self.plan, self.plan.lane.size * self.plan.fold.size
        # A summed gradient may come without its operand, whose gaps would rule this out.
        apart = plan.variant.crosswise or plan.variant.summed
        if apart or any(s.access != "vector" for s in self.streams):
            return 1
        gaps = any_of(plan.run.strides[s.name] != lanes for s in self.streams)
        # Each lane costs scalar work at the finish, which only a long column pays back.
        most = smaller(WIDENED_LANES // lanes, plan.run.size // (COLUMN_CHUNK // 4))
        most = where(gaps, 1, larger(most, 1))
        unit = self._filling(lanes)
        return where(most < unit, most, most // unit * unit)

    def _filling(self, size: int) -> int:
        """The fewest pieces of `size` that make whole vectors."""
        return self.width // smaller(size & -size, self.width)

    def _cut_tasks(self) -> None:
        """Grow the pieces until a task is worth starting, and the gradients' copies are few."""
        plan, steps = self.plan, self.steps
        steps["tile"] = self.statistics
        values = larger(plan.count, TASK_VALUES // SLOT_ADDS) if self.narrow else plan.count
        for loop in reversed(KEPT):
            size = self.loops[loop].size
            steps[loop] *= larger(1, TASK_VALUES // (values * smaller(steps[loop], size)))
            values *= smaller(steps[loop], size)
        if self.gradients:
            self._limit_slots()

    def _limit_slots(self) -> None:
        plan, steps, slots = self.plan, self.steps, self.slots()
        x = next(s for s in self.streams if s.name == "x")
        used = self.gradient_bytes()
        # Clearing, filling and collecting a slot take as long as a few rows do. So a small input
        # gets one for 32 rows or so, and at least four.
        small = smaller(larger(plan.size // 4, 4 * used // prod(slots.values())), SLOT_BYTES)
        budget = larger(small, plan.size * ITEMSIZE[x.dtype] // SLOT_RATIO)
        if self.narrow:
            # Rows with weights of their own are an addition each, and others at most one for two.
            # The factor 2 is for the rounding down below.
            rows = where(self.varies("tile"), SLOT_ADDS, 2 * SLOT_ADDS)
            budget = larger(budget, 2 * plan.size * len(self.gradients) * 4 // rows)
        for loop in reversed(KEPT):
            pieces = slots[loop]
            # A power of two of tasks divides evenly among most thread counts.
            allowed = 1 << (larger(1, pieces * budget // used).bit_length() - 1)
            multiple = self.statistics if loop == "tile" else 1
            step = round_up(ceil_div(self.loops[loop].size, allowed), multiple)
            steps[loop] = where((used > budget) & (pieces > 1), step, steps[loop])
            used = used // pieces * smaller(pieces, self.pieces(loop))
