"""NumPy arrays, as `Framework` describes."""

import ctypes
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

from .._plan.dtypes import FLOATS, ITEMSIZE
from .._plan.operands import argument
from .._plan.spec import TensorSpec, dense
from . import Arrays, Facts, Forward, check_dtype

NAME = "NumPy array"

_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ITEMSIZE}
_CACHE_LINE = 64
# NumPy aligns to 16 bytes, so every other vector would straddle two cache lines. Below this size,
# aligning costs more time than that.
_ALIGN_FROM = 1 << 17


describe = attrgetter("__class__", "shape", "strides", "dtype")


def matcher(arrays: Arrays) -> Callable[[Arrays], bool]:
    descriptions = list(map(describe, arrays.values()))
    return lambda others: list(map(describe, others.values())) == descriptions


def obstacle(arrays: Arrays, backend: str | None) -> None:
    return None


def autocast(norm: str, arrays: Arrays) -> None:
    return None


def facts(name: str, description: Any) -> Facts:
    cls, shape, strides, dtype = description
    if not issubclass(cls, np.ndarray):
        raise TypeError(f"{name} is a {cls.__name__}, but must be a {NAME}, as the input is")
    if issubclass(cls, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, but must be a plain one: its mask would be lost"
        )
    known = check_dtype(name, dtype, dtype.name)
    if not dtype.isnative or any(stride % dtype.itemsize for stride in strides):
        return Facts(dense(shape, known), "cpu", readable=False)
    steps = tuple(stride // dtype.itemsize for stride in strides)
    return Facts(TensorSpec(shape, steps, known), "cpu", readable=True)


def refuse(name: str, value: Any) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__}, but must be a {NAME}, as the input is")


def dtype_name(dtype: Any) -> str | None:
    try:
        name = np.dtype(dtype).name
    except (TypeError, SyntaxError):
        return None
    return name if name in FLOATS else None


def allocator(spec: TensorSpec, device: Any) -> Callable[[], np.ndarray]:
    shape, dtype, nbytes = spec.shape, _DTYPES[spec.dtype], spec.nbytes
    strides = _byte_strides(spec)
    if nbytes < _ALIGN_FROM:
        return lambda: np.ndarray(shape, dtype, None, 0, strides if nbytes else None)

    def allocate() -> np.ndarray:
        memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Quicker than `address`.
        return np.ndarray(shape, dtype, memory, -start % _CACHE_LINE, strides)

    return allocate


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def plain(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def view(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    # as_strided goes through the array interface, which cannot name bfloat16.
    bits = np.asarray(array).view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, spec.shape, _byte_strides(spec)).view(array.dtype)


def assign(target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(target, source, casting="unsafe")


def to_numpy(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.float64)


widen = to_numpy


def from_numpy(values: np.ndarray) -> np.ndarray:
    return values


def threads() -> None:
    return None


def check_writable(operand: str, array: np.ndarray) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{argument(operand)} is read-only, but must be writable")


def needs_gradient(arrays: Arrays) -> bool:
    return False


def runner(call: Any, arrays: Arrays) -> Forward:
    return call.forward


def _byte_strides(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(stride * ITEMSIZE[spec.dtype] for stride in spec.strides)
