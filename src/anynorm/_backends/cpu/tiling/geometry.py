"""The *geometry*: the 64-bit words in which a call's sizes, strides and schedule reach its kernel.

Every word is declared here. The tiling and the schedule assign them, and a kernel reads them. In
memory, a kernel's geometry has the `HEADER`, and then the words that the kernel read while it was
traced, in that order.
"""

from enum import IntEnum
from typing import Generic, Literal, NamedTuple, TypeVar

from .loops import KEPT, REDUCED

T = TypeVar("T")  # A number for the schedule, and a traced value for a kernel.


class Step(IntEnum):
    """A call's steps, in order. The shares of one step are independent of each other."""

    CLEAR = 0  # Zero the partial sums of gradients.
    REDUCE = 1  # Only in a split schedule; otherwise MAIN reduces too.
    MAIN = 2
    COLLECT = 3  # Add up the copies of those partial sums.


HEADER = ("kernel", "parallel", "team", "scratch", *(f"shares.{step.name}" for step in Step))
FLOAT = "float."  # How the name of a float64 word begins. All others are integers.

TableKind = Literal["entry", "partial", "wide", "tally", "widened", "stash", "stage", "line"]


class Table(NamedTuple):
    """What the schedule needs to know of a table. The tiling has a length for each `kind`."""

    kind: TableKind
    itemsize: int


class _Words(Generic[T]):
    """Those of the words `by_name` whose names begin with `prefix`."""

    __slots__ = ("by_name", "prefix")  # So that assigning to a misspelt word raises.

    def __init__(self, by_name: dict[str, T], prefix: str = "") -> None:
        self.by_name, self.prefix = by_name, prefix


class _Family(_Words[T]):
    __slots__ = ()

    def __getitem__(self, member: str) -> T:
        return self.by_name[self.prefix + member]

    def __setitem__(self, member: str, value: T) -> None:
        self.by_name[self.prefix + member] = value


class _Field:
    def __init__(self, prefix: str = "") -> None:
        self.name = prefix

    def __set_name__(self, owner: type, name: str) -> None:
        self.name += name


class Word(_Field):
    """Declares one word."""

    def __get__(self, words: _Words[T], owner: type) -> T:
        return words.by_name[words.prefix + self.name]

    def __set__(self, words: _Words[T], value: T) -> None:
        words.by_name[words.prefix + self.name] = value


class WordForEach(_Field):
    """Declares a word for each operand, table or the like, to be indexed with its name."""

    def __get__(self, words: _Words[T], owner: type) -> _Family[T]:
        return _Family(words.by_name, f"{words.prefix}{self.name}.")


class LoopWords(_Words[T]):
    __slots__ = ()

    size = Word()
    step = Word()  # The indices in one piece.
    pieces = Word()
    copies = Word()  # From one piece's copy of the gradients' partial sums to the next piece's.
    strides = WordForEach()  # Of the operands and the stash, in elements.


class PartialSumWords(_Words[T]):
    __slots__ = ()

    offset = Word()  # In scratch memory, in bytes.
    size = Word()  # The elements of one gradient.
    copies = Word()


class Geometry(_Words[T]):
    __slots__ = ()

    # The header, which the driver reads.
    kernel = Word()  # Its address.
    parallel = Word()  # The address of the function that supplies threads.
    team = Word()  # The number of threads.
    scratch = Word()  # Its size in bytes.
    shares = WordForEach()  # Of each `Step`.

    # The numbers of the formula. The first four are the `Scalars`.
    eps = Word(FLOAT)
    slope = Word(FLOAT)
    offset = Word(FLOAT)
    out_scale = Word(FLOAT)
    constants = WordForEach(FLOAT)  # Those of the activations.
    count = Word(FLOAT)  # The values behind a statistic, masked ones included.
    per_count = Word(FLOAT)  # Its reciprocal.

    # The cuts.
    tasks = Word()
    tiles = Word()  # Along the last kept loop.
    chunks = Word()  # Of a tile.
    statistics = Word()  # Of a full tile.
    entries = Word()  # Of a tile's tables.
    sums_per_partial = Word()
    stash_values = Word()  # 0 if a tile does not fit the stash.

    # The schedule. The first five are 0 or 1.
    split = Word()  # Whether a tile's chunks are dealt out to several shares.
    streaming = Word()  # Whether to prefetch.
    non_temporal = Word()  # Whether to store past the caches.
    fences = Word()  # Whether the kernel must wait for such stores before it returns.
    dz_in_dx = Word()  # Whether backward's reduction leaves dz in dx, for the apply pass.
    reduce_ahead = WordForEach()  # How many elements of a stream ahead the reduction prefetches.
    apply_ahead = WordForEach()  # The same for the apply pass.
    store_ahead = WordForEach()  # The same for an output of that pass.

    # Scratch memory: each share's own tables, and then what all shares see.
    private_bytes = Word()  # Of one share's tables.
    table_offsets = WordForEach()  # Among those, in bytes.
    partials_offset = Word()  # Of the partials of a split schedule, in bytes.
    partials_per_tile = Word()  # In float64 values.

    # A row sweep alone. The first three are 0 or 1.
    runs_outside = Word()  # Whether to loop over the run outside the loop over the statistics.
    scattered = Word()  # Whether a statistic's lines lie far apart.
    by_line = Word()  # Whether lines are summed apart, because each has its own weight.
    segment_values = Word()
    group_lines = Word()
    batch_statistics = Word()  # How many are summed together.
    wide_slots = Word()  # Of a wide table.
    tally_values = Word()
    tally_stride = Word()  # From one line of a tally to the next.
    tally_rows = Word()  # After so many, the tallies are flushed.
    widened_values = Word()  # Of each widened parameter, or 0 if widening would not pay.

    # A column sweep alone.
    fold = Word()  # The neighbouring lanes that share a statistic.
    repeat = Word()  # The short lines that are joined into one.
    rest = Word()  # The lines that are left over from that.
    block_lines = Word()
    stage_stride = Word()  # From one line of a stage to the next.
    across = WordForEach()  # A transposed operand's stride from lane to lane.

    def loop(self, name: str) -> LoopWords[T]:
        assert name in KEPT or name in REDUCED, name
        return LoopWords(self.by_name, f"{name}.")

    @property
    def gradients(self) -> PartialSumWords[T]:
        """The partial sums of the parameters' gradients."""
        return PartialSumWords(self.by_name, "gradients.")

    @property
    def summed(self) -> PartialSumWords[T]:
        """Those of the "summed" operands."""
        return PartialSumWords(self.by_name, "summed.")
