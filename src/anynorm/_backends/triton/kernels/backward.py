"""The kernels of a backward pass.

g = dy * gate_activation(gate) * activation'(z) * weight
ds = rstd * (g - mean(g) - x_hat * mean(g * x_hat)) + dsum
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ...._plan.operands import MEANS
from ...._plan.plan import Plan
from ..codegen.arithmetic import evaluate
from ..codegen.source import Kernel, Value
from ..codegen.tiles import Context, Tile, load
from ..tuning.choice import BackwardParts
from ..tuning.tiling import STATISTIC, Tiling
from . import sums
from .builder import KernelBuilder
from .moments import reciprocal


class Terms(NamedTuple):
    """The values of one tile. All are zero out of bounds, and where the mask is false."""

    x_hat: Value
    dz: Value
    dslope: Value | None
    g: Value
    of_coefficients: dict[str, Value]  # The terms of `dcenter` and `dscale`, if those are wanted.


def kernels(plan: Plan, tilings: Mapping[str, Tiling], context: Context) -> Iterator[Kernel]:
    """Those that `tilings` names, and the merges of their sums."""
    parts, first = BackwardParts.of(plan), 0 if plan.key.formula.center else 1
    means = MEANS[first:] if parts.takes_means or "mean_gx" in plan.key.names else ()
    if tiling := tilings.get("backward"):
        builder = KernelBuilder("backward", plan, tiling, context)
        gradients = (*parts.early, *parts.late)
        yield _apply(builder, means, gradients, is_whole=True)
        yield from sums.merge(tiling, gradients, context)
    if tiling := tilings.get("backward_sums"):
        totals = (*(means or plan.key.written_statistics), *parts.early)
        yield _reduce(KernelBuilder("backward_sums", plan, tiling, context), totals)
        yield from sums.merge(tiling, totals, context)
    if tiling := tilings.get("backward_apply"):
        yield _apply(KernelBuilder("backward_apply", plan, tiling, context), means, parts.late)
        yield from sums.merge(tiling, parts.late, context)


def _terms(builder: KernelBuilder, at: Tile) -> Terms:
    x_hat = builder.x_hat(at, builder.stored_moments(at))
    dz, dslope = builder.gated(at, "gate", at["dy"]), None
    if builder.formula.activation:
        program = builder.formula.activation.gradient
        z = at["output"] if "output" in builder.names else builder.z(at, x_hat)
        dz, dslope = evaluate(program, z, slope=builder.slope(at), dy=dz)
    dz = builder.valid_only(at, dz)
    weight = builder.weight(at)
    g = builder.masked(at, dz * weight).named("g") if weight else dz
    x_hat = builder.valid_only(at, x_hat)
    of_coefficients = {}
    if "dcenter" in builder.names:
        of_coefficients["dcenter"] = builder.valid_only(at, -g * at["scale"])
    if "dscale" in builder.names:
        deviation = builder.centered(at, builder.stored_moments(at))
        of_coefficients["dscale"] = builder.valid_only(at, g * deviation)
    return Terms(x_hat, dz, dslope and builder.valid_only(at, dslope), g, of_coefficients)


def _summands(terms: Terms, names: Sequence[str]) -> dict[str, Value]:
    """One tile's terms of the named sums."""
    x_hat, dz, dslope, g, of_coefficients = terms
    formulas = {
        "dweight": lambda: (dz * x_hat).named("dz_x_hat"),
        "dbias": lambda: dz,
        "dslope": lambda: dslope or dz.like(0),
        **dict.fromkeys(("mean_g", "sum_g"), lambda: g),
        **dict.fromkeys(("mean_gx", "sum_gx"), lambda: (g * x_hat).named("g_x_hat")),
    }
    found = {name: formulas[name]() for name in names if name in formulas}
    return found | {name: term for name, term in of_coefficients.items() if name in names}


def _reduce(builder: KernelBuilder, totals: Sequence[str]) -> Kernel:
    """The kernel that stores each chunk's partial sums of `totals`."""

    def summands(tiles: list[Tile]) -> list[sums.Summands]:
        return [_summands(_terms(builder, at), totals) for at in tiles]

    reads = [name for name in builder.reads if name != "dsum"]
    sums.store(builder.sweep, reads, summands, builder.per_count)
    return builder.sweep.finish()


def _apply(
    builder: KernelBuilder, means: Sequence[str], gradients: Sequence[str], is_whole: bool = False
) -> Kernel:
    """The kernel that writes dx and sums `gradients`. If `is_whole`, it finds the `means` too."""
    sweep = builder.sweep

    def write(tiles: list[Tile]) -> list[sums.Summands]:
        found = _means(builder, tiles, means) if is_whole else None
        batches = [tiles]
        if sweep.tiling.rereads:  # One tile at a time, so that few values are in registers.
            batches = [[replace(at, is_reread=True)] for at in tiles]
        summands = []
        for batch in batches:
            load(batch, builder.reads)
            builder.before_stores()
            for at in batch:
                known = found or {name: at[name] for name in means}
                summands.append(_write(builder, at, known, gradients))
        return summands

    reads = [name for name in builder.reads if name != "dsum" or not sweep.tiling.rereads]
    sums.store(sweep, reads, write, builder.per_count)
    return sweep.finish()


def _means(builder: KernelBuilder, tiles: list[Tile], names: Sequence[str]) -> dict[str, Value]:
    """The means of statistics that lie wholly in `tiles`."""
    summands = [_summands(_terms(builder, at), names) for at in tiles]
    totals = {name: reduce(operator.add, [each[name] for each in summands]) for name in names}
    per_count = builder.per_count(tiles[0])
    return {
        name: (builder.sweep.total(each, STATISTIC) * per_count).named(name)
        for name, each in totals.items()
    }


def _write(
    builder: KernelBuilder, at: Tile, means: dict[str, Value], gradients: Sequence[str]
) -> sums.Summands:
    """Store one tile's full-sized gradients, and give its terms of the summed ones."""
    terms = _terms(builder, at)
    found = _gradients_from_sum(builder, at, _sum_gradient(builder, at, terms, means))
    found["dresidual"] = terms.dz
    if "dgate" in builder.names:
        dfactor = at["dy"] * builder.activated(at, builder.z(at, terms.x_hat))
        found["dgate"] = builder.masked(at, _gate_gradient(builder, at, "gate", dfactor))
    summands = _summands(terms, gradients)
    for name, value in found.items():
        if name in gradients:
            summands[name] = at.zero_outside(value)
        elif name in builder.names:
            at[name] = value
    return summands


def _sum_gradient(builder: KernelBuilder, at: Tile, terms: Terms, means: dict[str, Value]) -> Value:
    g, moments = terms.g, builder.stored_moments(at)
    if "mean_g" in means:
        g -= means["mean_g"]
    if mean_gx := means.get("mean_gx"):
        if builder.formula.is_l2:
            length, least = builder.l2_length(at, moments)
            count = builder.count(at).to(mean_gx.dtype)
            mean_gx *= count.like(0).where(length < least, count)
        g = terms.x_hat.call("fma", -mean_gx, g)
    ds = g * builder.rstd(at, moments)
    if "dvar" in builder.names:
        ds += _moments_gradient(builder, at)
    ds = builder.masked(at, ds)
    return ds + at["dsum"] if "dsum" in builder.names else ds


def _moments_gradient(builder: KernelBuilder, at: Tile) -> Value:
    """(dmean + 2 * dvar * (s - mean)) / count.

    The factor of s - mean may be beyond float32 where the result is not, so it comes as two roots.
    """
    compute, per_count = builder.formula.compute, reciprocal(builder.count(at))
    tilt = at.load_as("dvar", "float64") * per_count * 2
    root = tilt.call("abs").call("sqrt").to(compute).named("root")
    signed_root = (-root).where(tilt < 0, root)
    if "mean" not in builder.names:
        return builder.input(at) * root * signed_root
    shift = (at.load_as("dmean", "float64") * per_count).to(compute).named("shift")
    deviation = builder.deviation(at, at.load_as("mean", "float64"))
    return (deviation * root).call("fma", signed_root, shift)


def _gradients_from_sum(builder: KernelBuilder, at: Tile, ds: Value) -> dict[str, Value]:
    """Those of the operands that make up s."""
    if "pre_gate" not in builder.names:
        return {"dx": ds, "dpre_add": ds}
    products = {
        "dx": builder.gated(at, "pre_gate", ds),
        "dpre_gate": _gate_gradient(builder, at, "pre_gate", ds * at["x"]),
    }
    if "dsum" not in builder.names:  # Where the mask is false, ds is 0 but a factor may be NaN.
        products = {name: builder.masked(at, value) for name, value in products.items()}
    return products | {"dpre_add": ds}


def _gate_gradient(builder: KernelBuilder, at: Tile, name: str, dfactor: Value) -> Value:
    """From the gradient of a gate's activation to that of the gate."""
    if (activation := builder.formula.gate_activation) is None:
        return dfactor
    return evaluate(activation.gradient, at[name], slope=builder.scalar("slope"), dy=dfactor)[0]
