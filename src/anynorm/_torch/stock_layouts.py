"""The layouts that PyTorch's own norms take as they are."""

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_copied_by(function: str, x: Tensor) -> bool:
    """Whether PyTorch's norm `function` saves a contiguous copy of `x` in its place."""
    if function not in ("group_norm", "instance_norm") or x.is_contiguous():
        return False
    if function == "group_norm" and x.is_cpu and x.ndim in CHANNELS_LAST:
        return not x.is_contiguous(memory_format=CHANNELS_LAST[x.ndim])
    return True
