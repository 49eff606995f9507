"""The file of results. Users keep these, so every format that was ever written must open."""

import json
import os
import platform
import re
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from math import inf
from pathlib import Path
from statistics import median_low
from typing import Any

from .. import _system
from .._backends.cpu.jit.compile import host
from .._backends.cpu.runtime.thread_count import usable_cores
from .cases import Case
from .contender import PEERS, WITH_AUTOGRAD, Settings

FORMAT = 1
# For each of our contenders, the key under which a row has its times on one and on two threads.
THREADS = {"anynorm": "threads", "direct": "direct_threads"}
HOST = "host"  # On a GPU, the key of the host's times. Those of the allocator are the device's.

# The prefixes of the variables that tune a contender, or limit its instruction set.
_RECORDED = (
    *("ANYNORM_", "OMP_", "GOMP_", "KMP_", "LD_PRELOAD"),
    *("ATEN_CPU_CAPABILITY", "TORCHINDUCTOR_CPP_", "MKL_", "ONEDNN_", "DNNL_", "XLA_"),
    *("TRITON_INTERPRET", "CUDA_LAUNCH_BLOCKING", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)

Results = dict[str, Any]
Row = dict[str, Any]


def new(settings: Settings) -> Results:
    libraries = {name: metadata.version(name) for name in ("numpy", "llvmlite")}
    if settings.on_gpu:
        from . import gpu  # It needs PyTorch.

        machine, libraries = gpu.machine(settings), libraries | gpu.versions()
    else:
        machine = _processor()
    return {
        "format": FORMAT,
        "date": datetime.now(UTC).date().isoformat(),
        "machine": machine,
        "versions": {"python": platform.python_version(), **libraries},
        "absent": {},
        "threads": settings.threads,
        "rounds": settings.rounds,
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_RECORDED)},
        "allocators": [],
        "rows": [],
    }


def _processor() -> dict[str, Any]:
    return {
        "cpu": _system.cpu_model() or platform.processor(),
        "target": host().cpu,
        "vector_bits": host().vector_bits,
        "cores": usable_cores(),
        "cache_bytes": [_system.cache_bytes(level) for level in (1, 2, 3)],
        "memory_bytes": _system.memory_bytes(),
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
    }


def is_of_gpu(results: Results) -> bool:
    return "gpu" in results["machine"]


def new_row(case: Case) -> Row:
    return {"case": str(case), **asdict(case), "bytes": case.bytes_moved, "contenders": {}}


def write(results: Results, path: Path) -> None:
    text = json.dumps(results, indent=1, allow_nan=False)
    # A list of numbers gets one line.
    path.write_text(re.sub(r"\[\n[-+\d\s.,e]+\]", lambda m: "".join(m[0].split()), text) + "\n")


def read(path: Path) -> Results:
    """The contents of a file in a known format. `report.load` also refuses a damaged one."""
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a file of results") from None
    if not isinstance(results, dict) or type(results.get("format")) is not int:
        raise ValueError(
            f"{path} was not written by anynorm bench: it lacks a whole number under 'format'"
        )
    if results["format"] != FORMAT:
        raise ValueError(
            f"{path} has format {results['format']}, but this anynorm reads only format {FORMAT}"
        )
    return results


def seconds(row: Row, name: str, allocator: str) -> float | None:
    """A contender's median over the rounds, if it has a time."""
    rounds = row["contenders"].get(name, {}).get(allocator)
    return None if rounds is None else _median(rounds)


def best_peer(row: Row, allocator: str) -> str | None:
    times = {name: time for name in PEERS if (time := seconds(row, name, allocator))}
    return min(times, key=times.__getitem__, default=None)


def speedup(row: Row, allocator: str, over: str | None = None) -> float | None:
    """How many times faster anynorm is than a contender; by default, than the fastest peer."""
    ours = seconds(row, "anynorm", allocator)
    theirs = seconds(row, over or best_peer(row, allocator) or "", allocator)
    return ours and theirs and theirs / ours


def like_for_like(row: Row, allocator: str) -> float | None:
    """The least lead over any peer. anynorm's time includes autograd only if the peer's does."""
    leads = []
    for peer in PEERS:
        if theirs := seconds(row, peer, allocator):
            ours = seconds(row, "anynorm" if peer in WITH_AUTOGRAD else "direct", allocator)
            if ours is None:
                return None
            leads.append(theirs / ours)
    return min(leads, default=None)


def two_threads(row: Row, name: str) -> tuple[float, float] | None:
    """The times of `anynorm` or `direct` on one thread and on two."""
    times = row.get(THREADS[name], {})
    return (_median(times["1"]), _median(times["2"])) if "1" in times else None


def _median(rounds: list[float]) -> float:
    if not rounds or not all(0 < each < inf for each in rounds):
        raise ValueError(f"{rounds} is not a list of times")
    return median_low(rounds)
