"""Which `Config` a plan runs with: an override, or else the first of its candidates."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple, TypeVar

from ...._plan.operands import IN_SUM
from ...._plan.plan import Plan
from . import merges, split, whole
from .config import OVERRIDES, Config, KernelConfig, Schedule, Workload
from .split import StreamingKernel
from .tiling import STATISTIC, Tiling

T = TypeVar("T")

_MOMENTS = StreamingKernel("moments", "moments")


class BackwardParts(NamedTuple):
    """What a backward pass sums, and where."""

    takes_means: bool  # Whether it finds the means that dx needs.
    reduces: bool  # Whether a split schedule has a kernel for those, or for a rank's sums.
    early: tuple[str, ...]  # The gradients that this kernel sums too.
    late: tuple[str, ...]  # Those that are left to the kernel that writes dx.

    @classmethod
    def of(cls, plan: Plan) -> "BackwardParts":
        key = plan.key
        takes_means = not key.formula.constant and any("d" + name in key.names for name in IN_SUM)
        reduces = takes_means or bool(key.written_statistics)
        # Unless a weight varies along the loop summed first, the first pass can sum its gradient.
        early = key.parameter_gradients if reduces and not key.crosswise else ()
        late = tuple(name for name in (*key.parameter_gradients, *key.summed) if name not in early)
        return cls(takes_means, reduces, early, late)


def choose(plan: Plan) -> Config:
    workload = Workload.of(plan)
    for overridden, config in OVERRIDES.items():  # A hash would tie the trace to these very sizes.
        if overridden == workload:
            _check(plan, config)
            return config
    return next(_best_of_each_schedule(plan))


def candidates(plan: Plan) -> Iterator[Config]:
    """The heuristic, the best of each other schedule, and then changes to one kernel of those."""
    firsts = list(_best_of_each_schedule(plan))
    yield from firsts
    yield from _interleaved([_variations(plan, first) for first in firsts])


def tilings(plan: Plan, config: Config, processors: int) -> dict[str, Tiling]:
    """Those of the kernels that sweep the input, by name."""
    if config.schedule == "whole":
        return {name: whole.tiling(plan, each, processors) for name, each in config.kernels.items()}
    return {
        kernel.name: split.tiling(plan, kernel, config.kernels[kernel.name], processors)
        for kernel in _streaming_kernels(plan, config.schedule, config.kernels.get("moments"))
    }


def _best_of_each_schedule(plan: Plan) -> Iterator[Config]:
    """For each schedule that can run the plan, from the most promising on."""
    # The classes of two variable loops would multiply, and so would their padding.
    has_one_class = not plan.pools_batch and len(whole.classed_loops(plan)) < 2
    if has_one_class:
        yield from _whole(plan)
    if _may_merge_in_apply(plan):
        moments = _best(plan, _MOMENTS)
        # Each program of a batch norm's `apply` would merge the chunks of many channels.
        repeats_much = split.is_pooled_rows(plan) and (
            _merged(plan, moments) < merges.MOMENTS_MERGE_STATISTICS
        )
        if split.is_cache_sized(plan) and not repeats_much:
            yield from (_split(plan, each, moments) for each in ("split_merging", "split"))
        else:
            yield from (_split(plan, each, moments) for each in ("split", "split_merging"))
    else:
        yield _split(plan, "split", _best(plan, _MOMENTS) if _takes_moments(plan) else None)
    if not has_one_class:
        yield from _whole(plan)


def _takes_moments(plan: Plan) -> bool:
    return plan.key.formula.step != "backward" and not plan.key.formula.constant


def _may_merge_in_apply(plan: Plan) -> bool:
    formula, names = plan.key.formula, plan.key.names
    # `merge_apply` would not wait for the counts or the scales that other programs store.
    needs_more = "row_scale" in names or (formula.is_l2 and "mask" in names)
    if formula.step != "forward" or formula.constant or needs_more or plan.segments:
        return False
    return split.fills_a_tile(plan)


def _whole(plan: Plan) -> Iterator[Config]:
    is_backward = plan.key.formula.step == "backward"
    if BackwardParts.of(plan).takes_means if is_backward else _takes_moments(plan):
        for best in islice(whole.candidates(plan), 1):
            yield Config("whole", {"backward" if is_backward else "forward": best})


def _split(plan: Plan, schedule: Schedule, moments: KernelConfig | None) -> Config:
    kernels = {
        kernel.name: moments if moments and kernel is _MOMENTS else _best(plan, kernel)
        for kernel in _streaming_kernels(plan, schedule, moments)
    }
    return Config(schedule, kernels)


def _best(plan: Plan, kernel: StreamingKernel) -> KernelConfig:
    return next(split.candidates(plan, kernel, split.STREAM_THREADS))


def _merged(plan: Plan, moments: KernelConfig) -> int:
    chunks = split.tiling(plan, _MOMENTS, moments, processors=1).partial_sums(STATISTIC)
    return merges.statistics_in_tile(plan, chunks)


def _streaming_kernels(
    plan: Plan, schedule: Schedule, moments: KernelConfig | None
) -> Iterator[StreamingKernel]:
    if plan.key.formula.step == "backward":
        parts = BackwardParts.of(plan)
        if parts.reduces:
            yield StreamingKernel("backward_sums", "reduce", parts.early)
        # The first half of a backward across ranks may have nothing left to do.
        if parts.takes_means or parts.late or not parts.reduces:
            yield StreamingKernel("backward_apply", "apply", parts.late)
        return
    if moments:
        yield _MOMENTS
    if moments and schedule == "split_merging":
        yield StreamingKernel("merge_apply", "merge_apply", merged=_merged(plan, moments))
        return
    if "row_scale" in plan.key.names:
        yield StreamingKernel("largest", "reduce")
    if plan.key.formula.step == "forward":
        yield StreamingKernel("apply", "apply")


def _alternatives(plan: Plan, config: Config) -> dict[str, Iterator[KernelConfig]]:
    """For each kernel of a config, all that may take its place, from the best on."""
    if config.schedule == "whole":
        return {name: whole.candidates(plan) for name in config.kernels}
    found, usual = {}, split.STREAM_THREADS
    for kernel in _streaming_kernels(plan, config.schedule, config.kernels.get("moments")):
        # With other threads, a merge in `apply` would add in another order than one of its own.
        counts = [usual] if kernel.role == "merge_apply" else [usual, usual // 2, usual * 2]
        ranked = [split.candidates(plan, kernel, threads) for threads in counts if threads >= 32]
        if kernel.role == "merge_apply":
            # Its narrowest tiles are meant for many chunks, but are right for any number.
            ranked.append(split.candidates(plan, kernel._replace(merged=1), usual))
        found[kernel.name] = iter(dict.fromkeys(_interleaved(ranked)))
    return found


def _variations(plan: Plan, config: Config) -> Iterator[Config]:
    def of(name: str, alternatives: Iterator[KernelConfig]) -> Iterator[Config]:
        for each in alternatives:
            if each != config.kernels[name]:
                yield config._replace(kernels=config.kernels | {name: each})

    return _interleaved([of(*each) for each in _alternatives(plan, config).items()])


def _check(plan: Plan, config: Config) -> None:
    if fault := _fault(plan, config):
        raise ValueError(f"the override for {Workload.of(plan)} cannot run: {fault}")


def _fault(plan: Plan, config: Config) -> str | None:
    """What is wrong with a config. Only candidates are known to be accurate, and free of races."""
    known = {each.schedule: list(each.kernels) for each in _best_of_each_schedule(plan)}
    if config.schedule not in known:
        return f"its schedule is {config.schedule!r}, but must be one of {list(known)}"
    if sorted(config.kernels) != sorted(known[config.schedule]):
        return f"its kernels are {list(config.kernels)}, but must be {known[config.schedule]}"
    for name, alternatives in _alternatives(plan, config).items():
        given = config.kernels[name]
        if given.steps is not None and not 1 <= given.steps <= split.GRADIENT_STEPS:
            return f"{name} has steps={given.steps}, but must have 1 to {split.GRADIENT_STEPS}"
        if _tile(given) not in map(_tile, alternatives):
            return f"the tile and threads of {name} are not among its candidates"
    return None


def _tile(config: KernelConfig) -> KernelConfig:
    """Without the fields that may have any value."""
    return config._replace(steps=None, stages=1, registers=None)


def _interleaved(iterators: list[Iterator[T]]) -> Iterator[T]:
    return (each for each in chain.from_iterable(zip_longest(*iterators)) if each is not None)
