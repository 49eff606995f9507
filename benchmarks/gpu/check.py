"""Run the tests and the benchmark on a GPU, and store what is known in a JSON file as it goes.

    PYTHONPATH=src python3 -m benchmarks.gpu.check [--rehearse] [--output FILE]
    PYTHONPATH=src python3 -m benchmarks.gpu.check --show FILE

Most of the time goes to compiling, so one process per core shares that; nothing else runs during
the timing. What is required but left undone at the time limit is listed, and fails the check.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from anynorm._bench import cases, race, report, results
from anynorm._bench.contender import Settings

from . import suite

FORMAT = 2
ROOT = Path(__file__).parents[2]
# Those with tests that take a back end.
TEST_FOLDERS = ("arrays", "contract", "dispatch", "outside", "torch", "triton")
SECONDS = 540  # With the start and the end, that is within ten minutes.
# The share of the time by which each phase has ended. One that ends early leaves its rest.
TESTS_END, COMPILING_ENDS = 0.45, 0.6
GRACE_SECONDS = 10  # For the benchmark to end its contenders.
MOST_WORKERS = 16
BYTES_PER_WORKER = 3 << 30  # Each holds a CUDA context and a workload's tensors.


class Record:
    """The result, which is on disk after each change."""

    def __init__(self, path, began, **fields):
        self.path, self.began, self.result = path, began, {"format": FORMAT}
        path.parent.mkdir(parents=True, exist_ok=True)
        self.update(**fields)

    def update(self, **fields):
        self.result.update(fields, seconds=round(time.time() - self.began))
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(self.result, indent=1) + "\n")
        draft.replace(self.path)  # A kill leaves the last file whole.


def prepare_environment(folder, is_rehearsal):
    """For the processes that this one starts."""
    # PyTorch finds `backend="anynorm"` in an installed package's metadata, which a clone lacks.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = folder / f"anynorm-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: anynorm\nVersion: {project['version']}\n")
    backend = project["entry-points"]["torch_dynamo_backends"]["anynorm"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nanynorm = {backend}\n")
    paths = [ROOT / "src", ROOT, folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ["TRITON_INTERPRET"] = str(int(is_rehearsal))
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # The default folder needs platformdirs, which a GPU machine may lack.
    os.environ.setdefault("ANYNORM_CACHE_DIR", str(folder / "kernels"))


def check_tests(arguments, record, workers, deadline):
    options = [ROOT / "tests" / folder for folder in TEST_FOLDERS]
    options += ["-k", arguments.tests, f"--kernel-cache={os.environ['ANYNORM_CACHE_DIR']}"]
    # In the interpreter, the slow set has the models.
    options += ["--device=cpu", "-m", ""] if arguments.rehearse else ["--device=cuda"]
    if arguments.all_tests or arguments.tests:
        options.append("--require-all")
    with closing(suite.run(options, workers, deadline)) as outcomes:
        for tests in outcomes:
            record.update(tests=tests)


def shrunk(case):
    """The case at a size for the interpreter."""
    shape = [min(size, 2) for size in case.shape]
    shape[-1 if case.by_row else 1] = 8
    return replace(case, shape=tuple(shape), groups=case.groups and 2)


def precompile(work, device, workers, deadline):
    shares = filter(None, (work[index::workers] for index in range(workers)))
    children = [suite.start(["benchmarks.gpu.precompile", device, *share]) for share in shares]
    try:
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.time(), 0))
    finally:
        for child in children:
            suite.kill(child)


def check_workloads(listed, device, record, folder, deadline):
    """Run `anynorm bench`, and take over its file whenever that can be read."""
    path, log = folder / "bench.json", folder / "bench.log"

    def take_over():
        with suppress(OSError, ValueError):  # It is not there yet, or is being written.
            record.update(bench=results.read(path))

    command = ["anynorm", "bench", f"--device={device}", "--threads=1", "--rounds=5"]
    command += [f"--output={path}", *(f"--case={case}" for case in listed)]
    with log.open("w") as errors:
        child = suite.start(command, stdout=subprocess.DEVNULL, stderr=errors)
    try:
        while child.poll() is None and time.time() < deadline:
            time.sleep(suite.POLL_SECONDS)
            take_over()
    finally:
        child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        suite.kill(child)
        take_over()
    if child.returncode:
        reason = "The time ran out." if time.time() >= deadline else ""
        record.update(bench_failure=f"{log.read_text(errors='replace')[-1000:]}{reason}")


def workloads_of_format_1(rows):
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
    """The lines that tell a result. Format 1 has `training` and `workloads` in place of `bench`."""
    yield result["machine"]["device"]
    if "bench" in result:
        yield report.report(result["bench"])
    if "workloads" in result:
        yield from workloads_of_format_1(result["workloads"])
    if "bench_failure" in result:
        yield f"The benchmark FAILED:\n{result['bench_failure']}"
    if training := result.get("training"):
        detail = training.get("failure") or f"the largest error is {training['largest_error']:.1e}"
        yield f"Training: {'passed' if training['passed'] else 'FAILED'}; {detail}"
    tests = result["tests"]
    for test, text in list(tests["failed"].items())[:3]:
        yield f"FAILED {test}\n{text}\n"
    counts = [f"{len(tests[name])} {name}" for name in ("failed", "unfinished", "skipped")]
    counts.append(f"{tests.get('left_out', 0)} left out")
    yield f"Tests: {tests['passed']} passed, {', '.join(counts)}"
    if not result.get("complete", True):
        yield "The check was interrupted."


def show(path):
    result = json.loads(path.read_text())
    if not isinstance(result, dict) or result.get("format") not in (1, 2) or "tests" not in result:
        raise ValueError(f"it is not a result of this check in a format up to {FORMAT}")
    print(*summary(result), sep="\n")


def check(arguments, listed, began):
    """Whether all is well."""
    device = "interpreter" if arguments.rehearse else "cuda"
    settings = Settings(threads=1, rounds=1, peers=None, onednn=None, quick=False, device=device)
    with tempfile.TemporaryDirectory(prefix="anynorm-check-") as folder:
        prepare_environment(Path(folder), arguments.rehearse)
        found = results.new(settings)  # It raises if the kernels cannot run.
        memory_bytes = found["machine"]["gpu_memory_bytes"]
        most = min(len(os.sched_getaffinity(0)), MOST_WORKERS, memory_bytes // BYTES_PER_WORKER)
        workers = arguments.workers or max(most, 1)
        record = Record(
            arguments.output,
            began,
            complete=False,
            rehearsal=arguments.rehearse,
            machine={"device": found["machine"]["gpu"], **found["versions"]},
            tests={"passed": 0, "left_out": 0, "skipped": [], "unfinished": [], "failed": {}},
        )

        def deadline(share):
            return began + share * arguments.seconds

        check_tests(arguments, record, workers, deadline(1 if arguments.all_tests else TESTS_END))
        if not arguments.all_tests:
            work = race.gpu_cases(listed, settings, memory_bytes)
            precompile(work, device, workers, deadline(COMPILING_ENDS))
            check_workloads(listed, device, record, Path(folder), deadline(1))
    record.update(complete=True)
    result, tests = record.result, record.result["tests"]
    print(*summary(result), f"Wrote {arguments.output} after {result['seconds']} s", sep="\n")
    has_failed = tests["failed"] or tests["unfinished"] or "bench_failure" in result
    return tests["passed"] > 0 and not has_failed


def main():
    began, parser = time.time(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check.json")
    parser.add_argument("--show", type=Path, metavar="FILE", help="print a result; run nothing")
    parser.add_argument("--rehearse", action="store_true", help="small cases, in the interpreter")
    parser.add_argument("--all-tests", action="store_true", help="every test, and nothing else")
    parser.add_argument("--tests", default="", help="all the tests that pytest's -k selects")
    parser.add_argument("--cases", default="", help="only the workloads with this in their name")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit")
    parser.add_argument("--workers", type=int, help="by default one for each core, up to 16")
    arguments = parser.parse_args()
    if arguments.show:
        try:
            return show(arguments.show)
        except KeyError as error:
            parser.error(f"--show {arguments.show}: it lacks the key {error}")
        except (OSError, ValueError) as error:
            parser.error(f"--show {arguments.show}: {error}")
    listed = [case for case in cases.load() if arguments.cases in f"{case.size} {case}"]
    if not listed:
        parser.error(f"no workload has {arguments.cases!r} in its name")
    # Its processes are in groups of their own, so they end only if this one unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        passed = check(
            arguments, list(map(shrunk, listed)) if arguments.rehearse else listed, began
        )
    except RuntimeError as error:
        parser.error(f"{error}; --rehearse runs in Triton's interpreter instead")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted; {arguments.output} has what was done")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
