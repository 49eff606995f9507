"""The scale of an 8-bit output. `jit/quantize.py` rounds the quotient."""

from itertools import chain

from ...._plan.dtypes import QUANTIZED, SMALLEST_SCALE
from ..jit.spans import Cover, Span
from ..jit.trace import Type, Value
from . import formula
from .places import Position, Total
from .rows.sweep import Rows
from .sweep import Source, Sweep


def divide(sweep: Sweep, at: Position, y: Value) -> Value:
    """`y` over its scale, if the output has one."""
    if sweep.frame.operands["y"].dtype not in QUANTIZED:
        return y
    if "row_scale" in at:
        return y * at["per_scale"]

    def reciprocal() -> Value:
        if "out_scale" in at:
            scale = sweep.frame.operand("out_scale").get().to(sweep.compute)
        else:
            scale = sweep.frame.number(sweep.geometry.out_scale, sweep.compute)
        return sweep.code.like(1 / scale, y.type)

    return y * sweep.tile.before.once(("per_scale", y.type), reciprocal)


def measure_rows(sweep: Sweep, output: Source) -> None:
    """Find each row's scale, in a pass of its own while the tile is in the cache."""
    assert isinstance(sweep, Rows)
    code, table = sweep.code, sweep.table("largest")
    for entry in sweep.entries():
        entry["largest"] = code.constant(Type(sweep.compute), 0)
    # As integers, magnitudes keep their order, and NaN is the largest.
    bits = f"i{sweep.vector.bits}"
    for chunk in sweep.chunks():
        cover = Cover(*chunk.inner, sweep.span_width, sweep.width, sweep.paired, False, False)
        for line in sweep.lines(chunk):
            assert line.statistic is not None
            slot = Span(line.statistic)
            largest = code.variable(table.load(slot).view(bits), Type(bits, sweep.width))
            for span in chain(cover.whole(), cover.tail()):
                sizes = span.select(abs(output(Position(line, span))), 0).view(bits)
                for vector in [sizes] if span.width == sweep.width else sizes.halves():
                    largest.value = code.max(largest.value, vector)
            found = code.call(
                Type(bits), f"llvm.vector.reduce.smax.{largest.type.suffix}", largest.value
            )
            table.store(slot, found.view(sweep.compute))

    most = QUANTIZED[sweep.frame.operands["y"].dtype].most
    for entry in sweep.entries():
        scale = (entry["largest"] / most).to("float32")
        scale = code.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)
        entry[Total("row_scale")] = scale = code.where(entry["largest"].equals(0), 1, scale)
        entry["per_scale"] = 1 / scale.to(sweep.compute)
    formula.publish(sweep, {"row_scale": Total("row_scale")})
