"""The kernel that updates running statistics, as `Running` in `_plan/job.py` describes."""

from typing import NamedTuple

from ..jit.access import load
from ..jit.numbers import REAL
from ..jit.spans import Span, spans
from ..jit.trace import ADDRESS, BOOL, INDEX, Code, Type, Value
from ..jit.vector import Memory
from .elementary import at_least

_WIDTH = 8  # Channels at a time: one logical vector of float64.


class _Arguments(NamedTuple):
    """The kernel's one argument is the address of these 64-bit words."""

    instances: Value
    channels: Value
    running_mean_stride: Value
    running_var_stride: Value
    correction: Value
    momentum: Value
    mean: Value
    var: Value
    running_mean: Value
    running_var: Value
    counts: Value | None = None  # Only under a mask.


def trace_update(dtypes: tuple[str, str], counted: bool) -> str:
    """`dtypes` are those of the running mean and variance."""
    code = Code("update", [ADDRESS])
    types = [INDEX] * 4 + [REAL] * 2 + [ADDRESS] * (5 if counted else 4)
    given = _Arguments(*(load(code.arguments[0].advance(i, 8), t) for i, t in enumerate(types)))
    for is_var, running, stride in (
        (False, Memory(given.running_mean, dtypes[0]), given.running_mean_stride),
        (True, Memory(given.running_var, dtypes[1]), given.running_var_stride),
    ):
        for contiguous in code.branch(stride.equals(1)):
            if contiguous:
                for span in spans(code, 0, given.channels, _WIDTH, paired=False):
                    _update(given, is_var, span, running)
            else:
                for channel in code.range(0, given.channels, full=True):
                    # The span adds `channel` to the address once more.
                    _update(given, is_var, Span(channel), running.plus(channel * (stride - 1)))
    return code.finish()


def _update(given: _Arguments, is_var: bool, span: Span, running: Memory) -> None:
    """Move some channels of the running mean or variance towards the average over instances."""
    code = span.code
    total, averaged = (code.variable(0, Type("float64", span.width)) for _ in range(2))
    for instance in code.range(0, given.instances, full=True):
        first = instance * given.channels
        new = Memory(given.var if is_var else given.mean, "float64").plus(first).load(span)
        correction, is_present = given.correction, code.constant(BOOL, 1)
        if given.counts is not None:
            count = Memory(given.counts, "float64").plus(first).load(span)
            correction = count / at_least(count - 1, 1)
            is_present = count >= (2 if is_var else 1)
        total.value += code.where(is_present, new * correction if is_var else new, 0)
        averaged.value += code.where(is_present, code.like(1, new.type), 0)
    before = running.load(span).to("float64")
    after = code.fma(before, 1 - given.momentum, total.value * (given.momentum / averaged.value))
    running.store(span, code.where(averaged.value > 0, after, before))
