"""The tiling of a row sweep."""

from ...._plan.spec import round_up
from ..jit.sizes import any_of, larger, smaller, where
from .common import TALLY_ROWS, Tiling, even_step

ROW_SEGMENT = 512  # Values summed before float64 takes over: 16 for each of 32 accumulators.
ROW_CHUNK = 16384  # Values. If they must be summed again, they are still in the L2 cache.
# A tile starts at the size of a common L1 cache. Larger ones are up to 10% faster, so it grows as
# long as the call still has ROW_TILES of them to share among threads.
ROW_TILE_BYTES = 32 << 10, 128 << 10
ROW_TILES = 64
STRIDED_TILE_BYTES = 256 << 10  # For a tile whose lines lie far apart: half a common L2 cache.
STASH_VALUES = 65536  # As float32, they fill half a common L2 cache.


class RowTiling(Tiling):
    def _cut_tiles(self) -> tuple[int, int]:
        plan, steps = self.plan, self.steps
        steps["inner"] = even_step(plan.lane.size, ROW_CHUNK, 2 * self.width)
        steps["run"] = even_step(plan.run.size, ROW_CHUNK // steps["inner"])
        group = larger(1, ROW_SEGMENT // steps["inner"])
        # Short lines are summed in groups, but backward needs one weight for a whole group.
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
        # Tallies are flushed after this many rows, or as soon as other parameters may follow.
        flush = TALLY_ROWS
        if self.gradients and plan.key.crosswise:
            own = self.varies("tile")  # Each row has parameters of its own.
            chunked = self.pieces("run") * self.pieces("inner") > 1
            statistics = where(own, 1, where(chunked, TALLY_ROWS // 4, statistics))
            flush = where(own | chunked, 1, flush)
        self._size_stash(statistics)
        self.tables["wide"] = 4 * round_up(statistics, 8)
        self.tables["tally"] = tally = steps["run"] * steps["inner"]
        self.words |= {"group": group, "flush": flush, "tally": tally, "tally.run": steps["inner"]}
        return statistics, round_up(statistics, 8)

    def _size_stash(self, statistics: int) -> None:
        """The stash has a place for each value of a tile, unless the tile is too large."""
        widest_span = 2 * self.width
        line = round_up(self.plan.lane.size, widest_span)
        statistic = self.plan.run.size * line
        size = where(statistics * statistic <= STASH_VALUES, statistics * statistic, 0)
        self.words |= {"stash": size, "stash.run": line, "stash.tile": statistic}
        self.tables["stash"] = size + widest_span
