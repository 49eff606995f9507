"""What `_cpu/launch.py` does in Python for one kernel, as generated code."""

from collections.abc import Sequence

from .._backends.cpu.jit.access import load, row
from .._backends.cpu.jit.numbers import REAL, Number, traced
from .._backends.cpu.jit.trace import ADDRESS, INDEX, INT, Code, Type
from .._backends.cpu.kernels.frame import Frame
from .._backends.cpu.schedule import Schedule
from .._backends.cpu.tiling import choose_tiling
from .._plan.job import Scalars
from .._system import COMMON_CACHE_BYTES
from . import plans

# The order of the addresses that a launcher is given.
OPERANDS = ("x", "weight", "bias", "mean", "var", "y", "dy", "dx", "dweight", "dbias")


def trace_launcher(
    name: str, templates: Sequence[plans.PlanTemplate], kernel: str, frame: Frame, openmp: bool
) -> str:
    """`name(numbers, products, operands, eps, slope)` runs the numbers of any of `templates`."""
    key = templates[0].key
    code = Code(name, [ADDRESS, ADDRESS, ADDRESS, REAL, REAL], INDEX)
    template, products, operands, *reals = code.arguments

    def number(position: int) -> Number | int:
        # Most are 0 or 1 in every template, and knowing it halves the code.
        if (known := {each.numbers[position] for each in templates}) in ({0}, {1}):
            return known.pop()
        index = load(template.advance(position), Type("i8")).to(INDEX.element)
        return Number(load(products.advance(index, 8), INDEX))

    eps, slope = map(Number, reals)
    numbers = map(number, range(len(templates[0].numbers)))
    plan = plans.restore(key, Scalars(eps, slope), numbers)  # type: ignore[arg-type]
    header = {"kernel": _address(code, kernel), "parallel": 0, "team": 1}
    if openmp:
        team = code.call(INT, "omp_get_max_threads").to(INDEX.element)
        header |= {"parallel": _address(code, "openmp"), "team": Number(team)}
    # The exporting machine's caches say nothing of those that the library will meet.
    schedule = Schedule(choose_tiling(plan), header["team"], COMMON_CACHE_BYTES.__getitem__)  # type: ignore[arg-type]
    words = schedule.words(frame.tables) | header
    geometry = [traced(code, words[word]).to(type.element) for word, type in frame.words.items()]
    addresses = [load(operands.advance(OPERANDS.index(n), 8), ADDRESS) for n in key.names]
    call = row(code, [row(code, geometry), *addresses])
    return code.finish(code.call(INDEX, "run", call))


def _address(code: Code, function: str) -> Number:
    declared = code.define(function, lambda: f"declare void @{function}()")
    return Number(declared.to(INDEX.element))
