"""Raw arrays: plain Python memory that a CPU kernel takes in place of a framework's array.

Autograd keeps a small call's statistics in them. As tensors, those would cost a third of such a
call's overhead to allocate, save and check again.
"""

import ctypes
from array import array
from typing import Any

from .._plan.spec import TensorSpec, dense
from .._symbolic.routine import Routine, Variable


class RawArray(Variable):
    """A routine's variable that holds an `array.array`, laid out as `spec`."""

    def __init__(self, routine: Routine, variable: Variable, spec: TensorSpec) -> None:
        super().__init__(variable.name)
        self.spec, self.address = spec, routine.evaluate("{}.buffer_info()[0]", variable)


def allocate(routine: Routine, spec: TensorSpec) -> RawArray:
    return RawArray(routine, routine.evaluate("{} * {}", array("B", [0]), spec.nbytes), spec)


def integer(routine: Routine) -> RawArray:
    """A zero of 32 bits, which is also the array's one item."""
    return RawArray(routine, routine.evaluate("{}[:]", array("i", [0])), dense((4,), "int8"))


def copy_from(routine: Routine, address: Any, spec: TensorSpec) -> RawArray:
    """A copy of the memory at `address`, which has no gaps."""
    copy = allocate(routine, spec)
    routine.call(ctypes.memmove, copy.address, address, spec.nbytes)
    return copy
