"""Arguments such as `num_groups=np.int64(4)` under Dynamo, which traces this file.

Dynamo takes a NumPy scalar for a tensor, whose value it does not know unless it is a float64.
"""

from typing import Any

import numpy as np
import torch

from ..._dispatch.functions import Arguments
from .. import compat

_INTEGERS = ("num_groups", "normalized_shape", "axes", "dim", "channel_axis")
_SEQUENCES = (tuple, list)  # PyTorch 2.7's Dynamo cannot trace a union of types.
_NUMPY = (np.ndarray, np.generic)
_ARRAYS = (torch.Tensor, *_NUMPY)


def with_plain_numbers(arguments: Arguments) -> Arguments | None:
    """A copy of the arguments without such scalars, or None if the call cannot be in a graph."""
    plain = dict(arguments)
    for keyword, value in arguments.items():
        if keyword in _INTEGERS:
            items = value if isinstance(value, _SEQUENCES) else [value]
            if any(isinstance(item, _ARRAYS) for item in items):
                if keyword != "normalized_shape" or not _can_assert(arguments["input"], items):
                    return None
                plain[keyword] = _asserted_sizes(arguments["input"], items)
        elif isinstance(value, _NUMPY):
            if not _is_scalar(value, torch.float64):
                return None
            plain[keyword] = value.item()
    return plain


def _is_scalar(value: Any, dtype: torch.dtype) -> bool:
    tensor = torch.as_tensor(value)
    return tensor.ndim == 0 and tensor.dtype == dtype


def _can_assert(x: torch.Tensor, sizes: Any) -> bool:
    are_integers = all(_is_scalar(size, torch.int64) for size in sizes)
    return are_integers and len(sizes) <= x.ndim and not compat.MISSING


def _asserted_sizes(x: torch.Tensor, sizes: Any) -> tuple[int, ...]:
    """The input's last sizes. The graph checks, whenever it runs, that `sizes` are the same."""
    actual = tuple(x.shape[-len(sizes) :])
    for size, expected in zip(sizes, actual, strict=True):
        message = "normalized_shape must be the last one or more sizes of the input"
        compat.assert_in_graph(torch.as_tensor(size) == expected, message)
    return actual
