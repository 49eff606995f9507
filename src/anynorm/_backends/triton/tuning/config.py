"""A pass's schedule, tiles and warps as plain data, and the table that overrides them.

`choice.py` has the heuristic and the candidates. Nothing is timed at run time, so a call's bits
depend on its `Config` alone.
"""

from typing import Literal, NamedTuple

from ...._plan.plan import Plan

# "whole" holds each statistic in registers, and reads the input once. "split" streams through it in
# several kernels. In "split_merging", `apply` merges the chunks' moments itself, to spare a launch.
Schedule = Literal["whole", "split", "split_merging"]


class KernelConfig(NamedTuple):
    """The tuning of one kernel that sweeps the input. `tiling.py` defines the words."""

    outer: int  # The blocks of a tile, which are powers of two.
    run: int
    lane: int
    access: int  # The most values in one load or store.
    threads: int  # 32 for each of NVIDIA's warps, and 64 for each of AMD's.
    # The loop that a streaming program steps along. With "both", it is the lane inside the run.
    along: Literal["outer", "run", "lane", "both"] | None = None
    held: int = 1  # Tiles of that loop at one time. A whole kernel holds all of a statistic's.
    steps: int | None = None  # Tiles that a program loops over. By default they follow the sizes.
    stages: int = 1
    registers: int | None = None
    rereads: bool = False

    def granule(self, loop: str) -> int:
        """The positions of "run" or "lane" that are computed together."""
        block = self.run if loop == "run" else self.lane
        return block * self.held if self.along == loop else block


class Config(NamedTuple):
    """The tuning of one pass."""

    schedule: Schedule
    kernels: dict[str, KernelConfig]  # By the kernel's name. Merges follow from these.


class Workload(NamedTuple):
    """What an override applies to. The outer loops are not in it, so a sample keeps its bits."""

    step: str
    sweep: str
    constant: bool  # Whether the statistics are given.
    dtype: str  # The input's.
    operands: str
    run: int  # 0 if segments cut it.
    lane: int
    fold: int

    @classmethod
    def of(cls, plan: Plan) -> "Workload":
        key, formula = plan.key, plan.key.formula
        dtype = next(operand.dtype for operand in key.operands if operand.name == "x")
        sizes = 0 if key.reduces_segments else plan.run.size, plan.lane.size, plan.fold.size
        return cls(formula.step, key.sweep, formula.constant, dtype, "+".join(key.names), *sizes)


# These replace the heuristic, in calls that are planned from then on.
OVERRIDES: dict[Workload, Config] = {}
