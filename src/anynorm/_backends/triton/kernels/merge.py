"""Merging the moments of a statistic's chunks: in a kernel of its own, or at the start of another.

A scratch array for each field of a `Summary` has a row for each statistic, with all its chunks.
With segments, it has a row for each chunk instead, as partial sums do.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._plan.job import Running
from ...._plan.operands import STATISTICS
from ...._plan.plan import Loop, Plan
from ...._plan.spec import ceil_div
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Sweep, Tile, all_of
from ..tuning import merges, segments
from ..tuning.tiling import STATISTIC, Tiling
from . import running as running_statistics
from . import sums
from .moments import Member, Moments, Summary, summarize

CHUNKS = ("chunk_high", "chunk_low", "chunk_deviation", "chunk_count")
# Where a program that merges for itself keeps the moments of its statistics.
OWN = tuple(f"own_{name}" for name in STATISTICS)

_ACROSS = 0  # The axis of the statistics in a merge's tiling.


def store_chunk(sweep: Sweep, summary: Summary, center: bool) -> None:
    """Store the summary of this program's chunk of each of its statistics."""
    tiling = sweep.tiling
    if tiling.is_per_segment(STATISTIC):
        for name in _stored(center):
            sums.store_partial(sweep.first, name, STATISTIC, summary[CHUNKS.index(name)])
        return
    chunks = tiling.partial_sums(STATISTIC)
    statistic, chunk, mask = sums.locate_partial(sweep.first, STATISTIC)
    offset = statistic * sweep.integer("all_chunks", chunks) + chunk
    for name in _stored(center):
        sweep.source.scratch[name] = tiling.size(STATISTIC) * chunks
        sweep.store(name, offset, mask, summary[CHUNKS.index(name)])


def _stored(center: bool) -> tuple[str, ...]:
    return CHUNKS if center else ("chunk_deviation", "chunk_count")


class Merge(NamedTuple):
    """The merge of the chunks that the programs of `producer` stored."""

    plan: Plan
    producer: Tiling
    running: Running | None  # Any update that the merge makes. It has one instance.

    @property
    def chunks(self) -> int:
        return self.producer.partial_sums(STATISTIC)

    def kernels(self, context: Context) -> Iterator[Kernel]:
        if self.plan.key.reduces_segments:
            found = segments.merges(self.producer, STATISTIC, CHUNKS, (*STATISTICS, "count"))
            name, tilings = "merge_segments", list(found)
        else:
            name, tilings = "merge_moments", [self._tiling()]
        for tiling in tilings:
            sweep = Sweep(name, tiling, context)
            self._publish(sweep.first, self._merged(sweep), STATISTICS)
            yield sweep.finish()

    def in_kernel_of(self, parent: Sweep) -> Moments:
        """Merge the statistics of each of the parent's programs, and give those of its tiles.

        Programs that share a statistic each merge it, to the same bits. The one with its first
        value also stores the results. The moments reach the parent's layout through memory.
        """
        source, span = parent.source, _span(parent)
        sweep = Sweep("merge", self._tiling(), parent.context, parent)
        source.scratch |= dict.fromkeys(OWN, parent.tiling.programs * span.most)
        program = source.emit("tl.program_id(0)", dtype="int32").to(parent.index_type)
        own = program * parent.integer("most_statistics", span.most)
        block = sweep.axes[_ACROSS].block
        with source.loop(parent.zero, span.size, block, ceil_div(span.most, block)) as step:
            index = step + sweep.within_block(_ACROSS)
            is_wanted = index < span.size
            sweep.choose(_ACROSS, span.first + index * span.stride, is_wanted)
            moments = self._merged(sweep)
            for name, value in zip(OWN, moments, strict=True):
                sweep.store(name, own + index, is_wanted, value)
            is_owner = span.first_owned <= index
            names = [name for name in STATISTICS if name in self.plan.key.names]
            self._publish(sweep.first.only(is_owner), moments, names)
        parent.barrier()
        arrays = [source.array(name, "float64") for name in OWN]
        offset = own + span.of_position.call("minimum", span.size - 1)
        return Moments(*(source.emit("tl.load({} + {})", array, offset) for array in arrays))

    def _tiling(self) -> Tiling:
        results = dict.fromkeys((STATISTIC, *STATISTICS, "count"), 1)
        if self.running:
            results |= running_statistics.strides(self.running)
        statistics = Loop(
            self.producer.size(STATISTIC), dict.fromkeys(CHUNKS, self.chunks) | results
        )
        chunks = Loop(self.chunks, dict.fromkeys(CHUNKS, 1) | dict.fromkeys(results, 0))
        return merges.moments(self.plan, statistics, chunks)

    def _merged(self, sweep: Sweep) -> Moments:
        center = self.plan.key.formula.center

        def read(at: Tile) -> Member:
            *mean, deviation, count = (at.zero_outside(at[name]) for name in _stored(center))
            if not center:  # The root mean squares merge as values do.
                return Member(deviation, size=count)
            return Member(mean[0], low=mean[1], deviation=deviation, size=count)

        return summarize(sweep, read, sums.total_of(sweep, "chunk_count"), center).widened()

    def _publish(self, at: Tile, moments: Moments, names: Sequence[str]) -> None:
        for name in names:
            at[name] = getattr(moments, name)
        count = None
        if "count" in self.plan.key.names:
            # Float32 would round a count above 2^24.
            count = sums.total_of(at.sweep, "chunk_count", "float64")
            at["count"] = count
        if self.running:
            running_statistics.update(at, self.running, moments, count)


class _Span(NamedTuple):
    """The statistics that one program's tiles belong to."""

    first: Value
    stride: Value | int
    size: Value
    most: int  # The largest size of any program.
    of_position: Value  # Among these, the index of that of each position of a tile.
    first_owned: Value  # The program has the first value of each statistic from this one on.


def _span(sweep: Sweep) -> _Span:
    corner = sweep.corner()
    first = corner.locate(STATISTIC)[0]
    summed = [i for i, axis in enumerate(sweep.axes) if axis.sums_into(STATISTIC)]
    is_first_chunk = all_of([sweep.chunks[i] < 1 for i in summed])
    assert is_first_chunk is not None
    i, axis = len(sweep.axes) - 1, sweep.axes[-1]
    if i in summed:
        return _span_of_rows(sweep, first, is_first_chunk)
    lane, fold = axis.loops[0], sweep.fold(i) if len(axis.loops) > 1 else 1
    columns = axis.loops[1].size if len(axis.loops) > 1 else 1  # Of one statistic.
    start = corner.indices[i]
    stop = (start + axis.block).call("minimum", sweep.integer("columns", axis.size))
    count = (stop - 1) // fold - start // fold + 1
    return _Span(
        first,
        stride=sweep.integer("statistic_stride", lane.strides[STATISTIC]),
        size=count,
        most=(axis.block + columns - 2) // columns + 1,
        of_position=sweep.first.parts(i)[0] - start // fold,
        first_owned=(start % fold).call("minimum", 1).where(is_first_chunk, count),
    )


def _span_of_rows(sweep: Sweep, first: Value, is_first_chunk: Value) -> _Span:
    """The rows of the outer axis that a tile spans."""
    zero, i = sweep.zero, max(i for i, axis in enumerate(sweep.axes) if axis.batched)
    axis = sweep.axes[i]
    if axis.block == 1:
        return _Span(first, 0, zero + 1, 1, sweep.shaped(zero), zero.where(is_first_chunk, 1))
    left = sweep.integer("rows", axis.size) - sweep.corner().indices[i]
    count = left.call("minimum", axis.block)
    return _Span(
        first,
        stride=sweep.integer("statistic_stride", axis.loops[0].strides[STATISTIC]),
        size=count,
        most=axis.block,
        of_position=sweep.within_block(i).to(sweep.index_type),
        first_owned=zero.where(is_first_chunk, count),
    )
