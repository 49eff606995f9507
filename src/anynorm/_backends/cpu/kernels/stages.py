"""How the column sweep reaches an operand whose stride of 1 is along the run.

A block of such an operand is transposed into a *stage* in scratch memory, where its lines are
contiguous. An output is written to its stage, and transposed out after each block.
"""

from ...._plan.operands import INPUT_STREAMS
from ..jit.trace import INDEX, Value
from ..jit.vector import Memory
from .places import Block
from .sweep import Sweep
from .transpose import transpose


class Stages:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tables = {
            name: sweep.frame.table(f"stage.{name}", dtype)._replace(scratch=False)
            for name, dtype, access in sweep.key.operands
            if access == "transposed"
        }
        # Which block each stage holds. Blocks are numbered from 1, across all tiles.
        self._held = sweep.tile.before.once(
            "stages", lambda: {name: sweep.code.variable(0, INDEX) for name in self._tables}
        )

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    @property
    def stride(self) -> Value:
        return self._sweep.frame["stage.stride"]

    def line(self, name: str, run: Value) -> Memory:
        return self._tables[name].plus((run - self._block[0]) * self.stride)

    def enter(self, block: Block, lanes: Value, phase: str) -> None:
        """Bring in the inputs that the pass reads."""
        sweep, self._block = self._sweep, block
        for name, held in self._held.items():
            if name in sweep.reads(phase):
                # A tile of one block is still there from the reduction.
                number = sweep.tile.number * sweep.frame["run.size"] + block[0] + 1
                with sweep.code.when(~held.value.equals(number)):
                    self._move(name, lanes)
                    held.value = number

    def leave(self, lanes: Value) -> None:
        """Write the block's outputs."""
        for name in self._tables:
            if name not in INPUT_STREAMS:
                self._move(name, lanes)

    def _move(self, name: str, lanes: Value) -> None:
        frame, (first, last) = self._sweep.frame, self._block
        stage, operand = self._tables[name], self._sweep.base(name).plus(first)
        strides, non_temporal = (frame[f"{name}.across"], self.stride), frame["non_temporal"]
        lines = last - first
        if name in INPUT_STREAMS:
            transpose(operand, stage, strides, lanes, lines, non_temporal, follow_source=True)
        else:
            transpose(
                stage, operand, strides[::-1], lines, lanes, non_temporal, follow_source=False
            )
