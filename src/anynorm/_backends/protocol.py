"""What the executor needs from a back end."""

from typing import Any, Protocol, runtime_checkable

from .._arrays.protocol import Framework, Variables
from .._plan.job import Running
from .._plan.plan import Plan
from .._plan.spec import Shape
from .._symbolic.routine import Routine, Variable


class Backend(Protocol):
    """A module with these names."""

    # Whether its kernels can sum a broadcast gradient: the plan's "summed" access.
    SUMS: bool
    # Whether it takes plans with symbolic sizes. If not, each size gets a cache entry of its own.
    SYMBOLIC_SIZES: bool
    # Whether a `RawArray` may stand for an operand.
    RAW_ARRAYS: bool
    # Whether its kernels can take the checksum of `y` as they store it, into a `RawArray`.
    CHECKSUMS: bool
    # Whether a launch raises for wrong offsets of segments, before it has written anything.
    CHECKS_OFFSETS: bool

    def check(self, framework: Framework, device: Any) -> None:
        """Raise if this back end cannot run that framework's arrays on this device."""

    def launch(
        self, routine: Routine, plan: Plan, arrays: Variables, framework: Framework, device: Any
    ) -> None:
        """Compile `plan`, and write the statements that run it into `routine`.

        Only an array's address is used; its shape and strides are the plan's.
        """

    def update(
        self,
        routine: Routine,
        running: Running,
        arrays: Variables,
        momentum: Variable,
        framework: Framework,
        device: Any,
    ) -> None:
        """Likewise, for an update of running statistics."""

    def schedule(self, plan: Plan, framework: Framework, device: Any) -> str:
        """How the plan would be run, in words."""


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """One on which every launch counts, so that it takes on the small steps around a job too.

    Its kernels write a `count` whenever a plan has one, even without a mask, and any
    `COPIED_STATISTICS`.
    """

    def launch_and_update(
        self,
        routine: Routine,
        plan: Plan,
        running: Running,
        arrays: Variables,
        momentum: Variable,
        device: Any,
    ) -> None:
        """`launch` and then `update`, in fewer launches if it can."""

    def merge_ranks(
        self, routine: Routine, gathered: Variable, shape: Shape, arrays: Variables, device: Any
    ) -> None:
        """Merge a float64 array of `shape`, which is (ranks, fields, *statistics), into `arrays`.

        Those are `count`, `mean` and `var`, as the fields are. Or else the fields are backward's
        sums, and `arrays` has a mean to write for each, and the `count` to divide by.
        """
