"""The way from a converted forward to a norm function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from .... import functional
from ...._backends import default_backend, missing_backend
from ...._dispatch.request import IN_MODEL
from ...masks import blocks
from ...masks.lookup import mask_option, masking
from ...masks.registered import run_with_mask
from ...records import known_of, record_of
from .inputs import run_in_training, stock_keeps_a_copy
from .shortcuts import run_function

_REFUSED_FOR = "anynorm_refused_for"  # An attribute of an error.
_NEVER_MASKED = (functional.layer_norm, functional.rms_norm, functional.normalize)


def run_module_norm(
    module: Module,
    function: Callable[..., Any],
    *args: Any,
    copies_input: bool | None = None,
    **options: Any,
) -> Any:
    """`function(*args, **options)`, with the mask of `module` and a note of where it runs.

    `copies_input` tells whether the stock module keeps a copy of its input for backward. It is
    known for PyTorch's own classes.
    """
    is_traced = is_dynamo_compiling()
    if (is_traced or blocks.ever_used) and function not in _NEVER_MASKED:
        if "mask" not in options:
            options.update(mask_option(module, args[0]))
        if options.get("mask") is not None and options.get("activation") == "sigmoid":
            # Fused, it would give 0 at masked positions, where the separate layers give 0.5.
            del options["activation"]
            return run_module_norm(
                module, function, *args, copies_input=copies_input, **options
            ).sigmoid()
    if is_traced:
        from ...compile.dynamo import COPIES_INPUT, record_for_module  # It is slow to import.

        if is_grad_enabled():
            if copies_input is None:
                copies_input = stock_keeps_a_copy(module, function, args[0])
            options[COPIES_INPUT] = copies_input
        return record_for_module(module, function, args, options)
    x, activation = args[0], options.get("activation")
    options[IN_MODEL] = True
    if activation not in known_of(module).noted:
        note(module, x, activation)
    try:
        if is_grad_enabled():
            return run_in_training(module, function, args, options, copies_input)
        return run_function(function, args, options)
    except (TypeError, ValueError) as error:
        if "process_group" not in options:  # Other ranks would wait for this one.
            vars(error)[_REFUSED_FOR] = id(module)
        raise


def was_refused(module: Module, error: Exception) -> bool:
    """Whether `error` is a norm function's refusal of the module's call, which wrote nothing."""
    return vars(error).pop(_REFUSED_FOR, None) == id(module)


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
        reason = missing_backend(x.device, None)
        backend = f"composite: {reason}" if reason else str(default_backend(x.device))
        record.ran.add(f"{backend} with {activation}" if activation else backend)
        record.noted += (activation,)
