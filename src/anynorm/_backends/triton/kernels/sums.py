"""Sums that span programs: the partial sums that each stores, and the kernel that adds them up."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

from ...._plan.operands import COEFFICIENT_GRADIENTS, MEANS, SUMS
from ...._plan.plan import Loop
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Place, Sweep, Tile, all_of
from ..numbers import maximum
from ..tuning import merges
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
            store_partial(at, name, result, total)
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


def store_partial(at: Tile, name: str, result: str, value: Value) -> None:
    """Store this program's part of `name`, which has the strides of `result`."""
    sweep, tiling = at.sweep, at.sweep.tiling
    size = tiling.size(result)
    offset, row, mask = locate_partial(at, result)
    row_size = sweep.integer(f"{sweep.layout(result)}_size", size, tiling.multiple(result))
    sweep.source.scratch[scratch_name(name)] = tiling.partial_sums(result) * size
    sweep.store(scratch_name(name), offset + row * row_size, mask, value)


def locate_partial(at: Tile, result: str) -> tuple[Value, Value, Value | None]:
    """The offsets into `result`, which of their partial sums this is, and the mask of both."""
    sweep, row = at.sweep, at.sweep.zero
    offset, mask = at.locate(result)
    masks = [mask]
    for i, axis in enumerate(sweep.axes):
        if axis.sums_into(result):
            row = row * sweep.integer(f"chunks{i}", axis.chunks) + sweep.chunks[i]
            continue
        masks.append(at.masks.get(i))
        for k, (loop, index) in enumerate(zip(axis.loops, at.parts(i), strict=True)):
            if loop.strides[result] == 0:
                row = row * sweep.integer(f"size{i}_{k}", loop.size) + index
    return offset, row, all_of(masks)


def merge(producer: Tiling, totals: Sequence[str], context: Context) -> Iterator[Kernel]:
    """The one kernel that finishes the `totals`, if the programs of `producer` left any partial."""
    # Sums that run along the same loops have one shape, whatever the sizes.
    by_loops: dict[tuple[bool, ...], list[str]] = {}
    loops = [loop for axis in producer.axes for loop in axis.loops if loop.size > 1]
    for name in totals:
        result = _strides_of(name)
        if producer.has_partial_sums(result):
            by_loops.setdefault(tuple(loop.strides[result] == 0 for loop in loops), []).append(name)
    sweeps: list[Sweep] = []
    for names in by_loops.values():
        result = _strides_of(names[0])
        rows, size = producer.partial_sums(result), producer.size(result)
        inputs = dict.fromkeys(map(scratch_name, names), size)
        tiling = rows_of(rows, size, inputs, dict.fromkeys(names, 1), context.compute)
        parent = sweeps[0] if sweeps else None
        sweeps.append(Sweep(names[0] if parent else "merge_sums", tiling, context, parent))
        for name in names:
            sweeps[-1].first[name] = total_of(sweeps[-1], scratch_name(name))
    if sweeps:
        yield sweeps[0].finish(reduce(maximum, [each.tiling.programs for each in sweeps]))


def rows_of(
    rows: int, size: int, inputs: Mapping[str, int], outputs: Mapping[str, int], compute: str
) -> Tiling:
    """The tiling that sums rows of `size` values.

    `inputs` has the strides from row to row, and `outputs` those from value to value.
    """
    results = {**outputs, STATISTIC: 1}
    down = Loop(rows, dict(inputs) | dict.fromkeys(results, 0))
    across = Loop(size, dict.fromkeys(inputs, 1) | results)
    return merges.sums(down, across, in_float64=compute == "float64")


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
