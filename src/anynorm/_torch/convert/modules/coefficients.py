"""What the functions that converted modules pass as `coefficients` share."""

import torch
from torch import Tensor


def root(square: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0, as PyTorch's `norm` and `std` have."""
    return square.clamp_min(torch.finfo(square.dtype).tiny).sqrt()
