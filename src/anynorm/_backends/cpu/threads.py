"""Where threads come from: PyTorch's OpenMP pool if there is one, or else a pool of our own.

A second pool of spinning threads would fight PyTorch's for the cores.
"""

from functools import cache
from typing import Any

from ... import _system
from ..._arrays.protocol import Framework
from .runtime import openmp, thread_count
from .store import compiled


def count(framework: Framework) -> int:
    return thread_count.chosen or framework.threads() or thread_count.get_num_threads()


def team(framework: Framework) -> tuple[int, int]:
    """The thread count, and the address of the driver's `parallel` (0 for one thread)."""
    return _team(count(framework), openmp.pytorch_threads(), _system.forks)


def circumstances(framework: Framework) -> tuple[str, tuple[Any, ...]]:
    """An expression for all that `team` depends on, as a format for a routine and its values."""
    if framework.threads() is None:
        return "{}({})", (team, framework)
    return "{}.chosen, {}(), {}.forks", (thread_count, framework.threads, _system)


@cache
def _team(count: int, of_pytorch: int, forks: int) -> tuple[int, int]:
    if count == 1:
        return 1, 0
    runtime = openmp.shared_runtime()
    return count, compiled.openmp(runtime) if runtime else compiled.pool(forks)
