"""Where threads come from: PyTorch's OpenMP pool if there is one, or else a pool of our own.

A second pool of spinning threads would fight PyTorch's for the cores.
"""

import sys
from functools import cache

from ... import _system
from ..._frameworks.protocol import Framework
from . import compiled, thread_count


def count(framework: Framework) -> int:
    return thread_count.chosen or framework.threads() or thread_count.get_num_threads()


def team(framework: Framework) -> tuple[int, int]:
    """The thread count, and the address of the driver's `parallel` (0 for one thread)."""
    # Another thread may be in the middle of importing PyTorch.
    of_pytorch = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return _team(count(framework), of_pytorch() if of_pytorch else 1, _system.forks)


@cache
def _team(count: int, of_pytorch: int, forks: int) -> tuple[int, int]:
    if count == 1:
        return 1, 0
    # PyTorch is set to one thread in a DataLoader's worker, whose OpenMP threads were lost in a
    # fork that may have come before this module was imported.
    openmp = _system.openmp() if of_pytorch > 1 else None
    return count, compiled.openmp(openmp) if openmp else compiled.pool(forks)
