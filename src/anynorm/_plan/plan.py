"""The `Plan`: a job as a fixed nest of loops, which is what every back end runs.

A *stream* is an operand that may be as large as the input. A *line* is the innermost loop of a
column sweep, at one step of its run. `Plan` defines the sweeps and the loops.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, NamedTuple

from .job import Formula, Scalars
from .operands import COEFFICIENT_GRADIENTS, PARAMETER_GRADIENTS, STATISTICS, SUMS
from .spec import TensorSpec

# How a kernel steps through an operand:
#   - "vector": with stride 1 along the innermost loop.
#   - "uniform": with stride 0 along the innermost loop.
#   - "transposed": with stride 1 along the run instead. A mask is never transposed.
#   - "strided": with any stride. This is only for operands that are read once per statistic or
#     column: the statistics, and the parameters of a column sweep.
#   - "summed": the gradient of a broadcast add. It is summed along the lane in a row sweep or along
#     the run in a column sweep, and is dense along all the other loops.
Access = Literal["vector", "uniform", "transposed", "strided", "summed"]

OUTER_LOOPS = 3
_LOOPS = OUTER_LOOPS + 3  # The outer loops, the run, the lane and the fold.
_RUN, _LANE = OUTER_LOOPS, OUTER_LOOPS + 1  # Their places among those.


class Loop(NamedTuple):
    size: int
    strides: dict[str, int]  # For every operand, in elements; 0 where it broadcasts.


class Operand(NamedTuple):
    name: str
    dtype: str
    access: Access


class SegmentKey(NamedTuple):
    loop: int  # The one of `Plan.loops` that the offsets cut. The rows are its outermost axis.
    sums_gradients: bool  # Whether all segments add to the same parameter gradients.


class Segments(NamedTuple):
    """A loop around all the others, which leaves each segment its own rows; see `segments.py`."""

    size: int  # The number of segments.
    rows: int
    strides: dict[str, int]  # From segment to segment. That of a stream is 0.


class KernelKey(NamedTuple):
    """All that a compiled kernel depends on. No size is in it."""

    formula: Formula
    sweep: Literal["rows", "columns"]
    # Whether the parameters vary along the loop that is summed first: the lane in rows, the run in
    # columns. If they do not, their gradients are the very sums that dx needs.
    crosswise: bool
    operands: tuple[Operand, ...]
    # Whether a column sweep may treat several consecutive lines as one longer line. That needs
    # every stream to have no gap between lines, and no other operand to differ between them. It
    # changes the order of additions, so a job that is part of another follows that one's choice.
    joins_lines: bool = False
    # Whether the kernel adds the checksum of `y`, which has no gaps, to the array "checksum".
    takes_checksum: bool = False
    segments: SegmentKey | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands)

    @property
    def arrays(self) -> tuple[str, ...]:
        """All whose addresses a kernel gets: the operands, and any that no loop steps through."""
        return (*self.names, "checksum") if self.takes_checksum else self.names

    @property
    def parameter_gradients(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in PARAMETER_GRADIENTS)

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands if operand.access == "summed")

    @property
    def written_statistics(self) -> tuple[str, ...]:
        """The float64 outputs that have a value for each statistic."""
        written: tuple[str, ...] = () if self.formula.constant else (*STATISTICS, "count")
        if self.formula.step == "backward":
            written = (*SUMS, *COEFFICIENT_GRADIENTS)
        return tuple(name for name in self.names if name in written)

    @property
    def reduces_segments(self) -> bool:
        """Whether each segment has statistics of its own, which span its rows."""
        reduced = (_RUN, _LANE) if self.sweep == "rows" else (_RUN,)
        return self.segments is not None and self.segments.loop in reduced

    @property
    def plan_numbers(self) -> int:
        """The length of `Plan.numbers`."""
        of_segments = 2 + len(self.operands) if self.segments else 0
        return _LOOPS * (1 + len(self.operands)) + 1 + of_segments


class Copy(NamedTuple):
    """An operand whose strides do not suit the loops, and the dense copy that they use instead."""

    name: str
    spec: TensorSpec
    # The output whose memory holds the copy until the kernel overwrites it, or None to allocate.
    home: str | None


@dataclass(frozen=True)
class Plan:
    """A nest of loops. From the outermost, they are `outer`, `run`, `lane` and `fold`.

    In a row sweep, the innermost loop is reduced. A statistic spans the run and the lane, and the
    fold has size 1. Layer norm of a contiguous input is an example.

    In a column sweep, each step of the lane has its own statistic, which spans the run and the
    fold. The lane and the fold together form the innermost loop. Channels-last group norm is an
    example: the run is the pixels, the lane the groups, and the fold the channels of a group. If
    the key is `crosswise`, there is no fold and the parameters are uniform along the lane.

    All parameter gradients have the same strides, and fill `parameters` elements without gaps. An
    output may share its memory with an input of the same strides.
    """

    key: KernelKey
    scalars: Scalars
    outer: tuple[Loop, ...]  # Always OUTER_LOOPS of them, padded in front with size 1.
    run: Loop
    lane: Loop
    fold: Loop
    parameters: int
    copies: tuple[Copy, ...]
    constants: dict[str, Any] = field(default_factory=dict)  # The job's.
    # Those of "run", "lane" and "fold" that visit a batch or spatial axis. A back end that compiles
    # sizes into its kernels should not do so with theirs.
    variable_loops: tuple[str, ...] = ()
    # Whether a statistic spans both the batch and spatial axes, as in batch norm of images.
    pools_batch: bool = False
    # Whether other operators run between such calls, and evict their operands from the caches.
    in_model: bool = False
    # With these, the loops are those of one sample that has all the rows.
    segments: Segments | None = None
    # In the plan of a single segment, the values of all segments. They share the caches.
    packed_size: int | None = None

    @classmethod
    def from_numbers(cls, key: KernelKey, scalars: Scalars, numbers: Iterable[Any]) -> "Plan":
        """The inverse of `numbers`, for generated code, which gets them at run time."""
        each = iter(numbers)
        *outer, run, lane, fold = (
            Loop(next(each), {name: next(each) for name in key.names}) for _ in range(_LOOPS)
        )
        parameters, segments = next(each), None
        if key.segments:
            segments = Segments(next(each), next(each), {name: next(each) for name in key.names})
        return cls(key, scalars, tuple(outer), run, lane, fold, parameters, (), segments=segments)

    @property
    def numbers(self) -> list[int]:
        """Every size and stride, in a flat list whose layout depends on the key alone."""
        numbers = []
        for size, strides in self.loops:
            numbers += [size, *(strides[name] for name in self.key.names)]
        numbers.append(self.parameters)
        if self.segments:
            size, rows, strides = self.segments
            numbers += [size, rows, *(strides[name] for name in self.key.names)]
        return numbers

    def with_loop_size(self, index: int, size: int) -> "Plan":
        """This plan with another size of one of its `loops`."""
        loops = list(self.loops)
        loops[index] = loops[index]._replace(size=size)
        *outer, run, lane, fold = loops
        return replace(self, outer=tuple(outer), run=run, lane=lane, fold=fold)

    @property
    def steps_per_row(self) -> int:
        """Those of the loop that segments cut. It may visit further axes inside the rows."""
        assert self.segments and self.key.segments
        return self.loops[self.key.segments.loop].size // self.segments.rows

    @property
    def loops(self) -> tuple[Loop, ...]:
        return (*self.outer, self.run, self.lane, self.fold)

    @property
    def size(self) -> int:
        return prod(loop.size for loop in self.loops)

    @property
    def count(self) -> int:
        """The number of values behind one statistic, masked ones included."""
        return self.run.size * (self.lane if self.key.sweep == "rows" else self.fold).size
