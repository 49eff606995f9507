"""How the segments of a packed input are grouped into tasks, and dealt out to threads.

A segment's *cost* is its rows, and a few more for starting it. Laid end to end, the costs are cut
into equal stretches, and a task has the segments that start in one of them. Tasks fix the order in
which shared parameter gradients are added, so they do not depend on the thread count.

A *long* segment is run by the whole team, as a dense call is. It always reaches beyond its task's
stretch, so it is that task's last, and may run after all the others.
"""

from dataclasses import replace

from ...._plan.plan import KernelKey, Plan
from ...._plan.spec import ceil_div
from ..jit.conditionals import larger, smaller, where
from .common import TASK_VALUES
from .schedule import SHARE_VALUES

START_VALUES = 1024  # Starting a segment takes about as long as normalizing so many values.
MOST_TASKS = 512
# A task has at least this many values for each element of its sums of gradients, which keeps those
# below 4% of a float32 input.
VALUES_PER_SUM = 64
# A segment is long if it is more than this part of a share. Shares then differ by half of that.
LONG_PART = 4


class SegmentSchedule:
    """The sizes and thread count may be traced: see `jit/conditionals.py`."""

    def __init__(self, plan: Plan, threads: int) -> None:
        assert plan.segments and plan.key.segments
        self.segments, rows, _ = plan.segments
        row_values = plan.size // rows
        self.start_rows = ceil_div(START_VALUES, row_values)
        cost = rows + self.segments * self.start_rows

        self.summed = plan.key.parameter_gradients if plan.key.segments.sums_gradients else ()
        self.sums = len(self.summed) * plan.parameters  # The float64 values that a task adds to.
        tasks = cost * row_values // larger(TASK_VALUES, VALUES_PER_SUM * self.sums)
        self.tasks = larger(1, smaller(tasks, MOST_TASKS))
        self.task_cost = ceil_div(cost, self.tasks)

        self.shares = larger(1, smaller(threads, cost * row_values // SHARE_VALUES))
        long_rows = larger(cost // (LONG_PART * self.shares), 2 * SHARE_VALUES // row_values)
        self.long_rows = where(self.shares > 1, larger(long_rows, self.task_cost), rows + 1)

    def __str__(self) -> str:
        text = f"by segment: {self.tasks} task(s) on {self.shares} thread(s)"
        if self.shares > 1:
            return f"{text}, which share each segment of {self.long_rows} rows or more"
        return text


def key_of_one_segment(key: KernelKey) -> KernelKey:
    """That of the dense kernel which runs each segment."""
    if key.segments is None:
        return key
    summed = key.parameter_gradients if key.segments.sums_gradients else ()
    # Without a mask, a segment's own count is that of its loops.
    is_count_known = "mask" not in key.names and not key.formula.constant
    operands = tuple(
        operand._replace(dtype="float64") if operand.name in summed else operand
        for operand in key.operands
        if operand.name != "segments" and not (operand.name == "count" and is_count_known)
    )
    return key._replace(operands=operands, segments=None)


def plan_of_one_segment(plan: Plan, rows: int) -> Plan:
    assert plan.key.segments
    alone = plan.with_loop_size(plan.key.segments.loop, rows * plan.steps_per_row)
    return replace(alone, key=key_of_one_segment(plan.key), segments=None, packed_size=plan.size)
