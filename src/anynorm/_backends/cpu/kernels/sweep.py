"""What the row and column sweeps share: chunks, tables, and the merging of partial results.

A sweep works on one tile (see `tiles.py`). Each chunk of the tile reduces to a *partial*. Partials
merge in order, in float64, into *tables* with an entry for each statistic (rows) or lane (columns).
The tables are then applied to the chunks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from ...._plan.operands import IN_SUM, INPUT_STREAMS, STREAMS
from ..jit.spans import Span
from ..jit.trace import INDEX, Code, Scope, Type, Value, Variable
from ..jit.vector import Memory
from ..tiling.costs import dx_can_keep_dz, is_costly
from ..tiling.geometry import Step
from ..tiling.loops import KEPT, counts, width
from .frame import Frame
from .places import Chunk, Entry, Line, Position, Total
from .stash import STASH, Stash
from .tiles import Tile

Factors = tuple[Value, ...]  # A term of a sum: one value, or two to be multiplied.
Source = Callable[[Position], Value]
Terms = Callable[[Position], Sequence[Factors]]
WeightAt = Callable[[Position | Entry], Value | None]  # None if there is no weight.
Combine = Callable[[Sequence[Value], Sequence[Value], Value], Sequence[Value]]
Write = Callable[[Position], Sequence[Factors]]  # Returns the terms of crosswise gradients.

_BESIDE_DZ = (*IN_SUM, "dsum")  # The streams that ds is computed from, once dz is known.


class Sweep(ABC):
    def __init__(self, frame: Frame, tile: Tile) -> None:
        key = frame.key
        self.frame, self.geometry, self.key, self.tile = frame, frame.geometry, key, tile
        self.statistics, self.split = tile.statistics, frame.geometry.split > 0
        self.code: Code = frame.code
        self.formula, self.compute = key.formula, key.formula.compute
        self.width = width(key)  # Of the logical vector, which fixes the order of additions.
        self.vector = Type(self.compute, self.width)
        self.span_width = self.width * frame.instruction_set.vectors_per_store
        # Whether spans are `paired` on any instruction set, and whether they are on this one.
        self.may_pair = frame.operands["x"].dtype == "bfloat16" and self.compute == "float32"
        self.paired = self.may_pair and frame.instruction_set.pairs_bfloat16
        self.streaming, self.has_mask = frame.geometry.streaming > 0, "mask" in frame.operands
        # Whether a mask's values are counted in 8-bit lanes.
        self.counts_bytes = counts(key) and frame.operands["mask"].access == "vector"
        self.scope = Scope(frame.code)  # For what is computed once for the tile.
        self._stash, self._stash_dtype = Stash(), self.compute
        self._outputs = [
            name
            for name, _, access in key.operands
            if name in STREAMS and name not in INPUT_STREAMS and access == "vector"
        ]

    def finishing(self) -> AbstractContextManager[None]:
        """For code that needs the partials of all chunks, which the REDUCE step must skip."""
        return self.code.when(self.frame.step.equals(Step.MAIN))

    def publishing(self) -> AbstractContextManager[None]:
        """For code that only one thread may run, though several may finish the same tile."""
        return self.code.when(self.tile.chunks[0].equals(0))

    def chunks(self, backwards: bool = False) -> Iterator[Chunk]:
        """Loop over this share's chunks of the tile."""
        first, last = self.tile.chunks
        for index in self.code.range(first, last, full=True):
            with self.within(chunk := self.chunk(first + last - 1 - index if backwards else index)):
                yield chunk

    def within(self, chunk: Chunk) -> AbstractContextManager[None]:
        """Keep loops over the tables to the entries that `chunk` has."""
        return nullcontext()

    def reducing(self) -> Iterator[Chunk]:
        """Loop over the chunks to reduce. A split schedule does that in a step of its own."""
        with self.code.when(self.frame.step.equals(Step.REDUCE) | ~self.split):
            yield from self.chunks()

    def chunk(self, index: Value) -> Chunk:
        frame, runs, inners = self.frame, self.geometry.loop("run"), self.geometry.loop("inner")
        run, inner = index // inners.pieces, index % inners.pieces
        copy = self.tile.copy + run * runs.copies + inner * inners.copies
        return Chunk(index, frame.piece("run", run), frame.piece("inner", inner), copy)

    def partial(self, chunk: Value | int, which: int) -> Memory:
        """One term of a chunk's partial: in shared scratch if the schedule is split."""
        frame, geometry = self.frame, self.geometry

        def start() -> Memory:
            shared = frame.shared(geometry.partials_offset, "float64")
            shared = shared.plus(self.tile.number * geometry.partials_per_tile)
            private = frame.table("partial", "float64", kind="partial")
            address = self.code.where(self.split, shared.address, private.address)
            return private._replace(address=address)

        row = geometry.sums_per_partial * chunk + which
        return self.scope.once("partials", start).plus(row * geometry.entries)

    def merge(
        self, names: Sequence[Total], combine: Combine, carried: Sequence[Total] = ()
    ) -> None:
        """Fill the tables `names` from the partials. `combine` gets the newest one's weight.

        The `carried` tables start at zero. `combine` gets and gives them after the others.
        """
        code = self.code
        for entry in self.entries():
            for which, name in enumerate(names):
                entry[name] = self.partial(0, which).load(entry.slot)
        for name in carried:
            with code.when(self.geometry.chunks > 1):
                for entry in self.entries():
                    entry[name] = code.constant(Type("float64"), 0)
        tables = [*names, *carried]
        seen = code.variable(self.count(self.chunk(code.constant(INDEX, 0))))
        for index in code.range(1, self.geometry.chunks):
            count = self.count(chunk := self.chunk(index))
            seen.value += count
            weight = count.to("float64") / seen.value.to("float64")
            with self.within(chunk):
                for entry in self.entries():
                    old = [entry[name] for name in tables]
                    new = [self.partial(index, n).load(entry.slot) for n in range(len(names))]
                    for name, *values in zip(tables, combine(old, new, weight), old, strict=True):
                        entry[name] = entry.span.select(*values)

    def table(self, name: str | Total) -> Memory:
        """A `Total` is a table of float64, and any other has the compute dtype."""
        if isinstance(name, Total):
            return self.frame.table(f"entry.total.{name.name}", "float64", kind="entry")
        return self.frame.table(f"entry.{name}", self.compute, kind="entry")

    def base(self, name: str) -> Memory:
        """An operand at the start of the tile; for a gradient, its first copy of partial sums."""
        if name == STASH:
            return self.frame.table(STASH, self._stash_dtype, kind="stash")

        def start() -> Memory:
            if name in (*self.key.parameter_gradients, *self.key.summed):
                memory = self.frame.partial_sums(name).first(name)
            else:
                memory = self.frame.operand(name)
            for loop, index in zip(KEPT, self.tile.origin, strict=True):
                memory = memory.plus(index * self.stride(name, loop))
            return memory

        return self.scope.once(("base", name), start)

    def in_copy(self, name: str, memory: Memory, copy: Value | None = None) -> Memory:
        """The same place in another copy of a gradient's partial sums, by default the task's."""
        partial_sums = self.frame.partial_sums(name)
        return memory.plus(partial_sums.offset(self.tile.copy if copy is None else copy))

    def stride(self, name: str, loop: str) -> Value:
        """In elements. All parameter gradients have the same strides."""
        gradients = self.key.parameter_gradients
        return self.geometry.loop(loop).strides[gradients[0] if name in gradients else name]

    def spread(self, memory: Memory, span: Span) -> Value:
        """The first element of `memory` in every lane."""
        return self.code.like(memory.get().to(self.compute), Type(self.compute, span.width))

    def doubles_spans(self, phase: str) -> bool:
        """Whether a pass begins each line with spans of twice the width. Their halves hide the
        latency of each other's exponentials. Paired tables suit only one width."""
        activation = self.formula.activation
        if activation is None or self.paired or not self.frame.instruction_set.doubles_activations:
            return False
        if self.formula.step != "backward":
            return phase == "apply" and is_costly(activation.value)
        # Backward's apply pass mostly finds dz in the stash.
        return phase == "reduce" and is_costly(activation.gradient)

    def accumulators(self, count: int, dtype: str) -> list[Variable]:
        """Zeros for `count` sums of a few dozen terms each.

        Under a mask the last one counts values, which needs no more than the compute dtype.
        """
        types = [Type(dtype, self.width) for _ in range(count)]
        if counts(self.key):
            types[-1] = Type("i8", self.width) if self.counts_bytes else self.vector
        return [self.code.variable(0, type) for type in types]

    def accumulate(self, sums: list[Variable], terms: Sequence[Factors], mask: Span | None) -> None:
        """Add each term to its sum, leaving out the lanes past the end of `mask`."""
        for total, factors in zip(sums, terms, strict=True):
            old = total.value
            new = add_term(old, factors)
            total.value = new if mask is None else mask.select(new, old)

    def prefetchable(self, phase: str) -> list[str]:
        """The streams that a pass may prefetch, if the schedule is `streaming`."""
        operands = self.frame.operands
        names = [n for n in self.reads(phase) if n != "mask" and operands[n].access == "vector"]
        return [*names, "dx"] if "dx" in self._stash.places else names

    def prefetched(self, phase: str) -> Iterator[str]:
        """Loop over those of them that it uses, which depends on whether dx keeps dz."""
        names, in_dx = self.prefetchable(phase), self._stash.places.get("dx")
        if in_dx is None:
            yield from names
            return
        is_spared = phase == "apply" and "dgate" not in self.frame.operands
        spared = [name for name in names if is_spared and name not in (*_BESIDE_DZ, "dx")]
        yield from (name for name in names if name not in (*spared, "dx"))
        for is_kept in self.code.branch(in_dx):
            yield from ["dx"] if is_kept else spared

    def prefetch_for_apply(self, at: Position) -> None:
        """An ordinary store must first read its cache line, so outputs are prefetched too."""
        for name in self.prefetched("apply"):
            at.memory(name, self.geometry.apply_ahead[name]).prefetch(at.span)
        with self.code.when(self.geometry.non_temporal.equals(0)):
            for name in self._outputs:
                at.memory(name, self.geometry.store_ahead[name]).prefetch(at.span)

    def reads(self, phase: str) -> list[str]:
        """The streams that the "reduce" or the "apply" pass reads."""
        names = [name for name in INPUT_STREAMS if name in self.key.names]
        if phase == "apply":
            return names
        # These only ever change the result.
        unread = ("dsum",) if self.formula.step == "backward" else ("residual", "gate")
        return [name for name in names if name not in unread]

    def stash(self, dtype: str) -> Stash:
        """The places for one value at each position of the tile."""
        places = {}
        if (fits := self.fits_stash()) is not None:
            places[STASH], self._stash_dtype = fits, dtype
        if dx_can_keep_dz(self.key):
            # An input may lie in dx: as a copy, or because a caller of the C library says so. Only
            # dy is not read again, and only if dz is all that comes of it.
            needs_dy = "dgate" in self.key.names or "dslope" in self.key.names
            dx, is_free = self.frame.operand("dx").address.to("i64"), self.geometry.dz_in_dx > 0
            for name in self.reads("apply"):
                if name != "dy" or needs_dy:
                    is_free &= ~dx.equals(self.frame.operand(name).address.to("i64"))
            places["dx"] = is_free
        self._stash = Stash(places)
        return self._stash

    @abstractmethod
    def fits_stash(self) -> Value | None:
        """Whether the tile fits its share's own stash and stays with that share. None is never."""

    @abstractmethod
    def count(self, chunk: Chunk) -> Value:
        """The number of values behind an entry of the chunk's partial."""

    @abstractmethod
    def locate(self, name: str, line: Line) -> Memory:
        """Where an operand's line starts."""

    @abstractmethod
    def lookup(self, name: str, at: Position) -> Value:
        """A table's entries for a position."""

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Loop over the tables, padding included."""

    def statistic_entries(self) -> Iterator[Entry]:
        """Loop over folded tables, to fill others with what is the same for a whole statistic."""
        return self.entries()

    @abstractmethod
    def placed_entries(self, names: Sequence[str]) -> Iterator[Entry]:
        """Loop over the tables, to exchange entries with the operands `names`."""

    @abstractmethod
    def moments(self, source: Source) -> None:
        """Reduce each chunk to the mean and variance of `source`, and its count under a mask."""

    @abstractmethod
    def sums(self, terms: Terms, names: Sequence[str], weight_at: WeightAt) -> None:
        """Reduce each chunk to the sums of `terms`, which `names` names."""

    @abstractmethod
    def finish_sums(self, names: Sequence[str], weight_at: WeightAt) -> None:
        """Fill the table `Total(name)` for each name, per statistic.

        Unless the parameters are crosswise, a sum that is named after a parameter gradient is
        added to that gradient on the way, and then all are multiplied by the weight.
        """

    @abstractmethod
    def fold(self, names: Sequence[Total]) -> None:
        """Merge the moments of the entries that share a statistic into one entry."""

    @abstractmethod
    def add_up(self, name: str, at: Position, value: Value) -> None:
        """Add `value` to a "summed" operand, where any other output would be stored."""

    @abstractmethod
    def apply(self, write: Write) -> None:
        """Visit every position of this share's chunks."""


def add(old: Sequence[Value], new: Sequence[Value], weight: Value) -> list[Value]:
    """The `Combine` of plain sums."""
    return [a + b for a, b in zip(old, new, strict=True)]


def add_term(total: Value, factors: Factors) -> Value:
    return total + factors[0] if len(factors) == 1 else total.code.intrinsic("fma", *factors, total)
