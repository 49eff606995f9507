"""What a kernel is called with: `kernel(call, scratch, step, share)`.

`call` holds the address of the geometry (see `tiling/geometry.py`), and then those of the operands.
"""

from typing import NamedTuple

from ...._plan.dtypes import ITEMSIZE
from ...._plan.plan import KernelKey
from ..jit.access import load
from ..jit.instruction_sets import InstructionSet
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import Memory
from ..tiling.geometry import FLOAT, HEADER, Geometry, Table, TableKind
from ..tiling.loops import partial_sum_dtype
from .checksum import Checksum


class PartialSums(NamedTuple):
    """Partial sums of gradients of one shape, laid out as (copy, gradient, element).

    Tasks that add to the same element have a copy each, so no two threads write to one place.
    """

    names: tuple[str, ...]
    memory: Memory
    size: Value
    copies: Value

    def first(self, name: str) -> Memory:
        return self.memory.plus(self.names.index(name) * self.size)

    def offset(self, copy: Value) -> Value:
        """The number of elements from the first copy to this one."""
        return copy * len(self.names) * self.size


def word_type(name: str) -> Type:
    return Type("float64") if name.startswith(FLOAT) else INDEX


class _LoadedWords(dict[str, Value]):
    """Loads each word of the geometry at the kernel's start, once the trace asks for it."""

    def __init__(self, call: Value) -> None:
        self._call, self.order = call, list(HEADER)

    def __missing__(self, name: str) -> Value:
        if name not in self.order:
            self.order.append(name)

        def read() -> Value:
            address = load(self._call, ADDRESS).advance(self.order.index(name), 8)
            return load(address, word_type(name))

        return self._call.code.entry.once(("word", name), read)


class Frame:
    """A kernel that is being traced, and its arguments."""

    def __init__(self, key: KernelKey, instruction_set: InstructionSet) -> None:
        self.code = Code("kernel", [ADDRESS, ADDRESS, INDEX, INDEX])
        self._call, self._scratch, self.step, self.share = self.code.arguments
        self.key, self.instruction_set = key, instruction_set
        self.operands = {operand.name: operand for operand in key.operands}
        loaded = _LoadedWords(self._call)
        self.geometry = Geometry(loaded)
        self.words = loaded.order  # The names of those that the kernel has read so far.
        self.tables: dict[str, Table] = {}  # Those that each share has, by name.
        self.checksum = Checksum(self._address("y")) if key.takes_checksum else None

    def number(self, word: Value, dtype: str, lanes: int = 0) -> Value:
        """A float64 word of the geometry, converted and broadcast."""
        code, type = self.code, Type(dtype, lanes)
        return code.entry.once((word.name, type), lambda: code.like(word.to(dtype), type))

    def operand(self, name: str) -> Memory:
        return Memory(self._address(name), self.operands[name].dtype, self.instruction_set)

    def publish_checksum(self) -> None:
        if self.checksum:
            self.checksum.publish(self._address("checksum"))

    def shared(self, offset: Value, dtype: str) -> Memory:
        """Scratch that all shares see."""
        return Memory(self._scratch.advance(offset), dtype, self.instruction_set)

    def partial_sums(self, name: str) -> PartialSums:
        """The partial sums that include those of the gradient `name`."""
        key = self.key
        if name in key.summed:
            words, names, dtype = self.geometry.summed, key.summed, "float64"
        else:
            words, names = self.geometry.gradients, key.parameter_gradients
            dtype = partial_sum_dtype(key)
        return PartialSums(names, self.shared(words.offset, dtype), words.size, words.copies)

    def table(self, name: str, dtype: str, *, kind: TableKind) -> Memory:
        """Scratch of this share's own, of `Tiling.lengths[kind]` elements."""
        self.tables[name] = Table(kind, ITEMSIZE[dtype])

        def address() -> Value:
            own = self.share * self.geometry.private_bytes
            return self._scratch.advance(own + self.geometry.table_offsets[name])

        return Memory(
            self.code.entry.once(("table", name), address),
            dtype,
            self.instruction_set,
            scratch=True,
        )

    def piece(self, loop: str, index: Value) -> tuple[Value, Value]:
        """The range of one of the pieces that the tiling has cut `loop` into."""
        words = self.geometry.loop(loop)
        start = index * words.step
        return start, self.code.min(start + words.step, words.size)

    def portion(self, total: Value, granule: Value | int = 1) -> tuple[Value, Value]:
        """This share's part of a range, cut at multiples of `granule`."""
        geometry = load(self._call, ADDRESS)
        shares = load(geometry.advance(self.step + HEADER.index("shares.CLEAR"), 8), INDEX)
        granules = (total + granule - 1) // granule
        start, stop = ((self.share + end) * granules // shares * granule for end in (0, 1))
        return start, self.code.min(stop, total)

    def _address(self, name: str) -> Value:
        word = 1 + self.key.arrays.index(name)
        return self.code.entry.once(word, lambda: load(self._call.advance(word, 8), ADDRESS))
