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


def parallel() -> int:
    """The address of a function like `GOMP_parallel`."""
    return _parallel(_system.forks, "torch._C" in sys.modules)


@cache
def _parallel(forks: int, has_torch: bool) -> int:
    openmp = _system.openmp()
    return openmp.parallel if openmp else compile.pool(forks)
