"""How a plan's cuts run on this machine: threads, scratch memory and prefetching.

None of it changes a result. The sizes and the thread count may be traced: see `sizes.py`.
"""

from collections.abc import Callable, Mapping
from math import prod

from ..._plan.dtypes import ITEMSIZE
from ..._plan.spec import ceil_div, round_up
from ..._system import cache_bytes
from .jit.sizes import larger, smaller, where
from .jit.vector import VECTOR_BYTES
from .kernels.frame import KEPT, Step
from .tiling.common import Tiling

SHARE_VALUES = 16384  # Fewer do not repay waking a thread.
IMBALANCE = 1.1  # Beyond this ratio of the busiest thread's work to the mean, split.
PREFETCH_BYTES = 2048
# Rows with partial vectors bypass the caches from this many values on, by itemsize. A vector of
# halves fills half a cache line, and a line that gets both kinds of store is very slow.
NON_TEMPORAL_RAGGED = {2: 4096, 4: 128, 8: 64}


class Schedule:
    def __init__(
        self, tiling: Tiling, threads: int, cache: Callable[[int], int] = cache_bytes
    ) -> None:
        self.tiling, self.cache, plan = tiling, cache, tiling.plan
        shares = larger(1, smaller(threads, plan.size // SHARE_VALUES))

        def busiest(units: int) -> float:
            return ceil_div(units, shares) / units

        self.split = busiest(tiling.tasks) > IMBALANCE * busiest(tiling.tasks * tiling.chunks)
        shares = smaller(shares, tiling.tasks * where(self.split, tiling.chunks, 1))
        formula = plan.key.formula
        reduces = formula.step == "backward" or not formula.constant
        summing = smaller(
            threads, ceil_div(tiling.gradient_bytes() + tiling.summed_bytes(), 16 * SHARE_VALUES)
        )
        self.shares = {
            Step.CLEAR: summing,
            Step.REDUCE: where(self.split & reduces, shares, 0),
            Step.MAIN: shares,
            Step.COLLECT: summing,
        }
        self.streaming = plan.size * tiling.value_bytes / cache(3) > self._streaming_from(reduces)
        self.non_temporal = self.streaming & self._suits_non_temporal()

    def _streaming_from(self, reduces: bool) -> float:
        """The share of the last-level cache beyond which a call prefetches and stores past it.

        Those gain 20 to 50% in main memory, and lose as much in the cache.
        """
        key = self.tiling.plan.key
        # No hardware prefetcher follows the short lines of a tile that is transposed.
        if any(stream.access == "transposed" for stream in self.tiling.streams):
            return 1 / 8
        # In training, outputs are fresh memory. Columns, but not rows, measured slower for that.
        if reduces and "mean" in key.names and not self.tiling.rows:
            return 3 / 16 if key.formula.step == "backward" else 1 / 8
        return 1 / 3

    def _suits_non_temporal(self) -> bool:
        tiling, plan = self.tiling, self.tiling.plan
        line = plan.lane.size * plan.fold.size * tiling.words.get("repeat", 1)
        itemsize = min(ITEMSIZE[s.dtype] for s in tiling.streams if s.dtype != "bool")
        return (line % tiling.width == 0) | ((line >= NON_TEMPORAL_RAGGED[itemsize]) & tiling.rows)

    def __str__(self) -> str:
        tiling, threads = self.tiling, self.shares[Step.MAIN]
        text = f"{tiling.tasks} task(s) of {tiling.chunks} chunk(s) on {threads} thread(s)"
        if self.non_temporal:
            text += ", stores past the cache"
        return f"split: {text}" if self.split else f"whole: {text}"

    def words(self, tables: Mapping[str, int]) -> dict[str, float]:
        """The geometry of a kernel that has `tables`, by name and itemsize."""
        tiling, plan = self.tiling, self.tiling.plan
        words = tiling.words | plan.scalars._asdict() | self._scratch(tables) | self._prefetches()
        words |= {f"shares.{step.name}": count for step, count in self.shares.items()}
        for name in ("tasks", "chunks", "tiles", "statistics", "entries", "terms"):
            words[name] = getattr(tiling, name)
        copies = 1
        for loop, count in tiling.copies().items():
            size, strides = tiling.loops[loop]
            words |= {f"{name}.{loop}": stride for name, stride in strides.items()}
            words |= {f"{loop}.size": size, f"{loop}.step": tiling.steps[loop]}
            words |= {f"{loop}.pieces": tiling.pieces(loop), f"{loop}.copies": copies * (count > 1)}
            copies *= count
        words |= {"gradients.size": plan.parameters, "gradients.copies": copies}
        words["per_count"] = 1 / plan.count
        if plan.key.summed:
            words["summed.size"], words["summed.copies"] = tiling.summed()
        return words | {
            "split": self.split,
            "streaming": self.streaming,
            "non_temporal": self.non_temporal,
        }

    def _scratch(self, tables: Mapping[str, int]) -> dict[str, float]:
        """Each share's tables, one share after another, and then what all of them see."""
        tiling, words, private = self.tiling, dict[str, float](), 0
        for name, itemsize in tables.items():
            words[f"offset.{name}"] = private
            size = round_up(tiling.tables[name.partition(".")[0]] * itemsize, VECTOR_BYTES)
            # The spare line keeps tables of a power of two bytes out of one cache set.
            private += where(name == "partial" and self.split, 0, size + VECTOR_BYTES)
        end = private * self.shares[Step.MAIN]
        words |= {"private": private, "partials": tiling.tables["partial"], "offset.partials": end}
        tiles = tiling.tiles * prod(tiling.loops[loop].size for loop in KEPT[:-1])
        end += where(self.shares[Step.REDUCE] > 0, tiles * tiling.tables["partial"] * 8, 0)
        # Partial sums are cleared in whole vectors of float64.
        for kind, size in (
            ("gradients", tiling.gradient_bytes()),
            ("summed", tiling.summed_bytes()),
        ):
            words[f"offset.{kind}"] = end
            end += round_up(size, 2 * VECTOR_BYTES)
        return words | {"scratch": end}

    def _prefetches(self) -> dict[str, float]:
        """How many elements ahead of each pass to prefetch."""
        tiling, words = self.tiling, dict[str, float]()
        # While a tile that stays in cache is applied, the memory system can fetch the next.
        tile_bytes = tiling.plan.count * tiling.statistics * tiling.value_bytes
        small = where(self.split, False, tile_bytes * self.shares[Step.MAIN] <= self.cache(3) // 2)
        for name, dtype, _ in tiling.streams:
            near = PREFETCH_BYTES // ITEMSIZE[dtype]
            line = tiling.loops["run"].strides[name]
            reduce = near if tiling.rows else line
            apply = near if tiling.rows else line * ceil_div(near, tiling.entries)
            tile, outer = (tiling.loops[loop].strides[name] for loop in ("tile", KEPT[-2]))
            apply = where(small, where(tiling.tiles > 1, tiling.statistics * tile, outer), apply)
            words |= {f"{name}.ahead.reduce": reduce, f"{name}.ahead.apply": apply}
        return words
