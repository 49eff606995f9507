"""How the column sweep reaches an operand whose stride of 1 is along the run.

A block of such an operand is transposed into a *stage* in scratch memory, where its lines are
contiguous. An output is written to its stage, and transposed out after each *part* of a block.
"""

from collections.abc import Iterator

from ....._plan.operands import INPUT_STREAMS
from ...jit.trace import INDEX, Value
from ...jit.vector import Memory
from ..places import Block
from ..sweep import Sweep
from .transpose import transpose

# Outputs leave this many lines at a time. Their stages then stay in the first-level cache, and
# their stores drain while the next part is computed. In half types it fills one cache line.
PART_LINES = 32


class Stages:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tables = {
            name: self._table(name, dtype)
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
        return self._sweep.geometry.stage_stride

    def line(self, name: str, run: Value) -> Memory:
        return self._tables[name].plus((run - self._lines(name)[0]) * self.stride)

    def enter(self, block: Block, lanes: Value, phase: str) -> None:
        """Bring in the inputs that the pass reads."""
        sweep, self._block = self._sweep, block
        for name, held in self._held.items():
            if name in sweep.reads(phase):
                # A tile of one block is still there from the reduction.
                number = sweep.tile.number * sweep.geometry.loop("run").size + block[0] + 1
                with sweep.code.when(~held.value.equals(number)):
                    self._move(name, lanes)
                    held.value = number

    def parts(self, block: Block, lanes: Value) -> Iterator[Block]:
        """Loop over a block in parts, and write the outputs of each afterwards."""
        code, (start, stop) = self._sweep.code, block
        outputs = [name for name in self._tables if name not in INPUT_STREAMS]
        if not outputs:
            yield block
            return
        # The last part takes the rest as well, which alone would be slow to transpose.
        latest = code.max(stop - PART_LINES, start)
        for first in code.range(start, latest + 1, PART_LINES, full=True):
            last = code.where(first + 2 * PART_LINES > stop, stop, first + PART_LINES)
            self._part = first, last
            yield self._part
            for name in outputs:
                self._move(name, lanes)

    def _table(self, name: str, dtype: str) -> Memory:
        table = self._sweep.frame.table(f"stage.{name}", dtype, kind="stage")
        return table._replace(scratch=False)

    def _lines(self, name: str) -> Block:
        """The lines that an operand's stage stands for."""
        return self._block if name in INPUT_STREAMS else self._part

    def _move(self, name: str, lanes: Value) -> None:
        geometry, (first, last) = self._sweep.geometry, self._lines(name)
        stage, operand = self._tables[name], self._sweep.base(name).plus(first)
        strides, non_temporal = (geometry.across[name], self.stride), geometry.non_temporal
        lines = last - first
        if name in INPUT_STREAMS:
            transpose(operand, stage, strides, lanes, lines, non_temporal, follow_source=True)
        else:
            transpose(
                stage, operand, strides[::-1], lines, lanes, non_temporal, follow_source=False
            )
