"""The function that runs one kernel of the C library, for any of its plan templates."""

from collections.abc import Sequence

from .._backends.cpu.jit.access import load
from .._backends.cpu.jit.numbers import REAL, Number
from .._backends.cpu.jit.trace import ADDRESS, INDEX, INT, Code
from .._backends.cpu.kernels.frame import Frame
from .._backends.cpu.runtime.launcher import kernel_call, look_up
from .._backends.cpu.tiling import choose_tiling
from .._plan.job import Scalars
from .._plan.plan import Plan
from .._system import COMMON_CACHE_BYTES
from . import plans

# The operands that the C functions have, in the order in which a launcher gets their addresses.
OPERANDS = (
    *("x", "residual", "weight", "bias", "mean", "var", "y"),
    *("dy", "dx", "dresidual", "dweight", "dbias"),
)


def trace_launcher(
    name: str, templates: Sequence[plans.PlanTemplate], kernel: str, frame: Frame, openmp: bool
) -> str:
    """The LLVM text of `name(numbers, products, operands, eps, slope)`, which runs `kernel`.

    `numbers` are those of any one of `templates`, `products` is the array that they index, and
    `operands` holds the addresses. The function returns the driver's result.
    """
    key = templates[0].key
    code = Code(name, [ADDRESS, ADDRESS, ADDRESS, REAL, REAL], INDEX)
    template, products, operands, *reals = code.arguments

    def number(position: int) -> Number | int:
        # Most numbers are 0 or 1 in every template. Making those constants halves the code.
        if (known := {each.numbers[position] for each in templates}) in ({0}, {1}):
            return known.pop()
        return look_up(template, position, products)

    eps, slope = map(Number, reals)
    numbers = map(number, range(len(templates[0].numbers)))
    plan = Plan.from_numbers(key, Scalars(eps, slope), numbers)  # type: ignore[arg-type]
    header = {"kernel": _address(code, kernel), "parallel": 0, "team": 1}
    if openmp:
        team = code.call(INT, "omp_get_max_threads").to(INDEX.element)
        header |= {"parallel": _address(code, "openmp"), "team": Number(team)}
    addresses = [load(operands.advance(OPERANDS.index(n), 8), ADDRESS) for n in key.names]
    # The exporting machine's caches say nothing of those that the library will meet.
    caches = COMMON_CACHE_BYTES.__getitem__
    tiling = choose_tiling(plan, frame.instruction_set)
    call = kernel_call(code, tiling, frame.words, frame.tables, header, caches, addresses)
    return code.finish(code.call(INDEX, "run", call))


def _address(code: Code, function: str) -> Number:
    """The address of a function that is linked in later."""
    declared = code.define(function, lambda: f"declare void @{function}()")
    return Number(declared.to(INDEX.element))
