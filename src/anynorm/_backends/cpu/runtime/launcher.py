"""The generated code that turns a plan's sizes into a kernel's geometry, and then runs the kernel.

It is `tiling` and `schedule`, traced. Python would take a hundred times longer for each new shape.
The C library has launchers of its own around the same `kernel_call`.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .... import _system
from ...._plan.job import Scalars
from ...._plan.plan import KernelKey, Plan
from ...._plan.spec import round_up
from ..jit.access import load, row
from ..jit.instruction_sets import InstructionSet
from ..jit.numbers import REAL, Number, traced
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..kernels.frame import word_type
from ..tiling import choose_tiling
from ..tiling.common import Tiling
from ..tiling.geometry import Geometry, Table
from ..tiling.schedule import Schedule

# A launcher's one argument is a row of words:
#   - the addresses of the kernel, the driver and `parallel`, and the thread count
#   - `Plan.in_model`
#   - the `Scalars`
#   - how many distinct numbers the plan has
#   - for each of `Plan.numbers`, a byte with its position among the distinct ones
#   - the distinct numbers
#   - the constants of the activations
#   - the operands' addresses
# A plan has dozens of numbers but few distinct ones, so Python has little to pass on each call.
KERNEL, DRIVER, PARALLEL, TEAM, _IN_MODEL, _SCALARS = range(6)
_DISTINCT = _SCALARS + len(Scalars._fields)
_POSITIONS = _DISTINCT + 1


def fixed_words(
    code: tuple[int, int, int], team: int, plan: Plan, positions: bytes, distinct: int
) -> bytes:
    """The words up to the distinct numbers. `code` is the kernel, the driver and `parallel`."""
    layout = f"3P2q{len(plan.scalars)}dq{round_up(len(positions), 8)}s"
    return struct.pack(layout, *code, team, plan.in_model, *plan.scalars, distinct, positions)


class Arguments:
    """What a launcher for `key` reads from its row of words, which is at `given`."""

    def __init__(self, given: Value, key: KernelKey) -> None:
        def word(index: int, type: Type = INDEX) -> Value:
            return load(given.advance(index, 8), type)

        count, positions = key.plan_numbers, given.advance(_POSITIONS, 8)
        distinct = positions.advance(round_up(count, 8))
        numbers = [look_up(positions, index, distinct) for index in range(count)]
        scalars: list[Any] = [Number(word(index, REAL)) for index in range(_SCALARS, _DISTINCT)]
        in_model: Any = Number(word(_IN_MODEL)) > 0
        self.plan = replace(Plan.from_numbers(key, Scalars(*scalars), numbers), in_model=in_model)
        self.driver = word(DRIVER, ADDRESS)
        header = Geometry[Number]({})
        header.kernel, header.parallel = Number(word(KERNEL)), Number(word(PARALLEL))
        header.team = Number(word(TEAM))
        constants, constant_names = distinct.advance(word(_DISTINCT), 8), key.formula.constant_names
        for index, name in enumerate(constant_names):
            header.constants[name] = Number(load(constants.advance(index, 8), REAL))
        self.header: dict[str, Any] = header.by_name
        operands = constants.advance(len(constant_names), 8)
        self.addresses = {
            name: load(operands.advance(index, 8), ADDRESS) for index, name in enumerate(key.arrays)
        }


def trace_launcher(
    key: KernelKey,
    instruction_set: InstructionSet,
    words: Sequence[str],
    tables: Mapping[str, Table],
) -> str:
    """`launch(row)`, for a kernel that reads `words` and has `tables`. It returns the driver's."""
    code = Code("launch", [ADDRESS], INDEX)
    given = Arguments(code.arguments[0], key)
    tiling, addresses = choose_tiling(given.plan, instruction_set), list(given.addresses.values())
    call = kernel_call(code, tiling, words, tables, given.header, _system.cache_bytes, addresses)
    return code.finish(code.call(INDEX, given.driver, call))


def look_up(positions: Value, index: int, numbers: Value) -> Number:
    """`numbers[positions[index]]`, where the positions are bytes."""
    position = load(positions.advance(index), Type("i8")).to(INDEX.element)
    return Number(load(numbers.advance(position, 8), INDEX))


def kernel_call(
    code: Code,
    tiling: Tiling,
    words: Sequence[str],
    tables: Mapping[str, Table],
    header: Mapping[str, Any],
    cache_bytes: Callable[[int], int],
    addresses: Sequence[Value],
) -> Value:
    """The driver's argument, on the stack.

    `header` has the kernel, `parallel`, the team, and any constants of the activations.
    """
    geometry = geometry_words(code, tiling, words, tables, header, cache_bytes)
    return row(code, [row(code, geometry), *addresses])


def geometry_words(
    code: Code,
    tiling: Tiling,
    words: Sequence[str],
    tables: Mapping[str, Table],
    header: Mapping[str, Any],
    cache_bytes: Callable[[int], int],
) -> list[Value]:
    schedule = Schedule(tiling, header["team"], cache_bytes)
    values = {**schedule.words(tables), **header}
    return [traced(code, values[name]).to(word_type(name).element) for name in words]
