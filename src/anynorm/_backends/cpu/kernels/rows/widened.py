"""Half-precision parameters that vary along a row, converted once for all the rows of a tile."""

from ...jit.spans import spans
from ...jit.trace import INDEX
from ...jit.vector import Memory
from ...tiling.loops import widened_parameters
from ..sweep import Sweep


def widen_parameters(sweep: Sweep) -> dict[str, Memory]:
    """Tables of the parameters in the compute dtype and in register order."""
    code, length, tables = sweep.code, sweep.geometry.widened_values, {}
    for name in widened_parameters(sweep.key):
        tables[name] = table = sweep.frame.table(f"widened.{name}", sweep.compute, kind="widened")
        # A table is only filled again when a tile has other parameters than the one before.
        source = sweep.base(name)
        held = sweep.tile.before.once(("widened", name), lambda: code.variable(0, INDEX))
        with code.when(~held.value.equals(source.address.to("i64"))):
            held.value = source.address.to("i64")
            for span in spans(code, 0, length, sweep.width, sweep.paired):
                table.store(span, source.load(span))
    return tables
