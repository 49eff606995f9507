"""The `masked` blocks, as Dynamo reads them. Importing this loads Dynamo."""

import torch

from . import blocks


@torch.compiler.disable
def __getattr__(name: str) -> blocks.Blocks:
    """`present` is `blocks.present()`.

    Dynamo does not trace a module's attribute, and reads it afresh in its guards. So a compiled
    model, too, gets the blocks of its first run when a checkpoint runs it again.
    """
    if name != "present":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return blocks.present()
