"""Contenders that take turns, and the intervals of their speed-ups."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .steps import Step

TURN_SECONDS = 0.06  # A turn is one step, or as many as fill this time.
SIGN_TEST_ROUNDS = 6  # The fewest for which the sign test gives a 95% interval.
NARROW = 0.01  # An interval's width, relative to its median.
_STUDENT_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # For 95%, by the number of rounds.

Times = dict[str, list[float]]  # Each contender's seconds for a step, in each round.


class SpeedUp(NamedTuple):
    """A median with its 95% confidence interval. That of a single round is unbounded."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "SpeedUp":
        """The sign test assumes no distribution. With too few rounds for it, Student's is used."""
        n, ordered, median = len(ratios), sorted(ratios), statistics.median(ratios)
        if n == 1:
            return cls(0.0, median, math.inf)
        if n < SIGN_TEST_ROUNDS:
            logs = [math.log(ratio) for ratio in ratios]
            mean, margin = statistics.mean(logs), _STUDENT_T[n] * statistics.stdev(logs) / n**0.5
            return cls(math.exp(mean - margin), median, math.exp(mean + margin))
        tails = itertools.accumulate(math.comb(n, k) for k in range(n))
        skipped = next(k for k, tail in enumerate(tails) if 40 * tail > 2**n) - 1
        return cls(ordered[skipped], median, ordered[-1 - skipped])

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{self.median:.3f}x (no interval)"
        return f"{self.median:.3f}x ({self.low:.3f} to {self.high:.3f})"


def clock(devices: Collection[torch.device] = ()) -> float:
    """The time once these devices have done the work that is queued on them."""
    for device in devices:
        torch.get_device_module(device).synchronize(*[device] if device.type != "mps" else [])
    return time.perf_counter()


def time_steps(step: Step, devices: Collection[torch.device] = ()) -> list[float]:
    """The seconds that each step of one turn takes."""
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < end:
        arguments = step.prepare()
        start = clock(devices)
        step.run(*arguments)
        times.append(clock(devices) - start)
        del arguments  # Or two sets of them would count in the peak of memory.
    return times


def rounds(turns: Mapping[str, Callable[[], float]]) -> Iterator[Times]:
    """The times so far, after each round. The order reverses every round, so drift cancels."""
    times: Times = {name: [] for name in turns}
    order = list(turns)
    while True:
        for name in order:
            times[name].append(turns[name]())
        order.reverse()
        yield times


def speed_ups(times: Times, baselines: Mapping[str, str | None]) -> dict[str, SpeedUp]:
    """Of each contender whose baseline ran: the baseline's time over its own, round by round."""
    return {
        name: SpeedUp.of([a / b for a, b in zip(times[baseline], times[name], strict=True)])
        for name, baseline in baselines.items()
        if baseline is not None and baseline in times
    }


def are_narrow(times: Times, baselines: Mapping[str, str | None]) -> bool:
    """Whether more rounds would tell little more."""
    if min(map(len, times.values())) < SIGN_TEST_ROUNDS:
        return False
    found = speed_ups(times, baselines).values()
    return all(each.high - each.low < NARROW * each.median for each in found)
