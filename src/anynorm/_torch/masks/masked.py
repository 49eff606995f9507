"""`masked`, which gives a converted model's batch, instance and group norms a padding mask."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..classes import checked, looks_like_a_norm, stock_class
from . import blocks
from .blocks import MaskBlock, MaskFunction, own_flags
from .lookup import masking

_CHANNEL_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm),
)


@contextmanager
def masked(model: nn.Module, mask: MaskFunction | Any) -> Iterator[None]:
    """Make a converted model's batch, instance and group norms leave padding out, inside the block.

    Padding then counts for nothing in their statistics, and their outputs are 0 there. As with
    `no_grad`, the block holds for this thread. Backward may be outside it, with checkpointing too.

    Args:
        model: A model that `convert` has converted. A batch, instance or group norm that it has
            left alone raises if it would count padding.
        mask: An array shaped (N, *spatial), without a channel axis, which is true or 1 where a
            position counts. Or a function `(module, input)` that gives such an array for each
            norm, or None for no mask.

    Returns:
        A context manager.

    Raises:
        ValueError: If a norm's input has other sizes than its mask. It names the module.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.convert(torch.nn.InstanceNorm1d(1))
        >>> with anynorm.masked(norm, torch.tensor([[1, 1, 0]])):
        ...     norm(torch.tensor([[[10.0, 30.0, 999.0]]])).round().tolist()
        [[[-1.0, 1.0, 0.0]]]
    """
    stack = ExitStack()
    try:
        if unknown := _outside_dynamo(_open, stack, model, mask):
            message = f"masked: padding may count in {', '.join(unknown)}, which cannot take a mask"
            warnings.warn(message, stacklevel=3)
        yield
    finally:
        _outside_dynamo(stack.close)


def _outside_dynamo(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as plain Python. Dynamo would otherwise take up each of its frames."""
    if not compat.is_dynamo_imported():
        return function(*arguments)
    from ..untraced import untraced

    return untraced(function, *arguments)


def _open(stack: ExitStack, model: nn.Module, mask: MaskFunction | Any) -> list[str]:
    """Open the block, and name the modules that may be norms which it cannot reach."""
    source = mask if callable(mask) else own_flags(mask, "mask")
    modules = {
        name or "the model itself": module
        for name, module in checked("masked", model).named_modules()
    }
    reached = {
        name: module for name, module in modules.items() if getattr(module, "_takes_mask", False)
    }
    others = {name: module for name, module in modules.items() if name not in reached}
    stock = {name: module for name, module in others.items() if isinstance(module, _CHANNEL_NORMS)}
    if stock and not reached:
        raise ValueError("masked: model has no converted norm; call anynorm.convert(model) first")
    for module in stock.values():
        stack.enter_context(module.register_forward_pre_hook(_refuse_padding, with_kwargs=True))
    names = {id(module): name for name, module in (reached | stock).items()}
    block = MaskBlock(names, source)
    # A compiled norm cannot keep a copy for the next, so it is made now, for the likely device.
    state = next(chain(model.parameters(), model.buffers()), None)
    if isinstance(source, Tensor) and state is not None:
        block.on_device(source, state.device)
    stack.enter_context(blocks.opened(block))
    return [name for name, module in others.items() if _may_count_padding(module)]


def _may_count_padding(module: nn.Module) -> bool:
    """Whether a module that gets no mask may be a norm whose statistics span the positions."""
    if stock_class(module) or isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return False
    if isinstance(module, torch.jit.ScriptModule):
        return any(cls.__name__ == module.original_name for cls in _CHANNEL_NORMS)
    return isinstance(module, _CHANNEL_NORMS) or looks_like_a_norm(module)


def _refuse_padding(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook for a stock norm, which raises where padding would change its statistics."""
    block, x = masking(module), (*args, *kwargs.values(), None)[0]
    if block is None or not isinstance(x, Tensor) or x.dim() <= 2:
        return
    uses_running_statistics = not module.training and getattr(module, "track_running_stats", False)
    if not uses_running_statistics and block.mask(module, x) is not None:
        raise ValueError(
            f"masked: {block.names[id(module)]} is not converted, so padding would count in it. "
            "Convert it, or pass as the mask a function (module, input) that gives None for it."
        )
