"""What each module has really run on, for `report`, and the shortcut that it took last.

Both are kept outside the modules, so that no copy or pickle inherits them and `revert` leaves
nothing behind.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .._dispatch.entry import Shortcut, shortcut
from .._frameworks.torch.guards import route

# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
_RUNS: dict[int, dict[Hashable, str]] = {}
_LAST: dict[int, tuple[Hashable, Shortcut]] = {}
_transforming = torch._C._are_functorch_transforms_active


def normalize(module: Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, noted for `module`. A repeat needs no note and no look-up."""
    if is_dynamo_compiling():
        return function(*args, **options)
    form = (function, len(args), *options)
    if (last := _LAST.get(id(module))) is not None and last[0] == form:
        recognise, launch, finish = last[1]
        values = (*args, *options.values()) if options else args
        if arrays := recognise(values, options):
            if launch is None:
                return finish(arrays, values, options)
            launch(arrays)
            return arrays["y"]
    note(module, args[0], options.get("activation"))
    if id(module) in _RUNS and (found := shortcut(function, args, options)):
        _LAST[id(module)] = form, found
    return function(*args, **options)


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
    _LAST.pop(id(module), None)


def _record(module: Module) -> dict[Hashable, str]:
    if id(module) not in _RUNS:
        for table in (_RUNS, _LAST):
            weakref.finalize(module, table.pop, id(module), None)
    return _RUNS.setdefault(id(module), {})
