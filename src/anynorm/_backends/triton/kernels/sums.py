"""Sums that span programs: the partial sums that each stores, and the kernel that adds them up."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

from ...._plan.operands import COEFFICIENT_GRADIENTS, MEANS, SUMS
from ...._plan.plan import Loop
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Place, Sweep, Tile, all_of
from ..numbers import maximum
from ..tuning import merges, segments
from ..tuning.tiling import STATISTIC, Tiling

Summands = Mapping[str, Value]  # By the name of their sum. They are zero out of bounds.


def scratch_name(name: str) -> str:
    """The scratch array with the partial sums of `name`."""
    return "part_" + name


def store(
    sweep: Sweep,
    reads: Sequence[str],
    body: Callable[[list[Tile]], list[Summands]],
    factor: Callable[[Tile], Value],
) -> None:
    """Run `body` on the tiles that are held together, and sum what it gives for each of them.

    A sum is stored as a partial one if other programs contribute to it too. Those that are to be
    means are multiplied by `factor`.
    """
    tiling = sweep.tiling

    def finish(at: Tile, name: str, summand: Value) -> None:
        result = _strides_of(name)
        total = sweep.total(summand, result)
        if name in MEANS:
            total *= factor(at)
        if tiling.has_partial_sums(result):
            store_partial(at, scratch_name(name), result, total)
        elif tiling.is_per_segment(result):
            store_partial(at, scratch_name(name), result, total)
            sweep.store(name, *at.only_whole_segment().locate(result), total)
        else:
            sweep.store(name, *at.locate(result), total)

    accumulated, looped = [], [tiling.axes[i] for i in tiling.loop_axes]
    with sweep.visit(reads) as tiles:
        for (name, place), (at, summands) in _grouped(tiles, body(tiles)).items():
            summand = reduce(operator.add, summands)
            if looped and all(axis.sums_into(_strides_of(name)) for axis in looped):
                total = sweep.accumulate(summand, operator.add)
                accumulated.append((place, name, total.named(name)))
            else:
                finish(at, name, summand)
    for place, name, total in accumulated:
        finish(sweep.tile(place), name, total)


def store_partial(at: Tile, scratch: str, result: str, value: Value) -> None:
    """Store this program's part of a result into `scratch`, which has a row for each part."""
    sweep, tiling = at.sweep, at.sweep.tiling
    size, rows = tiling.size(result), tiling.partial_sums(result)
    if (axis := tiling.cut_axis) and tiling.is_per_segment(result):
        piece, rows = sweep.piece, rows * axis.chunks
        is_merged = sweep.shaped(piece.begin) < piece.end
        if tiling.has_partial_sums(result):  # Then even an empty segment is merged.
            is_merged |= sweep.shaped(piece.number) < 1
        else:
            is_merged &= sweep.integer("window", axis.window) < sweep.shaped(piece.length)
        at = at.only(is_merged)
    offset, row, mask = locate_partial(at, result)
    row_size = sweep.integer(f"{sweep.layout(result)}_size", size, tiling.multiple(result))
    sweep.source.scratch[scratch] = rows * size
    sweep.store(scratch, offset + row * row_size, mask, value)


def locate_partial(at: Tile, result: str) -> tuple[Value, Value, Value | None]:
    """The offsets into `result`, which of their partial sums this is, and the mask of both."""
    sweep, is_per_segment = at.sweep, at.sweep.tiling.is_per_segment(result)
    offset, mask = at.locate_in_segment(result)
    row, masks = sweep.piece.slot if is_per_segment else sweep.zero, [mask]
    for i, axis in enumerate(sweep.axes):
        if axis.segmentation and is_per_segment:
            continue
        if axis.sums_into(result):
            row = row * sweep.integer(f"chunks{i}", axis.chunks) + sweep.chunks[i]
            continue
        masks.append(at.masks.get(i))
        for k, (loop, index) in enumerate(zip(axis.loops, at.parts(i), strict=True)):
            if loop.strides[result] == 0:
                row = row * sweep.integer(f"size{i}_{k}", loop.size) + index
    return offset, row, all_of(masks)


def merge(producer: Tiling, totals: Sequence[str], context: Context) -> Iterator[Kernel]:
    """The kernels that finish the `totals`, if the programs of `producer` left any partial.

    Without segments there is one at most.
    """
    of_segments = [name for name in totals if producer.is_per_segment(_strides_of(name))]
    for names in _by_shape(producer, of_segments):
        yield from _merge_segments(producer, names, context)
    partial = [
        name
        for name in totals
        if name not in of_segments and producer.has_partial_sums(_strides_of(name))
    ]
    sweeps: list[Sweep] = []
    for names in _by_shape(producer, partial):
        result, inputs = _strides_of(names[0]), list(map(scratch_name, names))
        rows, size = producer.partial_sums(result), producer.size(result)
        if producer.cut_axis and rows > merges.MOST_PARTIAL_SUMS:
            tiling = merges.blocks(*_loops(rows, size, dict.fromkeys(inputs, size), {}))
            yield _sum_blocks(tiling, inputs, context)
            rows, inputs = tiling.partial_sums(STATISTIC), list(map(scratch_name, inputs))
        strides = dict.fromkeys(inputs, size), dict.fromkeys(names, 1)
        tiling = rows_of(rows, size, *strides, context.compute)
        parent = sweeps[0] if sweeps else None
        sweeps.append(Sweep(names[0] if parent else "merge_sums", tiling, context, parent))
        for name, parts in zip(names, inputs, strict=True):
            sweeps[-1].first[name] = total_of(sweeps[-1], parts)
    if sweeps:
        yield sweeps[0].finish(reduce(maximum, [each.tiling.programs for each in sweeps]))


def _by_shape(producer: Tiling, totals: Sequence[str]) -> list[list[str]]:
    """Sums that run along the same loops have one shape, whatever the sizes."""
    groups: dict[tuple[bool, ...], list[str]] = {}
    loops = [loop for axis in producer.axes for loop in axis.loops if loop.size > 1]
    for name in totals:
        summed = tuple(loop.strides[_strides_of(name)] == 0 for loop in loops)
        groups.setdefault(summed, []).append(name)
    return list(groups.values())


def _merge_segments(producer: Tiling, names: Sequence[str], context: Context) -> Iterator[Kernel]:
    inputs = list(map(scratch_name, names))
    for tiling in segments.merges(producer, _strides_of(names[0]), inputs, names):
        sweep = Sweep("merge_segment_sums", tiling, context)
        for name, parts in zip(names, inputs, strict=True):
            sweep.first[name] = total_of(sweep, parts)
        yield sweep.finish()


def _sum_blocks(tiling: Tiling, inputs: Sequence[str], context: Context) -> Kernel:
    """Every segment leaves a partial sum. So many would keep a merge's few programs too long."""
    sweep = Sweep("sum_blocks", tiling, context)
    for name in inputs:
        store_partial(sweep.first, scratch_name(name), STATISTIC, total_of(sweep, name))
    return sweep.finish()


def rows_of(
    rows: int, size: int, inputs: Mapping[str, int], outputs: Mapping[str, int], compute: str
) -> Tiling:
    """The tiling that sums rows of `size` values.

    `inputs` has the strides from row to row, and `outputs` those from value to value.
    """
    return merges.sums(*_loops(rows, size, inputs, outputs), in_float64=compute == "float64")


def _loops(
    rows: int, size: int, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> tuple[Loop, Loop]:
    results = {**outputs, STATISTIC: 1}
    down = Loop(rows, dict(inputs) | dict.fromkeys(results, 0))
    across = Loop(size, dict.fromkeys(inputs, 1) | results)
    return down, across


def total_of(sweep: Sweep, name: str, dtype: str | None = None) -> Value:
    """The sum of a scratch array, by default in the compute dtype."""
    dtype = dtype or sweep.context.compute
    return sweep.totals(lambda at: [at.zero_outside(at[name]).to(dtype)])[0]


def _strides_of(name: str) -> str:
    return STATISTIC if name in (*MEANS, *SUMS, *COEFFICIENT_GRADIENTS) else name


def _grouped(
    tiles: list[Tile], summands: list[Summands]
) -> dict[tuple[str, Place], tuple[Tile, list[Value]]]:
    """For each sum, the summands of the tiles that add into the same elements, and the first."""
    groups: dict[tuple[str, Place], tuple[Tile, list[Value]]] = {}
    for at, of_tile in zip(tiles, summands, strict=True):
        for name, summand in of_tile.items():
            pairs = zip(at.sweep.axes, at.place, strict=True)
            place = tuple(0 if axis.sums_into(_strides_of(name)) else k for axis, k in pairs)
            groups.setdefault((name, place), (at, []))[1].append(summand)
    return groups
