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

from .... import functional
from ...._arrays.recycling import RECYCLED_FROM
from ...._backends import default_backend
from ...._dispatch.request import RECOMPUTE
from ...allocation import run_in_model
from ..masks import blocks as _masks
from ..masks.blocks import Block
from ..masks.registered import run_with_mask
from .inputs import run_in_training, stock_keeps_a_copy

# The attribute that `convert(recompute=True)` gives to modules. Pickles hold its name.
RECOMPUTES = "_anynorm_recomputes"


@dataclass(slots=True)
class Record:
    ran: set[str] = field(default_factory=set)  # What `report` prints.
    # A test that a call is like the last that was examined, and whether that one took kernels.
    last: tuple[Callable[[Module, Any], bool] | None, bool] = None, False
    noted: tuple[str | None, ...] = ()  # The activations that have been put in `ran` since then.
    left_because: str | None = None


# By `id`: a look-up in a `WeakKeyDictionary` runs Python code, on every call of every norm.
RECORDS: dict[int, Record] = {}
_EMPTY = Record()

_REFUSED_FOR = "anynorm_refused_for"  # An attribute of an error.
_NEVER_MASKED = (functional.layer_norm, functional.rms_norm, functional.normalize)


def normalize(
    module: Module,
    function: Callable[..., Any],
    *args: Any,
    copies_input: bool | None = None,
    **options: Any,
) -> Any:
    """`function(*args, **options)`, with the mask of `module` and a note of where it runs.

    `copies_input` tells whether the stock module keeps a copy of its input for backward. It is
    known for PyTorch's own classes.

    In a model this code is out of the processor's caches on every call, and each further function
    on the way costs about a microsecond.
    """
    is_traced = is_dynamo_compiling()
    if (is_traced or _masks.ever_used) and function not in _NEVER_MASKED:
        if "mask" not in options:
            options.update(mask_option(module, args[0]))
        if options.get("mask") is not None and options.get("activation") == "sigmoid":
            # Fused, it would give 0 at masked positions, where the separate layers give 0.5.
            del options["activation"]
            return normalize(
                module, function, *args, copies_input=copies_input, **options
            ).sigmoid()
    if is_traced:
        from ...compile.dynamo import COPIES_INPUT, record_for_module  # It is slow to import.

        if getattr(module, RECOMPUTES, False):
            options[RECOMPUTE] = True
        if is_grad_enabled():
            if copies_input is None:
                copies_input = stock_keeps_a_copy(module, function, args[0])
            options[COPIES_INPUT] = copies_input
        return record_for_module(function, args, options)
    x, activation = args[0], options.get("activation")
    if activation not in RECORDS.get(id(module), _EMPTY).noted:
        note(module, x, activation)
    try:
        if is_grad_enabled():
            return run_in_training(module, function, args, options, copies_input)
        if x.nbytes < RECYCLED_FROM:
            return function(*args, **options)
        return run_in_model(function, args, options)
    except (TypeError, ValueError) as error:
        if "process_group" not in options:  # Other ranks would wait for this one.
            vars(error)[_REFUSED_FOR] = id(module)
        raise


def was_refused(module: Module, error: Exception) -> bool:
    """Whether `error` is a norm function's refusal of the module's call, which wrote nothing."""
    return vars(error).pop(_REFUSED_FOR, None) == id(module)


def masking(module: Module) -> Block | None:
    """The innermost `masked` block that applies to this call of `module`."""
    if is_dynamo_compiling():
        from . import compiling  # Dynamo really runs an import that it meets.

        blocks = compiling.masked_blocks
    else:
        blocks = _masks.present()
    for block in blocks:
        if id(module) in block.names:
            return block
    return None


def mask_option(module: Module, x: Tensor) -> dict[str, Tensor | None]:
    """The mask for the input `x` of a module inside `masked`. Elsewhere the result is empty."""
    if (block := masking(module)) is None:
        return {}
    mask = block.mask(module, x)
    return {"mask": None if mask is None else mask.unsqueeze(1)}


def refuse_mask(module: Module, reason: str) -> None:
    """For a call that is about to run a stock forward, which would ignore the mask."""
    if (block := masking(module)) is not None:
        raise ValueError(f"masked: {block.names[id(module)]} cannot take a mask: {reason}")


def run_registered(
    module: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call the forward that the user has registered for the class of `module`."""
    note(module, (*args, *kwargs.values(), None)[0])
    if (block := masking(module)) is None:
        return forward(module, *args, **kwargs)
    if is_dynamo_compiling():
        from ...untraced import untraced

        return untraced(run_with_mask, block, module, forward, args, kwargs)
    return run_with_mask(block, module, forward, args, kwargs)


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
