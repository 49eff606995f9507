"""Running the cases: validation, then rounds in which the contenders take turns."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from math import inf
from statistics import median_low
from typing import Any

from .. import _system
from .._backends.cpu.runtime.thread_count import usable_cores
from . import growth
from .cases import Case, filled
from .contender import OURS, PEERS, Settings
from .process import HAS_WARM, Process
from .results import HOST, THREADS, Results, Row, new_row
from .truth import Sample, Truth
from .worker import Failure

Team = dict[str, Process]
Entry = tuple[str, str]  # A contender, and one of its forms.

# An entry that is this many times slower than its best rival cannot win. It skips the remaining
# rounds once its times add up to this many seconds.
_DROP_RATIO, _DROP_AFTER_SECONDS = 2.0, 0.5


def run(cases: list[Case], settings: Settings, results: Results) -> Iterator[tuple[float, str]]:
    """Fill `results`. Before each piece of work, yield the share that is done and what is next."""
    return (_run_on_gpu if settings.on_gpu else _run_on_cpu)(cases, settings, results)


def _run_on_gpu(
    cases: list[Case], settings: Settings, results: Results
) -> Iterator[tuple[float, str]]:
    names = ["anynorm", *settings.wanted_peers, "copy"]
    cases = gpu_cases(cases, settings, results["machine"]["gpu_memory_bytes"])
    results["allocators"] = ["default"]
    rows = results["rows"] = [new_row(case) for case in cases]
    yield 0, "starting the contenders"
    with _team(names, settings, "default", results) as team:
        for done, (case, row) in enumerate(zip(cases, rows, strict=True)):
            yield done / len(cases), str(case)
            _measure(case, row, team, settings, "default", first=True)


def gpu_cases(listed: list[Case], settings: Settings, memory_bytes: int) -> list[Case]:
    """The listed cases, and then those of them that the card can hold with a full batch."""
    if not settings.checks_scaling or settings.device != "cuda":
        return listed
    # The peers, anynorm and the copy each hold two sets of operands and results.
    most_bytes = memory_bytes / (2 * (len(settings.wanted_peers) + 2))
    larger = dict.fromkeys(filter(None, map(filled, listed)))
    return listed + [case for case in larger if case.bytes_moved < most_bytes]


def _run_on_cpu(
    cases: list[Case], settings: Settings, results: Results
) -> Iterator[tuple[float, str]]:
    allocators = ["warm", "default"] if HAS_WARM else ["default"]
    allocators = results["allocators"] = allocators[: 1 if settings.quick else 2]
    rows = results["rows"] = [new_row(case) for case in cases]
    large = [i for i, case in enumerate(cases) if case.size == "memory" and settings.checks_scaling]
    done, total = 0, len(allocators) * len(cases) + len(large)
    names = [*OURS, *settings.wanted_peers, "limit"]
    if any(map(_has_copy, cases)):
        names.append("copy")
    for allocator in allocators:
        yield done / total, "starting the contenders"
        with _team(names, settings, allocator, results) as team:
            names = list(team)
            for case, row in zip(cases, rows, strict=True):
                yield done / total, f"{allocator}: {case}"
                _measure(case, row, team, settings, allocator, first=allocator == allocators[0])
                done += 1
    if large:
        # A recycled output is allocated before the call, which would distort the scratch memory.
        with closing(Process("anynorm", settings, allocators[0], recycle=False)) as process:
            process.receive()
            for count, index in enumerate(large):
                yield (done + count) / total, f"ten times: {cases[index]}"
                rows[index]["tenfold"] = _tenfold(cases[index], process)


def _has_copy(case: Case) -> bool:
    return case.size == "memory" and not case.backward


@contextmanager
def _team(names: list[str], settings: Settings, allocator: str, results: Results) -> Iterator[Team]:
    """Start a process for each named contender, and leave out the peers that are not installed."""
    with ExitStack() as stack:
        team = {n: stack.enter_context(closing(Process(n, settings, allocator))) for n in names}
        for name in names:
            version = team[name].receive()
            if not isinstance(version, Failure):
                results["versions"] |= {name: version} if version else {}
            elif name in PEERS and not (settings.peers or (name == "onednn" and settings.onednn)):
                results["absent"][name] = str(version)
                team.pop(name).close()
            else:
                raise RuntimeError(f"{name} did not start: {version}")
        yield team


def _measure(
    case: Case, row: Row, team: Team, settings: Settings, allocator: str, first: bool
) -> None:
    """The first allocator validates every form; the second times the forms that won."""
    found = row["contenders"]
    if not (settings.on_gpu or _has_copy(case)):
        team = {name: process for name, process in team.items() if name != "copy"}
    if first:
        truth = Truth(case)
        answers = _prepare(team, truth.sample, dict.fromkeys(team))
        verdicts = {entry: _verdict(entry[0], answer, truth) for entry, answer in answers.items()}
    else:
        forms = {name: each["form"] for name, each in found.items() if "form" in each}
        answers = _prepare(team, Sample(case, [], []), forms)
        verdicts = {entry: _verdict(entry[0], answer, None) for entry, answer in answers.items()}
    times = _race(verdicts, team, settings.rounds)
    for name in dict.fromkeys(name for name, _ in verdicts):
        own = [entry for entry in verdicts if entry[0] == name]
        # If no form ran, this picks the first, and its failure is reported.
        best = min(own, key=lambda entry: median_low(times.get(entry, [inf])))
        timed = {"form": best[1], allocator: times[best]} if best in times else {}
        if timed and settings.on_gpu:
            on_host = team[name].ask("host_times", best[1])
            timed = (
                {"failure": str(on_host)}
                if isinstance(on_host, Failure)
                else timed | {HOST: on_host}
            )
        found[name] = found.get(name, {}) | verdicts[best] | timed
    scales = first and settings.checks_scaling and not settings.on_gpu and usable_cores() > 1
    for name, key in THREADS.items():
        if scales and case.size == "cache" and "failure" not in found[name]:
            row[key] = _one_and_two(team[name], found[name]["form"], settings)
    for process in team.values():
        process.send("release", HAS_WARM and case.size == "memory")
    for process in team.values():
        # It has crashed, or a fault has spoiled its CUDA context. Either loses only this case.
        if isinstance(process.receive(), Failure):
            process.restart()


def _prepare(team: Team, sample: Sample, forms: dict[str, Any]) -> dict[Entry, Any]:
    """Each entry's sampled results, or its failure. Nothing is timed, so all work at once."""
    for name, only in forms.items():
        team[name].send("prepare", sample, only)
    answers: dict[Entry, Any] = {}
    for name in forms:
        answer = team[name].receive()
        by_form = {"": answer} if isinstance(answer, Failure) else answer
        answers |= {(name, form): results for form, results in by_form.items()}
    return answers


def _verdict(name: str, results: Any, truth: Truth | None) -> dict[str, Any]:
    if isinstance(results, Failure):
        return {"failure": str(results)}
    if truth is None or name not in (*OURS, *PEERS):
        return {}
    # JSON has no NaN or infinity. With its arguments in this order, `min` replaces both.
    error = min(sys.float_info.max, truth.error(results))
    if error > truth.tolerance:
        return {"error": error, "failure": f"wrong: off by {error:.2g} of the largest value"}
    if name in OURS:
        try:
            truth.assert_promise(results)
        except AssertionError as broken:
            return {"error": error, "failure": f"wrong: {' '.join(str(broken).split())}"}
    return {"error": error}


def _race(
    verdicts: dict[Entry, dict[str, Any]], team: Team, rounds: int
) -> dict[Entry, list[float]]:
    """Each entry's seconds per call, round by round. A failure is added to its verdict."""
    entries = [entry for entry, verdict in verdicts.items() if "failure" not in verdict]
    times: dict[Entry, list[float]] = {entry: [] for entry in entries}
    for _ in range(rounds):
        for name, form in entries:
            seconds = team[name].ask("time", form)
            if isinstance(seconds, Failure):
                verdicts[name, form]["failure"] = str(seconds)
                del times[name, form]
            else:
                times[name, form].append(seconds)
        entries = [entry for entry in entries if entry in times and not _cannot_win(entry, times)]
    return times


def _cannot_win(entry: Entry, times: dict[Entry, list[float]]) -> bool:
    name, own = entry[0], times[entry]
    rivals = PEERS if name in PEERS else [name]
    best = min(min(each) for (other, _), each in times.items() if other in rivals)
    return sum(own) > _DROP_AFTER_SECONDS and min(own) > _DROP_RATIO * best


def _one_and_two(process: Process, form: str, settings: Settings) -> dict[str, Any]:
    times: dict[str, Any] = {"1": [], "2": []}
    for _ in range(settings.rounds):
        for threads, seconds in times.items():
            process.ask("use_threads", int(threads))
            seconds.append(process.ask("time", form))
            if isinstance(seconds[-1], Failure):
                return {"failure": str(seconds[-1])}
    process.ask("use_threads", settings.threads)
    return times


def _tenfold(case: Case, process: Process) -> dict[str, Any]:
    needed = (growth.FACTOR + 1) * case.bytes_moved
    if needed > _system.memory_bytes() / 2:
        return {"failure": f"it needs {needed / 1e9:.1f} GB, more than half of the memory"}
    answer = process.ask("grow", case)
    process.ask("release", HAS_WARM)
    process.revive()
    return {"failure": str(answer)} if isinstance(answer, Failure) else answer
