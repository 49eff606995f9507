"""What the tiling and the kernels must agree on: the loops' names, and what follows from a key."""

from ...._plan.dtypes import HALVES, ITEMSIZE
from ...._plan.operands import PARAMETERS
from ...._plan.plan import KernelKey
from ..jit.vector import VECTOR_BYTES

# The loops as kernels see them. The last kept one is cut into tiles. `inner` is the lane of a row
# sweep and the fold of a column sweep, whose lane is kept.
KEPT = ("kept0", "kept1", "kept2", "tile")
REDUCED = ("run", "inner")


def width(key: KernelKey) -> int:
    """The lanes of the logical vector."""
    return VECTOR_BYTES // ITEMSIZE[key.formula.compute]


def counts(key: KernelKey) -> bool:
    """Whether the last of a kernel's sums is the number of values that its mask leaves."""
    return "mask" in key.names and key.formula.step != "backward"


def partial_sum_dtype(key: KernelKey) -> str:
    """The dtype of the partial sums of parameter gradients.

    Where the weight varies along a row, each copy is large. A task then has so few rows that the
    compute dtype is accurate enough.
    """
    return key.formula.compute if key.sweep == "rows" and key.crosswise else "float64"


def widened_parameters(key: KernelKey) -> list[str]:
    """Those that a row sweep may convert ahead of the rows. Backward measured no faster for it."""
    return [
        name
        for name, dtype, access in key.operands
        if name in PARAMETERS and dtype in HALVES and access == "vector"
        if key.formula.step == "forward"
    ]
