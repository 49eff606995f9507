"""An 8-bit output in stock operators."""

from typing import Any

import torch
from torch import Tensor

from ..._plan.dtypes import QUANTIZED, SMALLEST_SCALE
from ..._plan.problem import Problem
from ..protocol import Arrays


def quantized(problem: Problem, arrays: Arrays, y: Tensor) -> Tensor:
    """`y` over its scale, ready to be cast. Any scales of rows are added to `arrays`."""
    limits, axes = QUANTIZED[problem.y.dtype], problem.norm.axes
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    scale: Any = problem.scalars.out_scale
    if "out_scale" in arrays:
        scale = arrays["out_scale"].detach().reshape(())
    elif problem.scales_rows:
        # A row of no values has no largest, but its sum is the 0 that is wanted.
        largest = y.abs().amax(axes, True) if problem.norm.count else y.sum(axes, True)
        scale = (largest / limits.most).float().clamp(min=SMALLEST_SCALE).where(largest != 0, 1)
        arrays["row_scale"] = scale.squeeze(axes).contiguous()
    y = (y / scale).clamp(limits.least, limits.most)
    return y.nan_to_num(0).round() if limits.mantissa is None else y
