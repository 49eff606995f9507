"""The canonical form that every back end runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

from .job import Formula, Scalars
from .operands import PARAMETER_GRADIENTS
from .spec import TensorSpec

# How an operand lies along the innermost loop: with stride 1, with stride 0, or with stride 1
# along the run instead. "strided" is anything, and only for what is read once per statistic or
# column: the statistics, and the parameters of a column sweep. A mask is never "transposed".
# "summed" is the gradient of a broadcast add, summed along the lane in rows or the run in columns,
# and dense along all the other loops.
Access = Literal["vector", "uniform", "transposed", "strided", "summed"]

OUTER_LOOPS = 3
_LOOPS = OUTER_LOOPS + 3  # With the run, the lane and the fold.


class Loop(NamedTuple):
    size: int
    strides: dict[str, int]  # For every operand, in elements; 0 where it broadcasts.


class Operand(NamedTuple):
    name: str
    dtype: str
    access: Access


class KernelKey(NamedTuple):
    """All that a compiled kernel depends on. No size is in it."""

    formula: Formula
    sweep: Literal["rows", "columns"]
    # Whether the parameters vary along the loop that is summed first: the lane in rows, the run in
    # columns. If they do not, their gradients are the very sums that dx needs.
    crosswise: bool
    operands: tuple[Operand, ...]
    # Whether columns may take several lines as one: no stream has gaps between them, and nothing
    # differs from line to line. It changes the order of additions, so a job that is part of
    # another follows that one.
    joins_lines: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands)

    @property
    def parameter_gradients(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in PARAMETER_GRADIENTS)

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands if operand.access == "summed")

    @property
    def plan_numbers(self) -> int:
        """The length of `Plan.numbers`."""
        return _LOOPS * (1 + len(self.operands)) + 1


class Copy(NamedTuple):
    """An operand that the loops cannot reach, and the dense stand-in that they see instead."""

    name: str
    spec: TensorSpec
    home: str | None  # An output whose memory the stand-in borrows, to be overwritten in place.


@dataclass(frozen=True)
class Plan:
    """Loops, outermost first: `outer`, `run`, `lane`, `fold`.

    Rows: a statistic spans run and lane, and the fold has size 1.
    Columns: a statistic spans run and fold, and lane and fold together are the innermost loop.
    With crosswise parameters, columns have no fold and the parameters are uniform along the lane.

    All parameter gradients have the same strides, and fill `parameters` elements without gaps.
    An output may share its memory with an input of the same strides.
    """

    key: KernelKey
    scalars: Scalars
    outer: tuple[Loop, ...]  # Always OUTER_LOOPS of them, padded in front with size 1.
    run: Loop
    lane: Loop
    fold: Loop
    parameters: int
    copies: tuple[Copy, ...]

    @classmethod
    def from_numbers(cls, key: KernelKey, scalars: Scalars, numbers: Iterable[Any]) -> "Plan":
        """The inverse of `numbers`, for generated code, which gets them at run time."""
        each = iter(numbers)
        *outer, run, lane, fold = (
            Loop(next(each), {name: next(each) for name in key.names}) for _ in range(_LOOPS)
        )
        return cls(key, scalars, tuple(outer), run, lane, fold, next(each), ())

    @property
    def numbers(self) -> list[int]:
        """Every size and stride, in a flat list whose layout depends on the key alone."""
        numbers = []
        for size, strides in self.loops:
            numbers += [size, *(strides[name] for name in self.key.names)]
        return [*numbers, self.parameters]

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
