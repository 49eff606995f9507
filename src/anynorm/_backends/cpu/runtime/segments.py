"""The launcher of a plan with segments. It runs each segment as a call of the dense kernel.

So a segment has the geometry, and the bits, that its own length gives it. `tiling/segments.py`
defines tasks, costs and long segments.

To the driver, the loop over the segments is itself a kernel, with these steps:

    CLEAR      Find each task's segments.
    REDUCE     Each thread runs the short segments of its tasks, by itself.
    MAIN       The calling thread runs the long segments, each with the whole team.
    COLLECT    Add up the tasks' sums.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from .... import _system
from ...._plan.dtypes import ITEMSIZE
from ...._plan.plan import KernelKey
from ...._plan.spec import round_up
from ..jit.access import fence, load, row, store
from ..jit.instruction_sets import InstructionSet
from ..jit.numbers import Number, traced
from ..jit.spans import Span, spans
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import Memory
from ..tiling import choose_tiling
from ..tiling.geometry import HEADER, Step, Table
from ..tiling.schedule import SHARE_GAP_BYTES
from ..tiling.segments import SegmentSchedule, key_of_one_segment, plan_of_one_segment
from .launcher import Arguments, geometry_words

NO_MEMORY, WRONG_OFFSETS = 1, 2  # What the launcher returns if it fails.

# A thread keeps the geometry of this many lengths, since computing one takes as long as a small
# segment does.
_KEPT_GEOMETRIES = 64
_SUMS = Type("float64", 8)


def trace_segment_launcher(
    key: KernelKey,
    instruction_set: InstructionSet,
    words: Sequence[str],
    tables: Mapping[str, Table],
) -> str:
    """`launch(row)`, as `trace_launcher` gives it. `words` and `tables` are the dense kernel's."""
    code = Code("launch", [ADDRESS], INDEX)
    call = _Call(code.arguments[0], key, instruction_set, words, tables)
    status = code.variable(WRONG_OFFSETS, INDEX)
    with code.when(call.has_sound_offsets()):
        status.value = 0
        steps = code.define("steps", partial(_trace_steps, key, instruction_set, words, tables))
        shares = {Step.CLEAR: 1, Step.REDUCE: call.schedule.shares, Step.MAIN: 1}
        shares[Step.COLLECT] = 1 if call.schedule.summed else 0
        header: dict[str, Any] = {f"shares.{step.name}": count for step, count in shares.items()}
        header |= call.given.header | {"kernel": Number(steps), "scratch": call.scratch_bytes}
        geometry = row(code, [traced(code, header[name]) for name in HEADER])
        arguments = row(code, [geometry, code.arguments[0], status.address])
        failed = code.call(INDEX, call.given.driver, arguments)
        status.value |= failed
    return code.finish(status.value)


def _trace_steps(key: KernelKey, *kernel: Any) -> str:
    """The function that the driver takes for a kernel."""
    code = Code("steps", [ADDRESS, ADDRESS, INDEX, INDEX])
    arguments, scratch, step, share = code.arguments
    given, status = (load(arguments.advance(word, 8), ADDRESS) for word in (1, 2))
    steps = _Steps(_Call(given, key, *kernel), scratch, share, status)
    with code.when(step.equals(Step.CLEAR)):
        steps.find_tasks()
    with code.when(step.equals(Step.REDUCE) | step.equals(Step.MAIN)):
        steps.run_segments(are_long=step.equals(Step.MAIN))
        fence(code)
    with code.when(step.equals(Step.COLLECT)):
        steps.collect()
    return code.finish()


class _Call:
    """The launcher's arguments, and what follows from them."""

    def __init__(
        self,
        given: Value,
        key: KernelKey,
        instruction_set: InstructionSet,
        words: Sequence[str],
        tables: Mapping[str, Table],
    ) -> None:
        self.code, self.key, self.instruction_set = given.code, key, instruction_set
        self.words, self.tables = words, tables
        self.given = Arguments(given, key)
        self.plan = plan = self.given.plan
        assert plan.segments
        self.segments, self.rows = (traced(self.code, size) for size in plan.segments[:2])
        self.strides = {name: traced(self.code, s) for name, s in plan.segments.strides.items()}
        self.dtypes = {name: dtype for name, dtype, _ in key.operands}
        self.schedule = schedule = SegmentSchedule(plan, self.given.header["team"])

        # Scratch memory has two words and the sums of each task, and then each share's own part:
        # one segment's gradients, and the kept geometries, each after the length that it is for.
        self.sums_offset = 2 * 8 * (schedule.tasks + 1)
        self.shares_offset = self.sums_offset + 8 * schedule.tasks * schedule.sums
        own = 8 * (schedule.sums + _KEPT_GEOMETRIES * (1 + len(words)))
        self.share_bytes = round_up(own, 64) + SHARE_GAP_BYTES
        self.scratch_bytes = self.shares_offset + schedule.shares * self.share_bytes

    def offset(self, index: Value | int) -> Value:
        dtype = self.dtypes["segments"]
        address = self.given.addresses["segments"]
        bits = Type(f"i{8 * ITEMSIZE[dtype]}")
        value = load(address.advance(self.strides["segments"] * index, ITEMSIZE[dtype]), bits)
        if dtype.startswith("u") or bits == INDEX:
            return value.to(INDEX.element)
        return self.code.emit(INDEX, f"sext {value} to {INDEX}")

    def has_sound_offsets(self) -> Value:
        code = self.code
        is_sound = code.variable(self.offset(0).equals(0))
        for segment in code.range(0, self.segments, full=True):
            is_sound.value &= self.offset(segment) <= self.offset(segment + 1)
        return is_sound.value & self.offset(self.segments).equals(self.rows)

    def operand(self, name: str, segment: Value | int = 0) -> Memory:
        first = Memory(self.given.addresses[name], self.dtypes[name], self.instruction_set)
        return first.plus(self.strides[name] * segment)


class _Steps:
    def __init__(self, call: _Call, scratch: Value, share: Value, status: Value) -> None:
        self.call, self.code, self.share, self.status = call, call.code, share, status
        plan, schedule, value = call.plan, call.schedule, partial(traced, call.code)
        self.tasks, self.long_rows = value(schedule.tasks), value(schedule.long_rows)
        self.parameters, self.sums = value(plan.parameters), value(schedule.sums)
        self.statistics, self.row_count = value(plan.size // plan.count), value(plan.count)
        self.row_count //= call.rows
        assert call.key.segments
        strides, steps = plan.loops[call.key.segments.loop].strides, plan.steps_per_row
        self.row_strides = {name: value(stride * steps) for name, stride in strides.items()}

        self.task_table = scratch
        self.task_sums = Memory(scratch.advance(value(call.sums_offset)), "float64")
        own = scratch.advance(value(call.shares_offset) + share * value(call.share_bytes))
        self.gradients, self.geometries = Memory(own, "float64"), own.advance(self.sums, 8)

    def find_tasks(self) -> None:
        """Note each task's first segment, and the cost of all short segments before that."""
        call, code = self.call, self.code
        start_rows = traced(code, call.schedule.start_rows)
        task_cost = traced(code, call.schedule.task_cost)
        noted, short_cost = code.variable(0, INDEX), code.variable(0, INDEX)

        def note(segment: Value, end: Value) -> None:
            for task in code.range(noted.value, end):
                store(self._first_segment(task), segment)
                store(self._cost_before(task), short_cost.value)
            noted.value = end

        for segment in code.range(0, call.segments, full=True):
            start = call.offset(segment)
            rows = call.offset(segment + 1) - start
            note(segment, (start + segment * start_rows) // task_cost + 1)
            short_cost.value += code.where(rows < self.long_rows, rows + start_rows, 0)
        note(call.segments, self.tasks + 1)

    def run_segments(self, are_long: Value) -> None:
        """The long segments of all tasks, or the short ones of this share's."""
        call, code = self.call, self.code
        team = code.where(are_long, traced(code, call.given.header["team"]), 1)
        for slot in code.range(0, _KEPT_GEOMETRIES, full=True):
            store(self._kept_geometry(slot), code.constant(INDEX, 0))
        for task in code.range(0, self.tasks, full=True):
            first, end = (load(self._first_segment(each), INDEX) for each in (task, task + 1))
            first = code.where(are_long, code.max(first, end - 1), first)
            is_own = self._owns(task)
            with code.when(is_own & ~are_long):
                _fill(self.task_sums.plus(task * self.sums), self.sums, 0)
            for segment in code.range(code.where(are_long | is_own, first, end), end):
                start = call.offset(segment)
                rows = call.offset(segment + 1) - start
                with code.when((rows >= self.long_rows).equals(are_long)):
                    for is_empty in code.branch(rows.equals(0)):
                        if is_empty:
                            self._clear(segment)
                        else:
                            self._run(segment, start, rows, team)
                            self._add_gradients(task)

    def collect(self) -> None:
        code = self.code
        for index, name in enumerate(self.call.schedule.summed):
            for span in _spans(self.parameters):
                total = code.variable(0, _SUMS)
                for task in code.range(0, self.tasks, full=True):
                    sums = self.task_sums.plus(task * self.sums + index * self.parameters)
                    total.value += sums.load(span)
                self.call.operand(name).store(span, total.value)

    def _owns(self, task: Value) -> Value:
        """Whether the middle of a task lies in this share's part of the short segments' cost."""
        start, stop, whole = (
            load(self._cost_before(each), INDEX) for each in (task, task + 1, self.tasks)
        )
        shares = traced(self.code, self.call.schedule.shares)
        return ((start + stop) * shares // (2 * whole + 1)).equals(self.share)

    def _run(self, segment: Value, start: Value, rows: Value, team: Value) -> None:
        call, code, summed = self.call, self.code, self.call.schedule.summed
        dense, addresses = key_of_one_segment(call.key), []
        for name in dense.arrays:
            memory = call.operand(name, segment).plus(start * self.row_strides[name])
            if name in summed:
                memory = self.gradients.plus(summed.index(name) * self.parameters)
            addresses.append(memory.address)
        arguments = row(code, [self._geometry(rows, team), *addresses])
        with code.when(code.call(INDEX, call.given.driver, arguments) > 0):
            store(self.status, code.constant(INDEX, NO_MEMORY))
        if "count" in self._outputs() and "count" not in dense.names:
            count = (rows * self.row_count).to("float64")
            _fill(call.operand("count", segment), self.statistics, count)

    def _geometry(self, rows: Value, team: Value) -> Value:
        """The address of the dense kernel's geometry for a segment of so many rows."""
        call, code = self.call, self.code
        kept = self._kept_geometry(rows % _KEPT_GEOMETRIES)
        with code.when(~load(kept, INDEX).equals(rows)):
            length: Any = Number(rows)
            tiling = choose_tiling(plan_of_one_segment(call.plan, length), call.instruction_set)
            header = call.given.header | {"team": Number(team)}
            words = geometry_words(
                code, tiling, call.words, call.tables, header, _system.cache_bytes
            )
            for index, word in enumerate([rows, *words]):
                store(kept.advance(index, 8), word)
        return kept.advance(8)

    def _add_gradients(self, task: Value) -> None:
        if self.call.schedule.summed:
            for span in _spans(self.sums):
                self.task_sums.plus(task * self.sums).add(span, self.gradients.load(span))

    def _clear(self, segment: Value) -> None:
        for name, size in self._outputs().items():
            _fill(self.call.operand(name, segment), size, 0)

    def _outputs(self) -> dict[str, Value]:
        """The outputs that each segment has for itself, with their sizes."""
        key = self.call.key
        found = dict.fromkeys(key.parameter_gradients, self.parameters)
        if key.reduces_segments:
            found |= dict.fromkeys(key.written_statistics, self.statistics)
        return {name: size for name, size in found.items() if name not in self.call.schedule.summed}

    def _first_segment(self, task: Value) -> Value:
        return self.task_table.advance(2 * task, 8)

    def _cost_before(self, task: Value) -> Value:
        return self.task_table.advance(2 * task + 1, 8)

    def _kept_geometry(self, slot: Value) -> Value:
        return self.geometries.advance(slot * (1 + len(self.call.words)), 8)


def _spans(size: Value) -> Iterator[Span]:
    return spans(size.code, 0, size, _SUMS.lanes, paired=False)


def _fill(memory: Memory, size: Value, value: Value | float) -> None:
    for span in _spans(size):
        memory.store(span, size.code.like(value, _SUMS))
