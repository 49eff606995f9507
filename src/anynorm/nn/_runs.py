"""What each module has really run on, and why `convert` has left one alone, for `report`.

It is kept outside the modules, so that no copy or pickle inherits it and `revert` leaves nothing
behind.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .._backends import default_backend
from .._frameworks.torch.allocation import run_in_model
from . import _inputs


@dataclass(slots=True)
class _Record:
    ran: dict[Hashable, str] = field(default_factory=dict)  # What `report` prints.
    verdicts: dict[Hashable, bool] = field(default_factory=dict)  # Whether kernels can run.
    copies: _inputs.Copies = field(default_factory=dict)
    left_because: str | None = None


# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
_RECORDS: dict[int, _Record] = {}
_EMPTY = _Record()


def normalize(module: Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, with a note of where it runs for `module`."""
    if is_dynamo_compiling():
        return function(*args, **options)
    note(module, args[0], options.get("activation"))
    if is_grad_enabled() and isinstance(args[0], Tensor):
        return _inputs.run_in_training(module, _record(module).copies, function, args, options)
    return run_in_model(function, args, options)


def note(module: Module, x: Any, activation: str | None = None) -> None:
    """Note the back end that a norm of `x` runs on."""
    if is_dynamo_compiling() or not isinstance(x, Tensor):
        return
    key = x.is_cpu or x.device, activation
    if key in _RECORDS.get(id(module), _EMPTY).ran or is_compiling():
        return
    backend = default_backend(x.device) or f"composite: device {x.device.type} has no back end"
    _record(module).ran[key] = f"{backend} with {activation}" if activation else backend


def note_words(module: Module, words: str) -> None:
    """Note what `module` has run on, in the words that `report` prints."""
    if not is_compiling():
        _record(module).ran[words] = words


def verdict(module: Module, situation: Hashable) -> bool | None:
    return _RECORDS.get(id(module), _EMPTY).verdicts.get(situation)


def note_verdict(module: Module, situation: Hashable, takes_kernels: bool) -> None:
    if not is_compiling():
        _record(module).verdicts[situation] = takes_kernels


def note_left(module: Module, reason: str) -> None:
    """Note why `convert` has left alone a module that it could convert."""
    _record(module).left_because = reason


def left_because(module: Module) -> str | None:
    return _RECORDS.get(id(module), _EMPTY).left_because


def runs(module: Module) -> list[str]:
    return sorted(set(_RECORDS.get(id(module), _EMPTY).ran.values()))


def forget(module: Module) -> None:
    if id(module) in _RECORDS:
        _RECORDS[id(module)] = _Record()


def _record(module: Module) -> _Record:
    if id(module) not in _RECORDS:
        weakref.finalize(module, _RECORDS.pop, id(module), None)
        _RECORDS[id(module)] = _Record()
    return _RECORDS[id(module)]
