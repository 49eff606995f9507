"""As much of oneDNN 3's C API as the benchmark needs: a list of primitives over NumPy's memory."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from ..contender import Unsupported

# The values of dnnl_types.h, which stay the same within a major version.
TRAINING, INFERENCE, BACKWARD, BACKWARD_DATA = 64, 96, 128, 160
GLOBAL_STATS, USE_SCALE, USE_SHIFT, FUSE_RELU, FUSE_ADD_RELU, RMS = (1 << bit for bit in range(6))
RELU, LINEAR, SWISH, CLIP, GELU = 0x20, 0x26, 0x2C, 0x2F, 0x31
RELU_FROM_DST, CLIP_FROM_DST = 0x100, 0x106
ADD, MULTIPLY, SUM = 0x1FFF0, 0x1FFF1, 0x2FFF4
_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 7}
_CPU, _IN_ORDER, _UNIMPLEMENTED, _WORKSPACE_QUERY, _POST_OP = 1, 1, 3, 135, 32768
_DIMS = c_int64 * 12


class Arg(IntEnum):
    SRC, SRC_1, DST, WEIGHTS, MEAN, VARIANCE, SCALE, SHIFT = 1, 2, 17, 33, 49, 50, 51, 52
    WORKSPACE, DIFF_SRC, DIFF_SRC_1, DIFF_DST, DIFF_WEIGHTS = 64, 129, 130, 145, 161
    DIFF_SCALE, DIFF_SHIFT = 255, 256


class _Argument(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


# A binary algorithm with its second operand, or an elementwise one with its alpha and beta.
PostOp = tuple[int, np.ndarray | tuple[float, float]]


class Library:
    def __init__(self, path: str) -> None:
        self.c = ctypes.CDLL(path)
        self.c.dnnl_version.restype = POINTER(c_int)
        self.c.dnnl_primitive_desc_query_md.restype = c_void_p
        self.c.dnnl_memory_desc_get_size.restype = c_size_t
        self.version = ".".join(map(str, self.c.dnnl_version()[:3]))
        if not self.version.startswith("3."):
            raise Unsupported(f"{path} is oneDNN {self.version}, but must be version 3")
        self.engine = self.create("engine_create", _CPU, c_size_t(0))
        self.stream = self.create("stream_create", self.engine, _IN_ORDER)

    def call(self, function: str, *arguments: Any) -> None:
        converted = (c_float(each) if isinstance(each, float) else each for each in arguments)
        status = getattr(self.c, f"dnnl_{function}")(*converted)
        if status == _UNIMPLEMENTED:
            raise NotImplementedError
        if status:
            raise RuntimeError(f"dnnl_{function} returned status {status}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        return handle


class Program:
    """Primitives that run in order. It owns their handles, and keeps their arrays alive."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._arrays: list[np.ndarray] = []
        self._calls: list[Callable[[], int]] = []
        self._cleanups: list[Callable[[], None]] = []
        weakref.finalize(self, _run_backwards, self._cleanups)

    def run(self) -> None:
        # On the CPU, a primitive has finished when its call returns.
        for call in self._calls:
            if status := call():
                raise RuntimeError(f"dnnl_primitive_execute returned status {status}")

    def describe(
        self, kind: str, *arguments: Any, post_ops: list[PostOp] | None = None
    ) -> c_void_p:
        """A primitive's descriptor. Arrays among `arguments` become memory descriptors."""
        attributes = self._attributes(post_ops) if post_ops else None
        given = [self._layout(a) if isinstance(a, np.ndarray) else a for a in arguments]
        engine = self._library.engine
        given = [given[0], engine, given[1], engine] if kind == "reorder" else [engine, *given]
        try:
            return self._own("primitive_desc", f"{kind}_primitive_desc_create", *given, attributes)
        except NotImplementedError:
            dtype = next(each.dtype for each in arguments if isinstance(each, np.ndarray))
            raise Unsupported(f"it lacks a primitive for this in {dtype} on this CPU") from None

    def add(
        self, descriptor: c_void_p, post_ops: list[PostOp] | None = None, /, **arrays: np.ndarray
    ) -> None:
        """Append a primitive. Each keyword is a member of `Arg`, in lower case."""
        library, memories = self._library, {}
        numbered = {int(Arg[name.upper()]): array for name, array in arrays.items()}
        for index, (_, operand) in enumerate(post_ops or []):
            if isinstance(operand, np.ndarray):
                numbered[_POST_OP * (index + 1) | Arg.SRC_1] = operand
        for number, array in numbered.items():
            special = number == Arg.WORKSPACE
            layout = self._workspace_layout(descriptor) if special else self._layout(array)
            address = c_void_p(array.ctypes.data)
            memories[number] = self._own("memory", "memory_create", layout, library.engine, address)
        self._arrays += numbered.values()
        primitive = self._own("primitive", "primitive_create", descriptor)
        table = (_Argument * len(memories))(*(_Argument(*each) for each in memories.items()))
        execute = library.c.dnnl_primitive_execute
        self._calls.append(partial(execute, primitive, library.stream, len(table), table))

    def workspace_bytes(self, descriptor: c_void_p) -> int:
        return self._library.c.dnnl_memory_desc_get_size(self._workspace_layout(descriptor))

    def _workspace_layout(self, descriptor: c_void_p) -> c_void_p:
        query = self._library.c.dnnl_primitive_desc_query_md
        return c_void_p(query(descriptor, _WORKSPACE_QUERY, 0))

    def _layout(self, array: np.ndarray) -> c_void_p:
        strides = _DIMS(*(stride // array.itemsize for stride in array.strides))
        arguments = array.ndim, _DIMS(*array.shape), _DTYPES[array.dtype.name], strides
        return self._own("memory_desc", "memory_desc_create_with_strides", *arguments)

    def _attributes(self, post_ops: list[PostOp]) -> c_void_p:
        chain, call = self._own("post_ops", "post_ops_create"), self._library.call
        for algorithm, operand in post_ops:
            if isinstance(operand, np.ndarray):
                call("post_ops_append_binary", chain, algorithm, self._layout(operand))
            else:
                call("post_ops_append_eltwise", chain, algorithm, *operand)
        attributes = self._own("primitive_attr", "primitive_attr_create")
        call("primitive_attr_set_post_ops", attributes, chain)
        return attributes

    def _own(self, kind: str, function: str, *arguments: Any) -> c_void_p:
        handle = self._library.create(function, *arguments)
        self._cleanups.append(partial(self._library.call, f"{kind}_destroy", handle))
        return handle


def _run_backwards(cleanups: list[Callable[[], None]]) -> None:
    for cleanup in reversed(cleanups):
        cleanup()
