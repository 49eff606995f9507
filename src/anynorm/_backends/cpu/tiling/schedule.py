"""How a tiling runs on this machine: threads, scratch memory, prefetching and non-temporal stores.

None of it changes a result. The sizes and thread count may be traced: see `jit/conditionals.py`.
"""

from collections.abc import Callable, Mapping
from math import prod

from ...._plan.dtypes import ITEMSIZE
from ...._plan.spec import ceil_div, round_up
from ...._system import cache_bytes
from ..jit.access import CACHE_LINE
from ..jit.conditionals import larger, smaller, where
from ..jit.vector import VECTOR_BYTES
from .columns import GROUP_LINES
from .common import Tiling
from .costs import dx_can_keep_dz, exponentials_in_dz
from .geometry import Geometry, Step, Table
from .loops import KEPT

SHARE_VALUES = 16384  # Fewer do not repay waking a thread.
# Clearing or collecting this many bytes of partial sums takes about as long as such a share does.
SHARE_PARTIAL_SUM_BYTES = 256 << 10
# A split schedule costs a barrier, so it must shorten the busiest thread's work by this factor.
SPLIT_GAIN = 1.1

# What a call does once its operands fill more than these fractions of the caches. Prefetching costs
# 5 to 20% while they are in the cache, and saves up to half beyond it.
PREFETCH_FROM = {"rows": 1 / 3, "columns": 1 / 2}  # Columns are kinder to hardware prefetchers.
PREFETCH_ONE_PASS_FROM = 2 / 3  # So is a call that has no reduction.
# In a model, other operators have pushed backward's input out of the caches, however small it is.
# The second pass of a forward in columns gains there too, and a forward in rows does not.
PREFETCH_IN_MODEL_VALUES = 65536
# A segment goes by the size of its whole batch, unless it is too short for that to pay.
STREAMED_SEGMENT_VALUES = 512
# A non-temporal store saves reading the line that it replaces, but sends the next operator to main
# memory. With that operator's read counted, this is where the two break even.
NON_TEMPORAL_FROM = 0.8
NON_TEMPORAL_BACKWARD_FROM = 1 / 2  # The forward's output takes room in the cache as well.
# Rows that reduce gain a tenth or more from here on, though a reader that follows at once can lose.
NON_TEMPORAL_ROWS_FROM = 1 / 3
TRANSPOSED_FROM = 1 / 8  # No hardware prefetcher follows the short lines of a transposed tile.

PREFETCH_BYTES = 4096  # The distance, which covers main memory's latency at one core's bandwidth.
# Hardware prefetchers read on to the end of a page, and would take another share's tables from it.
SHARE_GAP_BYTES = 4096

# The ends of a row that is not made of whole vectors are stored in the ordinary way. So it has
# non-temporal stores only from this many values on, by itemsize. A vector of a half type can be
# half a cache line, and a line that gets both kinds of store is very slow.
NON_TEMPORAL_RAGGED = {2: 4096, 4: 128, 8: 64}


class Schedule:
    """A *share* is one thread's part of a step. In a *whole* schedule it has all the chunks of its
    tiles. A *split* one deals the chunks out, and merges them after a barrier."""

    def __init__(
        self, tiling: Tiling, threads: int, cache: Callable[[int], int] = cache_bytes
    ) -> None:
        plan = tiling.plan
        shares = larger(1, smaller(threads, plan.size // SHARE_VALUES))
        self.tiling = tiling = tiling.for_shares(shares)
        self.cache = cache

        def busiest(units: int) -> float:
            """The largest share's fraction of the work."""
            return ceil_div(units, shares) / units

        self.split = busiest(tiling.tasks) > SPLIT_GAIN * busiest(tiling.tasks * tiling.chunks)
        if "row_scale" in plan.key.names:  # One thread must see all the outputs of a row.
            self.split = False
        shares = smaller(shares, tiling.tasks * where(self.split, tiling.chunks, 1))
        is_backward = plan.key.formula.step == "backward"
        reduces = is_backward or not plan.key.formula.constant
        partial_sum_bytes = tiling.gradient_bytes() + tiling.summed_bytes()
        summing = smaller(threads, ceil_div(partial_sum_bytes, SHARE_PARTIAL_SUM_BYTES))
        self.shares = {
            Step.CLEAR: summing,
            Step.REDUCE: where(self.split & reduces, shares, 0),
            Step.MAIN: shares,
            Step.COLLECT: summing,
        }

        # On servers the last level holds only what the second has evicted, so the two add up.
        size = plan.size
        if plan.packed_size is not None:
            size = where(size >= STREAMED_SEGMENT_VALUES, plan.packed_size, size)
        filled = size * tiling.value_bytes / (cache(3) + shares * cache(2))
        self._transposes = any(stream.access == "transposed" for stream in tiling.streams)
        if self._transposes:
            prefetch_from = non_temporal_from = TRANSPOSED_FROM
        elif tiling.rows and reduces:
            prefetch_from, non_temporal_from = PREFETCH_FROM["rows"], NON_TEMPORAL_ROWS_FROM
        else:
            non_temporal_from = NON_TEMPORAL_BACKWARD_FROM if is_backward else NON_TEMPORAL_FROM
            prefetch_from = PREFETCH_FROM["columns"] if reduces else PREFETCH_ONE_PASS_FROM
        self.dz_in_dx = self._keeps_dz_in_dx()
        self.streaming = filled > prefetch_from
        if is_backward or (reduces and not tiling.rows):
            self.streaming |= plan.in_model & (size >= PREFETCH_IN_MODEL_VALUES)
        # Lines of dx that have held dz are in the cache already.
        suits = where(self.dz_in_dx, False, self._suits_non_temporal())
        self.non_temporal = (filled > non_temporal_from) & suits

    def _keeps_dz_in_dx(self) -> int:
        """Beyond the cache, that moves seven arrays in place of five. It pays there only if
        computing dz again takes longer than the two."""
        tiling, plan = self.tiling, self.tiling.plan
        if not dx_can_keep_dz(plan.key):
            return False
        pays = True
        if exponentials_in_dz(plan.key) <= tiling.instruction_set.free_exponentials:
            in_tiles = plan.count * tiling.statistics * self.shares[Step.MAIN]
            values = where(self.split, plan.size, smaller(in_tiles, plan.size))
            pays = values * tiling.value_bytes <= self.cache(3)
        has_stash = tiling.rows and where(self.split, False, tiling.geometry.stash_values > 0)
        return where(has_stash, False, pays)

    def _suits_non_temporal(self) -> bool:
        """Whether nearly all stores are of whole vectors, since only those can be non-temporal."""
        tiling, plan = self.tiling, self.tiling.plan
        line = plan.lane.size * plan.fold.size * tiling.geometry.repeat
        itemsize = min(ITEMSIZE[s.dtype] for s in tiling.streams if s.dtype != "bool")
        if itemsize == 1:  # A span of an 8-bit output is half a cache line at most.
            return False
        if self._transposes:  # The kernel tests the alignment of each output by itself.
            return True
        if not tiling.rows:
            return line * itemsize % CACHE_LINE == 0
        shortest = NON_TEMPORAL_RAGGED[itemsize]
        # Rows of a single vector are a tenth faster with ordinary stores.
        return line >= where(line % tiling.width == 0, 2 * tiling.width, shortest)

    def __str__(self) -> str:
        tiling, threads = self.tiling, self.shares[Step.MAIN]
        text = f"{tiling.tasks} task(s) of {tiling.chunks} chunk(s) on {threads} thread(s)"
        if self.non_temporal:
            text += ", stores past the cache"
        return f"split: {text}" if self.split else f"whole: {text}"

    def words(self, tables: Mapping[str, Table]) -> dict[str, float]:
        """The geometry of a kernel that has `tables`, by name, without what the launcher adds."""
        tiling, plan = self.tiling, self.tiling.plan
        geometry = Geometry[float](dict(tiling.geometry.by_name))
        geometry.eps, geometry.slope, geometry.offset, geometry.out_scale = plan.scalars
        self._lay_out_scratch(geometry, tables)
        self._choose_prefetches(geometry)
        for step, count in self.shares.items():
            geometry.shares[step.name] = count
        geometry.tasks, geometry.tiles, geometry.chunks = tiling.tasks, tiling.tiles, tiling.chunks
        geometry.statistics, geometry.entries = tiling.statistics, tiling.entries
        geometry.sums_per_partial, geometry.split = tiling.sums_per_partial, self.split
        geometry.streaming, geometry.non_temporal = self.streaming, self.non_temporal
        geometry.dz_in_dx = self.dz_in_dx
        # A thread that runs segments by itself has one fence after them all.
        is_short_segment = (plan.packed_size is not None) & (self.shares[Step.MAIN] == 1)
        geometry.fences = where(is_short_segment, False, self.non_temporal)
        copies = 1
        for name, count in tiling.copies().items():
            loop = geometry.loop(name)
            for operand, stride in tiling.loops[name].strides.items():
                loop.strides[operand] = stride
            loop.size, loop.step = tiling.loops[name].size, tiling.steps[name]
            loop.pieces, loop.copies = tiling.pieces(name), where(count > 1, copies, 0)
            copies *= count
        geometry.gradients.size, geometry.gradients.copies = plan.parameters, copies
        geometry.count, geometry.per_count = plan.count, 1 / plan.count
        if plan.key.summed:
            geometry.summed.size, geometry.summed.copies = tiling.summed()
        return geometry.by_name

    def _lay_out_scratch(self, geometry: Geometry[float], tables: Mapping[str, Table]) -> None:
        tiling = self.tiling
        private = 0  # The bytes of one share's tables.
        for name, (kind, itemsize) in tables.items():
            geometry.table_offsets[name] = private
            size = round_up(tiling.lengths[kind] * itemsize, VECTOR_BYTES)
            # The spare line keeps tables of a power of two bytes out of one cache set. Folding also
            # relies on it, for vectors that start at a table's last entries.
            private += where(kind == "partial" and self.split, 0, size + VECTOR_BYTES)
        private += where(self.shares[Step.MAIN] > 1, SHARE_GAP_BYTES, 0)
        end = private * self.shares[Step.MAIN]
        geometry.private_bytes, geometry.partials_offset = private, end
        geometry.partials_per_tile = tiling.lengths["partial"]
        partial_bytes = self._tiles() * tiling.lengths["partial"] * ITEMSIZE["float64"]
        end += where(self.shares[Step.REDUCE] > 0, partial_bytes, 0)
        # Partial sums are cleared in whole vectors of float64.
        for sums, size in (
            (geometry.gradients, tiling.gradient_bytes()),
            (geometry.summed, tiling.summed_bytes()),
        ):
            sums.offset = end
            end += round_up(size, 2 * VECTOR_BYTES)
        geometry.scratch = end

    def _tiles(self) -> int:
        """The number of tiles in the whole call."""
        return self.tiling.tiles * prod(self.tiling.loops[loop].size for loop in KEPT[:-1])

    def _choose_prefetches(self, geometry: Geometry[float]) -> None:
        """How many elements ahead of each pass to prefetch."""
        tiling = self.tiling
        # While a tile that stays in the cache is applied, the memory system can fetch the next.
        tile_bytes = tiling.plan.count * tiling.statistics * tiling.value_bytes
        stays = tile_bytes * self.shares[Step.MAIN] <= self.cache(3) // 2
        # A segment with a single tile is followed by the next segment's.
        is_segment = tiling.plan.packed_size is not None
        has_next = is_segment | (self._tiles() > self.shares[Step.MAIN])
        # Columns that have no reduction to spend that time on lose a quarter by fetching so far.
        key = tiling.plan.key
        is_one_pass = key.formula.constant and not (
            key.parameter_gradients or key.written_statistics
        )
        fetches_next = where(self.split, False, stays & has_next & (tiling.rows or not is_one_pass))
        fetches_next = where(self.dz_in_dx, False, fetches_next)  # Its reduction has more time.
        for name, dtype, _ in tiling.streams:
            line, tile, outer = (
                tiling.loops[loop].strides[name] for loop in ("run", "tile", KEPT[-2])
            )
            reduce = apply = PREFETCH_BYTES // ITEMSIZE[dtype]
            if not tiling.rows:
                lines = ceil_div(apply, tiling.entries)
                # A pass that goes by groups needs the last line of one as early as the first.
                reduce = (lines + GROUP_LINES) * line
                apply = reduce if tiling.plan.key.crosswise else lines * line
            if is_segment:
                outer = where(self._tiles() > tiling.tiles, outer, tiling.loops["run"].size * line)
            next_tile = where(tiling.tiles > 1, tiling.statistics * tile, outer)
            geometry.reduce_ahead[name] = reduce
            geometry.apply_ahead[name] = where(fetches_next, next_tile, apply)
            # Outputs are a tile ahead only if a tile's lines lie far apart.
            is_scattered = tiling.rows and tiling.geometry.scattered > 0
            geometry.store_ahead[name] = where(is_scattered, geometry.apply_ahead[name], apply)
