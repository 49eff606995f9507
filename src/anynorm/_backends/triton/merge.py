"""The small kernels that merge partial sums, and that update the running statistics.

Both sum the rows of a scratch array, in float64 and in a fixed order.
"""

from collections.abc import Sequence

from ..._plan.job import Running
from ..._plan.operands import RUNNING, STATISTICS
from ..._plan.plan import Loop
from . import schedule
from .arithmetic import convert
from .source import Kernel, Value
from .tiles import Context, Sweep, Tile
from .tiling import STATISTIC, Tiling


def partial(name: str) -> str:
    """The scratch array with the partial sums of `name`."""
    return "part_" + name


def sweep(
    name: str,
    producer: Tiling,
    result: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    context: Context,
) -> Sweep:
    """A sweep over the partial sums that the programs of `producer` stored for `result`."""
    rows, size = producer.partial_sums(result), producer.size(result)
    return _sweep(name, rows, size, inputs, dict.fromkeys(outputs, 1), context)


def sums(sweep: Sweep, names: Sequence[str]) -> list[Value]:
    terms = sweep.each(lambda at: [at.inside(at.load(n)).to("float64") for n in names], names)
    return [sweep.total(term, STATISTIC) for term in terms]


def totals(producer: Tiling, result: str, names: Sequence[str], context: Context) -> Kernel:
    partials = [partial(name) for name in names]
    merging = sweep("merge_sums", producer, result, partials, names, context)
    for name, total in zip(names, sums(merging, partials), strict=True):
        merging.first[name] = total
    return merging.finish()


def update(running: Running, interpreted: bool) -> Kernel:
    """Update the running statistics. Each launch appends the last argument, the momentum."""
    specs = dict(zip(RUNNING, (running.mean, running.var), strict=True))
    inputs = (*STATISTICS, "count") if running.counted else STATISTICS
    dtypes = dict.fromkeys(inputs, "float64") | {n: spec.dtype for n, spec in specs.items()}
    strides = {name: spec.steps[0] or 1 for name, spec in specs.items()}
    context = Context(dtypes, "float64", interpreted)
    merging = _sweep("update", running.instances, running.channels, inputs, strides, context)
    at, real = merging.first, merging.source.real
    # The new mean and variance. With counts, each comes with the number of instances it averages.
    news: list[tuple[Value, Value | None]]
    if running.counted:
        totals = [merging.total(term, STATISTIC) for term in merging.each(_counted, inputs)]
        news = [(total / used, used) for total, used in (totals[:2], totals[2:])]
    else:
        mean, var = sums(merging, STATISTICS)
        news = [
            (mean * real("mean_factor", 1 / running.instances), None),
            (var * real("var_factor", running.correction / running.instances), None),
        ]
    olds = [convert(at.load(name), "float64") for name in RUNNING]
    merging.barrier()  # Several warps load each old value, and must do so before it is replaced.
    momentum = real("momentum", 0)
    for name, old, (new, used) in zip(RUNNING, olds, news, strict=True):
        moved = (1 - momentum) * old + momentum * new
        at[name] = moved.where(used.differs(0), old) if used else moved
    kernel = merging.finish()
    assert kernel.code.parameters[-1].name == "momentum"
    return kernel._replace(numbers=kernel.numbers[:-1])


def _counted(at: Tile) -> list[Value]:
    """The terms [mean, 1, unbiased variance, 1] of each instance.

    The first two are zero if it has no values, and the last two if it has fewer than two.
    """
    count, terms = at.load("count"), []
    for value, least in ((at.load("mean"), 1), (at.load("var") * (count / (count - 1)), 2)):
        used = at.within(count.like(least) <= count)
        terms += [value.where(used, 0), used.to("float64")]
    return terms


def _sweep(
    name: str,
    rows: int,
    size: int,
    inputs: Sequence[str],
    outputs: dict[str, int],
    context: Context,
) -> Sweep:
    outputs = outputs | {STATISTIC: 1}
    down = Loop(rows, dict.fromkeys(inputs, size) | dict.fromkeys(outputs, 0))
    across = Loop(size, dict.fromkeys(inputs, 1) | outputs)
    return Sweep(name, schedule.merge(down, across), context)
