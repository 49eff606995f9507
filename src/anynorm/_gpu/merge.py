"""The small kernels that sum the rows of an array in float64, in a fixed order."""

from collections.abc import Sequence

from .._plan.job import STATISTICS, Running
from .._plan.plan import Loop
from .._plan.problem import RUNNING
from . import schedule
from .arithmetic import convert
from .source import Kernel, Value
from .tiles import Context, Sweep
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
    """Over what the programs of `producer` left for `result`."""
    slots, size = producer.slots(result), producer.size(result)
    return _sweep(name, slots, size, inputs, dict.fromkeys(outputs, 1), context)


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
    """The momentum is the last argument, and left for the launch to add."""
    specs = dict(zip(RUNNING, (running.mean, running.var), strict=True))
    dtypes = dict.fromkeys(STATISTICS, "float64") | {n: spec.dtype for n, spec in specs.items()}
    strides = {name: spec.steps[0] or 1 for name, spec in specs.items()}
    context = Context(dtypes, "float64", interpreted)
    merging = _sweep("update", running.instances, running.channels, STATISTICS, strides, context)
    at, real = merging.first, merging.source.real
    mean, var = sums(merging, STATISTICS)
    news = (
        mean * real("mean_factor", 1 / running.instances),
        var * real("var_factor", running.correction / running.instances),
    )
    olds = [convert(at.load(name), "float64") for name in RUNNING]
    merging.barrier()  # Several warps load each old value.
    momentum = real("momentum", 0)
    for name, old, new in zip(RUNNING, olds, news, strict=True):
        at[name] = (1 - momentum) * old + momentum * new
    kernel = merging.finish()
    assert kernel.code.parameters[-1].name == "momentum"
    return kernel._replace(numbers=kernel.numbers[:-1])


def _sweep(
    name: str,
    slots: int,
    size: int,
    inputs: Sequence[str],
    outputs: dict[str, int],
    context: Context,
) -> Sweep:
    outputs = outputs | {STATISTIC: 1}
    down = Loop(slots, dict.fromkeys(inputs, size) | dict.fromkeys(outputs, 0))
    across = Loop(size, dict.fromkeys(inputs, 1) | outputs)
    return Sweep(name, schedule.merge(down, across), context)
