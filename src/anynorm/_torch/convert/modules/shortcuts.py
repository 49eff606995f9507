"""Shortcuts: one generated routine for a module's whole call.

Between two large operators, a norm's Python runs from cold caches, and each frame costs
microseconds. So a call that has gone the long way, through hooks, premises, routing, fusing and
masks, is watched. If it came down to one call of a norm function on the module's own tensors, a
routine is written that tests all which that way has read, and then does what the function's
routine does.
Whenever a test fails, the call takes the long way again.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from ...._dispatch import cache
from ...._dispatch.functions import FUNCTIONS, Arguments, Values, named
from ... import checkpoints, compat
from ...masks import blocks
from ...records import record_of
from ..premises.premises import Premises
from .shortcut_writer import Call, LeftOut, NotRepeatable, View, Watch, write_shortcut

# Training and evaluation, each with and without gradients, fit with room to spare.
_MOST_SHORTCUTS = 6
# After so many calls the long way, only every power of two is watched. A module whose settings
# change in every step would otherwise pay for a routine in each.
_ALWAYS_WATCHED = 16


class _Thread(threading.local):
    watch: Watch | None = None


_thread = _Thread()


def _watch() -> Watch | None:
    return None if is_dynamo_compiling() else _thread.watch


# What the long way tells.


def run_function(function: Callable[..., Any], args: Values, options: Arguments) -> Any:
    """`function(*args, **options)`."""
    if (watch := _watch()) is None:
        return function(*args, **options)
    name, keywords = function.__name__, FUNCTIONS[function.__name__].keywords
    others = FUNCTIONS[name].arguments(*args, **options)
    values = tuple(others.pop(keyword) for keyword in keywords)
    try:
        found = cache.find_and_run(name, values, others)
    except (TypeError, ValueError) as error:
        raise named(name, error) from None
    if found is None:
        watch.can_repeat = False
        return function(*args, **options)
    watch.calls.append(Call(found[0], values, others, found[1]))
    return found[1]


def viewed(tensor: Tensor, method: str, *arguments: int) -> Tensor:
    """`tensor.method(*arguments)`, a view that a shortcut can repeat for any sizes."""
    result = getattr(tensor, method)(*arguments)
    if (watch := _watch()) is not None:
        watch.views[id(result)] = View(result, tensor, method, arguments)
    return result


def note_left_out(layer: nn.Module, premises: Premises) -> None:
    if (watch := _watch()) is not None:
        watch.left_out.append(LeftOut(layer, premises))


def note_counted(counter: Tensor) -> None:
    if (watch := _watch()) is not None:
        watch.counter = counter


def forbid() -> None:
    """The call does or reads something that a shortcut would not."""
    if (watch := _watch()) is not None:
        watch.can_repeat = False


def watching(
    norm: Any, x: Any, followers: Sequence[nn.Module], run: Callable[[], Any], may_repeat: bool
) -> Any:
    """The result of `run`, the long way of `norm` on `x` and of the layers that follow it."""
    record = record_of(norm)
    record.long_calls += may_repeat
    count = record.long_calls
    is_due = count <= _ALWAYS_WATCHED or count & (count - 1) == 0
    watch = Watch() if may_repeat and is_due and _is_plain_situation(x) else None
    forbid()  # An outer call's shortcut would leave this one out.
    outer, _thread.watch = _thread.watch, watch
    try:
        y = run()
    finally:
        _thread.watch = outer
    if watch is not None and watch.can_repeat and len(watch.calls) == 1:
        try:
            shortcut = write_shortcut(watch, norm, x, followers, y)
        except NotRepeatable:
            return y
        if followers:
            record.fused = (shortcut, *record.fused)[:_MOST_SHORTCUTS]
        else:
            record.alone = (shortcut, *record.alone)[:_MOST_SHORTCUTS]
    return y


def _is_plain_situation(x: Any) -> bool:
    return (
        type(x) is Tensor
        and not (has_torch_function_unary(x) or compat.MISSING or compat.dispatch_modes())
        and not (checkpoints.repeating or blocks.present())
    )
