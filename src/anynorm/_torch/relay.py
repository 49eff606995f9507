"""The relay between the two autograd nodes of a call with coefficients.

`_dispatch/coefficients.py` tells what it is for.
"""

import torch
from torch import Tensor

from .._plan.operands import COEFFICIENTS, PARAMETERS
from .._plan.problem import Problem
from .tensors import DTYPES


def left_to_first_half(name: str) -> bool:
    """Whether the first half's node gives this operand its gradient, if there is a relay."""
    return name not in (*PARAMETERS, *COEFFICIENTS)


def relay_dtypes(problem: Problem) -> tuple[torch.dtype, ...]:
    """Those of the output, and of any returned sum."""
    names = (problem.y.dtype, problem.sum_dtype)
    return tuple(DTYPES[name] for name in names[: 1 + problem.request.return_sum])


def new_relay(x: Tensor, mean: Tensor, dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, ...]:
    """Tensors of one element each, with the shapes and dtypes of the `RELAYED` values."""
    y, *total = [x.new_empty_strided(x.shape, (0,) * x.ndim, dtype=dtype) for dtype in dtypes]
    center, scale = [mean.new_empty_strided(mean.shape, (0,) * mean.ndim) for _ in range(2)]
    return y, center, scale, *total
