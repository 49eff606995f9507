"""Run the tests on a GPU, train a model and time the workloads there, and write a JSON file.

    PYTHONPATH=src python3 -m benchmarks.gpu.check [--rehearse] [--output FILE]
    PYTHONPATH=src python3 -m benchmarks.gpu.check --show FILE

Most of the time goes to compiling, so one process per core shares the work; timings are taken by
one of them at a time. What the time limit leaves undone is listed, and fails the check.
"""

import argparse
import json
import multiprocessing
import os
import platform
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from anynorm import _backends
from anynorm._bench import cases

from . import timing, training

FORMAT = 1
ROOT = Path(__file__).parents[2]
# Those with tests for the device. The others may need libraries that a GPU machine lacks.
TEST_FOLDERS = ("arrays", "contract", "dispatch", "triton")
# Each phase ends this many seconds after the start, at the latest.
DEADLINES = {"tests": 240, "train": 270, "prepare": 360, "measure": 450}
GRACE = 15  # Seconds for a process to finish what it began before the deadline.
MOST_WORKERS = 16  # Each holds a CUDA context and a workload's tensors.
OPTIONAL = ("llvmlite", "hypothesis", "platformdirs")
# Compiling for all the tests would take most of their time even on 16 cores. So by default a test
# function runs with one of its sets of parameters for every so many processes, and at least one.
WORKERS_PER_VARIANT = 4


class Worker:
    """A pytest plugin that runs the Triton tests that no other process has taken.

    All processes walk one shuffled list. In the suite's own order, neighbours need the same
    kernels, and every process would compile each of those at the same moment.
    """

    def __init__(self, claims, variants):
        """`claims` is a folder that the processes share. `variants` is None to run every test."""
        self.claims, self.variants = Path(claims), variants
        self.outcomes = {}

    def pytest_collectreport(self, report):
        if report.failed:
            lacks = any(f"No module named '{name}" in report.longreprtext for name in OPTIONAL)
            self.outcomes[report.nodeid] = ("skipped" if lacks else "failed", report.longreprtext)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        ours = [item for item in items if "triton-torch" in item.name]
        random.Random(0).shuffle(ours)
        items.clear()
        taken = Counter()
        for item in ours:
            taken[item.function] += 1
            if self.variants is None or taken[item.function] <= self.variants:
                items.append(item)
            else:
                self.outcomes[item.nodeid] = ("left_out", "")
        self.outcomes |= {item.nodeid: ("unfinished", "") for item in items}

    def pytest_runtestloop(self, session):
        for number, item in enumerate(session.items):
            try:
                (self.claims / str(number)).touch(exist_ok=False)
            except FileExistsError:
                continue
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = (report.outcome, report.longreprtext[-2000:])


def run_tests(share, device, deadline):
    claims, variants, keyword = share
    worker = Worker(claims, variants)
    options = ["--continue-on-collection-errors", "--tb=short", "-p", "no:cacheprovider"]
    tests = [ROOT / "tests" / folder for folder in TEST_FOLDERS]
    # Interrupt pytest at the deadline. If one test outlasted GRACE, all outcomes would be lost.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(max(round(deadline - time.time()), 1))
    with open(os.devnull, "w") as sys.stdout:
        pytest.main([*map(str, tests), *options, f"--device={device}", "-k", keyword], [worker])
    signal.alarm(0)
    sys.stdout = sys.__stdout__
    return worker.outcomes


def run_training(share, device, deadline):
    _backends._DEFAULTS[device] = "triton"  # In a rehearsal, modules would take the CPU's kernels.
    try:
        return training.check(device)
    except Exception as error:
        return {"passed": False, "failure": f"{type(error).__name__}: {error}"[:1000]}


def run_cases(share, device, deadline, phase):
    results = {}
    for case, scale in share:
        if time.time() > deadline:
            break
        try:
            torch.cuda.empty_cache()
            if phase == "prepare":
                # A scaled-up case runs the same kernels, and would take much longer to validate.
                results[case, scale] = {"errors": timing.prepare(case, device, scale == "listed")}
            elif "anynorm" in timing.contenders(case, device):
                results[case, scale] = timing.measure(case, device)
        except Exception as error:
            results[case, scale] = {"failure": f"{type(error).__name__}: {error}"[:1000]}
    return results


def gather(pools, function, shares, device, deadline, *arguments):
    """Each process's result; None for one that crashed or hangs."""
    pending = [
        pool.apply_async(function, (share, device, deadline, *arguments))
        for pool, share in zip(pools, shares, strict=True)
    ]
    for each in pending:
        each.wait(max(deadline + GRACE - time.time(), 0))
    return [each.get() if each.ready() and each.successful() else None for each in pending]


def start(workers):
    # A pool for each, since a case must be timed by the process that compiled it.
    return [multiprocessing.get_context("spawn").Pool(1) for _ in range(workers)]


def check_tests(arguments, device, deadline):
    pools = start(arguments.workers)
    runs_all = arguments.all_tests or arguments.tests
    variants = None if runs_all else max(len(pools) // WORKERS_PER_VARIANT, 1)
    with tempfile.TemporaryDirectory() as claims:
        shares = [(claims, variants, arguments.tests)] * len(pools)
        results = gather(pools, run_tests, shares, device, deadline)
        for pool in pools:
            pool.terminate()
    outcomes = {}
    for index, found in enumerate(results):
        for test, outcome in (found or {}).items():
            # To all but the process that took it, a test seems unfinished.
            if test not in outcomes or outcome[0] != "unfinished":
                outcomes[test] = outcome
        if found is None:
            outcomes[f"process {index}"] = ("failed", "crashed or hung")
    by_outcome = {name: {} for name in ("passed", "left_out", "skipped", "unfinished", "failed")}
    for test, (outcome, text) in outcomes.items():
        by_outcome[outcome][test] = text
    counts = {outcome: len(by_outcome[outcome]) for outcome in ("passed", "left_out")}
    names = {outcome: sorted(by_outcome[outcome]) for outcome in ("skipped", "unfinished")}
    return {**counts, **names, "failed": by_outcome["failed"]}


def check_training(device, deadline):
    (pool,) = start(1)
    (found,) = gather([pool], run_training, [None], device, deadline)
    pool.terminate()
    return found or {"passed": False, "failure": "crashed or hung"}


def check_workloads(arguments, device, deadlines):
    listed = [case for case in cases.load() if arguments.cases in f"{case.size} {case}"]
    work = [(case, "listed") for case in listed]
    work += [(timing.filled(case), "filled") for case in listed if timing.filled(case) != case]
    if arguments.rehearse:
        work = [(timing.shrunk(case), scale) for case, scale in work]
    pools = start(arguments.workers)
    shares = [work[index :: len(pools)] for index in range(len(pools))]
    rows = {
        (c, scale): {"case": str(c), "set": c.set, "size": c.size, "scale": scale}
        for c, scale in work
    }
    prepared = gather(pools, run_cases, shares, device, deadlines["prepare"], "prepare")
    for pool, found in zip(pools, prepared, strict=True):
        if found is None:
            pool.terminate()  # It must not use the GPU while another is timed.
    for pool, found in zip(pools, prepared, strict=True):
        if found:
            share = [list(found)]
            (timed,) = gather([pool], run_cases, share, device, deadlines["measure"], "measure")
            for key, result in (*found.items(), *(timed or {}).items()):
                rows[key] |= result
        pool.terminate()
    return list(rows.values())


def machine(device):
    import triton

    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


def table(rows):
    yield "| Case | anynorm, µs | Of a copy | vs eager | vs compile | vs Liger | Host, µs |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for row in rows:
        if times := row.get("device_us"):
            ours, rivals = times["anynorm"], ("eager", "compile", "liger")
            cells = [f"{ours:,.1f}", f"{times['copy'] / ours:.0%}"]
            cells += [f"{times[name] / ours:.2f}" if name in times else "" for name in rivals]
            yield f"| {row['case']} | {' | '.join(cells)} | {row['host_us']['anynorm']:,.1f} |"
        else:
            yield f"| {row['case']} | {row.get('failure') or row.get('errors') or 'unfinished'} |"


def summary(result):
    """The lines that tell a result. In format 1, `training` and `left_out` are optional."""
    tests = result["tests"]
    for test, text in list(tests["failed"].items())[:5]:
        yield f"FAILED {test}\n{text}\n"
    counts = [f"{len(tests[name])} {name}" for name in ("failed", "unfinished", "skipped")]
    counts.append(f"{tests.get('left_out', 0)} left out")
    yield f"Tests: {tests['passed']} passed, {', '.join(counts)}"
    if training := result.get("training"):
        detail = training.get("failure") or f"the largest error is {training['largest_error']:.1e}"
        yield f"Training: {'passed' if training['passed'] else 'FAILED'}; {detail}"
    yield from table(result.get("workloads", []))


def show(path):
    result = json.loads(path.read_text())
    if not isinstance(result, dict) or result.get("format") != FORMAT or "tests" not in result:
        raise ValueError(f"it is not a result of this check in format {FORMAT}")
    print(result["machine"]["device"], *summary(result), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check.json")
    parser.add_argument("--show", type=Path, metavar="FILE", help="print a result; run nothing")
    parser.add_argument("--rehearse", action="store_true", help="small cases, in the interpreter")
    parser.add_argument("--all-tests", action="store_true", help="every test, and nothing else")
    parser.add_argument("--tests", default="", help="all the tests that pytest's -k selects")
    parser.add_argument("--cases", default="", help="only the workloads with this in their name")
    cores = len(os.sched_getaffinity(0))  # A GPU machine may lack the CPU back end's libraries.
    parser.add_argument("--workers", type=int, default=min(cores, MOST_WORKERS))
    arguments = parser.parse_args()
    if arguments.show:
        try:
            return show(arguments.show)
        except KeyError as error:
            parser.error(f"--show {arguments.show}: it lacks the key {error}")
        except (OSError, ValueError) as error:
            parser.error(f"--show {arguments.show}: {error}")
    device, began = "cpu" if arguments.rehearse else "cuda", time.time()
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --rehearse runs in Triton's interpreter instead")
    os.environ["TRITON_INTERPRET"] = str(int(arguments.rehearse))
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    deadlines = {phase: began + seconds for phase, seconds in DEADLINES.items()}
    result = {"format": FORMAT, "rehearsal": arguments.rehearse, "machine": machine(device)}

    def record(**parts):
        result.update(parts, seconds=round(time.time() - began))
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(json.dumps(result, indent=1) + "\n")

    tests = check_tests(arguments, device, deadlines["measure" if arguments.all_tests else "tests"])
    record(tests=tests)
    passed = tests["passed"] and not tests["unfinished"] and not tests["failed"]
    if not arguments.all_tests:
        record(training=check_training(device, deadlines["train"]))
        record(workloads=check_workloads(arguments, device, deadlines))
        timed = all("device_us" in row for row in result["workloads"])
        passed = passed and result["training"]["passed"] and timed
    print(*summary(result), f"Wrote {arguments.output} after {result['seconds']} s", sep="\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
