"""What a converted module asks under Dynamo. Importing this loads Dynamo."""

import torch

from ...._backends import missing_backend
from ..masks import blocks


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """An exported graph has none, since it must run without anynorm."""
    return not torch.compiler.is_exporting() and missing_backend(device, None) is None


@torch.compiler.disable
def __getattr__(name: str) -> blocks.Blocks:
    """`masked_blocks` is `_masks.present()`.

    Dynamo does not trace a module's attribute, and reads it afresh in its guards. So a compiled
    model, too, gets the blocks of its first run when a checkpoint runs it again.
    """
    if name != "masked_blocks":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return blocks.present()
