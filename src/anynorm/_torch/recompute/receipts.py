"""What a compiled norm's forward operator gives to the operator that makes its output again.

AOTAutograd runs the second operator in both passes. Its argument, the receipt, is a tensor with the
output's checksum. In the forward pass the output itself comes along with it, so that it is made
only once.
"""

from typing import Any

import torch
from torch import Tensor

from . import recipes

_OUTPUT = "_anynorm_output"  # An attribute of the receipt.
# A checksum follows the order of memory, so a number for that order lies above it.
_ORDER_UNIT = 1 << 34


def issue(y: Tensor, checksum: recipes.Checksum, x: Tensor) -> Tensor:
    """The receipt for `y`. The second operator is to get `x` as its input."""
    receipt = torch.as_tensor(_number(y, checksum), device=y.device)
    setattr(receipt, _OUTPUT, (y, x.stride()))
    return receipt


def take_output(receipt: Tensor, x: Tensor) -> Tensor | None:
    """The output that came with `receipt`, unless it has been taken or `x` has another layout."""
    y, strides = vars(receipt).pop(_OUTPUT, (None, None))
    return y if strides == x.stride() else None


def check(receipt: Tensor, y: Tensor, checksum: recipes.Checksum) -> Tensor:
    """Return `y`, which has been made again, if it has the bits of the first one.

    Another order of memory shows that hooks have copied the inputs, beyond the reach of any write.
    """
    difference = (receipt.item() if receipt.is_cpu else receipt) - _number(y, checksum)
    is_right = (difference == 0) | (abs(difference) > _ORDER_UNIT // 2)
    recipes.require(is_right, recipes.CHANGED_INGREDIENT)
    return y


def _number(y: Tensor, checksum: recipes.Checksum) -> Any:
    strides = tuple(stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1)
    wide = checksum.long() if isinstance(checksum, Tensor) else checksum
    return wide + hash(strides) % (1 << 28) * _ORDER_UNIT
