"""Which of a kernel's values are worth keeping from its reduction for its apply pass."""

from ...._plan.dtypes import HALVES
from ...._plan.plan import KernelKey
from ...._plan.programs import Program


def exponentials(program: Program) -> int:
    """How many of its steps take an exponential to compute."""
    return sum(step.op in ("exp", "sigmoid", "tanh", "erf") for step in program.steps)


def is_costly(program: Program) -> bool:
    """Whether it takes longer to run `program` than to store its result and load it again."""
    return exponentials(program) > 0


def is_costly_gate(key: KernelKey, name: str) -> bool:
    """Whether there is a gate `name`, with a costly activation."""
    activation = key.formula.gate_activation
    return name in key.names and activation is not None and is_costly(activation.value)


def exponentials_in_dz(key: KernelKey) -> int:
    """How many a backward's apply pass is spared if its reduction keeps dz."""
    formula = key.formula
    reduces = not formula.constant or (key.parameter_gradients and not key.crosswise)
    if formula.step != "backward" or not reduces:
        return 0
    count = exponentials(formula.activation.gradient) if formula.activation else 0
    # For the gate's own gradient, the apply pass evaluates its activation anyway.
    if formula.gate_activation and "gate" in key.names and "dgate" not in key.names:
        count += exponentials(formula.gate_activation.value)
    return count


def dx_can_keep_dz(key: KernelKey) -> bool:
    """Whether dz is costly, and would fit in dx. That has room for it however large a tile is."""
    return ("dx", key.formula.compute, "vector") in key.operands and exponentials_in_dz(key) > 0


def is_sum_rounded(key: KernelKey) -> bool:
    """Whether s is rounded to a half type, which takes longer than all the rest of a forward."""
    return "pre_add" in key.names and key.formula.sum_dtype in HALVES


def stashes_columns(key: KernelKey) -> bool:
    """Whether a column sweep keeps s or dz in a table, if a tile fits that.

    A forward's moments visit their values in other spans than its apply pass does. Only a stash of
    a half type can serve both, since any other is in the order of its spans' registers. It takes
    narrow tiles, which are read more slowly, unless they are transposed anyway or an exponential
    hides that.
    """
    formula = key.formula
    if formula.step == "forward":
        is_transposed = any(operand.access == "transposed" for operand in key.operands)
        has_exponential = formula.activation is not None and is_costly(formula.activation.value)
        return is_sum_rounded(key) and not formula.constant and (is_transposed or has_exponential)
    return exponentials_in_dz(key) > 0 and not dx_can_keep_dz(key)
