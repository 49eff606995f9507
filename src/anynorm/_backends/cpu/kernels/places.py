"""The places in a sweep (chunk, line, position, table entry), and the operands found at each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from ...._plan.dtypes import ITEMSIZE
from ..jit.spans import Span
from ..jit.trace import INDEX, Code, Scope, Type, Value, Variable
from ..jit.vector import Memory
from .frame import Frame

Range = tuple[Value, Value]  # The first index, and the one after the last.
Block = Range  # Of lines.


class Total(NamedTuple):
    """The name of a float64 table."""

    name: str


class SweepView(Protocol):
    """What a place needs to know of its sweep. `Sweep` describes these members."""

    frame: Frame
    code: Code
    compute: str
    counts_bytes: bool

    def base(self, name: str) -> Memory: ...
    def stride(self, name: str, loop: str) -> Value: ...
    def locate(self, name: str, line: "Line") -> Memory: ...
    def table(self, name: str | Total) -> Memory: ...
    def lookup(self, name: str, at: "Position") -> Value: ...
    def spread(self, memory: Memory, span: Span) -> Value: ...
    def add_up(self, name: str, at: "Position", value: Value) -> None: ...


class Chunk(NamedTuple):
    """A range of each reduced loop. It is reduced by one thread, to one partial result."""

    number: Value
    run: Range
    inner: Range
    copy: Value  # Which copy of the parameter gradients' partial sums it adds to.

    @property
    def runs(self) -> Value:
        return self.run[1] - self.run[0]


class Line:
    """One stretch of the innermost loop. Whatever is constant along it is read once, up front."""

    def __init__(self, sweep: SweepView, run: Value, statistic: Value | None = None) -> None:
        self.sweep, self.run, self.statistic = sweep, run, statistic
        self.skipped: Value | int = 0  # The elements by which `onward` has advanced its addresses.
        self.scope = Scope(sweep.code)
        self.locate: Callable[[str], Memory] = partial(sweep.locate, line=self)

    def memory(self, name: str) -> Memory:
        return self.scope.once(name, lambda: self.locate(name))

    def onward(
        self,
        count: Value,
        runs: Value | int,
        statistics: Value | int = 0,
        elements: Value | int = 0,
        hoisted: Scope | None = None,
    ) -> Iterator["Line"]:
        """Loop over `count` lines from this one on, so many runs, statistics and elements apart.

        Each operand's address advances from line to line. Computing it from the indices would take
        as long as a short line does. The distances are computed at the scope `hoisted`, if the
        steps are known there already.
        """
        sweep, code = self.sweep, self.sweep.code
        before, cursors = Scope(code), dict[str, Variable]()

        def locate(name: str) -> Memory:
            first = self.memory(name)
            cursors[name] = before.once(name, lambda: code.variable(first.address))
            return first._replace(address=cursors[name].value)

        def distance(name: str) -> Value:
            """In bytes, and hidden from LLVM, so that to advance takes a single addition."""
            steps = {"run": runs, "tile": statistics, "inner": elements}
            total = sum(step * sweep.stride(name, loop) for loop, step in steps.items())
            return code.like(total * ITEMSIZE[self.memory(name).dtype], INDEX).opaque()

        run, skipped = code.variable(self.run), code.variable(self.skipped, INDEX)
        statistic = None if self.statistic is None else code.variable(self.statistic)
        for _ in code.range(0, count, full=True):
            line = Line(sweep, run.value, None if statistic is None else statistic.value)
            line.locate, line.skipped = locate, skipped.value
            yield line
            run.value += runs
            skipped.value += elements
            if statistic is not None:
                statistic.value += statistics
            for name, cursor in cursors.items():
                step = (hoisted or self.scope).once((name, before), partial(distance, name))
                cursor.value = line.memory(name).address.advance(step)


@dataclass
class Position:
    """One span of one line. `at[name]` is an operand or a table there, in the compute dtype."""

    line: Line
    span: Span
    copies: Mapping[str, Memory] = field(default_factory=dict)  # To be read in place of operands.

    def __contains__(self, name: object) -> bool:
        return name in self.line.sweep.frame.operands

    def __getitem__(self, name: str) -> Value:
        line, span = self.line, self.span
        sweep = line.sweep
        if name in self.copies:
            return self.copies[name].plus(line.skipped).load(span).to(sweep.compute)
        operand = sweep.frame.operands.get(name)
        if operand is None or operand.access == "strided":
            return sweep.lookup(name, self)
        if operand.access == "uniform":
            return line.scope.once(
                (name, span.width), lambda: sweep.spread(line.memory(name), span)
            )
        return self.memory(name).load(span).to(sweep.compute)

    def __setitem__(self, name: str, value: Value) -> None:
        """Store to an output, non-temporally if the schedule wants that and the line is aligned."""
        frame, first, non_temporal = self.line.sweep.frame, self.span.first, None
        if frame.operands[name].access == "summed":
            return self.line.sweep.add_up(name, self, value)
        if first and self.span.streaming and frame.operands[name].access == "vector":
            memory, start, width = self.line.memory(name), first.start, first.width
            non_temporal = first.scope.once(
                ("non_temporal", name),
                lambda: (frame.geometry.non_temporal > 0) & memory.plus(start).aligned(width),
            )
        elif self.span.streaming and self.span.count is not None:
            non_temporal = frame.geometry.non_temporal > 0
        self.store(name, value, non_temporal)

    def store(self, name: str, value: Value, non_temporal: Value | None) -> None:
        frame, memory = self.line.sweep.frame, self.memory(name)
        stored = memory.store(self.span, value, non_temporal, exact=self.is_exact(name))
        if name == "y" and frame.checksum:
            frame.checksum.add(memory.plus(self.span.start).address, stored, self.span)

    def is_exact(self, name: str) -> bool:
        """Whether an output's values have been rounded to its dtype already."""
        return name == "sum" and ("pre_add" in self or "pre_gate" not in self)

    def memory(self, name: str, ahead: Value | None = None) -> Memory:
        """Where an operand's line starts, or so many elements `ahead` of that."""
        first = self.span.first

        def find() -> Memory:
            return self.line.memory(name).plus(0 if ahead is None else ahead)

        if first is None or self.line.scope.opened > first.scope.opened:
            return find()
        # LLVM keeps a copy of the address in a register if it is used in this loop alone. The
        # original it would often reload from the stack, or compute again, in every iteration.
        return first.scope.once((name, ahead), lambda: find().opaque())

    def ones(self) -> Value:
        """1 where the mask is true and 0 elsewhere, in the type that counts are summed in."""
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
        # The mask is constant along the line. LLVM would turn a select on it into a branch, so the
        # value is combined with all ones or all zeros instead.
        bits = f"i{value.type.bits}"

        def ones() -> Value:
            flag = memory.load_flags(Span(code.constant(INDEX, 0)))
            return code.like(0 - flag.to(bits), Type(bits, span.width))

        kept = value.view(bits) & line.scope.once(("mask", bits, span.width), ones)
        return kept.view(value.type.element)


@dataclass
class Entry:
    """Some entries of the tile's tables, and where their statistics lie in the operands."""

    sweep: SweepView
    slot: Span  # In the tables.
    span: Span  # In the operands, counted from their `offsets`.
    offsets: dict[str, Value] = field(default_factory=dict)

    def __getitem__(self, name: str | Total) -> Value:
        return self.sweep.table(name).load(self.slot)

    def __setitem__(self, name: str | Total, value: Value) -> None:
        self.sweep.table(name).store(self.slot, value)

    def memory(self, name: str) -> Memory:
        return self.sweep.base(name).plus(self.offsets[name])
