"""A program's view of its arrays: indices, masks, loads, stores and sums, for any tiling."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import gcd
from typing import NamedTuple

from ..._plan.operands import PARAMETER_GRADIENTS, PARAMETERS
from .arithmetic import convert
from .source import Kernel, Source, Term, Value
from .tiling import Tiling

# Indices are int32 below this. It is half of their range, which leaves room for the masked
# positions past an axis's end.
NARROW_REACH = 1 << 30


class Context(NamedTuple):
    """What the kernels of one launch sequence share."""

    dtypes: Mapping[str, str]  # Of every array, scratch included.
    compute: str
    interpreted: bool


class Sweep:
    """One kernel's traversal of its tiling: which tiles a program visits, and sums over them."""

    def __init__(self, name: str, tiling: Tiling, context: Context) -> None:
        self.tiling, self.axes, self.context = tiling, tiling.axes, context
        self.source = Source("anynorm_" + name, context.interpreted)
        self.index_type = "int32" if tiling.reach() < NARROW_REACH else "int64"
        self.zero = self.source.emit(f"tl.full((), 0, tl.{self.index_type})", dtype=self.index_type)
        self._tiled = [i for i, axis in enumerate(self.axes) if axis.block > 1]
        self._layouts: dict[tuple[tuple[int, ...], ...], str] = {}
        self._partials: dict[str, int] = {}
        self._chunks = self._locate()
        self.first = self._tile()

    def integer(self, name: str, value: int, multiple: int = 1) -> Value:
        return self.source.integer(name, value, self.index_type, multiple)

    def layout(self, name: str) -> str:
        """The first array seen with the strides of `name`. Such arrays share stride arguments."""
        strides = tuple(tuple(loop.strides[name] for loop in axis.loops) for axis in self.axes)
        return self._layouts.setdefault(strides, name)

    def each(self, body: Callable[["Tile"], Sequence[Value]], reads: Sequence[str]) -> list[Value]:
        """Run `body` on the program's tiles, and add what it returns, position by position.

        `reads` are loaded first, for all the unrolled tiles at once. That keeps enough loads in
        flight, and puts them before the stores to any output that shares their memory.
        """

        def visit(tiles: list[Tile]) -> list[Value]:
            for tile in tiles:
                for name in reads:
                    tile.load(name)
            return [reduce(operator.add, terms) for terms in zip(*map(body, tiles), strict=True)]

        tiling, loop_axis = self.tiling, self.tiling.loop_axis
        if loop_axis is None:
            return visit([self.first])
        start = self._first_tile(loop_axis)
        stop = (start + self._steps).call(
            "minimum", self.integer("tiles", self.axes[loop_axis].tiles)
        )
        with self.source.loop(start, stop, tiling.unroll, tiling.stages) as step:
            terms = visit([self._tile(step + k if k else step) for k in range(tiling.unroll)])
            return [self.source.accumulate(term, tiling.shape) for term in terms]

    def total(self, value: Value, result: str, function: str = "sum") -> Value:
        """Sum a whole tile over the axes that `result` does not vary along."""
        for dimension, i in enumerate(self._tiled):
            if self.axes[i].sums_into(result):
                value = value.call(function, options=f"{dimension}, keep_dims=True")
        return value

    def origin(self, result: str) -> "Tile":
        """A tile with only the first position of each of this program's sums into `result`."""
        indices, masks = dict(self.first.indices), dict(self.first.masks)
        for i, axis in enumerate(self.axes):
            if axis.sums_into(result):
                indices[i] = self._first_tile(i) * axis.block
                masks.pop(i, None)
        return Tile(self, indices, masks)

    def extent(self, result: str) -> Value:
        """The number of positions in each of this program's sums, in float64."""
        lengths = [
            (self._size(i) - self._first_tile(i) * axis.block).call(
                "minimum", self._steps * axis.block if i == self.tiling.loop_axis else axis.block
            )
            for i, axis in enumerate(self.axes)
            if axis.sums_into(result)
        ]
        return reduce(operator.mul, lengths, self.zero + 1).to("float64")

    def store_partial(self, name: str, value: Value, result: str) -> None:
        """Store this program's partial sums in its row of `name`. Rows are laid out as `result`."""
        size = self.tiling.size(result)
        self._partials[name] = self.tiling.partial_sums(result) * size
        row = self.zero
        for i, axis in enumerate(self.axes):
            if axis.sums_into(result):
                row = row * self.integer(f"chunks{i}", axis.chunks) + self._chunks[i]
                continue
            for k, (loop, index) in enumerate(zip(axis.loops, self.first.parts(i), strict=True)):
                if loop.strides[result] == 0:
                    row = row * self.integer(f"size{i}_{k}", loop.size) + index
        offset, mask = self.first.locate(result)
        folded = [self.first.masks.get(i) for i, a in enumerate(self.axes) if len(a.loops) > 1]
        row_size = self.integer(f"{self.layout(result)}_size", size, self.tiling.multiple(result))
        offset += row * row_size
        self.store(name, offset, _all([mask, *folded]), value)

    def store(self, name: str, offset: Value, mask: Value | None, value: Value) -> None:
        array = self.source.array(name, self.context.dtypes[name])
        values = [array, self._shaped(offset), convert(value, array.dtype), *filter(None, [mask])]
        self.source.do("tl.store({} + {}, {}" + (", {})" if mask else ")"), *values)

    def barrier(self) -> None:
        self.source.do("tl.debug_barrier()")

    def finish(self) -> Kernel:
        return self.source.finish(self.tiling, self._partials)

    @property
    def _steps(self) -> Value:
        assert self.tiling.loop_axis is not None
        return self.integer("steps", self.axes[self.tiling.loop_axis].steps)

    def _shaped(self, index: Value) -> Value:
        """Make a scalar into a tile of one element: not every Triton operation can mix the two."""
        return index + self.source.emit(
            f"tl.full({[1] * len(self._tiled)}, 0, tl.int32)", dtype="int32"
        )

    def _size(self, i: int) -> Value:
        return self.integer(f"size{i}", self.axes[i].size, self.axes[i].multiple)

    def _locate(self) -> list[Value]:
        """The index of this program's chunk along each axis."""
        program = "tl.program_id(0)"
        if self.tiling.reverse:
            program = f"tl.num_programs(0) - 1 - {program}"
        rest = self.source.emit(program, dtype="int32")
        chunks = [self.zero] * len(self.axes)
        divided = [i for i, axis in enumerate(self.axes) if axis.chunks > 1 or axis.batched]
        for i in reversed(divided[1:]):
            count = self.integer(f"chunks{i}", self.axes[i].chunks).to("int32")
            chunks[i], rest = (rest % count).to(self.index_type), rest // count
        if divided:
            chunks[divided[0]] = rest.to(self.index_type)
        return chunks

    def _first_tile(self, i: int) -> Value:
        return self._chunks[i] * self._steps if i == self.tiling.loop_axis else self._chunks[i]

    def _tile(self, step: Value | None = None) -> "Tile":
        indices, masks = {}, {}
        for i, axis in enumerate(self.axes):
            index = step if step and i == self.tiling.loop_axis else self._first_tile(i)
            if axis.block > 1:
                place = ", ".join(":" if i == other else "None" for other in self._tiled)
                within = self.source.emit(f"tl.arange(0, {axis.block})[{place}]", dtype="int32")
                index = index * axis.block + within
            elif i == self.tiling.loop_axis:
                index = self._shaped(index)
            if axis.block > 1 or i == self.tiling.loop_axis:
                masks[i] = index < self._size(i)
            indices[i] = index
        return Tile(self, indices, masks)


class Tile:
    """A block of positions. Values loaded from an array have size 1 where it is broadcast."""

    def __init__(self, sweep: Sweep, indices: dict[int, Value], masks: dict[int, Value]) -> None:
        self.sweep, self.indices, self.masks = sweep, indices, masks

    def __getitem__(self, name: str) -> Value:
        return convert(self.load(name), self.sweep.context.compute)

    def __setitem__(self, name: str, value: Value) -> None:
        self.sweep.store(name, *self.locate(name), value)

    def load(self, name: str) -> Value:
        """Load in the array's own dtype. Out of bounds, a parameter is 0 and others undefined."""
        source = self.sweep.source
        array = source.array(name, self.sweep.context.dtypes[name])
        offset, mask = self.locate(name)
        if mask is None:
            return source.emit("tl.load({} + {})", array, offset)
        other = ", 0.0" if name in PARAMETERS else ""
        return source.emit("tl.load({} + {}, {}" + other + ")", array, offset, mask)

    def inside(self, value: Value, otherwise: Term = 0) -> Value:
        """A full-sized tile that is `value` in bounds, and `otherwise` out of bounds."""
        mask = _all(list(self.masks.values()))
        return value.where(mask, otherwise) if mask else value

    def within(self, condition: Value) -> Value:
        """A full-sized tile that is `condition` in bounds, and false out of bounds."""
        return _all([*self.masks.values(), condition]) or condition

    def parts(self, i: int) -> list[Value]:
        """Split the index along axis `i` into an index for each of its loops."""
        index, loops = self.indices[i], self.sweep.axes[i].loops
        return [index] if len(loops) == 1 else [index // loops[1].size, index % loops[1].size]

    def locate(self, name: str) -> tuple[Value, Value | None]:
        """The offsets into an array, and the mask of those that are in bounds."""
        sweep, layout = self.sweep, self.sweep.layout(name)
        multiple = sweep.tiling.multiple(name)
        is_parameter = name in (*PARAMETERS, *PARAMETER_GRADIENTS)
        # A mask that is broadcast over rows is still loaded as a full tile. Otherwise Triton would
        # give it its own layout, and convert the values to that layout through shared memory.
        repeats = name == "mask" and sweep.axes[-1].stride(name) == 1
        terms, masks = [], []
        for i, axis in enumerate(sweep.axes):
            stride = axis.stride(name)
            if stride == 0 and (is_parameter or not (axis.batched or repeats) or axis.block == 1):
                continue
            masks.append(self.masks.get(i))
            if stride == 1 and axis.contiguous:
                terms.append(self.indices[i])
            elif stride is not None:
                step = sweep.integer(f"{layout}_stride{i}", stride, gcd(stride, multiple))
                terms.append(self.indices[i] * step)
            else:
                for k, (loop, index) in enumerate(zip(axis.loops, self.parts(i), strict=True)):
                    if stride := loop.strides[name]:
                        terms.append(index * sweep.integer(f"{layout}_stride{i}_{k}", stride))
        terms.sort(key=lambda term: term.depth)
        return reduce(operator.add, terms) if terms else sweep.zero, _all(masks)


def _all(masks: list[Value | None]) -> Value | None:
    present = sorted(filter(None, masks), key=lambda mask: mask.depth)
    return reduce(operator.and_, present) if present else None
