"""What is known of each module, and of each function that has been compiled.

It is kept outside the modules, so that no copy or pickle inherits it and `revert` leaves nothing
behind.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.compiler import is_compiling
from torch.nn import Module

EXCLUDED = "it is excluded"  # The back end leaves such a module alone too.


class Outcome(NamedTuple):
    is_kernel: bool  # Otherwise it is left to stock operators.
    norm: str  # Such as "batch_norm".
    words: str  # What is fused into it, or why it is left.
    where: str  # The name of its module, or else a file and line.
    stack_trace: str  # It tells apart the norms of one module.


@dataclass
class Notes:
    """What one back end has done with one module or function."""

    backend: Any
    structure: Hashable
    # An ordered set: a graph that is compiled again adds nothing.
    outcomes: dict[Outcome, None] = field(default_factory=dict)
    # With either of these, one outcome may stand for several norms.
    has_graph_break: bool = False
    has_shared_region: bool = False


class Shortcut(NamedTuple):
    """A generated routine for a module's call. It returns None if the call does not fit."""

    run: Callable[..., Any]  # Of `((module, x, *followers), settings)`.
    settings: tuple[Any, ...]
    followers: int  # How many of the layers after the module it stands for too.


@dataclass(slots=True)
class Record:
    left_because: str | None = None  # Why `convert` has left alone what it could convert.
    ran: set[str] = field(default_factory=set)  # What eager calls have run on, as `report` says it.
    compiled: list[Notes] = field(default_factory=list)  # If it was given to `torch.compile`.
    # A test that a call is like the last that was examined, and whether that one took kernels.
    last: tuple[Callable[[Module, Any], bool] | None, bool] = None, False
    noted: tuple[str | None, ...] = ()  # The activations that have been put in `ran` since then.
    alone: tuple[Shortcut, ...] = ()  # For its own calls, the newest first.
    fused: tuple[Shortcut, ...] = ()  # For those of a block, with the activation after it.
    long_calls: int = 0  # Those that a shortcut might have taken, but none has.


# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
RECORDS: dict[int, Record] = {}
_EMPTY = Record()


def record_of(subject: Any) -> Record:
    """The subject's record, to write to."""
    if id(subject) not in RECORDS:
        weakref.finalize(subject, RECORDS.pop, id(subject), None)
        RECORDS[id(subject)] = Record()
    return RECORDS[id(subject)]


def known_of(subject: Any) -> Record:
    """The subject's record, to read. None is made for it."""
    return RECORDS.get(id(subject), _EMPTY)


def note_words(module: Module, words: str) -> None:
    """Note what `module` has run on, in the words that `report` prints."""
    if not is_compiling():
        record_of(module).ran.add(words)


def forget_conversion(module: Module) -> None:
    if id(module) in RECORDS:
        RECORDS[id(module)] = Record(compiled=known_of(module).compiled)
