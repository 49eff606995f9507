"""The tiling of a column sweep."""

from ...._plan.plan import Loop
from ...._plan.spec import ceil_div, round_up
from ..jit.sizes import any_of, larger, smaller, where
from .common import Tiling, even_step

# Columns have two levels of float32 accumulators before float64.
COLUMN_GROUP = 8  # Lines in flight. Beyond about this many streams, the prefetcher loses track.
COLUMN_SEGMENT = 17  # Groups.
COLUMN_BLOCK = 1024  # Lines about one pivot; a redo finds them in the last-level cache.
COLUMN_CHUNK = 256  # Lines at least. Sampling and merging then cost an eighth of a forward.
COLUMN_CHUNKS = 128  # Enough for many cores, and few enough for each of them to merge.
# Their tables still fit L1. Narrower tiles put two threads on one line, which measured far slower.
COLUMN_LANES = 1024
STAGED_LANES = 64
WIDENED_LANES = 256


class ColumnTiling(Tiling):
    def _cut_tiles(self) -> tuple[int, int]:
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
        statistics = smaller(even_step(plan.lane.size, most // fold, multiple), plan.lane.size)
        entries = round_up(repeat * statistics * fold, self.width)
        block = even_step(self.steps["run"], COLUMN_BLOCK)
        group = COLUMN_GROUP // (2 if plan.key.formula.step == "backward" else 1)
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
        apart = plan.key.crosswise or plan.key.summed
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
