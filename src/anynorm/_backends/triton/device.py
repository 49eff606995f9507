"""Compiling a kernel's text with Triton, and launching it on a GPU or in the interpreter."""

import hashlib
import linecache
import threading
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from ..._frameworks.protocol import Arrays
from ..._plan.dtypes import DTYPES
from .schedule import ACCESS
from .sequence import Sequence as KernelSequence
from .source import Code, Kernel

# Triton chose between compiling and interpreting when it was imported, and its functions show it.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

H100_PROCESSORS = 132

# Takes the arrays, and any arguments after the kernels' own `numbers`, such as the momentum.
Launch = Callable[..., None]

_TYPES = {name: dtype.triton for name, dtype in DTYPES.items()} | {"int32": "i32", "int64": "i64"}

# The interpreter keeps its state in globals, and two threads must not load one binary at once.
_lock = threading.Lock()


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return H100_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def compile_for(code: Code, target: Any, aligned: Sequence[bool] | None = None) -> Any:
    """Compile without a device. `aligned` tells which arrays start at a multiple of 16 bytes."""
    signature, hints = {}, {}
    for i, (name, dtype, multiple) in enumerate(code.parameters):
        is_array = dtype.startswith("*")
        element = _TYPES[dtype.removeprefix("*")]
        signature[name] = "*" + element if is_array else element
        if is_array and (aligned is None or aligned[i]):
            # If it knew the mask's full alignment, Triton would give each thread 16 bytes of the
            # mask, and lay out the values to match.
            multiple = ACCESS // 4 if dtype == "*bool" else ACCESS
        if multiple > 1:
            hints[i,] = [["tt.divisibility", multiple]]
    # If the compiler chose where to use FMA, two kernels could round one formula differently.
    options = {"num_warps": max(code.threads // target.warp_size, 1), "enable_fp_fusion": False}
    options |= {"maxnreg": code.registers} if code.registers else {}
    return triton.compile(ASTSource(_function(code), signature, attrs=hints), target, options)


def launcher(sequence: KernelSequence, device: torch.device) -> Launch:
    return (_interpreted if INTERPRETED else _compiled)(sequence, device)


def _compiled(sequence: KernelSequence, device: torch.device) -> Launch:
    """Call the binaries directly, because Triton's own dispatch outlasts a small kernel."""
    index, nbytes = device.index, sequence.scratch_bytes
    starts = [(name, region.start) for name, region in sequence.scratch.items()]
    used = dict.fromkeys(name for kernel in sequence.kernels for name in kernel.arrays)
    operands = [name for name in used if name not in sequence.scratch]
    current_device = torch.cuda.current_device
    current_stream = triton.runtime.driver.active.get_current_stream
    loaded = [(kernel, _load(kernel.code, index, None)) for kernel in sequence.kernels]

    def launch(arrays: Arrays, *last: float) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(arrays, *last)
        addresses = {name: arrays[name].data_ptr() for name in operands}
        misaligned = reduce(or_, addresses.values()) % ACCESS
        if nbytes:
            # PyTorch's allocator reuses memory in stream order, and supports graph capture.
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
            base = scratch.data_ptr()
            for name, start in starts:
                addresses[name] = base + start
        stream = current_stream(index)
        for (code, programs, names, numbers, _), binary in loaded:
            pointers = [addresses[name] for name in names]
            if misaligned:
                binary = _load(code, index, tuple(p % ACCESS == 0 for p in pointers))
            binary.run(
                programs, 1, 1, stream, binary.function, binary.packed_metadata,
                None, None, None,  # No launch metadata, and no profiler hooks.
                *pointers, *numbers, *last,
            )  # fmt: skip

    return launch


def _interpreted(sequence: KernelSequence, device: torch.device) -> Launch:
    def launch(arrays: Arrays, *last: float) -> None:
        # Bytes of 0xFF make NaNs, so reading scratch that nothing wrote shows in the results.
        scratch = torch.full((sequence.scratch_bytes,), 0xFF, dtype=torch.uint8, device=device)
        arrays = arrays | {
            name: scratch[start:stop].view(getattr(torch, dtype))
            for name, (dtype, start, stop) in sequence.scratch.items()
        }
        with _lock, np.errstate(all="ignore"):
            for kernel in sequence.kernels:
                _interpret(kernel, arrays, last)

    return launch


def _interpret(kernel: Kernel, arrays: Arrays, last: tuple[float, ...]) -> None:
    numbers = (*kernel.numbers, *last)
    _function(kernel.code)[kernel.programs,](*(arrays[n].data for n in kernel.arrays), *numbers)


@cache
def _load(code: Code, index: int, aligned: tuple[bool, ...] | None) -> Any:
    with _lock, torch.cuda.device(index):
        binary = compile_for(code, triton.runtime.driver.active.get_current_target(), aligned)
        binary.run  # noqa: B018 - Loads the module onto the current device.
    return binary


@cache
def _function(code: Code) -> Any:
    # Triton reads a function's source through `linecache`.
    path = f"<{code.name} {hashlib.sha256(code.text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(code.text), None, code.text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(code.text, path, "exec"), scope)
    return triton.jit(scope[code.name])
