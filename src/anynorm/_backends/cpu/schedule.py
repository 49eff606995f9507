"""How a plan's cuts run on this machine: threads, scratch memory and prefetching.

None of it changes a result. The sizes and the thread count may be traced: see `sizes.py`.
"""

from collections.abc import Callable, Mapping
from math import prod

from ..._plan.spec import ITEMSIZE, ceil_div, round_up
from ..._system import cache_bytes
from .jit.sizes import larger, smaller, where
from .jit.vector import VECTOR_BYTES
from .kernels.frame import KEPT, Step
from .tiling import Cuts

SHARE_VALUES = 16384  # Fewer do not repay waking a thread.
IMBALANCE = 1.1  # Beyond this ratio of the busiest thread's work to the mean, split.
PREFETCH_BYTES = 2048
# Rows with partial vectors bypass the caches from this many values on, by itemsize. A vector of
# halves fills half a cache line, and a line that gets both kinds of store is very slow.
BYPASS_RAGGED = {2: 4096, 4: 128, 8: 64}


class Schedule:
    def __init__(self, cuts: Cuts, threads: int, cache: Callable[[int], int] = cache_bytes) -> None:
        self.cuts, self.cache, plan = cuts, cache, cuts.plan
        shares = larger(1, smaller(threads, plan.size // SHARE_VALUES))

        def busiest(units: int) -> float:
            return ceil_div(units, shares) / units

        self.split = busiest(cuts.tasks) > IMBALANCE * busiest(cuts.tasks * cuts.chunks)
        shares = smaller(shares, cuts.tasks * where(self.split, cuts.chunks, 1))
        formula = plan.variant.formula
        reduces = formula.step == "backward" or not formula.constant
        summing = smaller(
            threads, ceil_div(cuts.gradient_bytes() + cuts.summed_bytes(), 16 * SHARE_VALUES)
        )
        self.shares = {
            Step.CLEAR: summing,
            Step.REDUCE: where(self.split & reduces, shares, 0),
            Step.MAIN: shares,
            Step.COLLECT: summing,
        }
        self.far = plan.size * cuts.value_bytes / cache(3) > self._far_from(reduces)
        self.bypass = self.far & self._suits_bypass()

    def _far_from(self, reduces: bool) -> float:
        """The share of the last-level cache beyond which a call prefetches and stores past it.

        Those gain 20 to 50% in main memory, and lose as much in the cache.
        """
        variant = self.cuts.plan.variant
        # No hardware prefetcher follows the short lines of a tile that is transposed.
        if any(stream.access == "transposed" for stream in self.cuts.streams):
            return 1 / 8
        # In training, outputs are fresh memory. Columns, but not rows, measured slower for that.
        if reduces and "mean" in variant.names and not self.cuts.rows:
            return 3 / 16 if variant.formula.step == "backward" else 1 / 8
        return 1 / 3

    def _suits_bypass(self) -> bool:
        cuts, plan = self.cuts, self.cuts.plan
        line = plan.lane.size * plan.fold.size * cuts.words.get("repeat", 1)
        itemsize = min(ITEMSIZE[s.dtype] for s in cuts.streams if s.dtype != "bool")
        return (line % cuts.width == 0) | ((line >= BYPASS_RAGGED[itemsize]) & cuts.rows)

    def __str__(self) -> str:
        cuts = self.cuts
        return (
            f"{'split' if self.split else 'whole'}: {cuts.tasks} task(s) of {cuts.chunks} chunk(s) "
            f"on {self.shares[Step.MAIN]} thread(s)" + ", stores past the cache" * self.bypass
        )

    def words(self, tables: Mapping[str, int]) -> dict[str, float]:
        """The geometry of a kernel that has `tables`, by name and itemsize."""
        cuts, plan = self.cuts, self.cuts.plan
        words = cuts.words | plan.scalars._asdict() | self._scratch(tables) | self._prefetches()
        words |= {f"shares.{step.name}": count for step, count in self.shares.items()}
        for name in ("tasks", "chunks", "tiles", "statistics", "entries", "terms"):
            words[name] = getattr(cuts, name)
        slots = 1
        for loop, count in cuts.slots().items():
            size, strides = cuts.loops[loop]
            words |= {f"{name}.{loop}": stride for name, stride in strides.items()}
            words |= {f"{loop}.size": size, f"{loop}.step": cuts.steps[loop]}
            words |= {f"{loop}.pieces": cuts.pieces(loop), f"{loop}.slots": slots * (count > 1)}
            slots *= count
        words |= {"gradients.size": plan.parameters, "gradients.slots": slots}
        words["per_count"] = 1 / plan.count
        if plan.variant.summed:
            words["summed.size"], words["summed.slots"] = cuts.summed()
        return words | {"split": self.split, "far": self.far, "bypass": self.bypass}

    def _scratch(self, tables: Mapping[str, int]) -> dict[str, float]:
        """Each share's tables, one share after another, and then what all of them see."""
        cuts, words, private = self.cuts, dict[str, float](), 0
        for name, itemsize in tables.items():
            words[f"offset.{name}"] = private
            size = round_up(cuts.tables[name.partition(".")[0]] * itemsize, VECTOR_BYTES)
            # The spare line keeps tables of a power of two bytes out of one cache set.
            private += where(name == "partial" and self.split, 0, size + VECTOR_BYTES)
        end = private * self.shares[Step.MAIN]
        words |= {"private": private, "partials": cuts.tables["partial"], "offset.partials": end}
        tiles = cuts.tiles * prod(cuts.loops[loop].size for loop in KEPT[:-1])
        end += where(self.shares[Step.REDUCE] > 0, tiles * cuts.tables["partial"] * 8, 0)
        # Slots are cleared in whole vectors of float64.
        for kind, size in (("gradients", cuts.gradient_bytes()), ("summed", cuts.summed_bytes())):
            words[f"offset.{kind}"] = end
            end += round_up(size, 2 * VECTOR_BYTES)
        return words | {"scratch": end}

    def _prefetches(self) -> dict[str, float]:
        """How many elements ahead of each pass to prefetch."""
        cuts, words = self.cuts, dict[str, float]()
        # While a tile that stays in cache is applied, the memory system can fetch the next.
        tile_bytes = cuts.plan.count * cuts.statistics * cuts.value_bytes
        small = where(self.split, False, tile_bytes * self.shares[Step.MAIN] <= self.cache(3) // 2)
        for name, dtype, _ in cuts.streams:
            near = PREFETCH_BYTES // ITEMSIZE[dtype]
            line = cuts.loops["run"].strides[name]
            reduce = near if cuts.rows else line
            apply = near if cuts.rows else line * ceil_div(near, cuts.entries)
            tile, outer = (cuts.loops[loop].strides[name] for loop in ("tile", KEPT[-2]))
            apply = where(small, where(cuts.tiles > 1, cuts.statistics * tile, outer), apply)
            words |= {f"{name}.ahead.reduce": reduce, f"{name}.ahead.apply": apply}
        return words
