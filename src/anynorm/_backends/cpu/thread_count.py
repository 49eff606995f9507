"""How many threads the CPU back end uses."""

import operator

from ... import _system

MAX_THREADS = 1024  # The calling thread, and the most workers that the native pool holds.

chosen: int | None = None  # What `set_num_threads` was last given.


def set_num_threads(n: int | None) -> None:
    """Set the number of threads for calls on the CPU. Results do not depend on it.

    By default PyTorch tensors follow `torch.get_num_threads()`, and NumPy arrays use every core
    that the process may run on.

    Args:
        n: From 1 to 1024. None restores the default.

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
        The count given to `set_num_threads`, which then holds for PyTorch tensors too; or else the
        number of cores that the process may run on.

    Example:
        >>> import anynorm
        >>> anynorm.get_num_threads() >= 1
        True
    """
    return chosen or _system.usable_cores()
