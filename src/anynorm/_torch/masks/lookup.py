"""The mask that a call of a module gets."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .blocks import Blocks, MaskBlock, present


def masking(module: Module) -> MaskBlock | None:
    """The innermost `masked` block that applies to this call of `module`."""
    if is_dynamo_compiling():
        from . import in_graph  # Dynamo really runs an import that it meets.

        blocks: Blocks = in_graph.present  # type: ignore[attr-defined]
    else:
        blocks = present()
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
