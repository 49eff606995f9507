"""The kernels of a backward pass.

g = dy * activation'(z) * weight
dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat)) + dsum
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._plan.operands import MEANS, SUMS
from ..._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .builder import KernelBuilder
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling


class Terms(NamedTuple):
    """The values of one tile. All are zero out of bounds, and where the mask is false."""

    x_hat: Value
    dz: Value
    dslope: Value | None
    g: Value


def kernels(plan: Plan, context: Context, processors: int) -> Iterator[Kernel]:
    key, names = plan.key, set(plan.key.names)
    gradients, first = key.parameter_gradients, 0 if key.formula.center else 1
    takes_means = not key.formula.constant and bool({"dx", "dpre_add"} & names)
    means = MEANS[first:] if takes_means or "mean_gx" in names else ()

    def summing(tiling: Tiling, totals: Sequence[str], along: Sequence[str]) -> Iterator[Kernel]:
        yield _reduce(KernelBuilder("backward_sums", plan, tiling, context), totals, along)
        yield merge.totals(tiling, STATISTIC, totals, context)

    if takes_means and (whole := schedule.whole(plan, processors)):
        tiling, builder = whole, KernelBuilder("backward", plan, whole, context)
        yield _apply(
            builder, lambda at: _means(builder, at, _summands(builder, _terms(builder, at)))
        )
    elif "sum_gx" in names and not (key.crosswise and gradients):
        # Across ranks, the first half writes only sums, and here one pass yields all of them.
        tiling = schedule.reduce(plan, gradients)
        yield from summing(tiling, SUMS[first:], gradients)
    else:
        if takes_means or "sum_gx" in names:
            yield from summing(schedule.reduce(plan), means or SUMS[first:], ())
        tiling = schedule.apply(plan, processors)
        builder = KernelBuilder("backward_apply", plan, tiling, context)
        yield _apply(builder, lambda at: [at[name] for name in means])
    if gradients and tiling.partial_sums(gradients[0]) > 1:
        yield merge.totals(tiling, gradients[0], gradients, context)


def _terms(builder: KernelBuilder, at: Tile) -> Terms:
    x_hat, dz, dslope = builder.x_hat(at, builder.stored_moments(at)), at["dy"], None
    if builder.formula.activation:
        program = builder.formula.activation.gradient
        z = at["output"] if "output" in builder.names else builder.z(at, x_hat)
        dz, dslope = evaluate(program, z, slope=builder.slope(at), dy=dz)
    dz, weight = builder.valid_only(at, dz), builder.weight(at)
    g = builder.masked(at, dz * weight) if weight else dz
    return Terms(builder.valid_only(at, x_hat), dz, dslope and builder.valid_only(at, dslope), g)


def _summands(builder: KernelBuilder, terms: Terms) -> list[Value]:
    """The terms of the sums that dx needs. Without centring it needs no sum of g."""
    g_x_hat = terms.g * terms.x_hat
    return [terms.g, g_x_hat] if builder.formula.center else [g_x_hat]


def _means(builder: KernelBuilder, at: Tile, summands: list[Value]) -> list[Value]:
    per_count = builder.per_stored_count(at).to(builder.formula.compute)
    return [builder.sweep.total(summand, STATISTIC) * per_count for summand in summands]


def _reduce(builder: KernelBuilder, totals: Sequence[str], gradients: Sequence[str]) -> Kernel:
    """The kernel that stores each chunk's partial sums of `totals` and of `gradients`."""

    def summands(at: Tile) -> list[Value]:
        terms = _terms(builder, at)
        return _summands(builder, terms) + _gradient_summands(terms, gradients)

    sweep = builder.sweep
    found = sweep.each(summands, [name for name in builder.reads if name != "dsum"])
    sums, rest = found[: len(totals)], found[len(totals) :]
    if "sum_gx" in totals:
        values = [sweep.total(each, STATISTIC) for each in sums]
    else:
        values = _means(builder, sweep.first, sums)
    for name, value in zip(totals, values, strict=True):
        sweep.store_partial(merge.partial(name), value, STATISTIC)
    return _finish(sweep, gradients, rest)


def _apply(builder: KernelBuilder, means: Callable[[Tile], list[Value]]) -> Kernel:
    """The kernel that writes dx. `means` gives mean_g and mean_gx, or only the last, or neither."""
    gradients = builder.plan.key.parameter_gradients

    def write(at: Tile) -> list[Value]:
        x_hat, dz, _, g = terms = _terms(builder, at)
        *_, mean_g, mean_gx = None, None, *means(at)
        if mean_g:
            g -= mean_g
        if mean_gx:
            g = x_hat.call("fma", -mean_gx, g)
        dx = builder.masked(at, g * builder.rstd(builder.stored_moments(at)))
        if "dsum" in builder.names:
            dx += at["dsum"]
        builder.before_stores()
        for name, value in {"dx": dx, "dpre_add": dx, "dresidual": dz}.items():
            if name in builder.names:
                at[name] = value
        return _gradient_summands(terms, gradients)

    return _finish(builder.sweep, gradients, builder.sweep.each(write, builder.reads))


def _gradient_summands(terms: Terms, gradients: Sequence[str]) -> list[Value]:
    x_hat, dz, dslope, _ = terms
    summands = {"dweight": dz * x_hat, "dbias": dz, "dslope": dslope or dz.like(0)}
    return [summands[name] for name in gradients]


def _finish(sweep: Sweep, gradients: Sequence[str], summands: list[Value]) -> Kernel:
    """Store each parameter gradient, as a partial sum if other programs contribute to it too."""
    for name, summand in zip(gradients, summands, strict=True):
        total = sweep.total(summand, name)
        if sweep.tiling.partial_sums(name) == 1:
            sweep.first[name] = total
        else:
            sweep.store_partial(merge.partial(name), total, name)
    return sweep.finish()
