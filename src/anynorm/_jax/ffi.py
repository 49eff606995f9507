"""The few parts of XLA's foreign function interface that the generated code uses.

They are those of `xla/ffi/api/c_api.h`, which jaxlib ships, on a 64-bit system. Every structure
there begins with its own size and a pointer to any extension.
"""

import re
from functools import cache
from pathlib import Path

import jax

from .._backends.cpu.jit.access import load, row
from .._backends.cpu.jit.trace import ADDRESS, INDEX, Value

MAJOR, MINOR = 0, 3  # The version that the handlers are written for, and tell XLA.

# The functions that are called, by their place in the API's table.
SLOTS = {
    "Error_Create": 0,
    "Error_Destroy": 2,
    "ThreadPool_Schedule": 11,
    "ThreadPool_NumThreads": 12,
}
INVALID_ARGUMENT, RESOURCE_EXHAUSTED = 3, 8  # Codes of errors.
METADATA_EXTENSION = 1  # The type of the extension with which XLA asks for the version.

# Offsets in bytes: in the call frame, ...
EXTENSION, API, CONTEXT, ARGUMENTS, RESULTS, ATTRIBUTES = 8, 16, 24, 72, 112, 160
# ... and in the structures that it leads to.
API_TABLE = 48
BUFFER_DATA = 24
ARRAY_DATA = 16
EXTENSION_TYPE, EXTENSION_METADATA = 8, 24
METADATA_MAJOR, METADATA_MINOR, METADATA_TRAITS = 24, 28, 32


def pointer(structure: Value, offset: int) -> Value:
    return load(structure.advance(offset), ADDRESS)


def is_null(address: Value) -> Value:
    return address.to(INDEX.element).equals(0)


def call(frame: Value, name: str, *fields: Value) -> Value:
    """Call a function of the table with a structure of 64-bit `fields`. It returns any error."""
    code = frame.code
    head = code.constant(INDEX, 8 * (2 + len(fields))), code.constant(INDEX, 0)
    function = pointer(pointer(frame, API), API_TABLE + 8 * SLOTS[name])
    result = None if name == "Error_Destroy" else ADDRESS
    return code.call(result, function, row(code, [*head, *fields]))


def attempt(frame: Value, name: str, *fields: Value) -> Value:
    """`call` a function that takes the context, and tell whether it succeeded."""
    error = call(frame, name, pointer(frame, CONTEXT), *fields)
    succeeded = is_null(error)
    with frame.code.when(~succeeded):
        call(frame, "Error_Destroy", error)
    return succeeded


@cache
def unsupported_reason() -> str | None:
    """Why the handlers do not suit the installed jaxlib, or None if they do."""
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not path.is_file():
        return f"jaxlib lacks {path}, which tells the version of XLA's FFI"
    return mismatch(path.read_text("utf-8"))


def mismatch(header: str) -> str | None:
    """A later minor version keeps the structures, but has moved functions in the table before."""
    version = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if not (MAJOR, MINOR) <= version < (MAJOR + 1,):
        return f"XLA's FFI has version {'.'.join(map(str, version))}, and not {MAJOR}.{MINOR}"
    table = dict(enumerate(re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)))
    for name, slot in SLOTS.items():
        if table.get(slot) != name:
            return f"XLA's FFI has moved its function {name}"
    return None
