"""What a kernel is called with: `kernel(call, scratch, step, share)`.

`call` holds the address of the geometry and then those of the operands. The *geometry* is an array
of 64-bit words with the call's sizes, strides and schedule. It starts with `HEADER`, and goes on
with whichever words the kernel asked for by name while it was traced. The schedule supplies their
values.
"""

from typing import NamedTuple

from ...._plan.dtypes import ITEMSIZE
from ...._plan.plan import KernelKey
from ..jit.access import load
from ..jit.instruction_sets import InstructionSet
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import Memory
from ..tiling.geometry import HEADER, Table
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


class Frame:
    """A kernel that is being traced, and its arguments. `frame[name]` is a word of the geometry."""

    def __init__(self, key: KernelKey, instruction_set: InstructionSet) -> None:
        self.code = Code("kernel", [ADDRESS, ADDRESS, INDEX, INDEX])
        self._call, self._scratch, self.step, self.share = self.code.arguments
        self.key, self.instruction_set = key, instruction_set
        self.operands = {operand.name: operand for operand in key.operands}
        self.words = dict.fromkeys(HEADER, INDEX)
        self.tables: dict[str, Table] = {}  # Those that each share has, by name.
        self.checksum = Checksum(self._address("y")) if key.takes_checksum else None

    def __getitem__(self, name: str) -> Value:
        return self._word(name, INDEX)

    def number(self, name: str, dtype: str, lanes: int = 0) -> Value:
        """A float64 word of the geometry, converted and broadcast."""
        code, type = self.code, Type(dtype, lanes)
        word = self._word(name, Type("float64"))
        return code.entry.once((name, type), lambda: code.like(word.to(dtype), type))

    def operand(self, name: str) -> Memory:
        return Memory(self._address(name), self.operands[name].dtype, self.instruction_set)

    def publish_checksum(self) -> None:
        if self.checksum:
            self.checksum.publish(self._address("checksum"))

    def shared(self, name: str, dtype: str) -> Memory:
        """Scratch that all shares see."""
        return Memory(self._scratch.advance(self[f"offset.{name}"]), dtype, self.instruction_set)

    def partial_sums(self, name: str) -> PartialSums:
        """The partial sums that include those of the gradient `name`."""
        key = self.key
        if name in key.summed:
            kind, names, dtype = "summed", key.summed, "float64"
        else:
            kind, names, dtype = "gradients", key.parameter_gradients, partial_sum_dtype(key)
        return PartialSums(
            names, self.shared(kind, dtype), self[f"{kind}.size"], self[f"{kind}.copies"]
        )

    def table(self, name: str, dtype: str, *, kind: str) -> Memory:
        """Scratch of this share's own, of `Tiling.lengths[kind]` elements."""
        self.tables[name] = Table(kind, ITEMSIZE[dtype])

        def address() -> Value:
            return self._scratch.advance(self.share * self["private"] + self[f"offset.{name}"])

        return Memory(
            self.code.entry.once(("table", name), address),
            dtype,
            self.instruction_set,
            scratch=True,
        )

    def piece(self, loop: str, index: Value) -> tuple[Value, Value]:
        """The range of one of the pieces that the tiling has cut `loop` into."""
        start = index * self[f"{loop}.step"]
        return start, self.code.min(start + self[f"{loop}.step"], self[f"{loop}.size"])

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

    def _word(self, name: str, type: Type) -> Value:
        self.words.setdefault(name, type)

        def read() -> Value:
            return load(load(self._call, ADDRESS).advance(list(self.words).index(name), 8), type)

        return self.code.entry.once(("word", name), read)
