"""What each module has really run on, for `report`. It is kept outside the modules, so that no
copy or pickle inherits it and `revert` leaves nothing behind."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .._arrays.routes import route

# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
_RUNS: dict[int, dict[Hashable, str]] = {}
_transforming = torch._C._are_functorch_transforms_active


def note(module: Module, x: Any, activation: str | None = None) -> None:
    if is_dynamo_compiling() or not isinstance(x, Tensor):
        return
    # Asking for the route costs as much as a small norm, so a kernel's is asked for only once.
    key = (type(x), x.is_cpu or x.device, activation, _transforming())
    if key in _RUNS.get(id(module), ()) or is_compiling():
        return
    found = route(x)
    if found.startswith("composite"):
        note_words(module, found)
    else:
        _record(module)[key] = f"{found} with {activation}" if activation else found


def note_words(module: Module, words: str) -> None:
    if not is_compiling():
        _record(module)[words] = words


def runs(module: Module) -> list[str]:
    return sorted(set(_RUNS.get(id(module), {}).values()))


def forget(module: Module) -> None:
    _RUNS.get(id(module), {}).clear()


def _record(module: Module) -> dict[Hashable, str]:
    if id(module) not in _RUNS:
        weakref.finalize(module, _RUNS.pop, id(module), None)
    return _RUNS.setdefault(id(module), {})
