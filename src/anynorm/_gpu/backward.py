"""The kernels of a backward step.

g = dy * activation'(z) * weight
dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat)) + dsum
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .formula import Formula
from .source import Kernel, Value
from .tiles import Context, Tile
from .tiling import STATISTIC

MEANS = ("mean_gx", "mean_g")  # Of g * x_hat and of g, for each statistic.


class Terms(NamedTuple):
    """All are zero past the ends of the axes."""

    x_hat: Value
    dz: Value
    dslope: Value | None
    g: Value


def kernels(plan: Plan, context: Context, processors: int) -> Iterator[Kernel]:
    variant = plan.variant
    needs_means = not variant.formula.constant and bool({"dx", "dpre_add"} & set(variant.names))
    means = MEANS[: 1 + variant.formula.center] if needs_means else ()
    tiling = schedule.whole(plan, processors) if means else None
    if tiling:
        f = Formula("backward", plan, tiling, context)
        yield _apply(f, lambda at: _means(f, _summands(f, at)))
    else:
        if means:
            f = Formula("backward_sums", plan, schedule.reduce(plan), context)
            yield _reduce(f)
            yield merge.totals(f.sweep.tiling, STATISTIC, means, context)
        tiling = schedule.apply(plan, processors)
        f = Formula("backward_apply", plan, tiling, context)
        yield _apply(f, lambda at: [at[name] for name in means])
    gradients = variant.parameter_gradients
    if gradients and tiling.slots(gradients[0]) > 1:
        yield merge.totals(tiling, gradients[0], gradients, context)


def _terms(f: Formula, at: Tile) -> Terms:
    x_hat, dz, dslope = f.x_hat(at, f.stored_moments(at)), at["dy"], None
    if f.options.activation:
        program = f.options.activation.gradient
        dz, dslope = evaluate(program, f.z(at, x_hat), slope=f.slope(at), dy=dz)
    dz, weight = at.inside(dz), f.weight(at)
    return Terms(at.inside(x_hat), dz, dslope and at.inside(dslope), dz * weight if weight else dz)


def _summands(f: Formula, at: Tile) -> list[Value]:
    terms = _terms(f, at)
    return [terms.g * terms.x_hat, terms.g][: 1 + f.options.center]


def _means(f: Formula, summands: list[Value]) -> list[Value]:
    per_count = f.per_count().to(f.options.compute)
    return [f.sweep.total(summand, STATISTIC) * per_count for summand in summands]


def _reduce(f: Formula) -> Kernel:
    sums = f.sweep.each(lambda at: _summands(f, at), [n for n in f.reads if n != "dsum"])
    for name, value in zip(MEANS, _means(f, sums), strict=False):
        f.sweep.store_partial(merge.partial(name), value, STATISTIC)
    return f.sweep.finish()


def _apply(f: Formula, means: Callable[[Tile], list[Value]]) -> Kernel:
    sweep, gradients = f.sweep, f.plan.variant.parameter_gradients

    def write(at: Tile) -> list[Value]:
        x_hat, dz, dslope, g = _terms(f, at)
        mean_gx, mean_g, *_ = *means(at), None, None
        if mean_g:
            g -= mean_g
        if mean_gx:
            g = x_hat.call("fma", -mean_gx, g)
        dx = g * f.rstd(f.stored_moments(at))
        if "dsum" in f.names:
            dx += at["dsum"]
        f.before_stores()
        for name, value in {"dx": dx, "dpre_add": dx, "dresidual": dz}.items():
            if name in f.names:
                at[name] = value
        summands = {"dweight": dz * x_hat, "dbias": dz, "dslope": dslope or dz.like(0)}
        return [summands[name] for name in gradients]

    for name, summand in zip(gradients, sweep.each(write, f.reads), strict=True):
        total = sweep.total(summand, name)
        if sweep.tiling.slots(name) == 1:
            sweep.first[name] = total
        else:
            sweep.store_partial(merge.partial(name), total, name)
    return sweep.finish()
