"""NumPy arrays, as `Framework` describes."""

import ctypes
import sys
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from .._plan.dtypes import ITEMSIZE, OUTPUT_DTYPES
from .._plan.operands import argument
from .._plan.spec import Shape, TensorSpec, dense
from .._symbolic.routine import Routine, Variable
from . import recycling
from .protocol import Arrays, Description, check_dtype, wrong_type

NAME = "NumPy array"
ADDRESS, LENGTH, STRIDES = "{}.ctypes.data", "len({})", "{}.strides"
MAY_BE_READ_ONLY = "not {}.flags.writeable"

_CACHE_LINE = 64
# NumPy aligns to 16 bytes, so every other vector would straddle two cache lines. Below this size,
# aligning costs more time than that.
_ALIGN_FROM = 1 << 17


def describe(operand: str, array: Any) -> Description:
    if not isinstance(array, np.ndarray):
        raise wrong_type(operand, array, NAME)
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{argument(operand)} is a masked array, but must be a plain one: its mask would be "
            "lost"
        )
    dtype = check_dtype(operand, array.dtype, array.dtype.name)
    if not _is_readable(array):
        return Description(dense(array.shape, dtype), "cpu", readable=False)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Description(TensorSpec(array.shape, strides, dtype), "cpu", readable=True)


@cache
def dtype_of(name: str) -> np.dtype:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes  # Its import can take most of a second, which other programs are spared.

    return np.dtype(getattr(ml_dtypes, name))


def dtype_name(dtype: Any) -> str | None:
    if isinstance(dtype, str) and dtype in OUTPUT_DTYPES:
        return dtype  # NumPy knows the name of bfloat16 only once `ml_dtypes` is imported.
    try:
        name = np.dtype(dtype).name
    except (TypeError, SyntaxError):
        return None
    return name if name in OUTPUT_DTYPES else None


def fallback_reason(arrays: Arrays) -> None:
    return None


def autocast(function: str, arrays: Arrays) -> None:
    return None


def check_writable(operand: str, array: np.ndarray) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{argument(operand)} is read-only, but must be writable")


def needs_gradient(arrays: Arrays) -> bool:
    return False


def stride_unit(dtype: str) -> int:
    return ITEMSIZE[dtype]


def require_alike(routine: Routine, examples: dict[Variable, np.ndarray]) -> None:
    for variable, example in examples.items():
        routine.require("{}.dtype == {}", variable, example.dtype)
        if not _is_readable(example):
            routine.require("not {}({})", _is_readable, variable)


def is_fixed_vector(example: np.ndarray) -> bool:
    return False


def allocate(routine: Routine, spec: TensorSpec, device: Any, recycles: bool) -> Variable:
    """Only PyTorch's models do without recycling."""
    return routine.call(_empty, spec.shape, _byte_strides(spec), dtype_of(spec.dtype), spec.nbytes)


def empty(spec: TensorSpec, device: Any) -> np.ndarray:
    return _empty(spec.shape, _byte_strides(spec), dtype_of(spec.dtype), spec.nbytes)


def plain(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def view(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    # as_strided goes through the array interface, which cannot name bfloat16.
    bits = np.asarray(array).view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, spec.shape, _byte_strides(spec)).view(array.dtype)


def assign(target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(target, source, casting="unsafe")


def mark_written(array: np.ndarray) -> None:
    """NumPy keeps no record of writes."""


def to_numpy(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.float64)


widen = to_numpy


def from_numpy(values: np.ndarray) -> np.ndarray:
    return values


def from_buffer(buffer: Any, spec: TensorSpec) -> np.ndarray:
    return np.ndarray(spec.shape, dtype_of(spec.dtype), buffer)


def threads() -> None:
    return None


def is_profiling(routine: Routine) -> bool:
    return False


def profile(label: str) -> AbstractContextManager[None]:
    return nullcontext()


def _is_readable(array: np.ndarray) -> bool:
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def _empty(shape: Shape, strides: Shape, dtype: np.dtype, nbytes: int) -> np.ndarray:
    if nbytes < _ALIGN_FROM:
        return np.ndarray(shape, dtype, None, 0, strides if nbytes else None)
    if nbytes >= recycling.RECYCLED_FROM:
        array = recycling.take(_Base, shape, strides, dtype, nbytes)
        if array is not None:
            return array
    return np.ndarray(shape, dtype, *_aligned(nbytes), strides)


def _aligned(nbytes: int) -> tuple[np.ndarray, int]:
    """New memory, and the offset in it at which `nbytes` begin on a cache line."""
    memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Quicker than `ctypes.data`.
    return memory, -start % _CACHE_LINE


class _Base(recycling.Buffer):
    """The `base` of a large result, and of every view of it."""

    def __init__(self, dtype: np.dtype, nbytes: int) -> None:
        super().__init__(dtype, nbytes)
        self._base, self._offset = _aligned(nbytes)
        self._own_references = sys.getrefcount(self._base)

    def is_idle(self) -> bool:
        return sys.getrefcount(self._base) == self._own_references

    def is_intact(self) -> bool:
        base = self._base
        is_unchanged = base.flags.writeable and base.nbytes == self.nbytes + _CACHE_LINE
        return is_unchanged and not weakref.getweakrefcount(base)

    def array(self, shape: Shape, strides: Shape) -> np.ndarray:
        return np.ndarray(shape, self.dtype, self._base, self._offset, strides)


def _byte_strides(spec: TensorSpec) -> Shape:
    return tuple(stride * ITEMSIZE[spec.dtype] for stride in spec.strides)
