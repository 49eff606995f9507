"""Giving the mask of a `masked` block to the norm functions that a registered forward calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._dispatch.entry import adjusting
from ..._dispatch.functions import FUNCTIONS, Arguments, Values
from .blocks import MaskBlock

_HAVE_CHANNELS = ("batch_norm", "instance_norm", "group_norm")


def run_with_mask(
    block: MaskBlock,
    module: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`forward(module, ...)`. If it calls none of the functions, nothing has taken the mask."""
    calls = []

    def with_mask(function: str, values: Values, options: Arguments) -> Arguments:
        calls.append(function)
        arguments = dict(zip(FUNCTIONS[function].keywords, values, strict=True)) | options
        if "mask" in options or not _spans_positions(block, function, arguments):
            return options
        axis = arguments.get("channel_axis", 1)
        mask = block.mask(module, arguments["input"].movedim(axis, 1))
        return options if mask is None else options | {"mask": mask.unsqueeze(axis)}

    with adjusting(with_mask):
        result = forward(module, *args, **kwargs)
    x = (*args, *kwargs.values(), None)[0]
    if not calls and isinstance(x, Tensor) and x.dim() > 2 and block.mask(module, x) is not None:
        raise ValueError(
            f"masked: {block.names[id(module)]} cannot take a mask: its registered forward calls "
            "none of anynorm's functions"
        )
    return result


def _spans_positions(block: MaskBlock, function: str, arguments: Arguments) -> bool:
    if function != "standardize":
        return function in _HAVE_CHANNELS
    shape, axes = arguments["input"].shape, arguments["axes"]
    if axes is None:
        return True
    reduced = {axis % len(shape) for axis in (axes if isinstance(axes, tuple | list) else [axes])}
    positions = getattr(block.source, "shape", None)
    has_channels_last = positions == shape[:-1] and positions != shape[:1] + shape[2:]
    return reduced != {len(shape) - 1 if has_channels_last else 1}
