"""What each module has really run on, for `report`. It is kept outside the modules, so that no
copy or pickle inherits it and `revert` leaves nothing behind."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from .._arrays.routes import route

_RUNS: WeakKeyDictionary[Module, dict[Hashable, str]] = WeakKeyDictionary()
_transforming = torch._C._are_functorch_transforms_active


def note(module: Module, x: Any, activation: str | None = None) -> None:
    if torch.compiler.is_compiling() or not isinstance(x, torch.Tensor):
        return
    # Asking for the route costs as much as a small norm, so a kernel's is asked for only once.
    key = (type(x), x.device, activation, _transforming())
    runs = _RUNS.get(module)
    if runs is None or key not in runs:
        found = route(x)
        if found.startswith("composite"):
            note_words(module, found)
        else:
            _RUNS.setdefault(module, {})[key] = (
                f"{found} with {activation}" if activation else found
            )


def note_words(module: Module, words: str) -> None:
    if not torch.compiler.is_compiling():
        _RUNS.setdefault(module, {})[words] = words


def runs(module: Module) -> list[str]:
    return sorted(set(_RUNS.get(module, {}).values()))


def forget(module: Module) -> None:
    _RUNS.pop(module, None)
