"""Run the test suite on a GPU, time the workloads there, and write the results as JSON.

    PYTHONPATH=src python3 benchmarks/gpu_check.py [--rehearse] [--output FILE]

Most of the time goes to compiling, so one process per core shares the work; timings are taken by
one of them at a time. What the time limit leaves undone is listed, and fails the check.
"""

import argparse
import json
import multiprocessing
import os
import platform
import signal
import sys
import time
from pathlib import Path

import gpu
import pytest
import torch

from anynorm._bench import cases

FORMAT = 1
ROOT = Path(__file__).parents[1]
# Each phase ends this many seconds after the start, at the latest.
DEADLINES = {"tests": 240, "prepare": 360, "measure": 450}
GRACE = 15  # Seconds for a process to finish what it began before the deadline.
MOST_WORKERS = 16  # Each holds a CUDA context and a workload's tensors.
OPTIONAL = ("llvmlite", "hypothesis")


class Shard:
    """A pytest plugin that runs every n-th test of the Triton back end, and notes the outcomes."""

    def __init__(self, index, count):
        self.index, self.count = index, count
        self.outcomes = {}

    def pytest_collectreport(self, report):
        if report.failed:
            lacks = any(f"No module named '{name}" in report.longreprtext for name in OPTIONAL)
            self.outcomes[report.nodeid] = ("skipped" if lacks else "failed", report.longreprtext)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "triton-torch" in item.name][self.index :: self.count]
        self.outcomes |= {item.nodeid: ("unfinished", "") for item in items}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = (report.outcome, report.longreprtext[-2000:])


def run_tests(share, device, deadline):
    index, count, keyword = share
    shard = Shard(index, count)
    options = ["--continue-on-collection-errors", "--tb=short", "-p", "no:cacheprovider"]
    tests = [*sorted(ROOT.glob("tests/test_*.py")), ROOT / "tests/gpu"]
    # Interrupt pytest at the deadline. If one test outlasted GRACE, all outcomes would be lost.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(max(round(deadline - time.time()), 1))
    with open(os.devnull, "w") as sys.stdout:
        pytest.main([*map(str, tests), *options, f"--device={device}", "-k", keyword], [shard])
    signal.alarm(0)
    sys.stdout = sys.__stdout__
    return shard.outcomes


def run_cases(share, device, deadline, phase):
    results = {}
    for case, scale in share:
        if time.time() > deadline:
            break
        try:
            torch.cuda.empty_cache()
            if phase == "prepare":
                # A scaled-up case runs the same kernels, and would take much longer to validate.
                results[case, scale] = {"errors": gpu.prepare(case, device, scale == "listed")}
            elif "anynorm" in gpu.contenders(case, device):
                results[case, scale] = gpu.measure(case, device)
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
    shares = [(index, len(pools), arguments.tests) for index in range(len(pools))]
    outcomes = {}
    for index, found in enumerate(gather(pools, run_tests, shares, device, deadline)):
        outcomes |= {f"shard {index}": ("failed", "crashed or hung")} if found is None else found
        pools[index].terminate()
    by_outcome = {name: {} for name in ("passed", "skipped", "unfinished", "failed")}
    for test, (outcome, text) in outcomes.items():
        by_outcome[outcome][test] = text
    names = {outcome: sorted(by_outcome[outcome]) for outcome in ("skipped", "unfinished")}
    return {"passed": len(by_outcome["passed"]), **names, "failed": by_outcome["failed"]}


def check_workloads(arguments, device, deadlines):
    listed = [case for case in cases.load() if arguments.cases in f"{case.size} {case}"]
    work = [(case, "listed") for case in listed]
    work += [(gpu.filled(case), "filled") for case in listed if gpu.filled(case) != case]
    if arguments.rehearse:
        work = [(gpu.shrunk(case), scale) for case, scale in work]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check.json")
    parser.add_argument("--rehearse", action="store_true", help="small cases, in the interpreter")
    parser.add_argument("--tests", default="", help="only the tests that pytest's -k selects")
    parser.add_argument("--cases", default="", help="only the workloads with this in their name")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), MOST_WORKERS))
    arguments = parser.parse_args()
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

    tests = check_tests(arguments, device, deadlines["tests"])
    record(tests=tests)
    for test, text in list(tests["failed"].items())[:5]:
        print(f"FAILED {test}\n{text}\n")
    counts = (f"{len(tests[name])} {name}" for name in ("failed", "unfinished", "skipped"))
    print(f"Tests: {tests['passed']} passed,", ", ".join(counts), flush=True)
    rows = check_workloads(arguments, device, deadlines)
    record(workloads=rows)
    print(*table(rows), f"Wrote {arguments.output} after {result['seconds']} s", sep="\n")
    complete = tests["passed"] and not tests["unfinished"] and all("device_us" in r for r in rows)
    sys.exit(0 if complete and not tests["failed"] else 1)


if __name__ == "__main__":
    main()
