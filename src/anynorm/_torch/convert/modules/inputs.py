"""Letting a model write to a norm's input after the call, where the stock module allows that.

Our backward pass reads the input itself. Some stock modules keep a copy instead, in float32 or in
another layout, so `h += norm(h)` trains with them, and so does a write that autograd cannot see.
Such a module's kernel stores a copy too, in the pass that it makes anyway.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .... import functional
from ...stock_layouts import CHANNELS_LAST, is_copied_by
from .shortcuts import run_function

_PYTORCH_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def run_in_training(
    module: nn.Module,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
    copies_input: bool | None,
) -> Any:
    """`function(*args, **options)`, keeping a copy of the input if the stock module does."""
    x = args[0]
    if function is functional.group_norm and _passes_for_channels_first(x):
        return run_function(function, (x.contiguous(), *args[1:]), options)
    if copies_input is None:
        copies_input = stock_keeps_a_copy(module, function, x)
    if not copies_input:
        return run_function(function, args, options)
    if "pre_gate" in options or "coefficients" in options:  # Backward then reads `x`, not the sum.
        return run_function(function, (x.clone(), *args[1:]), options)
    y, _ = run_function(function, args, options | {"return_sum": True})
    return y


def _passes_for_channels_first(x: Tensor) -> bool:
    """Whether PyTorch takes this channels-last sample for another layout, by its batch stride.

    Its group norm then makes it contiguous, and so do its convolutions. If the norm alone kept it
    channels-last, the layouts of the following layers would mix, which costs copies in backward.
    """
    if x.ndim not in CHANNELS_LAST or x.shape[0] != 1 or x.is_contiguous():
        return False
    return x.stride(0) < x.stride(2) * x.shape[2]


def stock_keeps_a_copy(module: nn.Module, function: Callable[..., Any], x: Tensor) -> bool:
    if function is functional.batch_norm:
        # Only a frozen one is written out, and we keep its input only for an activation.
        return hasattr(module, "act") and not hasattr(module, "track_running_stats")
    is_foreign = hasattr(module, "_adapter")
    if is_foreign and not isinstance(module, _PYTORCH_NORMS):
        return True  # The formula is written out, and its operators keep what they have computed.
    if (is_foreign or isinstance(module, nn.RMSNorm)) and x.element_size() < 4:
        return True
    return not x.is_contiguous() and is_copied_by(function.__name__, x)
