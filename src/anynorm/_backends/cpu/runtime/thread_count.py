"""How many threads the CPU back end uses."""

import operator
import os
from contextlib import nullcontext
from functools import cache

from .... import _system
from . import openmp

MAX_THREADS = 1024  # The calling thread, and the most workers that the native pool holds.

_VARIABLES = ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT")

chosen: int | None = None  # What `set_num_threads` was last given.


def set_num_threads(n: int | None) -> None:
    """Set the number of threads for calls on the CPU. Results do not depend on it.

    By default PyTorch tensors follow `torch.get_num_threads()`, and NumPy arrays follow
    `get_num_threads()`.

    Args:
        n: From 1 to 1024. None restores the default, and reads its variables again.

    Example:
        >>> import anynorm
        >>> anynorm.set_num_threads(2)
        >>> anynorm.get_num_threads()
        2
        >>> anynorm.set_num_threads(None)
    """
    global chosen
    if n is None:
        chosen = None
        _default.cache_clear()
        return
    try:
        count = operator.index(n)
    except TypeError:
        raise TypeError(f"set_num_threads: n={n!r} must be an integer or None") from None
    if not 1 <= count <= MAX_THREADS:
        # Python refuses to print an integer of thousands of digits.
        shown = f"n={count}" if count.bit_length() <= 128 else "n"
        raise ValueError(f"set_num_threads: {shown} must be at least 1 and at most {MAX_THREADS}")
    chosen = count


def get_num_threads() -> int:
    """Tell how many threads a call on NumPy arrays may use.

    Returns:
        The count given to `set_num_threads`, which then holds for PyTorch tensors too; or else
        that of `OMP_NUM_THREADS` or `PYTHON_CPU_COUNT`; or else the number of cores that the
        process may use, within a container's CPU quota and without a Mac's efficiency cores.

    Example:
        >>> import anynorm
        >>> anynorm.get_num_threads() >= 1
        True
    """
    return chosen or _default(_system.allowed_cores(), openmp.pytorch_threads(), _system.forks)


def usable_cores() -> int:
    """How many cores this process may keep busy."""
    # A runtime that binds its threads leaves the calling thread itself only one core.
    runtime = openmp.shared_runtime()
    bound_cores = runtime.bound_cores if runtime else 0
    with _system.on_any_core() if bound_cores else nullcontext():
        allowed_cores = _system.allowed_cores() or _system.windows_cores()
    limits = (
        os.cpu_count() or 1,
        allowed_cores,
        bound_cores,
        _system.quota_cores(),
        _read_count("LOKY_MAX_CPU_COUNT"),  # By this, users limit joblib and scikit-learn.
        # Shares are equal, so one on an efficiency core would hold up the rest.
        _system.performance_cores(),
    )
    return min(limit for limit in limits if limit)


@cache
def _default(*circumstances: object) -> int:
    """This takes longer than a small kernel, so it runs again only if `circumstances` change."""
    asked = [count for count in map(_read_count, _VARIABLES) if count]
    return min(MAX_THREADS, min(asked) if asked else usable_cores())


def _read_count(variable: str) -> int:
    """0 unless it holds a count. Other libraries own these variables, and report their errors."""
    outermost = os.environ.get(variable, "").partition(",")[0]  # OpenMP's has one for each level.
    try:
        return max(int(outermost), 0)
    except ValueError:
        return 0
