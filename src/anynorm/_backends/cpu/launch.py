"""The CPU back end, as `Engine` describes it."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

from ..._frameworks import Array, Arrays, Kind
from ..._frameworks import numpy as ndarrays
from ..._plan.job import Running
from ..._plan.plan import Plan
from . import compiled
from .runtime import threads
from .runtime.builtin import HEAD
from .schedule import Schedule
from .tiling import Cuts

SUMS = True

# A call of fewer values keeps the GIL: getting it back can take far longer than such a kernel.
_UNLOCK_FROM = 1 << 14


def check(kind: Kind, device: Any) -> None:
    if getattr(device, "type", device) != "cpu":
        raise ValueError(f"input is on device {device}, but backend='cpu' needs it on the CPU")


def schedule(plan: Plan, kind: Kind, device: Any) -> str:
    return str(Schedule(Cuts(plan), threads.count(kind)))


def launcher(plan: Plan, kind: Kind, device: Any) -> Callable[[Arrays], None]:
    kernel, invoke, cuts = compiled.kernel(plan.variant), compiled.invoke(), Cuts(plan)
    head = HEAD.pack(compiled.driver(), plan.size >= _UNLOCK_FROM)
    operands, address = itemgetter(*plan.variant.names), _address(kind)

    @cache
    def scheduled(team: int, parallel: int) -> tuple[bytes, object]:
        words = Schedule(cuts, team).words(kernel.tables)
        words |= {"kernel": kernel.address, "parallel": parallel, "team": team}
        packed = struct.pack("".join(kernel.words.values()), *map(words.__getitem__, kernel.words))
        geometry = ctypes.create_string_buffer(packed)
        return head + struct.pack("P", ctypes.addressof(geometry)), geometry

    # A call too small for a second thread need not ask how many there are.
    serial = max(Schedule(cuts, 2).shares.values()) == 1 and scheduled(1, 0)

    def launch(arrays: Arrays) -> None:
        words, _geometry = serial or scheduled(*threads.team(kind))
        if invoke(words, address, operands(arrays)):
            raise MemoryError("anynorm could not allocate a kernel's scratch memory")

    return launch


def updater(running: Running, kind: Kind, device: Any) -> Callable[[Arrays, float], None]:
    function = compiled.update((running.mean.dtype, running.var.dtype), running.counted)
    invoke = compiled.invoke()
    unlock = running.instances * running.channels >= _UNLOCK_FROM
    sizes = running.instances, running.channels, *running.mean.strides, *running.var.strides
    words = partial(struct.Struct(HEAD.format + "4q2d").pack, function, unlock, *sizes)
    operands, address = itemgetter(*running.operands), _address(kind)

    def update(arrays: Arrays, momentum: float) -> None:
        invoke(words(running.correction, momentum), address, operands(arrays))

    return update


def _address(kind: Kind) -> Callable[[Array], int] | None:
    """NumPy takes longer to give an address than to give a buffer, which `invoke` asks for."""
    return None if kind is ndarrays else kind.address
