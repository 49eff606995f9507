"""The tiling of a column sweep. `kernels/columns` defines its lines, groups and blocks."""

import copy

from ...._plan.plan import Loop
from ...._plan.spec import ceil_div, round_up
from ..jit.conditionals import larger, smaller, where
from .common import Tiling, even_step
from .costs import stashes_columns
from .geometry import Geometry

# A group is summed in the compute dtype, and then added in float64. Repeated values all round one
# way, so a float32 sum of many more would miss the promised accuracy.
GROUP_LINES = 16
# A block shares one pivot. If that proves bad, the second try finds the block in the cache.
BLOCK_LINES = 1024
# A chunk has about this many lines, or more. Sampling and merging then cost a tenth of a forward.
CHUNK_LINES = 256
MOST_CHUNKS = 128  # Enough for many cores, and few enough that each of them can merge them all.

TILE_LANES = 1024  # The tables that a pass reads then still fit the first-level cache.
# A run of at most this many lines spends much of its time on the float64 tables. In a narrower
# tile, those fit that cache as well.
SHORT_RUN, SHORT_TILE_LANES = 64, 512
STAGED_TILE_LANES = 64  # A transposed block of this width fits the second-level cache.
NARROWEST_TILE_LANES = 64  # In half types, two cache lines: processors fetch them in pairs.
STASH_VALUES = 1 << 17  # As float32, they fill a common second-level cache at most.

JOINED_LANES = 64  # On shorter lines, starting the loop over a line takes longer than running it.
MOST_JOINED_LANES = 512  # On longer lines, a partial span at the end hardly matters.
FEWEST_JOINED_LINES = 32  # Joining adds lanes to finish, which only a long run repays.


class ColumnTiling(Tiling):
    def for_shares(self, shares: int) -> Tiling:
        """The same with narrower tiles, if there would be fewer chunks than `shares`, or if only
        those fit the stash.

        Lanes are summed apart, so that changes no result. It is the last resort, because a core
        reads part of each line more slowly than whole lines.
        """
        if self.plan.key.crosswise:  # Those tiles are narrow already, and sum across their lanes.
            return self
        most = smaller(ceil_div(shares, self.tasks * self.chunks), self._narrowest_pieces())
        statistics = round_up(ceil_div(self.statistics, most), self._multiple)
        if stashes_columns(self.plan.key):
            statistics = self._fit_stash(statistics)
        narrows = (statistics < self.statistics) & (self.geometry.repeat == 1)
        if self.gradients:  # Tiles that add to one gradient would do so in another order.
            narrows &= self.varies("tile")

        tiling = copy.copy(self)
        tiling.statistics = where(narrows, statistics, self.statistics)
        tiling.steps = self.steps | {"tile": where(narrows, statistics, self.steps["tile"])}
        tiling.tasks = self.tasks // self.pieces("tile") * tiling.pieces("tile")
        tiling.tiles = ceil_div(self.plan.lane.size, tiling.statistics)
        tiling.entries = self._entries(tiling.statistics)
        partials = self.chunks * self.sums_per_partial * tiling.entries
        tiling.lengths = self.lengths | {"entry": tiling.entries, "partial": partials}
        tiling.geometry = Geometry(dict(self.geometry.by_name))
        tiling._size_stages(tiling.statistics)
        return tiling

    def _cut_tiles(self) -> tuple[int, int]:
        plan, fold = self.plan, self.plan.fold.size
        self._cut_run()
        self.steps["inner"] = self.geometry.fold = fold
        staged = [stream.name for stream in self.streams if stream.access == "transposed"]
        most = where(plan.run.size > SHORT_RUN, TILE_LANES, SHORT_TILE_LANES)
        if staged:
            most = STAGED_TILE_LANES
        # A tile has a multiple of this many statistics, so that it ends with a whole vector.
        multiple = _pieces_to_fill(self.width, fold)
        self._multiple = where(multiple * fold <= most, multiple, 1)
        statistics = even_step(plan.lane.size, most // fold, self._multiple)
        statistics = smaller(statistics, plan.lane.size)
        for name in staged:
            across = where(fold > 1, plan.fold.strides[name], plan.lane.strides[name])
            self.geometry.across[name] = across
        self._size_stages(statistics)
        self.lengths["line"] = GROUP_LINES * self.width
        return statistics, self._entries(statistics)

    def _size_stages(self, statistics: int) -> None:
        """A stage holds a block. The stash holds a whole tile, unless that is too large."""
        # Padding lines that are shorter than a vector would multiply the size of a staged block.
        lanes, entries = statistics * self.plan.fold.size, self._entries(statistics)
        self.geometry.stage_stride = stride = where(lanes < self.width, lanes, entries)
        self.lengths["stage"] = smaller(self.steps["run"], BLOCK_LINES) * stride
        size = self._stash_lines() * entries
        self.geometry.loop("run").strides["stash"] = entries
        self.geometry.stash_values = self.lengths["stash"] = where(size <= STASH_VALUES, size, 0)

    def _stash_lines(self) -> int:
        return self.loops["run"].size + (self.geometry.rest > 0)

    def _fit_stash(self, statistics: int) -> int:
        """The most statistics, up to these, with which a tile fits the stash and is not too narrow.
        If there is no such number, these."""
        fold, lanes = self.plan.fold.size, STASH_VALUES // self._stash_lines() & -self._widest_span
        most = lanes // fold // self._multiple * self._multiple
        narrows = (most < statistics) & (most * fold >= NARROWEST_TILE_LANES)
        return where(narrows, even_step(self.plan.lane.size, most, self._multiple), statistics)

    def _cut_run(self) -> None:
        """Join short lines, and cut the run of joined lines into chunks and blocks."""
        plan = self.plan
        self.geometry.repeat = repeat = self._choose_repeat()
        run = plan.run.size // repeat
        strides = {name: stride * repeat for name, stride in plan.run.strides.items()}
        self.loops["run"] = Loop(run, strides)
        chunks = smaller(ceil_div(run, CHUNK_LINES), MOST_CHUNKS)
        # An even number of chunks, once there is enough to share, keeps a pair of threads level.
        chunks += where(run > CHUNK_LINES // 2, chunks % 2, 0)
        if plan.key.crosswise:
            # This has many tiles. If each is one block, one transposition serves both passes.
            chunks = where(run <= BLOCK_LINES, 1, chunks)
        self.steps["run"] = ceil_div(run, chunks)
        self.geometry.block_lines = even_step(self.steps["run"], BLOCK_LINES)
        self.geometry.rest = plan.run.size % repeat

    def _choose_repeat(self) -> int:
        """How many short lines to join into one, so that they fill whole spans."""
        plan, lanes = self.plan, self.plan.lane.size * self.plan.fold.size
        if not plan.key.joins_lines:
            return 1
        filling = _pieces_to_fill(self._widest_span, lanes)
        wanted = filling * larger(JOINED_LANES // (filling * lanes), 1)
        most = smaller(MOST_JOINED_LANES // lanes, plan.run.size // FEWEST_JOINED_LINES)
        return larger(smaller(wanted, most), 1)

    def _narrowest_pieces(self) -> int:
        return larger(self.statistics * self.plan.fold.size // NARROWEST_TILE_LANES, 1)

    def _entries(self, statistics: int) -> int:
        lanes = self.geometry.repeat * statistics * self.plan.fold.size
        return round_up(lanes, self._widest_span)

    @property
    def _widest_span(self) -> int:
        """The most lanes that any instruction set takes at a time."""
        return 2 * self.width


def _pieces_to_fill(width: int, size: int) -> int:
    """The fewest pieces of `size` that make a multiple of `width`, which is a power of two."""
    return width // smaller(size & -size, width)
