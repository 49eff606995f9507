"""An 8-bit output in stock operators."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays.numpy import dtype_of
from ..._arrays.protocol import Arrays
from ..._plan.dtypes import QUANTIZED, SMALLEST_SCALE
from ..._plan.problem import Problem
from ..._plan.quantization import check_scale_array
from .. import compat


def check_scale(problem: Problem, arrays: Arrays) -> None:
    """Refuse a bad value in a tensor as `out_scale`, if that is in the host's memory.

    It is read from there directly, since a tracer or a dispatch mode would record an operator.
    """
    scale = arrays.get("out_scale")
    if scale is None or type(scale) not in (Tensor, torch.nn.Parameter):
        return
    if scale.is_cpu and not compat.MISSING and compat.has_own_memory(scale):
        memory = ctypes.string_at(scale.data_ptr(), scale.itemsize)
        value = float(np.frombuffer(memory, dtype_of(problem.specs["out_scale"].dtype))[0])
        check_scale_array(-value if scale.is_neg() else value)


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
