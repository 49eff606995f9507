"""`benchmark`: whether a model gains from anynorm, and by which route.

The routes share this process, since a model may be impossible to send to another, and a GPU may
have room for only one. So they share a heap, where each would pay for the pages that the last one
returned to the system. To prevent that, a turn starts with a trimmed heap and with steps that are
not timed, after which the heap holds what this route alone keeps in it.
"""

import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import compat
from ..classes import checked, stock_class
from ..convert.conversion import replacement
from ..masks.lookup import refuse_mask
from ..records import Outcome, known_of
from . import memory, timing
from .findings import Findings, Result
from .routes import (
    COMPILE,
    CONVERT,
    ROUTES,
    STOCK,
    ModelState,
    Route,
    Variant,
    as_stock,
    excluded_names,
)
from .shares import Norm, measure_shares
from .steps import Workload

SECONDS = 60.0  # For the whole call.
_LONG_STEP = 3.0  # Seconds. For a longer step, there is no time to settle the heap in each turn.
_STEPS_FOR_A_ROUTE = 7  # Its first, and three turns of two.
_PROGRESS_SECONDS = 10.0


def benchmark(model: nn.Module, /, *inputs: Any, **keywords: Any) -> str:
    """Measure whether a model gains from anynorm, and tell which line to add.

    The model is timed on these inputs as stock, converted, and compiled with `backend="anynorm"`.
    If it is in training mode and gradients are on, a step includes backward, and both routes are
    timed with `recompute` too. A route that fails is reported, and the others go on.

    It takes about a minute, or less once the intervals are narrow, and shows its progress on
    standard error. If a step takes many seconds, fewer routes are timed. It needs memory for a copy
    of the model's tensors. It resets the count of peak memory, the process's or the GPU's.

    Args:
        model: Any `torch.nn.Module`, converted or not, compiled or not. What `convert` was told to
            exclude stays stock. The model, its gradients and the random generators are left as
            they were, also after Ctrl-C. No other thread may use the model meanwhile.
        *inputs: Its positional arguments. Each step gets copies of them.
        **keywords: Its keyword arguments.

    Returns:
        Text with the share of a step that norms and their neighbours take; each route's speed, with
        a 95% confidence interval, and how far its step raises memory (on a GPU, or on Linux); the
        norms that no route takes; and the line to add, if an interval shows a gain.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 1), torch.nn.GroupNorm(8, 32))
        >>> print(anynorm.benchmark(model, torch.randn(8, 3, 64, 64)))  # doctest: +SKIP
    """
    end = time.perf_counter() + SECONDS
    modules = list(checked("benchmark", model).modules())
    for module in modules:
        refuse_mask(module, "benchmark compares it with its stock forward")
    model = _unwrapped(model)
    _refuse_collectives(model)
    findings = Findings(
        is_converted=any(map(stock_class, modules)),
        is_compiled=any(map(compat.as_compiled, modules)),
        excluded=excluded_names(model),
    )
    with as_stock(model) as stock:
        _Comparison(Workload(model, inputs, keywords), stock, findings, end).run()
    return str(findings)


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside what `torch.compile` or `DistributedDataParallel` has returned."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = compat.as_compiled(model)
    if compiled and isinstance(compiled.subject, nn.Module) and compiled.subject is not model:
        return _unwrapped(compiled.subject)
    return model


def _refuse_collectives(model: nn.Module) -> None:
    """Each rank would take as many steps as its own clock allows, and then wait for ever."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    for module in model.modules() if distributed.get_world_size() > 1 else ():
        is_sharded = type(module).__name__.startswith(("FSDP", "FullySharded", "Replicate")) or any(
            hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False)
        )
        if is_sharded or (isinstance(module, nn.SyncBatchNorm) and module.training):
            raise ValueError(
                f"benchmark: the model's {type(module).__name__} communicates with other ranks; "
                "measure the model in a single process"
            )


class _Turn(NamedTuple):
    peak_bytes: int | None
    faults: float  # For each step.


class _RouteError(Exception):
    """A route has failed in its turn, and has been dropped."""


class _Comparison:
    def __init__(self, workload: Workload, stock: ModelState, found: Findings, end: float) -> None:
        self._workload, self._stock, self._found, self._end = workload, stock, found, end
        self._devices = workload.devices()
        self._variants: dict[Route, Variant] = {}
        self._turns: dict[Route, list[_Turn]] = defaultdict(list)
        self._step_seconds = 0.0  # Of the stock model, roughly.
        self._outcomes: list[Outcome] = []  # Of the back end.
        self._left_by_convert: dict[str, str] = {}  # The reasons, by the modules' names.

    def run(self) -> None:
        found, workload = self._found, self._workload
        self._set_up_stock()
        found.has_backward = workload.has_run_backward
        found.place = ", ".join(sorted(map(str, self._devices)))
        found.place = found.place or f"the CPU (threads: {torch.get_num_threads()})"
        for route in ROUTES:
            if found.has_backward or not route.recomputes:
                self._try_route(route)
        self._summarize(self._take_turns())
        reasons = {norm: self._why_not_taken(norm) for norm in found.shares.norms}
        found.not_taken = {norm: reason for norm, reason in reasons.items() if reason}

    def _set_up_stock(self) -> None:
        """If the stock model fails, its error is the user's to see."""
        _progress("running the stock model")
        with Variant.of(STOCK, self._workload.model, []).installed():
            samples = [measure_shares(self._workload)]
            # The first step is cold, and others may be disturbed.
            while len(samples) < 4 and sum(each.total for each in samples) < _LONG_STEP:
                samples.append(measure_shares(self._workload))
        self._found.shares = min(samples, key=lambda each: each.total)
        self._step_seconds = self._found.shares.total
        # Lazy modules have taken their final classes by now.
        self._variants[STOCK] = Variant.of(STOCK, self._workload.model, [])
        self._stock = self._variants[STOCK].state

    def _try_route(self, route: Route) -> None:
        plain = COMPILE if route.compiles else CONVERT
        needed = (len(self._variants) + 1) * _STEPS_FOR_A_ROUTE * self._step_seconds
        if route.recomputes and plain in self._found.not_timed:
            self._found.not_timed[route] = f"as for {plain.name}"
        elif len(self._variants) > 1 and needed > max(SECONDS, _LONG_STEP * _STEPS_FOR_A_ROUTE):
            self._found.not_timed[route] = "a step is too long; try a smaller input"
        else:
            _progress(f"preparing {route.name}")
            try:
                self._set_up(route)
            except Exception as error:
                self._drop(route, error)

    def _set_up(self, route: Route) -> None:
        model = self._workload.model
        self._stock.install_copy()
        variant = Variant.of(route, model, self._found.excluded)
        if route == CONVERT:
            self._left_by_convert = _left_by_convert(model)
        if variant.converted or route.compiles:
            with variant.installed():
                self._workload.step(variant.forward)()
        if route == COMPILE:
            self._outcomes = variant.outcomes()
        if variant.converted or any(outcome.is_kernel for outcome in variant.outcomes()):
            self._variants[route] = variant
        else:
            self._found.not_timed[route] = "it takes no norm of this model"

    def _drop(self, route: Route, error: Exception) -> None:
        self._variants.pop(route, None)
        message = " ".join(str(error).strip().splitlines()[:2])[:300]
        self._found.not_timed[route] = f"it failed with {type(error).__name__}: {message}"

    def _take_turns(self) -> timing.Times:
        # Compiling a large model may have used the minute up.
        end = max(self._end, time.perf_counter() + SECONDS / 3)
        while True:
            try:
                return self._rounds_until(end)
            except _RouteError:
                continue

    def _rounds_until(self, end: float) -> timing.Times:
        turns = {route.name: partial(self._take_turn, route) for route in self._variants}
        baselines = dict.fromkeys(turns.keys() - {STOCK.name}, STOCK.name)
        # Three rounds are the fewest that give a useful interval.
        least_rounds = 3 if self._step_seconds < 2 * _LONG_STEP else 1
        shown = time.perf_counter()
        _progress(f"timing, for up to about {max(end - shown, 0):.0f} s")
        for times in timing.rounds(turns):
            now, count = time.perf_counter(), len(times[STOCK.name])
            is_late = now > end and count >= least_rounds
            if is_late or not baselines or timing.are_narrow(times, baselines):
                break
            if now - shown > _PROGRESS_SECONDS:
                shown = now
                _progress(f"round {count}, up to about {max(end - now, 0):.0f} s more")
        return times

    def _take_turn(self, route: Route) -> float:
        variant = self._variants[route]
        step = self._workload.step(variant.forward)
        try:
            with variant.installed():
                peak = memory.Peak(self._devices)
                if self._step_seconds < _LONG_STEP:
                    timing.time_steps(step, self._devices)
                before = memory.page_faults()
                times = timing.time_steps(step, self._devices)
                faults = memory.page_faults() - before
        except Exception as error:
            if route == STOCK:
                raise
            self._drop(route, error)
            raise _RouteError from error
        self._turns[route].append(_Turn(peak.rise(), faults / len(times)))
        return statistics.median_low(times)

    def _summarize(self, times: timing.Times) -> None:
        speed_ups = timing.speed_ups(times, dict.fromkeys(times.keys() - {STOCK.name}, STOCK.name))
        counts_faults = memory.HAS_GLIBC and not self._devices
        fault_seconds = memory.seconds_per_fault() if counts_faults else 0.0
        self._found.rounds = len(times[STOCK.name])
        for route in self._variants:
            seconds, turns = statistics.median(times[route.name]), self._turns[route]
            peaks = [turn.peak_bytes for turn in turns if turn.peak_bytes is not None]
            self._found.results[route] = Result(
                seconds,
                speed_ups.get(route.name),
                peak_bytes=statistics.median(peaks) if peaks else None,
                fault_share=statistics.median(t.faults for t in turns) * fault_seconds / seconds,
            )

    def _why_not_taken(self, norm: Norm) -> str | None:
        if CONVERT in self._variants and norm.name in self._variants[CONVERT].converted:
            return None
        outcomes = [outcome for outcome in self._outcomes if _is_about(outcome, norm)]
        if COMPILE in self._variants and any(outcome.is_kernel for outcome in outcomes):
            return None
        reasons = [outcome.words for outcome in outcomes if not outcome.is_kernel][:1]
        if norm.name in self._left_by_convert:
            reasons.insert(0, self._left_by_convert[norm.name])
        return "; ".join(dict.fromkeys(reasons)) or "no route that was timed has a kernel for it"


def _left_by_convert(model: nn.Module) -> dict[str, str]:
    reasons = {n: known_of(m).left_because or replacement(m) for n, m in model.named_modules()}
    return {name: reason for name, reason in reasons.items() if isinstance(reason, str)}


def _is_about(outcome: Outcome, norm: Norm) -> bool:
    if norm.name is None:
        return outcome.norm == norm.kind
    # Behind a graph break, a name starts at the module in which the graph does.
    return norm.name == "" or f".{norm.name}".endswith(f".{outcome.where}")


def _progress(words: str) -> None:
    print(f"anynorm.benchmark: {words}", file=sys.stderr, flush=True)
