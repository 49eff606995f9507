"""The one cache of checked and compiled calls.

An entry is a finished routine: it returns the call's result, or None if its guard refuses the
arguments. On the CPU a guard admits any size of one layout, so the cache does not grow with the
shapes that a program meets. Entries are found by a quick, rough key, and then tried in turn.

Threads share the table without a lock: each change replaces one tuple, and an entry that is lost
in a race is merely made again.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._symbolic.routine import MISFITS, Routine
from .functions import Arguments, Values

# Enough for a large model on a GPU, where each size has an entry, at many batch sizes.
CAPACITY = 2048
# Each value of a number such as `eps` has an entry. Trying them all must cost less than making one.
ENTRIES_PER_KEY = 512

Entry = Callable[[Values, Arguments], Any]


class Draft(NamedTuple):
    """The attribute `draft` of an entry: its lines, for routines that do more before them."""

    routine: Routine
    result: Any
    is_profiling: Any  # If this is true, the entry runs in a range of the profiler.
    extended: dict[Hashable, Callable[..., Any]]  # Those routines, by their `key()`.


_ENTRIES: dict[Hashable, tuple[Entry, ...]] = {}


def try_run(owner: Hashable, values: Values, options: Arguments) -> Any:
    """The result of the entry that admits these arguments, or None if there is no such entry.

    `owner` stands for the function that is called. The first of the values is the input.
    """
    try:
        x = values[0]
        key = (owner, x.ndim, *options) if options else (owner, x.ndim)
        entries = _ENTRIES.get(key)
    except MISFITS:
        return None
    if entries and (result := entries[0](values, options)) is not None:
        return result
    found = find_and_run(owner, values, options, first=1)
    return None if found is None else found[1]


def find_and_run(
    owner: Hashable, values: Values, options: Arguments, first: int = 0
) -> tuple[Entry, Any] | None:
    """`try_run`, which also gives the entry. It skips the `first` entries for all sizes."""
    x = values[0]
    key = owner, x.ndim, *options
    if found := _try_each(key, first, values, options):
        return found
    # On a back end that has an entry for each size, the key has the input's size in it as well.
    try:
        sized_key = key, x.nbytes
    except MISFITS:
        return None
    return _try_each(sized_key, 0, values, options)


def add(owner: Hashable, values: Values, options: Arguments, entry: Entry, by_size: bool) -> None:
    """Keep `entry` for arguments like these. `by_size` tells that other sizes will follow."""
    x = values[0]
    key: Hashable = (owner, x.ndim, *options)
    if by_size:
        key = key, x.nbytes
    _ENTRIES[key] = (entry, *_ENTRIES.pop(key, ()))[:ENTRIES_PER_KEY]
    # The keys that have gone longest without a new entry make room.
    excess = sum(map(len, list(_ENTRIES.values()))) - CAPACITY
    for oldest in list(_ENTRIES):
        if excess <= 0:
            break
        excess -= len(_ENTRIES.pop(oldest, ()))


def clear() -> None:
    _ENTRIES.clear()


def _try_each(key: Hashable, first: int, values: Values, options: Arguments) -> Any:
    entries = _ENTRIES.get(key, ())
    for index in range(first, len(entries)):
        if (result := entries[index](values, options)) is not None:
            if index:  # The next call is most likely the same again.
                _ENTRIES[key] = (entries[index], *entries[:index], *entries[index + 1 :])
            return entries[index], result
    return None
