"""The tiling of a row sweep."""

from ...._plan.dtypes import HALVES
from ...._plan.plan import KernelKey, Plan
from ...._plan.spec import round_up
from ..jit.conditionals import any_of, larger, smaller, where
from ..jit.instruction_sets import InstructionSet
from .common import TALLY_ROWS, Tiling, even_step
from .loops import widened_parameters

ROW_SEGMENT = 512  # Values summed before float64 takes over: 16 for each of 32 accumulators.
ROW_CHUNK = 16384  # Values. If they must be summed again, they are still in the L2 cache.
# A tile starts at the size of a common L1 cache, and grows as long as the call has so many tiles.
# A kernel that is bound by arithmetic, as those of half types are, gains up to 10% from larger
# tiles. One that is bound by the caches loses as much, until its data comes from main memory.
ROW_TILE_BYTES = 32 << 10, 128 << 10
ROW_TILES = 64
CACHE_BOUND_ROW_TILES = 1024
# Its number of statistics grows too, since finishing a tile costs as much as several short rows.
TILE_STATISTICS = 32, 128
STRIDED_TILE_BYTES = 256 << 10  # For a tile whose lines lie far apart: half a common L2 cache.
SLOTS_BY_LINE = 32  # Short lines with weights of their own are summed this many at a time.
FEWEST_BY_LINE = 4  # Fewer lines for each statistic are weighed faster one by one than as a vector.
WIDENED_VALUES = 4096  # Of all parameters. As float32, they fill half a common L1 cache.
WIDENED_ROWS = 8
STASH_VALUES = 65536  # As float32, they fill half a common L2 cache.


def sums_an_activation(key: KernelKey) -> bool:
    """Whether the terms of the sums take an activation, or its derivative, to compute."""
    formula, is_backward = key.formula, key.formula.step == "backward"
    has_gate = "pre_gate" in key.names or (is_backward and "gate" in key.names)
    return bool((is_backward and formula.activation) or (has_gate and formula.gate_activation))


class RowTiling(Tiling):
    def __init__(self, plan: Plan, instruction_set: InstructionSet) -> None:
        self._is_half = any(o.name == "x" and o.dtype in HALVES for o in plan.key.operands)
        super().__init__(plan, instruction_set)

    def _cut_tiles(self) -> tuple[int, int]:
        plan, steps = self.plan, self.steps
        steps["inner"] = even_step(plan.lane.size, ROW_CHUNK, 2 * self.width)
        steps["run"] = even_step(plan.run.size, ROW_CHUNK // steps["inner"])
        group = larger(1, smaller(ROW_SEGMENT, self._longest_segment()) // steps["inner"])
        by_line: int = False
        # Short lines are summed in groups, but backward needs one weight for a whole group.
        if plan.key.formula.step == "backward" and not plan.key.crosswise:
            parameters = [name for name in ("weight", *self.gradients) if name in plan.run.strides]
            varies = any_of(plan.run.strides[name] != 0 for name in parameters)
            has_gaps = any_of(plan.run.strides[name] != 1 for name in parameters)
            is_short = (plan.lane.size <= ROW_SEGMENT) & (plan.run.size >= FEWEST_BY_LINE)
            group = where(varies, 1, group)
            self.geometry.by_line = by_line = where(has_gaps, False, varies & is_short)
        between = abs(plan.outer[-1].strides["x"])
        run_is_outside = (abs(plan.run.strides["x"]) > between) & (between > 0)
        self.geometry.runs_outside = run_is_outside | (plan.run.size == 1)
        self.geometry.scattered = run_is_outside & (plan.run.size > 1)
        if self.gradients and plan.key.crosswise:
            statistics = self._fit_tallies(self._statistics(run_is_outside, TALLY_ROWS))
        else:
            many = smaller(plan.size // (plan.count * ROW_TILES) & -8, TILE_STATISTICS[1])
            statistics = self._statistics(run_is_outside, larger(TILE_STATISTICS[0], many))
        self._cut_segments(statistics)
        self._size_stash(statistics)
        self._size_widened()
        self.geometry.wide_slots = slots = where(by_line, SLOTS_BY_LINE, round_up(statistics, 8))
        self.lengths["wide"] = 4 * slots
        self.geometry.group_lines = group
        return statistics, round_up(statistics, 8)

    def _statistics(self, run_is_outside: bool, most: int) -> int:
        """Several short rows make a tile, so that their square roots do not wait for each other.

        With the run outside, they also join their short lines into long stretches of memory.
        """
        plan, (smallest, largest) = self.plan, ROW_TILE_BYTES
        tiles = CACHE_BOUND_ROW_TILES if self._is_bound_by_cache() else ROW_TILES
        tile_bytes = smaller(larger(smallest, plan.size * self.value_bytes // tiles), largest)
        tile_bytes = where(run_is_outside, STRIDED_TILE_BYTES, tile_bytes)
        return smaller(larger(1, tile_bytes // (plan.count * self.value_bytes)), most)

    def _is_bound_by_cache(self) -> bool:
        """Whether the L2 cache would limit the speed, rather than arithmetic."""
        formula = self.plan.key.formula
        if self._is_half:
            return False
        # A centred norm of one input has the most arithmetic for each byte. Backward must not
        # depend on the processor, because its tiles order the sums of gradients.
        if formula.step == "forward" and formula.center and len(self.streams) == 2:
            return self.instruction_set.outruns_cache
        return True

    def _longest_segment(self) -> int:
        """Gradients have a looser bound than outputs, so an accumulator may take twice as many
        values. With an activation there are half as many accumulators."""
        key = self.plan.key
        most = 2 * ROW_SEGMENT if key.formula.step == "backward" else ROW_SEGMENT
        return most // 2 if sums_an_activation(key) else most

    def _cut_segments(self, statistics: int) -> None:
        """Segments are as equal as can be, since those of one length share a loop."""
        plan, most = self.plan, self._longest_segment()
        self.geometry.segment_values = even_step(self.steps["inner"], most, 2 * self.width)
        # Long lines are summed one statistic at a time, which keeps to the order of memory.
        # For half types, fewer loops to set up matter more, up to the same length in bytes.
        longest = 2 * ROW_SEGMENT if most > ROW_SEGMENT or self._is_half else ROW_SEGMENT
        self.geometry.batch_statistics = where(plan.lane.size <= longest, statistics, 1)

    def _fit_tallies(self, statistics: int) -> int:
        """Size the tallies, and return how many statistics a tile may have with them."""
        has_own_parameters = self.varies("tile")
        is_chunked = self.pieces("run") * self.pieces("inner") > 1
        # Tallies are flushed after so many rows, or as soon as other parameters may follow.
        self.geometry.tally_rows = where(has_own_parameters | is_chunked, 1, TALLY_ROWS)
        self.geometry.tally_values = tally = self.steps["run"] * self.steps["inner"]
        self.lengths["tally"] = tally + 2 * self.width  # The last span may start near the end.
        self.geometry.tally_stride = self.steps["inner"]
        return where(has_own_parameters, 1, where(is_chunked, TALLY_ROWS // 4, statistics))

    def _size_widened(self) -> None:
        """Parameters are widened if a few rows share them, and the tables fit the L1 cache."""
        plan, names = self.plan, widened_parameters(self.plan.key)
        rows = plan.outer[-1]
        pays = (plan.run.size == 1) & (rows.size >= WIDENED_ROWS)
        pays &= len(names) * plan.lane.size <= WIDENED_VALUES
        for name in names:
            pays &= rows.strides[name] == 0
        self.geometry.widened_values = self.lengths["widened"] = where(pays, plan.lane.size, 0)

    def _size_stash(self, statistics: int) -> None:
        """The stash has a place for each value of a tile, unless the tile is too large."""
        widest_span = 2 * self.width
        line = round_up(self.plan.lane.size, widest_span)
        statistic = self.plan.run.size * line
        size = where(statistics * statistic <= STASH_VALUES, statistics * statistic, 0)
        self.geometry.stash_values = size
        for loop, stride in ("inner", 1), ("run", line), ("tile", statistic):
            self.geometry.loop(loop).strides["stash"] = stride
        self.lengths["stash"] = size + widest_span
