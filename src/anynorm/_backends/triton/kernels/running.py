"""The update of running statistics, as `Running` defines it."""

from ...._plan.job import Running
from ...._plan.operands import RUNNING, STATISTICS
from ..codegen.source import MOMENTUM, Kernel, Value
from ..codegen.tiles import Context, Sweep, Tile
from . import sums
from .moments import Moments


def strides(running: Running) -> dict[str, int]:
    specs = running.mean, running.var
    return {name: spec.steps[0] or 1 for name, spec in zip(RUNNING, specs, strict=True)}


def dtypes(running: Running) -> dict[str, str]:
    return dict(zip(RUNNING, (running.mean.dtype, running.var.dtype), strict=True))


def kernel(running: Running, interpreted: bool) -> Kernel:
    """The update as a kernel of its own, which averages over the instances."""
    inputs = (*STATISTICS, "count") if running.counting.is_array else STATISTICS
    context = Context(dict.fromkeys(inputs, "float64") | dtypes(running), "float64", interpreted)
    rows = dict.fromkeys(inputs, running.channels)
    tiling = sums.rows_of(running.instances, running.channels, rows, strides(running), "float64")
    sweep = Sweep("update", tiling, context)

    def terms(at: Tile) -> list[Value]:
        count = at["count"] if running.counting.is_array else None
        found = _terms(running, Moments(at["mean"], at["var"]), count)
        return [at.zero_outside(term) for term in found]

    totals = sweep.totals(terms)
    if running.counting.is_array:
        mean, var, with_mean, with_var = totals
        _move(sweep.first, [mean / with_mean, var / with_var, with_mean, with_var])
    else:
        per_instance = sweep.source.real("per_instance", 1 / running.instances)
        _move(sweep.first, [total * per_instance for total in totals])
    return sweep.finish()


def update(at: Tile, running: Running, moments: Moments, count: Value | None) -> None:
    """The update for a single instance, in the kernel that has just found its moments."""
    _move(at, _terms(running, moments, count))


def _terms(running: Running, moments: Moments, count: Value | None) -> list[Value]:
    """An instance's mean and unbiased variance. With a count, also 1 for each that it has."""
    mean, var = moments
    if count is None:
        return [mean, var * var.source.real("correction", running.correction)]
    has_mean, has_var = count.like(1) <= count, count.like(2) <= count
    unbiased = var * (count / (count - 1))
    values = [mean.where(has_mean, 0), unbiased.where(has_var, 0)]
    return [*values, has_mean.to("float64"), has_var.to("float64")]


def _move(at: Tile, terms: list[Value]) -> None:
    """Move towards the new values among `terms`, unless no instance has one."""
    news, instances = terms[:2], terms[2:]
    olds = [at.load_as(name, "float64") for name in RUNNING]
    at.sweep.barrier()  # Several warps load each old value, and must do so before it is replaced.
    momentum = at.sweep.source.real(MOMENTUM, 0)
    for k, (name, old, new) in enumerate(zip(RUNNING, olds, news, strict=True)):
        moved = (1 - momentum) * old + momentum * new
        at[name] = moved.where(instances[k].differs(0), old) if instances else moved
