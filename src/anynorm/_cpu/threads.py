"""Where threads come from: PyTorch's OpenMP pool if there is one, or else a pool of our own.

A second pool of spinning threads would fight PyTorch's for the cores.
"""

import sys
from functools import cache

from .. import _system, _threads
from .._arrays import Kind
from . import compile


def count(kind: Kind) -> int:
    return _threads.chosen or kind.threads() or _threads.get_num_threads()


def parallel(team: int) -> int:
    """The address of a function like `GOMP_parallel`, or 0 if `team` needs none."""
    if team == 1:
        return 0
    # PyTorch is set to one thread in a DataLoader's worker, whose OpenMP threads were lost in a
    # fork that may have come before this module was imported.
    if (openmp := _system.openmp()) and sys.modules["torch._C"].get_num_threads() > 1:
        return openmp.parallel
    return _pool(_system.forks)


_pool = cache(compile.pool)  # Without its lock, which a compilation holds for long.
