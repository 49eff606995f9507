"""The kernels of a forward or moments pass."""

from collections.abc import Iterator
from functools import partial

from ...._plan.job import Running
from ...._plan.plan import Plan
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Tile
from ..tuning import split, whole
from . import merge, scales
from .builder import KernelBuilder
from .moments import Member, Moments, Summary, summarize


def kernels(
    plan: Plan, context: Context, processors: int, running: Running | None
) -> Iterator[Kernel]:
    """A merge among them also makes the update of `running`, if that has one instance."""
    formula, scales_rows = plan.key.formula, "row_scale" in plan.key.names
    if not formula.constant:
        if tiling := whole.whole(plan, processors):
            yield _whole(KernelBuilder("forward", plan, tiling, context))
            return
        builder = KernelBuilder("moments", plan, split.moments(plan), context)
        merge.store_chunk(builder.sweep, _summary(builder), formula.center)
        yield builder.sweep.finish()
        has_one_instance = running is not None and running.instances == 1
        merging = merge.Merge(plan, builder.sweep.tiling, running if has_one_instance else None)
        # `merge_apply` would not wait for the counts or the scales that other programs store.
        needs_more = scales_rows or (formula.is_l2 and builder.is_masked)
        if formula.step == "forward" and split.is_cache_sized(plan) and not needs_more:
            tiling = split.merging_apply(plan, processors, merging.chunks)
            builder = KernelBuilder("merge_apply", plan, tiling, context)
            yield _apply(builder, merging.in_kernel_of(builder.sweep))
            return
        yield merging.kernel(context)
    if scales_rows:
        builder = KernelBuilder("largest", plan, split.partial_sums(plan), context)
        yield from scales.of_split_rows(builder, partial(_output, builder, None, None))
    if formula.step == "forward":
        yield _apply(KernelBuilder("apply", plan, split.apply(plan, processors), context))


def _whole(builder: KernelBuilder) -> Kernel:
    """The single kernel for statistics whose values fit in one program's registers."""
    summary = _summary(builder)
    moments = summary.widened()
    if builder.formula.step == "forward":
        output = partial(_output, builder, moments, summary.size)
        scale = scales.of_whole_rows(builder, output) if "row_scale" in builder.names else None
        _write(builder, output, scale)
    stored = moments._asdict() | {"count": summary.size}
    for name, value in stored.items():
        if name in builder.names:
            builder.sweep.first[name] = value
    return builder.sweep.finish()


def _apply(builder: KernelBuilder, moments: Moments | None = None) -> Kernel:
    _write(builder, partial(_output, builder, moments, None))
    return builder.sweep.finish()


def _summary(builder: KernelBuilder) -> Summary:
    """Of the values that the program holds of each statistic."""
    sweep, compute = builder.sweep, builder.formula.compute

    def read(at: Tile) -> Member:
        is_valid = builder.is_valid(at) if builder.is_masked else at.reduced_mask()
        value = builder.input(at)
        return Member(at.broadcast(value.where(is_valid, 0) if is_valid else value), is_valid)

    if builder.is_masked:
        (count,) = sweep.totals(lambda at: [builder.is_valid(at).to("int32")])
    else:
        count = sweep.extent()
    return summarize(sweep, read, count.to(compute), builder.formula.center)


def _output(
    builder: KernelBuilder, moments: Moments | None, count: Value | None, at: Tile
) -> Value:
    """y, before any scale. By default the moments and their count are the stored ones."""
    x_hat = builder.x_hat(at, moments or builder.stored_moments(at), count)
    y = builder.gated(at, "gate", builder.activated(at, builder.z(at, x_hat)))
    return builder.masked(at, y)


def _write(builder: KernelBuilder, output: scales.Output, row_scale: Value | None = None) -> None:
    with builder.sweep.visit(builder.reads) as tiles:
        builder.before_stores()
        for at in tiles:
            y = output(at)
            if scale := row_scale or scales.stored(builder, at):
                y *= 1 / scale
            if "sum" in builder.names:
                at["sum"] = builder.input(at)
            at["y"] = y
