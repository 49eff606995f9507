"""A program's view of its arrays: indices, masks, loads, stores and sums, for any tiling."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

from ...._plan.operands import PARAMETER_GRADIENTS, PARAMETERS
from ...._plan.spec import ceil_div
from ..tuning.streams import alignment
from ..tuning.tiling import MOST_IN_SEQUENCE, STATISTIC, Tiling
from .arithmetic import convert
from .segments import Offsets, Piece
from .source import Kernel, Source, Value

# Indices are int32 below this. It is half of their range, which leaves room for the masked
# positions past an axis's end.
NARROW_REACH = 1 << 30
FLOAT32_STEPS = 8  # A merge with a longer loop accumulates in float64.

Place = tuple[int, ...]  # Along each axis, which of the tiles that a program holds at one time.

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": lambda a, b: a.call("maximum", b),
}


class Context(NamedTuple):
    """What the kernels of one launch sequence share."""

    dtypes: Mapping[str, str]  # Of every array, scratch included.
    compute: str
    interpreted: bool


class Sweep:
    """One kernel's traversal of its tiling: which tiles a program visits, and sums over them."""

    def __init__(
        self, name: str, tiling: Tiling, context: Context, parent: "Sweep | None" = None
    ) -> None:
        """With a `parent`, this is a further traversal in that one's kernel."""
        self.tiling, self.axes, self.context = tiling, tiling.axes, context
        self.source: Source = (
            parent.source if parent else Source("anynorm_" + name, context.interpreted)
        )
        self._prefix = f"{name}_" if parent else ""
        self.index_type = "int32" if tiling.reach() < NARROW_REACH else "int64"
        self.zero = self.source.scalar(0, self.index_type)
        self._tiled: list[int | None] = [None] * tiling.unit_axes
        self._tiled += [i for i, axis in enumerate(self.axes) if axis.block > 1]
        self._strides: dict[str, list[int]] = {}
        self._chosen: dict[int, tuple[Value, Value]] = {}
        self.chunks = self._locate()
        self._piece: Piece | None = None
        for axis, program in zip(self.axes, self.chunks, strict=True):
            if axis.segmentation:
                offsets = self.source.array("segments", context.dtypes["segments"])
                self._piece = Offsets(axis, offsets, self.integer).piece(program)

    @property
    def piece(self) -> Piece:
        """What the program has of the axis that segments cut."""
        assert self._piece
        return self._piece

    @property
    def segment_strides(self) -> Mapping[str, int]:
        axis = self.tiling.cut_axis
        return axis.segmentation.strides if axis and axis.segmentation else {}

    @property
    def first(self) -> "Tile":
        return self.tile((0,) * len(self.axes))

    def integer(self, name: str, value: int, multiple: int = 1) -> Value:
        return self.source.integer(self._prefix + name, value, self.index_type, multiple)

    def layout(self, name: str) -> str:
        """The first array seen with the strides of `name`. Such arrays share stride arguments."""
        strides = [loop.strides[name] for axis in self.axes for loop in axis.loops]
        self._strides.setdefault(name, strides)
        return next(other for other, known in self._strides.items() if known == strides)

    def fold(self, i: int) -> Value | int:
        """The size of the inner of an axis's two loops. A constant is quicker to divide by."""
        size = self.axes[i].loops[1].size
        return self.integer("fold", size) if self.axes[i].variable else int(size)

    def choose(self, i: int, indices: Value, mask: Value) -> None:
        """Visit these indices of axis `i`, in place of those that the program's number gives."""
        self._chosen[i] = indices.to(self.index_type), mask

    @contextmanager
    def visit(self, reads: Sequence[str] = ()) -> Iterator[list["Tile"]]:
        """The tiles that a program holds at one time, inside its loop if it has one.

        `reads` are loaded first, for all the tiles at once. That keeps enough loads in flight, and
        puts them before the stores to any output that shares their memory.
        """
        places = product(*(range(axis.held) for axis in self.axes))
        steps = {}
        with ExitStack() as loops:
            for i in self.tiling.loop_axes:
                axis, start = self.axes[i], self._first_tile(i)
                if axis.segmentation:
                    stop = (self.piece.end - self.piece.begin + (axis.block - 1)) // axis.block
                else:
                    tiles = self.integer(f"tiles{i}", axis.tiles)
                    stop = (start + self._steps(i)).call("minimum", tiles)
                trips = ceil_div(axis.tiles, axis.held) / axis.chunks
                loop = self.source.loop(start, stop, axis.held, trips, self.tiling.stages)
                steps[i] = loops.enter_context(loop)
            yield load([self.tile(place, steps) for place in places], reads)

    def accumulate(self, term: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine `term` over the loops of a `visit`, for use after it."""
        return self.source.accumulate(term, self.tiling.shape, combine, len(self.tiling.loop_axes))

    def totals(
        self, terms: Callable[["Tile"], Sequence[Value]], function: str = "sum"
    ) -> list[Value]:
        """For each statistic, the sum of each of `terms` over all tiles; or its maximum with 0."""
        looped, combine = self.tiling.loop_axes, _COMBINE[function]
        iterations = prod(self.axes[i].steps // self.axes[i].held for i in looped)
        widens = function == "sum" and iterations > FLOAT32_STEPS
        with self.visit() as tiles:
            found = [reduce(combine, each) for each in zip(*map(terms, tiles), strict=True)]
            dtypes = [each.dtype for each in found]
            if widens:
                found = [each.to("float64") for each in found]
            if looped:
                found = [self.accumulate(each, combine) for each in found]
        return [
            self.total(each.to(dtype), STATISTIC, function)
            for each, dtype in zip(found, dtypes, strict=True)
        ]

    def total(self, terms: Value, result: str, function: str = "sum") -> Value:
        """Sum a whole tile over the axes that `result` does not vary along."""
        total, shape = terms, self.tiling.shape
        for dimension, i in enumerate(self._tiled):
            if i is None or not self.axes[i].sums_into(result):
                continue
            if self.source.interpreted and shape[dimension] > MOST_IN_SEQUENCE:
                # NumPy would add a whole column in sequence, where a GPU has a tree of short runs.
                runs = [*shape[:dimension], shape[dimension] // MOST_IN_SEQUENCE, MOST_IN_SEQUENCE]
                runs += shape[dimension + 1 :]
                total = self.source.emit(f"tl.reshape({{}}, {runs})", total)
                total = total.call(function, options=str(dimension + 1))
            total = total.call(function, options=f"{dimension}, keep_dims=True")
            shape[dimension] = 1
        return total

    def corner(self) -> "Tile":
        """The first position of the program's chunk."""
        indices = {i: self._first_tile(i) * axis.block for i, axis in enumerate(self.axes)}
        return Tile(self, (0,) * len(self.axes), indices, {})

    def extent(self) -> Value:
        """The number of positions that this program has of each of its statistics."""
        lengths = [self._length(i) for i, axis in enumerate(self.axes) if axis.sums_into(STATISTIC)]
        return reduce(operator.mul, lengths, self.zero + 1)

    def store(self, name: str, offset: Value, mask: Value | None, value: Value) -> None:
        array = self.source.array(name, self.context.dtypes[name])
        value.named(name)
        values = [array, self.shaped(offset), convert(value, array.dtype), *filter(None, [mask])]
        self.source.do("tl.store({} + {}, {}" + (", {})" if mask else ")"), *values)

    def barrier(self) -> None:
        self.source.do("tl.debug_barrier()")

    def finish(self, programs: int | None = None) -> Kernel:
        return self.source.finish(self.tiling, programs or self.tiling.programs)

    def shaped(self, index: Value) -> Value:
        """Make a scalar into a tile of one element: not every Triton operation can mix the two."""
        return index + self.source.emit(
            f"tl.full({[1] * len(self._tiled)}, 0, tl.int32)", dtype="int32"
        )

    def within_block(self, i: int) -> Value:
        """The indices along axis `i` inside a tile."""
        if i not in self._tiled:
            return self.shaped(self.zero)
        place = ", ".join(":" if i == other else "None" for other in self._tiled)
        return self.source.emit(f"tl.arange(0, {self.axes[i].block})[{place}]", dtype="int32")

    def tile(self, place: Place, steps: Mapping[int, Value] | None = None) -> "Tile":
        """One of the tiles that are held at the loops' `steps`, or by default at their first."""
        indices, masks = {}, {}
        for i, axis in enumerate(self.axes):
            if i in self._chosen:
                indices[i], masks[i] = self._chosen[i]
                continue
            is_looped = i in self.tiling.loop_axes
            index = steps[i] if steps and is_looped else self._first_tile(i)
            if place[i]:
                index += place[i]
            if axis.segmentation:
                index = self.piece.begin + index * axis.block
                index = (index + self.within_block(i)).named(f"axis{i}")
            elif axis.block > 1 or axis.held > 1 or is_looped:
                index = (index * axis.block + self.within_block(i)).named(f"axis{i}")
            if axis.may_pass_end(place[i]):
                masks[i] = (index < self._size(i)).named("in_bounds")
            indices[i] = index
        return Tile(self, place, indices, masks, loads_in_loop=self.tiling.rereads and bool(steps))

    def _steps(self, i: int) -> Value:
        return self.integer(f"steps{i}", self.axes[i].steps)

    def _length(self, i: int) -> Value:
        """The positions of the program's chunk. Only one that segments cut may be looped over."""
        axis = self.axes[i]
        if axis.segmentation:
            return self.piece.end - self.piece.begin
        left = self._size(i) - self._first_tile(i) * axis.block
        return left.call("minimum", axis.held * axis.block)

    def _size(self, i: int) -> Value:
        if self.axes[i].segmentation:
            return self.piece.end
        return self.integer(f"size{i}", self.axes[i].size, self.axes[i].multiple)

    def _locate(self) -> list[Value]:
        """The index of this program's chunk along each axis."""
        last_minus = "tl.num_programs(0) - 1 - " if self.tiling.reverse else ""
        program = self.source.emit(last_minus + "tl.program_id(0)", dtype="int32")
        chunks = [self.zero] * len(self.axes)
        divided = [i for i, axis in enumerate(self.axes) if not axis.whole]
        for i in reversed(divided[1:]):
            count = self.integer(f"chunks{i}", self.axes[i].chunks).to("int32")
            chunks[i] = (program % count).to(self.index_type).named(f"chunk{i}")
            program //= count
        if divided:
            chunks[divided[0]] = program.to(self.index_type)
        return chunks

    def _first_tile(self, i: int) -> Value:
        if self.axes[i].segmentation:  # Its tiles are counted from the start of the piece.
            return self.zero
        if i in self.tiling.loop_axes:
            return self.chunks[i] * self._steps(i)
        held = self.axes[i].held
        return self.chunks[i] * held if held > 1 else self.chunks[i]


@dataclass(frozen=True)
class Tile:
    """A block of positions. Values loaded from an array have size 1 where it is broadcast."""

    sweep: Sweep
    place: Place
    indices: dict[int, Value]  # By axis.
    masks: dict[int, Value]  # For the axes along which it may reach past the end.
    loads_in_loop: bool = False  # Its loads stay in the loop, even those that no step changes.
    is_reread: bool = False  # Its loads repeat those of an equal tile, whose values are not kept.
    condition: Value | None = None  # Its loads and stores skip the positions where this is false.

    def __getitem__(self, name: str) -> Value:
        return self.load_as(name, self.sweep.context.compute)

    def __setitem__(self, name: str, value: Value) -> None:
        self.sweep.store(name, *self.locate(name), value)

    def load_as(self, name: str, dtype: str) -> Value:
        return convert(self.load(name), dtype).named(name)

    def load(self, name: str) -> Value:
        """Load in the array's own dtype. Out of bounds, a parameter is 0 and others undefined."""
        source = self.sweep.source
        array = source.array(name, self.sweep.context.dtypes[name])
        offset, mask = self.locate(name)
        if name in PARAMETERS and self._has_own_layout(name):
            offset = self.broadcast(offset)
        template = "tl.load({} + {}"
        if mask:
            template += ", {}, 0.0" if name in PARAMETERS else ", {}"
        if self.is_reread:
            # This names the default, and so keeps the compiler from merging the two loads.
            template += ', cache_modifier=".ca"'
        values = [array, offset, *filter(None, [mask])]
        return source.emit(template + ")", *values, hoist=not self.loads_in_loop)

    def _has_own_layout(self, name: str) -> bool:
        """Whether an array has a value for each thread along the innermost axis.

        Unless it is loaded as a full tile, Triton lays it out to suit its own load, and may convert
        all other values to that layout through shared memory.
        """
        axis = self.sweep.axes[-1]
        return axis.stride(name) == 1 and axis.block >= self.sweep.tiling.threads

    def only(self, condition: Value) -> "Tile":
        """The same tile, whose loads and stores skip the positions where `condition` is false."""
        return replace(self, condition=all_of([self.condition, condition]))

    def only_whole_segment(self) -> "Tile":
        """The same tile, which is left out unless the program has all of its segment."""
        sweep, axis = self.sweep, self.sweep.tiling.cut_axis
        assert axis
        is_short = sweep.shaped(sweep.piece.length) <= sweep.integer("window", axis.window)
        return self.only(is_short & (sweep.shaped(sweep.piece.number) < 1))

    def once_per_statistic(self) -> "Tile":
        """The same tile, of which only the place of each statistic's first value is left."""
        conditions = []
        for i, axis in enumerate(self.sweep.axes):
            if axis.sums_into(STATISTIC):
                chunk = self.sweep.piece.number if axis.segmentation else self.sweep.chunks[i]
                conditions.append(self.sweep.shaped(chunk) < 1)
            elif len(axis.loops) > 1:
                conditions.append(self.parts(i)[1] < 1)
        is_first = all_of(conditions)
        return self.only(is_first) if is_first else self

    def zero_outside(self, value: Value) -> Value:
        """A full-sized tile that is `value` in bounds, and zero out of bounds."""
        mask = all_of(list(self.masks.values()))
        return self.broadcast(value.where(mask, 0) if mask else value)

    def false_outside(self, condition: Value) -> Value:
        """A full-sized tile that is `condition` in bounds, and false out of bounds."""
        return self.broadcast(all_of([*self.masks.values(), condition]) or condition)

    def reduced_mask(self) -> Value | None:
        """Where the tile is in bounds along the axes that a statistic is summed over."""
        axes = self.sweep.axes
        return all_of([mask for i, mask in self.masks.items() if axes[i].sums_into(STATISTIC)])

    def broadcast(self, value: Value) -> Value:
        """Repeat a value along the axes that it is broadcast over, so that it can be summed."""
        return self.sweep.source.emit(f"tl.broadcast_to({{}}, {self.sweep.tiling.shape})", value)

    def parts(self, i: int) -> list[Value]:
        """Split the index along axis `i` into an index for each of its loops."""
        index = self.indices[i]
        if len(self.sweep.axes[i].loops) == 1:
            return [index]
        return [index // self.sweep.fold(i), index % self.sweep.fold(i)]

    def locate(self, name: str) -> tuple[Value, Value | None]:
        """The offsets into an array, and the mask of those that are in bounds."""
        offset, mask = self.locate_in_segment(name)
        sweep, strides = self.sweep, self.sweep.segment_strides
        if name not in strides:
            return offset, mask
        multiple = alignment(strides[name], sweep.tiling.multiple(name))
        step = sweep.integer(f"{name}_segment_stride", strides[name], multiple)
        return sweep.piece.segment * step + offset, mask

    def locate_in_segment(self, name: str) -> tuple[Value, Value | None]:
        """`locate`, as if the program had the first segment's elements of that array."""
        sweep, layout = self.sweep, self.sweep.layout(name)
        multiple = sweep.tiling.multiple(name)
        # The size of the batch chooses which outer loop a tile spans. So a parameter that varies
        # along one of them is indexed along all, or the compiler would lay it out in two ways.
        varies = any(axis.batched and axis.stride(name) for axis in sweep.axes)
        skips_batch = name in PARAMETER_GRADIENTS or (name in PARAMETERS and not varies)
        # A mask that is broadcast over rows is still loaded as a full tile. Otherwise Triton would
        # give it its own layout, and convert the values to that layout through shared memory.
        repeats = name == "mask" and sweep.axes[-1].stride(name) == 1
        terms, masks = [], [self.condition]
        for i, axis in enumerate(sweep.axes):
            stride = axis.stride(name)
            # A batch of one has stride 0, and must get the code of any other.
            stays = (axis.batched and not skips_batch) or (repeats and axis.block > 1)
            if stride == 0 and not stays:
                continue
            masks.append(self.masks.get(i))
            if stride == 1 and axis.contiguous:
                terms.append(self.indices[i])
            elif stride is not None:
                step = sweep.integer(f"{layout}_stride{i}", stride, alignment(stride, multiple))
                terms.append(self.indices[i] * step)
            else:
                for k, (loop, index) in enumerate(zip(axis.loops, self.parts(i), strict=True)):
                    if stride := loop.strides[name]:
                        terms.append(index * sweep.integer(f"{layout}_stride{i}_{k}", stride))
        terms.sort(key=lambda term: term.depth)
        offset = reduce(operator.add, terms) if terms else sweep.zero
        return offset, all_of(masks)


def load(tiles: list[Tile], names: Sequence[str]) -> list[Tile]:
    for tile, name in product(tiles, names):
        tile.load(name)
    return tiles


def all_of(masks: Sequence[Value | None]) -> Value | None:
    present = sorted(dict.fromkeys(filter(None, masks)), key=lambda mask: mask.depth)
    return reduce(operator.and_, present) if present else None
