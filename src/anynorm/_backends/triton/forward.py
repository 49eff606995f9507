"""The kernels of a forward or moments step."""

from collections.abc import Iterator

from ..._plan.operands import STATISTICS
from ..._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .formula import Formula
from .moments import Moments, Population, reciprocal
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling

# A chunk's mean, its share of the statistic's values, and that share of its variance.
PARTIALS = ("part_mean", "part_share", "part_var")
_STORED = (*STATISTICS, "count")


def kernels(plan: Plan, context: Context, processors: int) -> Iterator[Kernel]:
    formula = plan.key.formula
    if not formula.constant:
        tiling = schedule.whole(plan, processors)
        if tiling:
            yield _whole(Formula("forward", plan, tiling, context))
            return
        tiling = schedule.reduce(plan)
        yield _reduce(Formula("moments", plan, tiling, context))
        yield _merge(plan, tiling, context)
    if formula.step == "forward":
        f = Formula("apply", plan, schedule.apply(plan, processors), context)
        f.sweep.each(lambda at: _write(f, at, f.stored_moments(at)), f.reads)
        yield f.sweep.finish()


def _whole(f: Formula) -> Kernel:
    at = f.sweep.first
    for name in f.reads:
        at.load(name)
    moments = _input_moments(f, f.per_count())
    if f.options.step == "forward":
        # Every thread has read the pivot before one overwrites it in place.
        f.sweep.barrier()
        _write(f, at, moments)
    for name, value in zip(_STORED, moments, strict=True):
        if value and name in f.names:
            at[name] = value
    return f.sweep.finish()


def _reduce(f: Formula) -> Kernel:
    extent = f.sweep.extent(STATISTIC)
    mean, var, count = _input_moments(f, 1 / extent)
    share = count * _unit(f.plan, f.sweep) if count else extent * f.per_count()
    for name, value in zip(PARTIALS, (mean, share, var * share), strict=True):
        if f.options.center or name == "part_var" or (count and name == "part_share"):
            f.sweep.store_partial(name, value, STATISTIC)
    return f.sweep.finish()


def _merge(plan: Plan, reduced: Tiling, context: Context) -> Kernel:
    """The variance within the chunks, plus the variance of their means."""
    names = plan.key.names
    sweep = merge.sweep("merge_moments", reduced, STATISTIC, PARTIALS, _STORED, context)
    means = Population(
        sweep,
        lambda at: at.load("part_mean"),
        ["part_mean", "part_share"],
        share=lambda at: at.load("part_share"),
    )
    if "mask" in names:
        means = means._replace(counts=lambda at: at.within(at.load("part_share").differs(0)))
        within, total = merge.sums(sweep, ["part_var", "part_share"])
        within *= reciprocal(total)
        if "count" in names:
            sweep.first["count"] = total / _unit(plan, sweep)
    else:
        (within,) = merge.sums(sweep, ["part_var"])
    mean, between = within.like(0), within.like(0)
    if plan.key.formula.center:
        mean, between, _ = means.moments(center=True)
    sweep.first["mean"], sweep.first["var"] = mean, within + between
    return sweep.finish()


def _unit(plan: Plan, sweep: Sweep) -> Value:
    """With a mask, the share of one value: a power of two, so that shares add up exactly."""
    return sweep.source.real("unit", 2.0 ** -plan.count.bit_length())


def _input_moments(f: Formula, per_count: Value) -> Moments:
    reads = [name for name in f.reads if name != "residual"]
    counts = f.counts if f.is_masked else None
    return Population(f.sweep, f.input, reads, per_count, counts).moments(f.options.center)


def _write(f: Formula, at: Tile, moments: Moments) -> list[Value]:
    y = f.z(at, f.x_hat(at, moments))
    if f.options.activation:
        (y,) = evaluate(f.options.activation.value, y, slope=f.slope(at))
    f.before_stores()
    if "sum" in f.names:
        at["sum"] = f.input(at)
    at["y"] = f.masked(at, y)
    return []
