"""The CPU back end, as `Engine` describes it."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import _threads
from .._arrays import Arrays, Kind
from .._plan.job import STATISTICS, Running
from .._plan.plan import Plan
from .._plan.problem import RUNNING
from . import compile, threads
from .cuts import Cuts
from .running import ARGUMENTS
from .schedule import Schedule
from .vector import VECTOR_BYTES

_SHARE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def check(kind: Kind, device: Any) -> None:
    if getattr(device, "type", device) != "cpu":
        raise ValueError(f"input is on device {device}, but backend='cpu' needs it on the CPU")


def schedule(plan: Plan, kind: Kind, device: Any) -> str:
    return str(Schedule(Cuts(plan), _team(kind), bool(threads.openmp())))


def launcher(plan: Plan, kind: Kind, device: Any) -> Callable[[Arrays], None]:
    kernel, run, cuts = compile.kernel(plan.variant), compile.driver(), Cuts(plan)
    pack = struct.Struct(f"{1 + len(plan.variant.operands)}P").pack
    operands, address = itemgetter(*plan.variant.names), kind.address
    # A call too small for a second thread need not ask how many there are.
    serial = max(Schedule(cuts, 2, True).shares.values()) == 1

    @cache
    def scheduled(team: int, parallel: int) -> tuple[int, Callable[..., None] | None, Any]:
        found = Schedule(cuts, team, bool(parallel))
        words = found.words(kernel.tables)
        words |= {"kernel": kernel.address, "parallel": parallel, "team": team}
        packed = struct.pack("".join(kernel.words.values()), *map(words.__getitem__, kernel.words))
        geometry = ctypes.create_string_buffer(packed)
        pooled = None
        if not parallel and max(found.shares.values()) > 1:
            pooled = partial(_run_pooled, _SHARE(kernel.address), found, int(words["scratch"]))
        return ctypes.addressof(geometry), pooled, geometry

    def launch(arrays: Arrays) -> None:
        geometry, pooled, _ = (
            scheduled(1, 0) if serial else scheduled(_team(kind), threads.openmp())
        )
        call = pack(geometry, *map(address, operands(arrays)))
        if pooled:
            pooled(call, (launch, arrays))
        elif run(call):
            raise MemoryError("anynorm could not allocate a kernel's scratch memory")

    return launch


def updater(running: Running, kind: Kind, device: Any) -> Callable[[Arrays, float], None]:
    run, address = compile.update((running.mean.dtype, running.var.dtype)), kind.address
    sizes = running.instances, running.channels, *running.mean.strides, *running.var.strides
    pack = partial(ARGUMENTS.pack, *sizes, running.correction)
    operands = itemgetter(*STATISTICS, *RUNNING)

    def update(arrays: Arrays, momentum: float) -> None:
        run(pack(momentum, *map(address, operands(arrays))))

    return update


def _team(kind: Kind) -> int:
    return _threads.chosen or kind.threads() or _threads.get_num_threads()


def _run_pooled(
    kernel: Callable[..., None], found: Schedule, scratch_bytes: int, call: bytes, owners: object
) -> None:
    """The driver's loop over the steps, for Python's threads."""
    scratch = np.empty(scratch_bytes + VECTOR_BYTES, np.uint8)
    start = scratch.ctypes.data + -scratch.ctypes.data % VECTOR_BYTES

    # After Ctrl-C the caller is gone while workers still write, so they keep the memory alive.
    def share(step: int, index: int, owners: object = (owners, scratch)) -> None:
        kernel(call, start, step, index)

    for step, count in found.shares.items():
        threads.run_shares(partial(share, step), count)
