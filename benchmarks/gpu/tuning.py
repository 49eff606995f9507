"""Time the best few configs of each workload on a GPU, and print where the heuristic loses.

    python -m benchmarks.gpu.tuning [CASE ...] [--candidates N] [--minutes M] [--rehearse]

A case is written as for `anynorm bench --case`; by default all the workloads run. A config that
wins is validated in float64, and printed as a line that overrides the heuristic. The exit status is
1 if a config fails or gives a wrong result.
"""

import argparse
import os
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple
from unittest import mock

import torch

from anynorm._backends.triton import launch
from anynorm._backends.triton.sequence import prepared
from anynorm._backends.triton.tuning import choice
from anynorm._backends.triton.tuning.config import OVERRIDES, Config, Workload
from anynorm._bench import cases, data, ours, pytorch
from anynorm._bench.truth import Truth
from anynorm._dispatch import cache as routines

LEAST_GAIN = 1.03  # A smaller one is not worth a change to the heuristic.


class Timing(NamedTuple):
    """Of one pass, in microseconds: the median, and the quantiles at a fifth and four fifths."""

    config: Config
    median: float
    low: float
    high: float

    def beats(self, other):
        return self.high < other.low and self.median * LEAST_GAIN < other.median


class Tuned(NamedTuple):
    workload: Workload
    timings: list[Timing]  # The heuristic's comes first.
    winner: Timing | None  # The fastest of those that beat the heuristic, and are right.
    failures: list[str]


@contextmanager
def overridden(workload, config):
    """Run a workload with this config, whatever has been planned before."""
    routines.clear()
    try:
        with mock.patch.dict(OVERRIDES, {workload: config}):
            yield
    finally:
        routines.clear()


def step(case, arrays, device):
    tensors = pytorch.tensors(case, arrays, device)
    return pytorch.step(case, tensors, ours.forward(case, tensors, backend="triton"))


def passes(call):
    """Run `call`, and give the plan of each of its passes with a function that launches it again.

    So a timing holds that pass's kernels, and nothing of autograd or the allocator.
    """
    found = {}
    write = launch._plan_launcher

    def recording(routine, plan, running, device):
        def wrap(launcher):
            def run(*arguments):
                found[Workload.of(plan)] = prepared(plan), partial(launcher, *arguments)
                launcher(*arguments)

            return run

        return routine.call(wrap, write(routine, plan, running, device))

    routines.clear()
    with mock.patch.multiple(launch, _plan_launcher=recording, SYMBOLIC_SIZES=False):
        call()
    routines.clear()
    return found


def microseconds(launch_again, device):
    if device == "cpu":
        start = time.perf_counter()
        launch_again()
        return [1e6 * (time.perf_counter() - start)] * 3
    from triton.testing import do_bench  # It empties the L2 before each launch.

    return [1e3 * ms for ms in do_bench(launch_again, 5, 30, quantiles=[0.5, 0.2, 0.8])]


def tune(case, count, device):
    """The outcome for each pass of a case."""
    run = step(case, data.inputs(case), device).run
    truth = cache(partial(Truth, case))

    def timed(workload, config):
        with overridden(workload, config):
            _, launch_again = passes(run)[workload]
        return Timing(config, *microseconds(launch_again, device))

    def validate(workload, config):
        with overridden(workload, config):
            fresh = step(case, truth().sample.inputs(), device)
            truth().assert_promise(truth().sample.of(fresh.read(fresh.run())))

    for workload, (plan, _) in passes(run).items():
        heuristic, *others = islice(choice.candidates(plan), count)
        timings, failures, winner = [timed(workload, heuristic)], [], None
        for config in others:
            try:
                timings.append(timed(workload, config))
            except Exception as error:  # As when a tile needs more shared memory than there is.
                failures.append(f"{config} failed: {type(error).__name__}: {error}")
        faster = [each for each in timings if each.beats(timings[0])]
        for timing in sorted(faster, key=lambda each: each.median):
            try:
                validate(workload, timing.config)
            except AssertionError as error:
                failures.append(f"{timing.config} is wrong: {error}")
            else:
                winner = timing
                break
        yield Tuned(workload, timings, winner, failures)


def lines(case, tuned):
    """A row of the table, and below it any override and failures."""
    first = tuned.timings[0]
    others = " ".join(f"{each.median:.1f}" for each in tuned.timings[1:])
    verdict = f"LOSES {first.median / tuned.winner.median:.2f}x" if tuned.winner else "holds"
    yield (
        f"{case}: {tuned.workload.step}, {first.config.schedule}: {verdict}. "
        f"Heuristic {first.median:.1f} µs; others {others or 'none'}"
    )
    if tuned.winner:
        yield f"  # In place of {first.config}"
        yield f"  OVERRIDES[{tuned.workload}] = {tuned.winner.config}"
    yield from (f"  FAILED {each}" for each in tuned.failures)


def shrunk(case):
    """The case at a size for the interpreter, with its channels or width cut to 16."""
    shape = [min(size, 3) for size in case.shape]
    shape[-1 if case.by_row else 1] = 16
    return replace(case, shape=tuple(shape), groups=case.groups and 2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--candidates", type=int, default=6, metavar="N", help="for each pass")
    parser.add_argument(
        "--minutes", type=float, default=25, metavar="M", help="begin no case after this time"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="small cases in the interpreter; times mean nothing"
    )
    arguments = parser.parse_args()
    try:
        chosen = [cases.parse(text) for text in arguments.cases] or cases.load()
    except ValueError as error:
        parser.error(str(error))
    if arguments.candidates < 1:
        parser.error("--candidates must be at least 1")
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton has not been imported yet.
        chosen, device = list(map(shrunk, chosen)), "cpu"
        print("A rehearsal in Triton's interpreter. Its times mean nothing.")
    elif torch.cuda.is_available():
        device = "cuda"
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    else:
        parser.error("PyTorch finds no GPU; --rehearse runs without one")

    deadline, outcomes = time.monotonic() + 60 * arguments.minutes, []
    for case in chosen:
        if time.monotonic() > deadline:
            print(f"{case}: not timed, since the {arguments.minutes:g} minutes are over")
            continue
        for tuned in tune(case, arguments.candidates, device):
            print(*lines(case, tuned), sep="\n", flush=True)
            outcomes.append(tuned)
    losses = sum(each.winner is not None for each in outcomes)
    failures = sum(len(each.failures) for each in outcomes)
    print(f"The heuristic loses in {losses} of {len(outcomes)} passes. {failures} configs failed.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
