"""What each module has really run on, and why `convert` has left one alone, for `report`.

It is kept outside the modules, so that no copy or pickle inherits it and `revert` leaves nothing
behind.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .._backends import default_backend
from .._dispatch.request import RECOMPUTE
from .._frameworks.recycling import RECYCLED_FROM
from .._frameworks.torch.allocation import run_in_model
from ._inputs import Copies, run_in_training

# The attribute that `convert(recompute=True)` gives to modules. Pickles hold its name.
RECOMPUTES = "_anynorm_recomputes"


@dataclass(slots=True)
class Record:
    ran: set[str] = field(default_factory=set)  # What `report` prints.
    # A test that a call is like the last that was examined, and whether that one took kernels.
    last: tuple[Callable[[Module, Any], bool] | None, bool] = None, False
    noted: tuple[str | None, ...] = ()  # The activations that have been put in `ran` since then.
    copies: Copies = field(default_factory=dict)
    left_because: str | None = None


# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
RECORDS: dict[int, Record] = {}
_EMPTY = Record()

# Inside `masked`, a module has this attribute: a function from it and its input to their mask.
MASKING = "_anynorm_masking"


def normalize(module: Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, with a note of where it runs for `module`.

    In a model this code is out of the processor's caches on every call, and each further function
    on the way costs about a microsecond.
    """
    is_traced = is_dynamo_compiling()
    if (is_traced or MASKING in module.__dict__) and "mask" not in options:
        options.update(mask_option(module, args[0]))
    if is_traced:
        from .._dispatch.dynamo import record_for_module  # It is slow to import.

        if getattr(module, RECOMPUTES, False):
            options[RECOMPUTE] = True
        return record_for_module(function, args, options)
    x, activation = args[0], options.get("activation")
    if activation not in RECORDS.get(id(module), _EMPTY).noted:
        note(module, x, activation)
    if is_grad_enabled():
        return run_in_training(module, record_of(module).copies, function, args, options)
    if x.nbytes < RECYCLED_FROM:
        return function(*args, **options)
    return run_in_model(function, args, options)


def masking(module: Module) -> Any:
    """Dynamo notices when an attribute comes or goes, but not when a key of `__dict__` does."""
    return getattr(module, MASKING, None) if is_dynamo_compiling() else vars(module).get(MASKING)


def mask_option(module: Module, x: Tensor) -> dict[str, Tensor | None]:
    """The mask for the input `x` of a module inside `masked`. Elsewhere the result is empty."""
    source = masking(module)
    return {} if source is None else {"mask": source(module, x)}


def refuse_mask(module: Module, reason: str) -> None:
    """For a call that is about to run a stock forward, which would ignore the mask."""
    if (source := masking(module)) is not None:
        raise ValueError(f"masked: {source.name} cannot take a mask: {reason}")


def note(module: Module, x: Any, activation: str | None = None) -> None:
    """Note the back end that a norm of `x` runs on."""
    if is_compiling() or not isinstance(x, Tensor):
        return
    record = record_of(module)
    if activation not in record.noted:
        backend = default_backend(x.device) or f"composite: device {x.device.type} has no back end"
        record.ran.add(f"{backend} with {activation}" if activation else backend)
        record.noted += (activation,)


def note_words(module: Module, words: str) -> None:
    """Note what `module` has run on, in the words that `report` prints."""
    if not is_compiling():
        record_of(module).ran.add(words)


def note_left(module: Module, reason: str) -> None:
    """Note why `convert` has left alone a module that it could convert."""
    record_of(module).left_because = reason


def left_because(module: Module) -> str | None:
    return RECORDS.get(id(module), _EMPTY).left_because


def runs(module: Module) -> list[str]:
    return sorted(RECORDS.get(id(module), _EMPTY).ran)


def forget(module: Module) -> None:
    if id(module) in RECORDS:
        RECORDS[id(module)] = Record()


def record_of(module: Module) -> Record:
    if id(module) not in RECORDS:
        weakref.finalize(module, RECORDS.pop, id(module), None)
        RECORDS[id(module)] = Record()
    return RECORDS[id(module)]
