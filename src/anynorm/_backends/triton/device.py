"""Compiling a kernel's text with Triton, and launching it on a GPU or in the interpreter."""

import linecache
import threading
from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import gcd
from operator import or_
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from ..._arrays.protocol import Arrays
from ..._dump import dump, file_name
from ..._plan.dtypes import DTYPES, QUANTIZED
from .codegen.source import Code, Kernel, Parameter
from .sequence import LaunchSequence
from .tuning.streams import ACCESS

# Triton chose between compiling and interpreting when it was imported, and its functions show it.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

H100_PROCESSORS = 132

# Takes the arrays and the activations' constants in one dictionary, and then the momentum if the
# kernels update running statistics.
Launch = Callable[..., None]
# Takes the number of programs, the stream, and then one kernel's arguments.
Run = Callable[..., None]

_TYPES = {name: dtype.triton for name, dtype in DTYPES.items()} | {"int32": "i32", "int64": "i64"}

_TRIAL = Code(
    name="anynorm_trial",
    statements="tl.store(y_ptr, 0.0)",
    parameters=(Parameter("y", "*float32"),),
    threads=64,
    registers=None,
    value_names={},
)

# The interpreter keeps its state in globals, and two threads must not load one binary at once.
_lock = threading.Lock()


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return H100_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def compile_for(code: Code, target: Any, alignments: Sequence[int] | None = None) -> Any:
    """Compile without a device. `alignments` are the arrays', in bytes; by default all have 16."""
    signature, hints = {}, {}
    for i, parameter in enumerate(code.parameters):
        _, dtype, multiple = parameter
        is_array = dtype.startswith("*")
        element = _TYPES[dtype.removeprefix("*")]
        signature[parameter.variable] = "*" + element if is_array else element
        if is_array:
            # If it knew the mask's full alignment, Triton would give each thread 16 bytes of the
            # mask, and lay out the values to match.
            multiple = ACCESS // 4 if dtype == "*bool" else ACCESS
            # Even a partial alignment counts: a slice of a batch has all that its lines can use.
            multiple = min(multiple, alignments[i]) if alignments else multiple
        if multiple > 1:
            hints[i,] = [["tt.divisibility", multiple]]
    # If the compiler chose where to use FMA, two kernels could round one formula differently.
    options = {"num_warps": max(code.threads // target.warp_size, 1), "enable_fp_fusion": False}
    # Otherwise Triton traces a check of each integer operation, only to drop it again.
    options["sanitize_overflow"] = False
    options |= {"maxnreg": code.registers} if code.registers else {}
    return triton.compile(ASTSource(_function(code), signature, attrs=hints), target, options)


def load_trial_kernel(index: int | None) -> None:
    """Take a kernel as far as its launch, which raises if Triton lacks anything. Nothing runs."""
    _load(_TRIAL, torch.cuda.current_device() if index is None else index, None)


def launcher(sequence: LaunchSequence, device: torch.device) -> Launch:
    return (_interpreted if INTERPRETED else _compiled)(sequence, device)


def _compiled(sequence: LaunchSequence, device: torch.device) -> Launch:
    """Call the binaries directly, because Triton's own dispatch outlasts a small kernel."""
    index, nbytes = device.index, sequence.scratch_bytes
    starts = [(name, part.start) for name, part in sequence.scratch.items()]
    used = dict.fromkeys(name for kernel in sequence.kernels for name in kernel.arrays)
    operands = [name for name in used if name not in sequence.scratch]
    current_device = torch.cuda.current_device
    current_stream = triton.runtime.driver.active.get_current_stream
    loaded = [
        (kernel, kernel.code.takes_momentum, _load(kernel.code, index, None))
        for kernel in sequence.kernels
    ]

    def launch(arrays: Arrays, *momentum: float) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(arrays, *momentum)
        addresses = {name: arrays[name].data_ptr() for name in operands}
        misaligned = reduce(or_, addresses.values()) % ACCESS
        if nbytes:
            # PyTorch's allocator reuses memory in stream order, and supports graph capture.
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
            base = scratch.data_ptr()
            for name, start in starts:
                addresses[name] = base + start
        stream = current_stream(index)
        for kernel, takes_momentum, run in loaded:
            pointers = [addresses[name] for name in kernel.arrays]
            if misaligned:
                run = _load(kernel.code, index, tuple(gcd(p, ACCESS) for p in pointers))
            last = momentum if takes_momentum else ()
            if kernel.constants:
                last = (*[arrays[name] for name in kernel.constants], *last)
            run(kernel.programs, stream, *pointers, *kernel.numbers, *last)

    return launch


def _interpreted(sequence: LaunchSequence, device: torch.device) -> Launch:
    def launch(arrays: Arrays, *momentum: float) -> None:
        # Bytes of 0xFF make NaNs, so reading scratch that nothing wrote shows in the results.
        scratch = torch.full((sequence.scratch_bytes,), 0xFF, dtype=torch.uint8, device=device)
        arrays = arrays | {
            name: scratch[start:stop].view(getattr(torch, dtype))
            for name, (dtype, start, stop) in sequence.scratch.items()
        }
        with _lock, np.errstate(all="ignore"):
            for kernel in sequence.kernels:
                _interpret(kernel, arrays, momentum)

    return launch


def _interpret(kernel: Kernel, arrays: Arrays, momentum: tuple[float, ...]) -> None:
    constants = [arrays[name] for name in kernel.constants]
    numbers = (*kernel.numbers, *constants, *(momentum if kernel.code.takes_momentum else ()))
    tensors = [arrays[name].data for name in kernel.arrays]
    for i, parameter in enumerate(kernel.code.parameters):
        if parameter.dtype.removeprefix("*") in QUANTIZED:  # Kernels store the bits.
            tensors[i] = tensors[i].view(torch.int8)
    _function(kernel.code)[kernel.programs,](*tensors, *numbers)


@cache
def _load(code: Code, index: int, alignments: tuple[int, ...] | None) -> Run:
    with _lock, torch.cuda.device(index):
        driver = triton.runtime.driver.active
        binary = compile_for(code, driver.get_current_target(), alignments)
        return _runner(binary, code, driver.get_current_stream(index))


def _runner(binary: Any, code: Code, stream: int) -> Run:
    """Triton's private launch, which is the faster, or its public one if that has changed."""

    def public(programs: int, stream: int, *arguments: float) -> None:
        binary[programs, 1, 1](*arguments, stream=stream)

    def private(programs: int, stream: int, *arguments: float) -> None:
        binary.run(
            programs, 1, 1, stream, binary.function, binary.packed_metadata,
            None, None, None,  # No launch metadata, and no profiler hooks.
            *arguments,
        )  # fmt: skip

    # With no programs, a launch checks its arguments and runs nothing.
    zeros = [0.0 if each.dtype.startswith("float") else 0 for each in code.parameters]
    public(0, stream, *zeros)  # It loads the module onto the current device.
    try:
        private(0, stream, *zeros)
    except (AttributeError, TypeError):
        return public
    return private


@cache
def _function(code: Code) -> Any:
    arrays = [each.name for each in code.parameters if "*" in each.dtype]
    dtype = code.parameters[0].dtype.removeprefix("*")
    label = f"{code.name.removeprefix('anynorm_')}.{dtype}.{'+'.join(arrays)}"
    dump(label, ".triton.py", code.text)
    # Triton reads a function's source through `linecache`.
    path = f"<{file_name(label, '.triton.py', code.text)}>"
    linecache.cache[path] = (len(code.text), None, code.text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(code.text, path, "exec"), scope)
    return scope[code.name]
