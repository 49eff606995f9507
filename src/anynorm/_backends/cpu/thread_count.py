"""How many threads the CPU back end uses."""

import operator

from ... import _system

chosen: int | None = None


def set_num_threads(n: int | None) -> None:
    """Use `n` CPU threads. None restores the default.

    By default PyTorch tensors follow `torch.get_num_threads()`, and NumPy arrays use every core
    that the process may run on.
    """
    global chosen
    if n is not None and not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: n={n!r} must be an integer or None")
    if n is not None and n < 1:
        raise ValueError(f"set_num_threads: n={n} must be at least 1")
    chosen = None if n is None else operator.index(n)


def get_num_threads() -> int:
    """The count that was set, or else the number of cores that the process may run on."""
    return chosen or _system.usable_cores()
