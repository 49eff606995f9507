"""The tiling of a row sweep."""

from ...._plan.spec import round_up
from ..jit.sizes import any_of, larger, smaller, where
from .common import TALLY_ROWS, Tiling, even_step

ROW_SEGMENT = 512  # Values: 16 for each of 32 float32 accumulators.
ROW_CHUNK = 16384  # Values; a redo finds them in L2.
ROW_TILE_BYTES = 32 << 10, 128 << 10  # From a common L1 up: larger ones are 10% faster.
ROW_TILES = 64  # They grow only while there are this many.
STRIDED_TILE_BYTES = 256 << 10  # Half a common L2.


class RowTiling(Tiling):
    def _cut_tiles(self) -> tuple[int, int]:
        plan, steps = self.plan, self.steps
        steps["inner"] = even_step(plan.lane.size, ROW_CHUNK, 2 * self.width)
        steps["run"] = even_step(plan.run.size, ROW_CHUNK // steps["inner"])
        group = larger(1, ROW_SEGMENT // steps["inner"])
        if plan.key.formula.step == "backward" and not plan.key.crosswise:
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
        if self.gradients and plan.key.crosswise:
            own, chunked = self.varies("tile"), self.pieces("run") * self.pieces("inner") > 1
            statistics = where(own, 1, where(chunked, TALLY_ROWS // 4, statistics))
            flush = where(own | chunked, 1, flush)
        self.tables["wide"] = 4 * round_up(statistics, 8)
        self.tables["tally"] = tally = steps["run"] * steps["inner"]
        self.words |= {"group": group, "flush": flush, "tally": tally, "tally.run": steps["inner"]}
        return statistics, round_up(statistics, 8)
