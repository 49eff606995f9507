"""How a plan is cut into tasks, tiles and chunks, which decides the order of all additions.

Nothing here sees the thread count or this machine's caches, and the cuts of the reduced loops
depend on their extent alone. The sizes and strides may be traced: see `jit/conditionals.py`.
"""

from ...._plan.plan import Plan
from ..jit.instruction_sets import PORTABLE, InstructionSet
from .columns import ColumnTiling
from .common import Tiling
from .rows import RowTiling


def choose_tiling(plan: Plan, instruction_set: InstructionSet = PORTABLE) -> Tiling:
    """The instruction set only decides what changes no result."""
    return (RowTiling if plan.key.sweep == "rows" else ColumnTiling)(plan, instruction_set)
