"""The kernels that merge what all ranks have gathered: an array shaped (ranks, fields, statistics).

Every rank runs the same kernel on the same numbers, and so gets the same bits.
"""

from collections.abc import Sequence

from ...._plan.operands import STATISTICS
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Sweep, Tile
from . import sums
from .moments import Member, reciprocal, summarize

GATHERED = "gathered"


def merge_moments(ranks: int, statistics: int, interpreted: bool) -> Kernel:
    """From each rank's count, mean and variance to those of the whole."""
    fields = ("count", *STATISTICS)
    sweep = _sweep("merge_ranks", ranks, statistics, len(fields), fields, interpreted)

    def read(at: Tile) -> Member:
        count, mean, var = (_field(at, index) for index in range(len(fields)))
        return Member(mean, deviation=var.call("sqrt"), size=count)

    (count,) = sweep.totals(lambda at: [_field(at, 0)])
    moments = summarize(sweep, read, count, center=True).widened()
    for name, value in zip(fields, (count, *moments), strict=True):
        sweep.first[name] = value
    return sweep.finish()


def merge_sums(ranks: int, statistics: int, means: Sequence[str], interpreted: bool) -> Kernel:
    """From each rank's sums, and the whole's count, to the `means` that backward needs."""
    sweep = _sweep("merge_rank_sums", ranks, statistics, len(means), ("count", *means), interpreted)
    totals = sweep.totals(lambda at: [_field(at, index) for index in range(len(means))])
    for name, total in zip(means, totals, strict=True):
        sweep.first[name] = total * reciprocal(sweep.first["count"])
    return sweep.finish()


def _sweep(
    name: str, ranks: int, statistics: int, fields: int, others: Sequence[str], interpreted: bool
) -> Sweep:
    """`others` are the arrays with one value for each statistic."""
    rows = {GATHERED: fields * statistics}
    tiling = sums.rows_of(ranks, statistics, rows, dict.fromkeys(others, 1), "float64")
    dtypes = dict.fromkeys((GATHERED, *others), "float64")
    return Sweep(name, tiling, Context(dtypes, "float64", interpreted))


def _field(at: Tile, index: int) -> Value:
    sweep = at.sweep
    offset, mask = at.locate(GATHERED)
    assert mask is not None
    offset += sweep.integer("statistics", sweep.axes[-1].size) * index
    array = sweep.source.array(GATHERED, "float64")
    return at.zero_outside(sweep.source.emit("tl.load({} + {}, {})", array, offset, mask))
