"""What the schedule and a kernel must agree on."""

from enum import IntEnum
from typing import NamedTuple


class Step(IntEnum):
    """A call's steps, in order. The shares of one step are independent of each other."""

    CLEAR = 0  # Zero the partial sums of gradients.
    REDUCE = 1  # Only in a split schedule; otherwise MAIN reduces too.
    MAIN = 2
    COLLECT = 3  # Add up the copies of those partial sums.


HEADER = ("kernel", "parallel", "team", "scratch", *(f"shares.{step.name}" for step in Step))


class Table(NamedTuple):
    """What the schedule needs to know of a table. The tiling has a length for each `kind`."""

    kind: str
    itemsize: int
