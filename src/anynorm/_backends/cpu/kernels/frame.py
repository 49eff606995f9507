"""What a kernel is called with: `kernel(call, scratch, step, share)`.

`call` holds the address of the geometry and then those of the operands. The geometry is a row of
64-bit words that stays the same from call to call: `HEADER`, then whichever words the kernel asked
for by name while it was traced. The schedule supplies their values.
"""

from enum import IntEnum
from typing import NamedTuple

from ...._plan.dtypes import ITEMSIZE
from ...._plan.plan import KernelKey
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import VECTOR_BYTES, Memory, load


class Step(IntEnum):
    """A call's steps, in order. The shares of one step are independent of each other."""

    CLEAR = 0  # Zero the slots.
    REDUCE = 1  # Only in a split schedule; otherwise MAIN reduces too.
    MAIN = 2
    COLLECT = 3  # Add the slots up.


HEADER = ("kernel", "parallel", "team", "scratch", *(f"shares.{step.name}" for step in Step))

# The loops as kernels see them. The last kept one is cut into tiles. `inner` is the lane of a row
# sweep and the fold of a column sweep, whose lane is kept.
KEPT = ("kept0", "kept1", "kept2", "tile")
REDUCED = ("run", "inner")


def width(key: KernelKey) -> int:
    return VECTOR_BYTES // ITEMSIZE[key.formula.compute]


def counts(key: KernelKey) -> bool:
    """Whether the last of a kernel's sums is the number of values that its mask leaves."""
    return "mask" in key.names and key.formula.step != "backward"


def slot_dtype(key: KernelKey) -> str:
    """That of the tasks' own sums of parameter gradients. Weights along rows make those large, and
    then a task has so few rows that they need be no wider than its tallies."""
    return key.formula.compute if key.sweep == "rows" and key.crosswise else "float64"


class PartialSums(NamedTuple):
    """Partial sums of gradients of one shape, as (slot, gradient, element). No two shares add to
    the same place."""

    names: tuple[str, ...]
    memory: Memory
    size: Value
    copies: Value

    def first(self, name: str) -> Memory:
        return self.memory.plus(self.names.index(name) * self.size)

    def offset(self, slots: Value) -> Value:
        return slots * len(self.names) * self.size


class Frame:
    def __init__(self, key: KernelKey) -> None:
        self.code = Code("kernel", [ADDRESS, ADDRESS, INDEX, INDEX])
        self._call, self._scratch, self.step, self.share = self.code.arguments
        self.key = key
        self.operands = {operand.name: operand for operand in key.operands}
        self.words = dict.fromkeys(HEADER, INDEX)
        self.tables: dict[str, int] = {}  # Those that each share has, with their itemsizes.

    def __getitem__(self, name: str) -> Value:
        return self._word(name, INDEX)

    def number(self, name: str, dtype: str, lanes: int = 0) -> Value:
        code, type = self.code, Type(dtype, lanes)
        word = self._word(name, Type("float64"))
        return code.entry.once((name, type), lambda: code.like(word.to(dtype), type))

    def operand(self, name: str) -> Memory:
        slot = 1 + list(self.operands).index(name)
        address = self.code.entry.once(slot, lambda: load(self._call.advance(slot, 8), ADDRESS))
        return Memory(address, self.operands[name].dtype)

    def shared(self, name: str, dtype: str) -> Memory:
        """Scratch that all shares see."""
        return Memory(self._scratch.advance(self[f"offset.{name}"]), dtype)

    def partial_sums(self, name: str) -> PartialSums:
        """Those that the gradient `name` is among."""
        key = self.key
        if name in key.summed:
            kind, names, dtype = "summed", key.summed, "float64"
        else:
            kind, names, dtype = "gradients", key.parameter_gradients, slot_dtype(key)
        return PartialSums(
            names, self.shared(kind, dtype), self[f"{kind}.size"], self[f"{kind}.slots"]
        )

    def table(self, name: str, dtype: str) -> Memory:
        """Scratch of this share's own. The schedule sizes it by the part of `name` before a dot."""
        self.tables[name] = ITEMSIZE[dtype]

        def address() -> Value:
            return self._scratch.advance(self.share * self["private"] + self[f"offset.{name}"])

        return Memory(self.code.entry.once(("table", name), address), dtype, scratch=True)

    def portion(self, total: Value, granule: Value | int = 1) -> tuple[Value, Value]:
        """This share's part of a range, cut at multiples of `granule`."""
        geometry = load(self._call, ADDRESS)
        shares = load(geometry.advance(self.step + HEADER.index("shares.CLEAR"), 8), INDEX)
        granules = (total + granule - 1) // granule
        start, stop = ((self.share + end) * granules // shares * granule for end in (0, 1))
        return start, self.code.min(stop, total)

    def _word(self, name: str, type: Type) -> Value:
        self.words.setdefault(name, type)

        def read() -> Value:
            return load(load(self._call, ADDRESS).advance(list(self.words).index(name), 8), type)

        return self.code.entry.once(("word", name), read)
