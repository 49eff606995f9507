"""Transposing a block of memory through registers."""

from ...._plan.dtypes import ITEMSIZE
from ..jit.access import load, store, store_non_temporal
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import VECTOR_BYTES, Memory


def transpose(
    source: Memory,
    target: Memory,
    strides: tuple[Value, Value],
    rows: Value,
    columns: Value,
    non_temporal: Value,
    follow_source: bool,
) -> None:
    """Copy `source[row, column]` to `target[column, row]`, in the order that suits one of them.

    With `non_temporal`, a followed target that is made of whole cache lines bypasses the caches.
    """
    itemsize = ITEMSIZE[source.dtype]
    name = f"transpose_{itemsize}_{'in' if follow_source else 'out'}"
    # A function of its own: inlined for each operand and pass, it doubled the compile time.
    function = rows.code.define(name, lambda: _trace(name, itemsize, follow_source))
    rows.code.call(
        None, function, source.address, target.address, *strides, rows, columns, non_temporal
    )


def _trace(name: str, itemsize: int, follow_source: bool) -> str:
    code = Code(name, [ADDRESS] * 2 + [INDEX] * 5)
    source, target, source_stride, target_stride, rows, columns, wanted = code.arguments
    element, side = f"i{8 * itemsize}", 16 // itemsize
    whole_rows, whole_columns = rows & -(2 * side), columns & -side
    ends = target.to("i64") | (target_stride | rows) * itemsize
    non_temporal = (wanted > 0) & (ends % VECTOR_BYTES).equals(0)

    def read(row: Value, column: Value, lanes: int) -> Value:
        return load(source.advance(row * source_stride + column, itemsize), Type(element, lanes))

    def place(row: Value, column: Value) -> Value:
        return target.advance(column * target_stride + row, itemsize)

    def block(row: Value, column: Value) -> None:
        # Shuffles across the two halves of a register are slow, so the loads fill the halves.
        parts = [read(row + i, column, side) for i in range(2 * side)]
        vectors = [parts[i].pick(range(2 * side), parts[i + side]) for i in range(side)]
        for _ in range(side.bit_length() - 1):
            vectors = [
                vectors[i].pick(_interleaved(side, first), vectors[i + side // 2])
                for i in range(side // 2)
                for first in (0, side // 2)
            ]
        # A block of halves writes to eight lines at once, too many to keep apart from the caches.
        for past in [False] if follow_source or itemsize == 2 else code.branch(non_temporal):
            for i, vector in enumerate(vectors):
                (store_non_temporal if past else store)(place(row, column + i), vector)

    loops = [(0, whole_rows, 2 * side), (0, whole_columns, side)][:: 1 if follow_source else -1]
    for outer in code.range(*loops[0]):
        for inner in code.range(*loops[1]):
            block(*((outer, inner) if follow_source else (inner, outer)))
    for row in code.range(code.where(whole_columns < columns, 0, whole_rows), rows):
        for column in code.range(code.where(row < whole_rows, whole_columns, 0), columns):
            store(place(row, column), read(row, column, 0))
    return code.finish()


def _interleaved(side: int, first: int) -> list[int]:
    return [
        half + first + i + other
        for half in (0, side)
        for i in range(side // 2)
        for other in (0, 2 * side)
    ]
