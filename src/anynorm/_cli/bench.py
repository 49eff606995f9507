"""Time anynorm on this CPU or GPU against the installed peers, and against the memory's limit."""

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import get_num_threads
from .._backends.cpu.runtime.thread_count import MAX_THREADS
from .._bench import cases
from .._bench.contender import CPU_PEERS, DEVICES, GPU_PEERS, OURS, PEERS, Settings

_BAR = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source(
        "words",
        nargs="*",
        default=[],
        metavar="WORD",
        help="run only the workloads that have all these words, such as: fused cache group",
    )
    source(
        "--case",
        action="append",
        metavar="TEXT",
        help="run this instead, such as 'group 2x320x64x64 groups=32 channels_last silu both'",
    )
    source("--show", type=Path, metavar="FILE", help="print stored results")
    add(
        "--device",
        choices=DEVICES,
        default="cpu",
        help="cuda is for ROCm too; interpreter rehearses it on a small --case (default: cpu)",
    )
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        metavar="PEER",
        help=f"any of {', '.join(CPU_PEERS)}; on a GPU, of {', '.join(GPU_PEERS)} "
        "(default: all that are installed)",
    )
    add("--onednn", metavar="LIBRARY", help="the path of libdnnl, if the loader does not find it")
    add("--threads", type=_threads, metavar="N", help="for every contender (default: as in info)")
    add("--rounds", type=_positive, default=9, metavar="N", help="turns of each (default: 9)")
    add("--quick", action="store_true", help="skip the default allocator and the scaling checks")
    add("--no-scaling", dest="scaling", action="store_false", help="skip the scaling checks only")
    add("--output", type=Path, metavar="FILE", help="store the results as JSON")


def run(arguments: argparse.Namespace) -> None:
    from .._bench import report

    try:
        found = report.load(arguments.show) if arguments.show else _measure(arguments)
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"anynorm bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(report.report(found))
    if any("failure" in row["contenders"].get(n, {}) for row in found["rows"] for n in OURS):
        sys.exit("anynorm bench: anynorm failed on a case")


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    from .._bench import race, results

    given = [cases.parse(text) for text in arguments.case or ()]
    chosen = given or cases.select(arguments.words)
    if not chosen:
        raise ValueError(f"no workload has all of the words {', '.join(arguments.words)}")
    settings = Settings(
        threads=arguments.threads or get_num_threads(),
        rounds=arguments.rounds,
        peers=None if arguments.peers is None else tuple(dict.fromkeys(arguments.peers)),
        onednn=arguments.onednn,
        quick=arguments.quick,
        scaling=arguments.scaling,
        device=arguments.device,
    )
    for peer in settings.wanted_peers:
        if peer not in settings.possible_peers:
            raise ValueError(f"{peer} is not a peer with --device {settings.device}")
    if settings.on_gpu and not find_spec("torch"):
        raise ValueError(f"--device {settings.device} needs PyTorch, which is not installed")
    if settings.device == "interpreter" and not given:
        raise ValueError("the workloads are too large for the interpreter; give a small --case")
    output = arguments.output
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output {output} must be a file in a writable directory")
    found = results.new(settings)

    def store() -> None:
        if output and any(row["contenders"] for row in found["rows"]):
            results.write(found, output)

    try:
        for done, label in race.run(chosen, settings, found):
            if settings.on_gpu:
                store()  # A kernel that hangs may leave no other way out than a kill.
            _progress(f"[{'#' * round(done * _BAR):{_BAR}}] {done:4.0%} {label}")
    finally:
        _progress("")
        store()
    return found


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{text:{width}.{width}}\r", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least 1")
    return int(text)


def _threads(text: str) -> int:
    if _positive(text) > MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} must be at most {MAX_THREADS}")
    return int(text)
