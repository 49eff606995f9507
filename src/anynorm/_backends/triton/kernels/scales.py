"""The scale of an 8-bit output. `arithmetic.convert` rounds the quotient."""

from collections.abc import Callable, Iterator

from ...._plan.dtypes import QUANTIZED, SMALLEST_SCALE, WIDE_FORMATS
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Sweep, Tile
from ..tuning.tiling import STATISTIC
from . import sums
from .builder import KernelBuilder

# The scratch array with the largest output of each chunk of a row.
LARGEST = sums.scratch_name("row_scale")

Output = Callable[[Tile], Value]  # Gives y, before it is scaled.


def stored(builder: KernelBuilder, at: Tile) -> Value | None:
    """The scale that is given, or that an earlier kernel has found. A float output has none."""
    if builder.sweep.context.dtypes["y"] not in QUANTIZED:
        return None
    for name in ("row_scale", "out_scale"):
        if name in builder.names:
            return at[name]
    return builder.scalar("out_scale")


def of_whole_rows(builder: KernelBuilder, output: Output) -> Value:
    """Find and store the scale of each row that the program holds."""
    sweep = builder.sweep
    sweep.first["row_scale"] = scale = _scale(sweep, _largest(sweep, output))
    return scale.to(builder.formula.compute)


def of_split_rows(builder: KernelBuilder, output: Output) -> Iterator[Kernel]:
    """A kernel that finds each chunk's largest output, and one that stores each row's scale."""
    sweep, context = builder.sweep, builder.sweep.context
    sums.store_partial(sweep.first, LARGEST, STATISTIC, _largest(sweep, output))
    yield sweep.finish()

    chunks, rows = sweep.tiling.partial_sums(STATISTIC), sweep.tiling.size(STATISTIC)
    tiling = sums.rows_of(chunks, rows, {LARGEST: rows}, {"row_scale": 1}, context.compute)
    merge = Sweep("merge_scales", tiling, context)
    merge.first["row_scale"] = _scale(merge, _largest(merge, lambda at: at[LARGEST]))
    yield merge.finish()


def _largest(sweep: Sweep, read: Output) -> Value:
    """As integers, magnitudes keep their order, and NaN is the largest."""
    dtype = sweep.context.compute
    integer = f"int{WIDE_FORMATS[dtype].bits}"
    (bits,) = sweep.totals(
        lambda at: [at.zero_outside(read(at).call("abs")).to(integer, bitcast=True)], "max"
    )
    return bits.to(dtype, bitcast=True)


def _scale(sweep: Sweep, largest: Value) -> Value:
    scale = (largest / QUANTIZED[sweep.context.dtypes["y"]].most).to("float32")
    scale = scale.like(SMALLEST_SCALE).where(scale < SMALLEST_SCALE, scale)
    return scale.like(1).where(largest <= 0, scale)
