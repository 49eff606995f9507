"""The kernels of a backward step.

g = dy * activation'(z) * weight
dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat)) + dsum
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._plan.operands import MEANS, SUMS
from ..._plan.plan import Plan
from . import merge, schedule
from .arithmetic import evaluate
from .formula import Formula
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling


class Terms(NamedTuple):
    """All are zero past the ends of the axes, and where the mask is false."""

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
        yield _reduce(Formula("backward_sums", plan, tiling, context), totals, along)
        yield merge.totals(tiling, STATISTIC, totals, context)

    if takes_means and (whole := schedule.whole(plan, processors)):
        tiling, f = whole, Formula("backward", plan, whole, context)
        yield _apply(f, lambda at: _means(f, at, _summands(f, _terms(f, at))))
    elif "sum_gx" in names and not (key.crosswise and gradients):
        # The first of two halves needs no second pass, since one walk serves all of its sums.
        tiling = schedule.reduce(plan, gradients)
        yield from summing(tiling, SUMS[first:], gradients)
    else:
        if takes_means or "sum_gx" in names:
            yield from summing(schedule.reduce(plan), means or SUMS[first:], ())
        tiling = schedule.apply(plan, processors)
        f = Formula("backward_apply", plan, tiling, context)
        yield _apply(f, lambda at: [at[name] for name in means])
    if gradients and tiling.slots(gradients[0]) > 1:
        yield merge.totals(tiling, gradients[0], gradients, context)


def _terms(f: Formula, at: Tile) -> Terms:
    x_hat, dz, dslope = f.x_hat(at, f.stored_moments(at)), at["dy"], None
    if f.options.activation:
        program = f.options.activation.gradient
        dz, dslope = evaluate(program, f.z(at, x_hat), slope=f.slope(at), dy=dz)
    dz, weight = f.counted(at, dz), f.weight(at)
    g = f.masked(at, dz * weight) if weight else dz
    return Terms(f.counted(at, x_hat), dz, dslope and f.counted(at, dslope), g)


def _summands(f: Formula, terms: Terms) -> list[Value]:
    return [terms.g] * f.options.center + [terms.g * terms.x_hat]


def _means(f: Formula, at: Tile, summands: list[Value]) -> list[Value]:
    per_count = f.per_stored_count(at).to(f.options.compute)
    return [f.sweep.total(summand, STATISTIC) * per_count for summand in summands]


def _reduce(f: Formula, totals: Sequence[str], gradients: Sequence[str]) -> Kernel:
    def summands(at: Tile) -> list[Value]:
        terms = _terms(f, at)
        return _summands(f, terms) + _gradient_summands(terms, gradients)

    sweep = f.sweep
    found = sweep.each(summands, [name for name in f.reads if name != "dsum"])
    sums, rest = found[: len(totals)], found[len(totals) :]
    if "sum_gx" in totals:
        values = [sweep.total(each, STATISTIC) for each in sums]
    else:
        values = _means(f, sweep.first, sums)
    for name, value in zip(totals, values, strict=True):
        sweep.store_partial(merge.partial(name), value, STATISTIC)
    return _finish(sweep, gradients, rest)


def _apply(f: Formula, means: Callable[[Tile], list[Value]]) -> Kernel:
    gradients = f.plan.key.parameter_gradients

    def write(at: Tile) -> list[Value]:
        x_hat, dz, _, g = terms = _terms(f, at)
        *_, mean_g, mean_gx = None, None, *means(at)
        if mean_g:
            g -= mean_g
        if mean_gx:
            g = x_hat.call("fma", -mean_gx, g)
        dx = f.masked(at, g * f.rstd(f.stored_moments(at)))
        if "dsum" in f.names:
            dx += at["dsum"]
        f.before_stores()
        for name, value in {"dx": dx, "dpre_add": dx, "dresidual": dz}.items():
            if name in f.names:
                at[name] = value
        return _gradient_summands(terms, gradients)

    return _finish(f.sweep, gradients, f.sweep.each(write, f.reads))


def _gradient_summands(terms: Terms, gradients: Sequence[str]) -> list[Value]:
    x_hat, dz, dslope, _ = terms
    summands = {"dweight": dz * x_hat, "dbias": dz, "dslope": dslope or dz.like(0)}
    return [summands[name] for name in gradients]


def _finish(sweep: Sweep, gradients: Sequence[str], summands: list[Value]) -> Kernel:
    for name, summand in zip(gradients, summands, strict=True):
        total = sweep.total(summand, name)
        if sweep.tiling.slots(name) == 1:
            sweep.first[name] = total
        else:
            sweep.store_partial(merge.partial(name), total, name)
    return sweep.finish()
