"""The CPU back end, as `Engine` describes it."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

from ..._frameworks import Array, Arrays, Framework
from ..._frameworks import numpy as ndarrays
from ..._plan.job import Running
from ..._plan.plan import Plan
from . import compiled
from .runtime import threads
from .runtime.builtin import HEAD
from .schedule import Schedule
from .tiling import choose_tiling

SUMS = True

# A call of fewer values keeps the GIL: getting it back can take far longer than such a kernel.
_UNLOCK_FROM = 1 << 14


def check(framework: Framework, device: Any) -> None:
    if getattr(device, "type", device) != "cpu":
        raise ValueError(f"input is on device {device}, but backend='cpu' needs it on the CPU")


def schedule(plan: Plan, framework: Framework, device: Any) -> str:
    return str(Schedule(choose_tiling(plan), threads.count(framework)))


def launcher(plan: Plan, framework: Framework, device: Any) -> Callable[[Arrays], None]:
    kernel, invoke, tiling = compiled.kernel(plan.key), compiled.invoke(), choose_tiling(plan)
    head = HEAD.pack(compiled.driver(), plan.size >= _UNLOCK_FROM)
    operands, address = itemgetter(*plan.key.names), _address(framework)

    @cache
    def scheduled(team: int, parallel: int) -> tuple[bytes, object]:
        words = Schedule(tiling, team).words(kernel.tables)
        words |= {"kernel": kernel.address, "parallel": parallel, "team": team}
        packed = struct.pack("".join(kernel.words.values()), *map(words.__getitem__, kernel.words))
        geometry = ctypes.create_string_buffer(packed)
        return head + struct.pack("P", ctypes.addressof(geometry)), geometry

    # A call too small for a second thread need not ask how many there are.
    serial = max(Schedule(tiling, 2).shares.values()) == 1 and scheduled(1, 0)

    def launch(arrays: Arrays) -> None:
        words, _geometry = serial or scheduled(*threads.team(framework))
        if invoke(words, address, operands(arrays)):
            raise MemoryError("anynorm could not allocate a kernel's scratch memory")

    return launch


def updater(running: Running, framework: Framework, device: Any) -> Callable[[Arrays, float], None]:
    function = compiled.update((running.mean.dtype, running.var.dtype), running.counted)
    invoke = compiled.invoke()
    unlock = running.instances * running.channels >= _UNLOCK_FROM
    sizes = running.instances, running.channels, *running.mean.strides, *running.var.strides
    words = partial(struct.Struct(HEAD.format + "4q2d").pack, function, unlock, *sizes)
    operands, address = itemgetter(*running.operands), _address(framework)

    def update(arrays: Arrays, momentum: float) -> None:
        invoke(words(running.correction, momentum), address, operands(arrays))

    return update


def _address(framework: Framework) -> Callable[[Array], int] | None:
    """NumPy takes longer to give an address than to give a buffer, which `invoke` asks for."""
    return None if framework is ndarrays else framework.address
