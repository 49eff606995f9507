"""The kernels of a forward or moments step."""

from collections.abc import Callable, Iterator

from .._plan.job import STATISTICS
from .._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .formula import Formula, Moments
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling

# A chunk's mean, its share of the statistic's values, and that share of its variance.
PARTIALS = ("part_mean", "part_share", "part_var")


def kernels(plan: Plan, context: Context, processors: int) -> Iterator[Kernel]:
    formula = plan.variant.formula
    if not formula.constant:
        tiling = schedule.whole(plan, processors)
        if tiling:
            yield _whole(Formula("forward", plan, tiling, context))
            return
        tiling = schedule.reduce(plan)
        yield _reduce(Formula("moments", plan, tiling, context))
        yield _merge(tiling, formula.center, context)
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
    if "mean" in f.names:
        at["mean"], at["var"] = moments
    return f.sweep.finish()


def _reduce(f: Formula) -> Kernel:
    count = f.sweep.extent(STATISTIC)
    mean, var = _input_moments(f, 1 / count)
    share = count * f.per_count()
    for name, value in zip(PARTIALS, (mean, share, var * share), strict=True):
        if f.options.center or name == "part_var":
            f.sweep.store_partial(name, value, STATISTIC)
    return f.sweep.finish()


def _merge(reduced: Tiling, center: bool, context: Context) -> Kernel:
    """The variance within the chunks, plus the variance of their means."""
    sweep = merge.sweep("merge_moments", reduced, STATISTIC, PARTIALS, STATISTICS, context)
    (within,) = merge.sums(sweep, ["part_var"])
    mean, between = within.like(0), within.like(0)
    if center:
        mean, between = _moments(
            sweep,
            lambda at: at.load("part_mean"),
            ["part_mean", "part_share"],
            share=lambda at: at.inside(at.load("part_share")),
        )
    sweep.first["mean"], sweep.first["var"] = mean, within + between
    return sweep.finish()


def _input_moments(f: Formula, per_count: Value) -> Moments:
    sweep, reads = f.sweep, [name for name in f.reads if name != "residual"]
    if f.options.center:
        return _moments(sweep, f.input, reads, per_count=per_count)

    def square(at: Tile) -> list[Value]:
        wide = at.inside(f.input(at)).to("float64")
        return [wide * wide]

    (squares,) = sweep.each(square, reads)
    return Moments(per_count.like(0), sweep.total(squares, STATISTIC) * per_count)


def _moments(
    sweep: Sweep,
    read: Callable[[Tile], Value],
    reads: list[str],
    per_count: Value | float = 1,
    share: Callable[[Tile], Value] | None = None,
) -> Moments:
    """Sums of distances from a pivot, in float64, where no square of a float32 overflows.

    The pivot is the first value, so a constant has no variance at all. At worst it is an outlier
    and costs log2(count) bits, which float64 has to spare unless the result is float64 too.
    """

    def around(pivot: Value) -> Moments:
        def terms(at: Tile) -> list[Value]:
            distance = at.inside(read(at), pivot).to("float64") - pivot.to("float64")
            weighted = distance * share(at) if share else distance
            return [weighted, weighted * distance]

        shift, square = (sweep.total(t, STATISTIC) * per_count for t in sweep.each(terms, reads))
        return Moments(pivot.to("float64") + shift, square - shift * shift)

    moments = around(read(sweep.origin(STATISTIC)))
    return around(moments.mean) if sweep.context.compute == "float64" else moments


def _write(f: Formula, at: Tile, moments: Moments) -> list[Value]:
    y = f.z(at, f.x_hat(at, moments))
    if f.options.activation:
        (y,) = evaluate(f.options.activation.value, y, slope=f.slope(at))
    f.before_stores()
    if "sum" in f.names:
        at["sum"] = f.input(at)
    at["y"] = y
    return []
