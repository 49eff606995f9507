"""Transposing a matrix in memory, in small blocks that pass through registers."""

from collections.abc import Iterator

from ....._plan.dtypes import ITEMSIZE
from ...jit.access import CACHE_LINE, load, store, store_non_temporal
from ...jit.spans import Span
from ...jit.trace import ADDRESS, INDEX, Code, Type, Value
from ...jit.vector import Memory

# Shuffles within this many bytes of a register are quick on every processor.
_SHUFFLE_BYTES = 16
_NARROWEST_REGISTER = 32  # Two of NEON's, side by side, cost no more than one after the other.
_SMALL_SIDE = 4  # That of the square blocks for a matrix that is too small for the usual ones.


class _Matrix:
    def __init__(self, address: Value, stride: Value, itemsize: int) -> None:
        self.itemsize, self._address = itemsize, address
        self._row_bytes = (stride * itemsize).opaque()
        self._three_rows_bytes = (self._row_bytes * 3).opaque()

    def down(self, row: Value, column: Value, count: int) -> Iterator[Value]:
        """The addresses of `count` elements of a column, from `row` on.

        Four share a base register. If LLVM could see through the opaque values, it would multiply
        each address out, in more instructions than the transposition itself has.
        """
        step = self._row_bytes
        base = self._address.advance(row * step).advance(column, self.itemsize)
        for first in range(0, count, 4):
            base = (base.advance(step, 4) if first else base).opaque()
            four = (
                base,
                base.advance(step),
                base.advance(step, 2),
                base.advance(self._three_rows_bytes),
            )
            yield from four[: count - first]

    def prefetch(self, row: Value, column: Value, count: int) -> None:
        for address in self.down(row, column, count):
            Memory(address, "bool").prefetch(Span(address.code.constant(INDEX, 0)))


def transpose(
    source: Memory,
    target: Memory,
    strides: tuple[Value, Value],
    rows: Value,
    columns: Value,
    non_temporal: Value,
    follow_source: bool,
) -> None:
    """Copy `source[row, column]` to `target[column, row]`. The two must not overlap.

    It goes through the source in the order of memory if `follow_source`, and otherwise through the
    target. Then its stores are non-temporal, if that is asked for and they fill whole cache lines.
    """
    itemsize = ITEMSIZE[source.dtype]
    vector_bytes = max(source.instruction_set.register_bytes, _NARROWEST_REGISTER)
    if not follow_source and itemsize >= 4:
        # Writing each cache line at one go gains up to a third with AVX2, most where the target's
        # rows are a power of two apart. A block of a half type would not fit the registers then.
        vector_bytes = CACHE_LINE
    name = f"transpose_{itemsize}_{'in' if follow_source else 'out'}"
    # A function of its own: inlined for each operand and pass, it doubles the compile time.
    function = rows.code.define(name, lambda: _trace(name, itemsize, vector_bytes, follow_source))
    rows.code.call(
        None, function, source.address, target.address, *strides, rows, columns, non_temporal
    )


def _trace(name: str, itemsize: int, vector_bytes: int, follow_source: bool) -> str:
    code = Code(name, [ADDRESS] * 2 + [INDEX] * 5)
    source_address, target_address, source_stride, target_stride, *rest = code.arguments
    rows, columns, wants_non_temporal = rest
    source = _Matrix(source_address, source_stride, itemsize)
    target = _Matrix(target_address, target_stride, itemsize)

    def copy(
        row: Value, column: Value, height: int, width: int, non_temporal: Value | None
    ) -> None:
        vectors = _transposed(source, row, column, height, width)
        for is_non_temporal in [False] if non_temporal is None else code.branch(non_temporal):
            write = store_non_temporal if is_non_temporal else store
            for address, vector in zip(target.down(column, row, width), vectors, strict=True):
                write(address, vector)

    height, width = vector_bytes // itemsize, _SHUFFLE_BYTES // itemsize
    non_temporal = None
    # A processor gathers non-temporal stores for only a few unfinished cache lines at a time.
    if not follow_source and vector_bytes == CACHE_LINE:
        ends = target_address.to("i64") | (target_stride | rows) * itemsize
        non_temporal = (wants_non_temporal > 0) & (ends % CACHE_LINE).equals(0)
    for is_large in code.branch((rows >= height) & (columns >= width)):
        if is_large:
            for row, column in _blocks(rows, columns, height, width, follow_source):
                copy(row, column, height, width, non_temporal)
                if follow_source:
                    # The blocks that share cache lines each prefetch a part of the rows below.
                    parts = CACHE_LINE // _SHUFFLE_BYTES
                    count, part = height // parts, column // width % parts
                    source.prefetch(row + height + part * count, column, count)
            continue
        for holds_a_square in code.branch((rows >= _SMALL_SIDE) & (columns >= _SMALL_SIDE)):
            side = _SMALL_SIDE if holds_a_square else 1
            for row, column in _blocks(rows, columns, side, side, follow_source):
                copy(row, column, side, side, None)
    return code.finish()


def _blocks(
    rows: Value, columns: Value, height: int, width: int, by_rows: bool
) -> Iterator[tuple[Value, Value]]:
    """Loop over the first row and column of each block. Those at the edges overlap the others."""

    def starts(size: Value, step: int) -> Iterator[Value]:
        last = size - step
        for start in size.code.range(0, size, step, full=True):
            yield size.code.min(start, last)

    if by_rows:
        for row in starts(rows, height):
            for column in starts(columns, width):
                yield row, column
    else:
        for column in starts(columns, width):
            for row in starts(rows, height):
                yield row, column


def _transposed(source: _Matrix, row: Value, column: Value, height: int, width: int) -> list[Value]:
    """A block's columns, as vectors.

    The block is a stack of squares. The loads put the squares side by side in each register, so
    that no shuffle has to cross from one to another.
    """
    piece = Type(f"i{8 * source.itemsize}", width)
    loaded = [load(address, piece) for address in source.down(row, column, height)]
    vectors = []
    for first in range(width):
        pieces = loaded[first::width]
        while len(pieces) > 1:
            pieces = [low.join(high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
        vectors.append(pieces[0])
    half = width // 2
    for _ in range(width.bit_length() - 1):
        vectors = [
            vectors[index].pick(_interleaved(height, width, first), vectors[index + half])
            for index in range(half)
            for first in (0, half)
        ]
    return vectors


def _interleaved(lanes: int, side: int, first: int) -> list[int]:
    """The shuffle that interleaves half of each square's lanes of two vectors, from `first` on."""
    return [
        square + first + lane + vector
        for square in range(0, lanes, side)
        for lane in range(side // 2)
        for vector in (0, lanes)
    ]
