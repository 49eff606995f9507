"""The kernels of a forward or moments pass."""

from collections.abc import Iterator

from ..._plan.job import Running
from ..._plan.plan import Plan
from . import merge, resident, schedule
from .arithmetic import evaluate
from .builder import KernelBuilder
from .moments import Member, Moments, Summary, summarize
from .source import Kernel
from .tiles import Context, Tile


def kernels(
    plan: Plan, context: Context, processors: int, running: Running | None
) -> Iterator[Kernel]:
    """A merge among them also makes the update of `running`, if that has one instance."""
    formula = plan.key.formula
    if not formula.constant:
        if tiling := resident.whole(plan, processors):
            yield _whole(KernelBuilder("forward", plan, tiling, context))
            return
        builder = KernelBuilder("moments", plan, schedule.moments(plan), context)
        merge.store_chunk(builder.sweep, _summary(builder), formula.center)
        yield builder.sweep.finish()
        has_one_instance = running is not None and running.instances == 1
        merging = merge.Merge(plan, builder.sweep.tiling, running if has_one_instance else None)
        if formula.step == "forward" and schedule.is_cache_sized(plan):
            tiling = schedule.merging_apply(plan, processors, merging.chunks)
            builder = KernelBuilder("merge_apply", plan, tiling, context)
            yield _apply(builder, merging.inside(builder.sweep))
            return
        yield merging.kernel(context)
    if formula.step == "forward":
        yield _apply(KernelBuilder("apply", plan, schedule.apply(plan, processors), context))


def _whole(builder: KernelBuilder) -> Kernel:
    """The single kernel for statistics whose values fit in one program's registers."""
    summary = _summary(builder)
    moments = summary.widened()
    if builder.formula.step == "forward":
        _write_all(builder, moments)
    stored = moments._asdict() | {"count": summary.size}
    for name, value in stored.items():
        if name in builder.names:
            builder.sweep.first[name] = value
    return builder.sweep.finish()


def _apply(builder: KernelBuilder, moments: Moments | None = None) -> Kernel:
    _write_all(builder, moments)
    return builder.sweep.finish()


def _summary(builder: KernelBuilder) -> Summary:
    """Of the values that the program holds of each statistic."""
    sweep, compute = builder.sweep, builder.formula.compute

    def read(at: Tile) -> Member:
        is_valid = builder.is_valid(at) if builder.is_masked else at.reduced_mask()
        value = builder.input(at)
        return Member(at.full(value.where(is_valid, 0) if is_valid else value), is_valid)

    if builder.is_masked:
        (count,) = sweep.totals(lambda at: [builder.is_valid(at).to("int32")])
    else:
        count = sweep.extent()
    return summarize(sweep, read, count.to(compute), builder.formula.center)


def _write_all(builder: KernelBuilder, moments: Moments | None) -> None:
    """By default, with the moments that are stored."""
    with builder.sweep.visit(builder.reads) as tiles:
        builder.before_stores()
        for at in tiles:
            _write(builder, at, moments or builder.stored_moments(at))


def _write(builder: KernelBuilder, at: Tile, moments: Moments) -> None:
    y = builder.z(at, builder.x_hat(at, moments))
    if builder.formula.activation:
        (y,) = evaluate(builder.formula.activation.value, y, slope=builder.slope(at))
    if "sum" in builder.names:
        at["sum"] = builder.input(at)
    at["y"] = builder.masked(at, y)
