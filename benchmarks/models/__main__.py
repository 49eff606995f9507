"""Whole models with and without anynorm, in eager mode and under Inductor.

    python -m benchmarks.models [--seconds S | --minutes M] [--no-compile | --no-inductor]
                                [--only CONTENDER,...] [--freezing] [--memory] [--wait]
                                [--warm] [FILTER ...]

With filters, such as `mobilenet resnet-50`, only the rows whose title contains one of them run.
`--memory` gives another table, of `recompute`, which memory.py describes. With `--warm` the
contenders' allocator keeps freed memory, so that no step has page faults.

Each contender has a process of its own, and its output is checked against the first one's before
any is timed. They then take turns, in an order that reverses with every round, so drift cancels. A
speed-up is the median over the rounds of the baseline's time over the contender's, with a 95%
confidence interval. A row ends when its intervals are narrow, or its time is up. Peak memory is how
far a training step raises the process's resident memory, buffers kept for recycling included. It is
measured on Linux only.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from anynorm._bench.process import HAS_WARM, WARM_ALLOCATOR
from anynorm._torch.benchmark import timing

from . import memory
from .cases import CASES, SLOWEST
from .contenders import CONTENDERS, Process, is_warm, peak_megabytes, set_up, take_turn


def validate(case, outputs):
    first, expected = next(iter(outputs.items()))
    for contender, y in outputs.items():
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        if not error < 1e-3:
            raise SystemExit(f"{case}: the output of {contender} is {error:.1e} from {first}'s")


def measure(contenders, processes, end):
    """Each contender's time in each round, and the speed-up of each whose baseline ran."""
    baselines = {each.name: each.baseline for each in contenders}
    turns = {name: partial(process.ask, take_turn) for name, process in processes.items()}
    for rounds, times in enumerate(timing.rounds(turns), start=1):
        is_late = rounds >= timing.SIGN_TEST_ROUNDS and time.perf_counter() > end
        if is_late or timing.are_narrow(times, baselines):
            return times, timing.speed_ups(times, baselines)


def verdict(target, results):
    lows, _, highs = zip(*results, strict=True)
    if max(lows) >= target and min(lows) >= SLOWEST:
        return "met"
    return "missed" if max(highs) < target or min(highs) < SLOWEST else "undecided"


def verdicts(case, contenders, results):
    for baseline, target in (("stock", case.target), ("inductor", case.inductor_target)):
        ours = [
            results[each.name]
            for each in contenders
            if each.baseline == baseline and each.name in results and each.name != "inductor"
        ]
        if ours:
            yield f"{target}x {baseline}: {verdict(target, ours)}"


def timings(case, contenders, arguments, deadline, processes):
    """The times and the speed-ups of contenders that have been set up."""
    if arguments.memory and not arguments.seconds:
        return {}, {}
    if arguments.wait:
        print(f"Press Enter to time {case}.", file=sys.stderr, flush=True)
        input()
    return measure(contenders, processes, deadline or time.perf_counter() + arguments.seconds)


def row(case, contenders, processes, arguments, deadline):
    outputs, peaks = {}, []
    for contender in contenders:
        process = processes[contender.name]
        outputs[contender.name] = process.ask(set_up, case, contender)
        if case.task == "training" and HAS_WARM:  # That is, on Linux with glibc.
            peaks.append(process.ask(peak_megabytes))
    validate(case, outputs)
    times, results = timings(case, contenders, arguments, deadline, processes)
    return [
        str(case),
        str(len(times[contenders[0].name])),
        *(
            str(results[name]) if name in results else f"{statistics.median(found) * 1e3:.4g}"
            for name, found in times.items()
        ),
        "; ".join(verdicts(case, contenders, results)),
        " / ".join(f"{peak:.0f}" for peak in peaks),
    ]


def titles(contenders):
    names = [each.name for each in contenders]
    columns = [
        f"{each.name} over {each.baseline}" if each.baseline in names else f"{each.name}, ms"
        for each in contenders
    ]
    return ["Model", "Rounds", *columns, "Targets", "Peak MB, in the same order"]


def rows(cases, contenders, arguments):
    """With `--minutes`, time that a row does not use goes to the rows after it."""
    start, deadline = time.perf_counter(), None
    for index, case in enumerate(cases):
        if arguments.minutes:
            now, shares = time.perf_counter(), sum(each.share for each in cases[index:])
            deadline = now + (start + 60 * arguments.minutes - now) * case.share / shares
        with ExitStack() as stack:
            processes = {each.name: stack.enter_context(closing(Process())) for each in contenders}
            yield row(case, contenders, processes, arguments, deadline)


def memory_rows(cases, contenders, arguments):
    for case in cases:
        time_them = partial(timings, case, contenders, arguments, None)
        yield from memory.lines(case, contenders, time_them)


def argument_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="run the rows whose title has one of these")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--seconds", type=float, default=5, help="time to spend timing each row")
    budget.add_argument("--minutes", type=float, help="time for all the rows, set-up included")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--no-compile", action="store_true", help="only stock and convert")
    choice.add_argument("--no-inductor", action="store_true", help="those two and compile")
    choice.add_argument("--only", help="some of " + ",".join(each.name for each in CONTENDERS))
    parser.add_argument("--freezing", action="store_true", help="let Inductor freeze the weights")
    parser.add_argument(
        "--memory", action="store_true", help="memory with recompute; --seconds 0 times nothing"
    )
    parser.add_argument("--wait", action="store_true", help="set a row up, then wait for Enter")
    parser.add_argument("--warm", action="store_true", help="use the warm allocator (glibc only)")
    return parser


def chosen_contenders(parser, arguments):
    known = memory.CONTENDERS if arguments.memory else CONTENDERS
    if arguments.no_compile:
        return [each for each in known if not each.backend]
    if arguments.no_inductor:
        return [each for each in known if not each.uses_inductor]
    if not arguments.only:
        return known
    by_name = {each.name: each for each in known}
    names = dict.fromkeys(arguments.only.split(","))
    if not names.keys() <= by_name.keys():
        parser.error("the contenders are: " + ", ".join(by_name))
    return [by_name[name] for name in names]


def main():
    parser = argument_parser()
    arguments = parser.parse_args()
    contenders = chosen_contenders(parser, arguments)
    filters = [each.lower() for each in arguments.filters] or [""]
    known = memory.ROWS if arguments.memory else CASES
    cases = [case for case in known if any(each in str(case).lower() for each in filters)]
    if not cases:
        parser.error("no row matches; the rows are: " + "; ".join(map(str, known)))
    if arguments.memory and arguments.minutes:
        parser.error("--memory takes --seconds, not --minutes")
    if arguments.warm and not HAS_WARM:
        parser.error("--warm needs glibc")
    if arguments.warm:
        os.environ.update(WARM_ALLOCATOR)  # The contenders' processes read it as they start.
    if arguments.freezing:
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"

    allocator = "warm" if is_warm() else "default"
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {allocator} allocator.")
    print("Speed-ups are medians, with their 95% confidence intervals.\n")
    header, body = titles(contenders), rows(cases, contenders, arguments)
    if arguments.memory:
        header, body = memory.TITLES, memory_rows(cases, contenders, arguments)
    for cells in itertools.chain([header, ["---"] * len(header)], body):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
