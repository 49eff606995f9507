"""The kernels of a forward or moments pass."""

from collections.abc import Iterator, Mapping
from functools import partial

from ...._plan.job import Running
from ...._plan.operands import COPIED_STATISTICS, STATISTICS
from ...._plan.plan import Plan
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Tile
from ..tuning.tiling import STATISTIC, Tiling
from . import merge, scales
from .builder import KernelBuilder
from .moments import Member, Moments, Summary, summarize


def kernels(
    plan: Plan, tilings: Mapping[str, Tiling], context: Context, running: Running | None
) -> Iterator[Kernel]:
    """Those that `tilings` names, and the merges between them.

    A merge also makes the update of `running`, if that has one instance.
    """
    builders = {name: KernelBuilder(name, plan, each, context) for name, each in tilings.items()}
    if builder := builders.get("forward"):
        yield _whole(builder)
    if builder := builders.get("moments"):
        yield _moments(builder)
        has_one_instance = running is not None and not plan.segments and running.instances == 1
        merging = merge.Merge(plan, builder.sweep.tiling, running if has_one_instance else None)
        if builder := builders.get("merge_apply"):
            yield _apply(builder, merging.in_kernel_of(builder.sweep))
        else:
            yield from merging.kernels(context)
    if builder := builders.get("largest"):
        yield from scales.of_split_rows(builder, partial(_output, builder, None, None))
    if builder := builders.get("apply"):
        yield _apply(builder)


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


def _moments(builder: KernelBuilder) -> Kernel:
    sweep, summary = builder.sweep, _summary(builder)
    merge.store_chunk(sweep, summary, builder.formula.center)
    if sweep.tiling.is_per_segment(STATISTIC) and not sweep.tiling.has_partial_sums(STATISTIC):
        at = sweep.first.only_whole_segment()  # It needs no merge.
        at["mean"], at["var"] = summary.widened()
        if "count" in builder.names:
            at["count"] = summary.size
    return sweep.finish()


def _apply(builder: KernelBuilder, moments: Moments | None = None) -> Kernel:
    _write(builder, partial(_output, builder, moments, None))
    if COPIED_STATISTICS[0] in builder.names:
        at = builder.sweep.first
        for name, copy in zip(STATISTICS, COPIED_STATISTICS, strict=True):
            at.once_per_statistic()[copy] = at.load_as(name, "float64")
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
