"""The entry from Python into generated code: a built-in function on the stable C API.

The function is itself generated. It is used instead of `ctypes` because a large operator evicts
everything from the caches, so the cost of the next call depends on how much code and data it
touches. `ctypes` touches more than a small kernel does.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from ..jit.access import load, store
from ..jit.trace import ADDRESS, INDEX, INT, Code, Type, Value

# `invoke(words, buffers)` takes bytes that hold 64-bit words, and a tuple of objects with the
# buffer protocol. It calls the function whose address is the first word, and returns its result.
# That function's one argument points to the words after `HEAD`, followed by the buffers' addresses.
Invoke = Callable[[bytes, tuple[Any, ...]], int]
HEAD = struct.Struct("Pq")  # The function's address, and whether to release the GIL while it runs.

# Two flags of the C API, and the size of its `Py_buffer` in words.
_METH_FASTCALL, _PYBUF_STRIDES, _PY_BUFFER_WORDS = 0x80, 0x18, 10


class _Definition(ctypes.Structure):
    """The C API's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def wrap(address: int) -> Invoke:
    """Make a built-in function from the address of the compiled `trace_invoke`."""
    definition = _Definition(b"invoke", address, _METH_FASTCALL)
    # The definition must outlive the function, so it is that function's `__self__` too.
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), definition, None
    )


def trace_invoke() -> str:
    """The LLVM text of `invoke`, which has the signature of a `METH_FASTCALL` function."""
    code = Code("invoke", [ADDRESS, ADDRESS, INDEX], ADDRESS)
    words, buffers = (load(code.arguments[1].advance(i, 8), ADDRESS) for i in range(2))
    given = python(code, INDEX, "PyBytes_Size", words) // 8
    count = python(code, INDEX, "PyTuple_Size", buffers)
    head = code.emit(ADDRESS, f"alloca i64, {given + count}")
    source = python(code, ADDRESS, "PyBytes_AsString", words)
    for index in code.range(0, given):
        store(head.advance(index, 8), load(source.advance(index, 8), INDEX))

    view = code.emit(ADDRESS, f"alloca [{_PY_BUFFER_WORDS} x i64]")
    for index in code.range(0, count):
        array = python(code, ADDRESS, "PyTuple_GetItem", buffers, index)
        flags = code.constant(INT, _PYBUF_STRIDES)
        _raise_if(python(code, INT, "PyObject_GetBuffer", array, view, flags) < 0)
        store(head.advance(given + index, 8), load(view, ADDRESS))
        python(code, None, "PyBuffer_Release", view)

    releases_gil, thread = load(head.advance(8), INDEX) > 0, code.variable(at(code, 0))
    with code.when(releases_gil):
        thread.value = python(code, ADDRESS, "PyEval_SaveThread")
    result = code.call(INDEX, load(head, ADDRESS), head.advance(HEAD.size))
    with code.when(releases_gil):
        python(code, None, "PyEval_RestoreThread", thread.value)
    return code.finish(python(code, ADDRESS, "PyLong_FromLongLong", result))


def python(code: Code, result: Type | None, name: str, *args: Value) -> Any:
    """Emit a call of the C API's function `name`."""
    return code.call(result, find_in(ctypes.pythonapi, code, name), *args)


def find_allocator(code: Code, name: str) -> Value:
    """Python's `malloc` or `free`. They need no GIL, and `tracemalloc` sees what they allocate."""
    function = {"malloc": "PyMem_RawMalloc", "free": "PyMem_RawFree"}[name]
    return find_in(ctypes.pythonapi, code, function)


def find_in(library: "ctypes.CDLL", code: Code, name: str) -> Value:
    """A constant pointer to a function of a loaded library."""
    return at(code, ctypes.cast(library[name], ctypes.c_void_p).value or 0)


def at(code: Code, address: int) -> Value:
    """A constant pointer to an address in this process."""
    return code.emit(ADDRESS, f"inttoptr i64 {address} to ptr")


def _raise_if(failed: Value) -> None:
    """Return null if `failed`, so that Python raises the exception that the C API has set."""
    with failed.code.when(failed):
        failed.code.do("ret ptr null")
