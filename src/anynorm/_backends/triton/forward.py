"""The kernels of a forward or moments pass."""

from collections.abc import Iterator

from ..._plan.operands import STATISTICS
from ..._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .builder import KernelBuilder
from .moments import Moments, Population, reciprocal
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling

# What each chunk of a split statistic stores: its mean, its share (the fraction of the statistic's
# values that it holds), and its variance times that share.
PARTIALS = ("part_mean", "part_share", "part_var")
_STORED = (*STATISTICS, "count")


def kernels(plan: Plan, context: Context, processors: int) -> Iterator[Kernel]:
    formula = plan.key.formula
    if not formula.constant:
        tiling = schedule.whole(plan, processors)
        if tiling:
            yield _whole(KernelBuilder("forward", plan, tiling, context))
            return
        tiling = schedule.reduce(plan)
        yield _reduce(KernelBuilder("moments", plan, tiling, context))
        yield _merge(plan, tiling, context)
    if formula.step == "forward":
        builder = KernelBuilder("apply", plan, schedule.apply(plan, processors), context)
        builder.sweep.each(
            lambda at: _write(builder, at, builder.stored_moments(at)), builder.reads
        )
        yield builder.sweep.finish()


def _whole(builder: KernelBuilder) -> Kernel:
    """The single kernel for statistics whose values fit in one program's registers."""
    at = builder.sweep.first
    for name in builder.reads:
        at.load(name)
    moments = _input_moments(builder, builder.per_count())
    if builder.formula.step == "forward":
        # The output may be the input, so all threads must read the pivot before one overwrites it.
        builder.sweep.barrier()
        _write(builder, at, moments)
    for name, value in zip(_STORED, moments, strict=True):
        if value and name in builder.names:
            at[name] = value
    return builder.sweep.finish()


def _reduce(builder: KernelBuilder) -> Kernel:
    """The kernel that stores the `PARTIALS` of each chunk."""
    extent = builder.sweep.extent(STATISTIC)
    mean, var, count = _input_moments(builder, 1 / extent)
    share = count * _unit(builder.plan, builder.sweep) if count else extent * builder.per_count()
    for name, value in zip(PARTIALS, (mean, share, var * share), strict=True):
        if builder.formula.center or name == "part_var" or (count and name == "part_share"):
            builder.sweep.store_partial(name, value, STATISTIC)
    return builder.sweep.finish()


def _merge(plan: Plan, reduced: Tiling, context: Context) -> Kernel:
    """Merge the chunks. The variance is that within them, plus the variance of their means."""
    names = plan.key.names
    sweep = merge.sweep("merge_moments", reduced, STATISTIC, PARTIALS, _STORED, context)
    means = Population(
        sweep,
        lambda at: at.load("part_mean"),
        ["part_mean", "part_share"],
        share=lambda at: at.load("part_share"),
    )
    if "mask" in names:
        means = means._replace(is_valid=lambda at: at.within(at.load("part_share").differs(0)))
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


def _input_moments(builder: KernelBuilder, per_count: Value) -> Moments:
    reads = [name for name in builder.reads if name in schedule.MOMENTS_INPUTS]
    is_valid = builder.is_valid if builder.is_masked else None
    return Population(builder.sweep, builder.input, reads, per_count, is_valid).moments(
        builder.formula.center
    )


def _write(builder: KernelBuilder, at: Tile, moments: Moments) -> list[Value]:
    y = builder.z(at, builder.x_hat(at, moments))
    if builder.formula.activation:
        (y,) = evaluate(builder.formula.activation.value, y, slope=builder.slope(at))
    builder.before_stores()
    if "sum" in builder.names:
        at["sum"] = builder.input(at)
    at["y"] = builder.masked(at, y)
    return []
