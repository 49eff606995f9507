"""Where in a sweep a kernel stands, and what it can read and write there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..jit.spans import Span
from ..jit.trace import INDEX, Scope, Type, Value, Variable
from ..jit.vector import Memory

if TYPE_CHECKING:
    from .sweep import Sweep

Block = tuple[Value, Value]  # A range of lines.


class Total(NamedTuple):
    """The name of a float64 table."""

    name: str


class Chunk(NamedTuple):
    number: Value
    run: tuple[Value, Value]
    inner: tuple[Value, Value]
    copy: Value  # Which copy of the parameter gradients' partial sums it adds to.

    @property
    def runs(self) -> Value:
        return self.run[1] - self.run[0]


class Line:
    """One stretch of the innermost loop. Whatever is constant along it is read once, up front."""

    def __init__(self, sweep: "Sweep", run: Value, statistic: Value | None = None) -> None:
        self.sweep, self.run, self.statistic = sweep, run, statistic
        self.scope = Scope(sweep.code)
        self.locate: Callable[[str], Memory] = partial(sweep.locate, line=self)

    def memory(self, name: str) -> Memory:
        return self.scope.once(name, lambda: self.locate(name))

    def onward(
        self, count: Value, runs: Value | int, statistics: Value | int = 0
    ) -> Iterator["Line"]:
        """Loop over `count` lines from this one on, so many runs and statistics apart.

        Each operand has a cursor: to multiply its address out takes as long as a short line does.
        """
        sweep, code = self.sweep, self.sweep.code
        before, cursors = Scope(code), dict[str, Variable]()

        def locate(name: str) -> Memory:
            first = self.memory(name)
            cursors[name] = before.once(name, lambda: code.variable(first.address))
            return first._replace(address=cursors[name].value)

        def distance(name: str) -> Value:
            return runs * sweep.stride(name, "run") + statistics * sweep.stride(name, "tile")

        for index in code.range(0, count, full=True):
            statistic = None if self.statistic is None else self.statistic + index * statistics
            line = Line(sweep, self.run + index * runs, statistic)
            line.locate = locate
            yield line
            for name, cursor in cursors.items():
                step = self.scope.once(("step", name), partial(distance, name))
                cursor.value = line.memory(name).plus(step).address


@dataclass
class Position:
    """Operands and tables at one span of one line, in the compute dtype."""

    line: Line
    span: Span

    def __contains__(self, name: object) -> bool:
        return name in self.line.sweep.frame.operands

    def __getitem__(self, name: str) -> Value:
        line, span = self.line, self.span
        sweep = line.sweep
        operand = sweep.frame.operands.get(name)
        if operand is None or operand.access == "strided":
            return sweep.lookup(name, self)
        if operand.access == "uniform":
            return line.scope.once(
                (name, span.width), lambda: sweep.spread(line.memory(name), span)
            )
        return self.memory(name).load(span).to(sweep.compute)

    def __setitem__(self, name: str, value: Value) -> None:
        frame, first, non_temporal = self.line.sweep.frame, self.span.first, None
        if frame.operands[name].access == "summed":
            return self.line.sweep.add_up(name, self, value)
        if first and self.span.streaming and frame.operands[name].access == "vector":
            memory, start, width = self.line.memory(name), first.start, first.width
            non_temporal = first.scope.once(
                ("non_temporal", name),
                lambda: (frame["non_temporal"] > 0) & memory.plus(start).aligned(width),
            )
        self.memory(name).store(self.span, value, non_temporal, exact=name == "sum")

    def memory(self, name: str, ahead: Value | None = None) -> Memory:
        """Where an operand's line starts, or so many elements `ahead` of that."""
        first = self.span.first

        def find() -> Memory:
            return self.line.memory(name).plus(0 if ahead is None else ahead)

        if first is None or self.line.scope.opened > first.scope.opened:
            return find()
        # A copy that lives for this loop alone gets a register. The original is often read from
        # the stack in each round, or worked out again.
        return first.scope.once((name, ahead), lambda: find().opaque())

    def ones(self) -> Value:
        """1 where the mask is true, in the last type of `Sweep.accumulators`."""
        sweep = self.line.sweep
        if sweep.counts_bytes:
            return self.memory("mask").load_ones(self.span)
        return self.masked(sweep.code.constant(Type(sweep.compute, self.span.width), 1))

    def masked(self, value: Value) -> Value:
        """`value`, or 0 where the mask is false. It selects, since NaN times 0 is NaN."""
        line, span, mask = self.line, self.span, self.line.sweep.frame.operands.get("mask")
        if mask is None:
            return value
        memory, code = line.memory("mask"), span.code
        if mask.access == "vector":
            return code.where(self.memory("mask").load_flags(span), value, 0)
        # As bits: LLVM would make a branch of a select with one condition for all lanes.
        bits = f"i{value.type.bits}"

        def ones() -> Value:
            flag = memory.load_flags(Span(code.constant(INDEX, 0)))
            return code.like(0 - flag.to(bits), Type(bits, span.width))

        kept = value.view(bits) & line.scope.once(("mask", bits, span.width), ones)
        return kept.view(value.type.element)


@dataclass
class Entry:
    """Some entries of the tile's tables, and where their statistics lie in the operands."""

    sweep: "Sweep"
    slot: Span
    span: Span
    offsets: dict[str, Value] = field(default_factory=dict)

    def __getitem__(self, name: str | Total) -> Value:
        return self.sweep.table(name).load(self.slot)

    def __setitem__(self, name: str | Total, value: Value) -> None:
        self.sweep.table(name).store(self.slot, value)

    def memory(self, name: str) -> Memory:
        return self.sweep.base(name).plus(self.offsets[name])
