"""The generated function that XLA calls for a kernel. It passes the buffers on to the launcher.

A handler holds this process's addresses, and a compiled program only the handler's name and the
plan's numbers. So JAX's persistent cache can keep the program, and a process that loads it without
having registered the handler gets an error.
"""

import ctypes
import hashlib
import struct

import jax
import numpy as np

from .._backends.cpu.jit.access import load, row, store
from .._backends.cpu.jit.compile import compile_function, host, load_object, once
from .._backends.cpu.jit.trace import ADDRESS, INDEX, INT, Code, Value
from .._backends.cpu.runtime import launcher
from .._backends.cpu.runtime.builtin import at
from .._backends.cpu.runtime.segments import NO_MEMORY, WRONG_OFFSETS
from .._backends.cpu.store import compiled
from .._backends.cpu.tiling.segments import key_of_one_segment
from .._plan.plan import KernelKey, Plan
from . import ffi, threads

# Fewer values do not repay waking one of XLA's threads, which sleep sooner than OpenMP's. With the
# schedule's own number, a batch norm of 100,000 values took twice as long.
THREAD_VALUES = 1 << 17

# By what a launcher returns: XLA's code for the error, and its message.
_ERRORS = {
    NO_MEMORY: (ffi.RESOURCE_EXHAUSTED, b"anynorm could not allocate a kernel's scratch memory"),
    WRONG_OFFSETS: (
        ffi.INVALID_ARGUMENT,
        b"anynorm: segments must run from 0 to the input's number of rows, and never fall",
    ),
}


def words(plan: Plan) -> np.ndarray:
    """A handler's one attribute: the launcher's words, without any address.

    In place of the thread count, they have the most threads that the call has work for.
    """
    numbers, most_threads = plan.numbers, max(plan.size // THREAD_VALUES, 1)
    positions = bytes(range(len(numbers)))
    fixed = launcher.fixed_words((0, 0, 0), most_threads, plan, positions, len(numbers))
    reals = [plan.constants[name] for name in plan.key.formula.constant_names]
    rest = struct.pack(f"{len(numbers)}q{len(reals)}d", *numbers, *reals)
    return np.frombuffer(fixed + rest, np.int64)


@once
def target(key: KernelKey, outputs: tuple[str, ...], word_count: int) -> str:
    """Register the handler of a kernel, and return its name.

    Its results are the `outputs`, and its arguments the other operands, in the key's order.
    """
    digest = hashlib.sha256(repr((key, outputs, word_count)).encode()).hexdigest()
    name = f"anynorm_{key.formula.step}_{key.sweep}_{digest[:16]}"
    text = _trace(key, outputs, word_count)
    address = load_object(compile_function(text, "handler", quick=True))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name


def _trace(key: KernelKey, outputs: tuple[str, ...], word_count: int) -> str:
    """The LLVM text of `handler(frame)`, which returns an error or null."""
    code = Code("handler", [ADDRESS], ADDRESS)
    (frame,) = code.arguments
    _answer_any_question(frame)

    given = ffi.pointer(ffi.pointer(ffi.pointer(frame, ffi.ATTRIBUTES), 0), ffi.ARRAY_DATA)
    head = [load(given.advance(index, 8), INDEX) for index in range(word_count)]
    head[launcher.KERNEL] = at(code, compiled.kernel(key_of_one_segment(key)).address)
    head[launcher.DRIVER] = at(code, compiled.driver())
    head[launcher.PARALLEL] = at(code, threads.parallel())
    head[launcher.TEAM] = code.min(head[launcher.TEAM], threads.enter(frame))
    inputs = [name for name in key.arrays if name not in outputs]
    addresses = {
        name: ffi.pointer(ffi.pointer(ffi.pointer(frame, buffers), 8 * index), ffi.BUFFER_DATA)
        for buffers, names in ((ffi.ARGUMENTS, inputs), (ffi.RESULTS, outputs))
        for index, name in enumerate(names)
    }
    launch = row(code, [*head, *(addresses[name] for name in key.arrays)])

    # XLA's threads flush subnormals to zero, which would change the bits.
    instruction_set = host().instruction_set
    mode = instruction_set.float_mode(code)
    instruction_set.set_float_mode(code.constant(INDEX, instruction_set.default_float_mode))
    failed = code.call(INDEX, at(code, compiled.launcher(key)), launch)
    instruction_set.set_float_mode(mode)
    for status, (kind, message) in _ERRORS.items():
        with code.when(failed.equals(status)):
            text = at(code, ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0)
            code.do(f"ret {ffi.call(frame, 'Error_Create', text, code.constant(INDEX, kind))}")
    return code.finish(at(code, 0))


def _answer_any_question(frame: Value) -> None:
    """XLA first calls a handler only to ask for its version, and refuses one that is too old."""
    code, extension = frame.code, ffi.pointer(frame, ffi.EXTENSION)
    with code.when(~ffi.is_null(extension)):
        kind = load(extension.advance(ffi.EXTENSION_TYPE), INT)
        with code.when(kind.equals(ffi.METADATA_EXTENSION)):
            metadata = ffi.pointer(extension, ffi.EXTENSION_METADATA)
            store(metadata.advance(ffi.METADATA_MAJOR), code.constant(INT, ffi.MAJOR))
            store(metadata.advance(ffi.METADATA_MINOR), code.constant(INT, ffi.MINOR))
            store(metadata.advance(ffi.METADATA_TRAITS), code.constant(INT, 0))
            code.do("ret ptr null")
