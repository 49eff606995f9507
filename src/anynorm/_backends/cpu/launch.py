"""The CPU back end, as `Backend` describes."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from ..._arrays import numpy as ndarrays
from ..._arrays.offsets import check_offsets
from ..._arrays.protocol import Framework, Variables
from ..._plan.job import Running
from ..._plan.plan import Plan
from ..._symbolic.routine import Routine, Variable
from ..._symbolic.sizes import Size, expression
from ..raw import RawArray
from . import threads
from .jit.compile import host
from .runtime.builtin import HEAD
from .runtime.launcher import fixed_words
from .runtime.segments import WRONG_OFFSETS
from .store import compiled
from .tiling import choose_tiling
from .tiling.schedule import Schedule
from .tiling.segments import SegmentSchedule, key_of_one_segment

SUMS = True
SYMBOLIC_SIZES = True
RAW_ARRAYS = True
CHECKSUMS = True
CHECKS_OFFSETS = True

# A call of fewer values has no use for a second thread, so it does not ask how many there are. It
# also keeps the GIL: getting that back can take far longer than such a kernel.
SMALL_CALL_VALUES = 1 << 14


def check(framework: Framework, device: Any) -> None:
    if getattr(device, "type", device) != "cpu":
        raise ValueError(f"input is on device {device}, but backend='cpu' needs it on the CPU")


def schedule(plan: Plan, framework: Framework, device: Any) -> str:
    if plan.segments:
        return str(SegmentSchedule(plan, threads.count(framework)))
    tiling = choose_tiling(plan, host().instruction_set)
    return str(Schedule(tiling, threads.count(framework)))


class _ByTeam(dict[Any, bytes]):
    """A launch's first words, by `threads.circumstances`. Looking them up runs no Python."""

    def __init__(self, first_words: Callable[[int, int], bytes], framework: Framework) -> None:
        self._first_words, self._framework = first_words, framework

    def __missing__(self, circumstances: Any) -> bytes:
        return self.setdefault(circumstances, self._first_words(*threads.team(self._framework)))


def launch(
    routine: Routine, plan: Plan, arrays: Variables, framework: Framework, device: Any
) -> None:
    function = compiled.launcher(plan.key)
    kernel = compiled.kernel(key_of_one_segment(plan.key)).address
    routine.name(arrays)
    driver = compiled.driver()

    # The plan's distinct numbers: first the constants, and then those that each call evaluates.
    constants = list(dict.fromkeys(n for n in plan.numbers if not isinstance(n, Size)))
    symbolic = {expression(n): n for n in plan.numbers if isinstance(n, Size)}
    distinct = [*map(expression, constants), *symbolic]
    positions, count = bytes(distinct.index(expression(n)) for n in plan.numbers), len(distinct)

    def first_words(team: int, parallel: int, releases_gil: bool = True) -> bytes:
        fixed = fixed_words((kernel, driver, parallel), team, plan, positions, count)
        numbers = struct.pack(f"{len(constants)}q", *constants)
        return HEAD.pack(function, releases_gil) + fixed + numbers

    small_call = first_words(team=1, parallel=0, releases_gil=False)
    if_small = routine.constant("SMALL_CALL_WORDS", small_call)
    headers = routine.constant("headers", _ByTeam(first_words, framework))
    circumstances, values = threads.circumstances(framework)
    first = routine.evaluate(
        f"{{}} if {{}} < {{}} else {{}}[{circumstances}]",
        *(if_small, plan.size, SMALL_CALL_VALUES, headers, *values),
    )
    reals = [plan.constants[name] for name in plan.key.formula.constant_names]
    layout = f"{len(small_call)}s{len(symbolic)}q{len(reals)}d"
    words = [first, *symbolic.values(), *reals]
    failed = _invoke(routine, layout, words, [arrays[n] for n in plan.key.arrays], framework)
    routine.name({"header": first, "failed": failed})
    if plan.segments:
        check = check_offsets, framework, arrays["segments"], plan.segments.rows
        routine.do("if {} == {}: {}({}, {}, {})", failed, WRONG_OFFSETS, *check)
    message = routine.constant("NO_SCRATCH", "anynorm could not allocate a kernel's scratch memory")
    routine.do("if {}: raise MemoryError({})", failed, message)


def update(
    routine: Routine,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    framework: Framework,
    device: Any,
) -> None:
    function = compiled.update((running.mean.dtype, running.var.dtype), running.counting.is_array)
    sizes = running.instances, running.channels, *running.mean.strides, *running.var.strides
    releases_gil = routine.evaluate("{} >= {}", sizes[0] * sizes[1], SMALL_CALL_VALUES)
    correction = (
        1.0 if running.counting.is_array else routine.evaluate("{0} / ({0} - 1)", running.values)
    )
    routine.name({"releases_gil": releases_gil, **arrays})
    words = [routine.constant("UPDATE", function), releases_gil, *sizes, correction, momentum]
    _invoke(routine, HEAD.format + "4q2d", words, [arrays[n] for n in running.operands], framework)


def _invoke(
    routine: Routine,
    layout: str,
    words: Sequence[Any],
    arrays: Sequence[Variable],
    framework: Framework,
) -> Variable:
    """Enter generated code with `words`, in `struct`'s `layout`, and the arrays' addresses."""
    if framework is ndarrays:
        # NumPy takes longer to give an address than to give a buffer, which `invoke` asks for.
        addresses, buffers = [], tuple(arrays)
    else:
        addresses, buffers = [_address(routine, framework, each) for each in arrays], ()
    packed = routine.call(struct.Struct(f"{layout}{len(addresses)}Q").pack, *words, *addresses)
    routine.name({"words": packed})
    return routine.call(compiled.invoke(), packed, buffers)


def _address(routine: Routine, framework: Framework, array: Variable) -> Variable:
    if isinstance(array, RawArray):
        return array.address
    return routine.evaluate(framework.ADDRESS, array)
