"""What each module has really run on, for `report`.

It is kept outside the modules, so that no copy or pickle inherits it and `revert` leaves nothing
behind.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .._dispatch.fallback import route
from .._frameworks.torch.allocation import run_in_model
from .._frameworks.torch.compat import is_functorch_active

# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
_RUNS: dict[int, dict[Hashable, str]] = {}


def normalize(module: Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, with a note of where it runs for `module`."""
    if is_dynamo_compiling():
        return function(*args, **options)
    note(module, args[0], options.get("activation"))
    return run_in_model(function, args, options)


def note(module: Module, x: Any, activation: str | None = None) -> None:
    """Note the back end that a norm of `x` runs on, or why it takes stock operators."""
    if is_dynamo_compiling() or not isinstance(x, Tensor):
        return
    # Asking for the route costs as much as a small norm, so a kernel's is asked for only once.
    key = (type(x), x.is_cpu or x.device, activation, is_functorch_active())
    if key in _RUNS.get(id(module), ()) or is_compiling():
        return
    found = route(x)
    if found.startswith("composite"):
        note_words(module, found)
    else:
        _record(module)[key] = f"{found} with {activation}" if activation else found


def note_words(module: Module, words: str) -> None:
    """Note what `module` has run on, in the words that `report` prints."""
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
