"""The checksum of any array, which tells later whether its bits are still the same."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._arrays import framework_of
from .._arrays.protocol import Array
from .._backends import reference, why_no_cpu_kernels
from .._plan.checksum import WORD_BYTES


def checksum(array: Array) -> Any:
    """What `_plan/checksum.py` defines, for the elements in the order in which they lie in memory.

    It is an integer for an array on the CPU. On a GPU it is a tensor there, of one int32.
    """
    word_bytes = min(array.itemsize, WORD_BYTES)
    if isinstance(array, np.ndarray):
        array = array.ravel(order="K")
        address = array.ctypes.data
    else:
        array = _without_gaps(array)
        if not array.is_cpu:
            from .._backends.triton.kernels import checksum as on_gpu  # It imports Triton.

            return on_gpu.checksum(array.detach().as_strided((array.numel(),), (1,)), word_bytes)
        address = array.data_ptr()
    words = array.nbytes // word_bytes
    if why_no_cpu_kernels():
        return reference.checksum(address, words, word_bytes)
    return _on_cpu()(address, words, word_bytes, framework_of(array, "array"))


@cache  # An import statement takes a microsecond even when it has nothing to do.
def _on_cpu() -> Callable[..., int]:
    from .._backends.cpu import checksum as on_cpu  # It imports LLVM.

    return on_cpu.checksum


def _without_gaps(tensor: Array) -> Array:
    """The tensor itself as a rule, or else a copy whose axes lie in the same order."""
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    if tensor.is_contiguous():
        return tensor
    strides = tensor.stride()
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return tensor.detach().permute(order).contiguous()
