"""Allocating tensors. Outside models, large ones on the CPU get recycled memory."""

import ctypes
import mmap
import operator
import sys
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _system
from .._arrays import recycling
from .._plan.spec import Shape, TensorSpec
from .._symbolic.routine import Routine, Variable
from . import compat

INT64_AT = ctypes.c_int64.from_address


def allocate(routine: Routine, spec: TensorSpec, device: torch.device, recycles: bool) -> Variable:
    shape, strides, dtype = spec.shape, spec.strides, getattr(torch, spec.dtype)
    if device.type != "cpu":
        return routine.call(
            partial(torch.empty_strided, dtype=dtype, device=device), shape, strides
        )
    if recycles:
        return routine.evaluate(
            "{0}({2}, {3}, {4}) if {5} < {6} else {1}({2}, {3}, {4}, {5})",
            *(compat.empty_strided_cpu, _large_empty, shape, strides, dtype),
            *(spec.nbytes, recycling.RECYCLED_FROM),
        )
    tensor = routine.call(compat.empty_strided_cpu, shape, strides, dtype)
    if sys.platform == "linux":
        # This is `advise_huge_pages`, without its frame.
        advise, advice = _system.huge_page_advice()
        routine.do(
            "if {1} >= {2} and not {3}((start := {0}.data_ptr()) + {1} - 64).value: "
            "{4}(start + -start % {5}, {1} - -start % {5}, {6})",
            *(tensor, spec.nbytes, _system.HUGE_PAGES_FROM, routine.constant("int64_at", INT64_AT)),
            *(routine.constant("advise", advise), mmap.PAGESIZE, advice),
        )
    return tensor


def empty(spec: TensorSpec, device: torch.device) -> Tensor:
    dtype = getattr(torch, spec.dtype)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)


def _large_empty(shape: Shape, strides: Shape, dtype: torch.dtype, nbytes: int) -> Tensor:
    tensor = recycling.take(_Storage, shape, strides, dtype, nbytes)
    return _fresh(shape, strides, dtype) if tensor is None else tensor


def _fresh(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    tensor = compat.empty_strided_cpu(shape, strides, dtype)
    if tensor.nbytes >= _system.HUGE_PAGES_FROM:
        _system.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _Storage(recycling.Buffer):
    """An ordinary storage, which tensors can resize and share as they can any other."""

    def __init__(self, dtype: torch.dtype, nbytes: int) -> None:
        super().__init__(dtype, nbytes)
        self._tensor = _fresh((nbytes // dtype.itemsize,), (1,), dtype)
        self._storage = self._tensor.untyped_storage()
        # Tensors refer to the C++ object, and `untyped_storage()` gives out the Python one.
        self._counters: list[Any] = [
            partial(sys.getrefcount, self._storage),
            compat.use_counter(self._storage),
        ]
        self._own_counts = self._counts()

    def is_idle(self) -> bool:
        return self._counts() == self._own_counts

    def is_intact(self) -> bool:
        storage = self._storage
        return (
            storage.nbytes() == self.nbytes
            and storage.resizable()  # `numpy()` ends that for good.
            and not storage.is_shared()
            and not weakref.getweakrefcount(storage)
        )

    def array(self, shape: Shape, strides: Shape) -> Tensor:
        return compat.on_same_storage(self._tensor, shape, strides)

    def _counts(self) -> tuple[int, ...]:
        # No Python code runs between the two counts, so no other thread can meanwhile trade one
        # kind of reference for the other.
        return tuple(map(operator.call, self._counters))
