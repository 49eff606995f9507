"""The kernels and the runtime as machine code. Each is compiled on first use.

Kernels, launchers and updates hold no address, and are kept on disk. The runtime is small, and has
this process's addresses compiled in, so it is never kept.
"""

import ctypes
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from .... import _system
from ...._fingerprint import fingerprint
from ...._plan.plan import KernelKey
from ..jit.access import fence
from ..jit.compile import (
    ObjectCode,
    compile_function,
    dump_function,
    host,
    load_function,
    load_object,
    loadable_triple,
    once,
)
from ..jit.instruction_sets import InstructionSet
from ..kernels.backward import backward, clear_and_collect
from ..kernels.columns.sweep import Columns
from ..kernels.forward import forward
from ..kernels.frame import Frame
from ..kernels.rows.sweep import Rows
from ..kernels.running import trace_update
from ..kernels.tiles import tiles
from ..runtime import builtin, teams
from ..runtime.driver import trace_driver
from ..runtime.launcher import trace_launcher
from ..runtime.openmp import Runtime
from ..runtime.pool import WORDS, trace_parallel, trace_serve
from ..runtime.segments import trace_segment_launcher
from ..tiling.geometry import Step, Table
from ..tiling.segments import key_of_one_segment
from . import disk_cache

_pool_states: dict[int, Any] = {}  # Generated code holds their addresses, so they must stay alive.


class Kernel(NamedTuple):
    address: int
    words: list[str]  # Those of the geometry that it reads, in order.
    tables: dict[str, Table]


def trace_kernel(key: KernelKey, instruction_set: InstructionSet) -> tuple[str, Frame]:
    frame = Frame(key, instruction_set)
    code = frame.code
    for name in (*key.parameter_gradients[:1], *key.summed[:1]):
        clear_and_collect(frame, frame.partial_sums(name))
    with code.when(frame.step.equals(Step.REDUCE) | frame.step.equals(Step.MAIN)):
        for tile in tiles(frame):
            sweep = Rows(frame, tile) if key.sweep == "rows" else Columns(frame, tile)
            (backward if key.formula.step == "backward" else forward)(sweep)
        with code.when(frame.geometry.fences > 0):
            fence(code)
    return code.finish(), frame


@once
def kernel(key: KernelKey) -> Kernel:
    def build() -> tuple[ObjectCode, Any]:
        text, frame = trace_kernel(key, host().instruction_set)
        return compile_function(text, "kernel"), (frame.words, frame.tables)

    dump_function(_label(key), lambda: trace_kernel(key, host().instruction_set)[0])
    address, (words, tables) = _load_or_build(("kernel", key), build)
    return Kernel(address, words, {name: Table(*fields) for name, fields in tables.items()})


@once
def launcher(key: KernelKey) -> int:
    _, words, tables = kernel(key_of_one_segment(key))

    def build() -> tuple[ObjectCode, None]:
        if key.segments:  # This one has loops, so it repays a full compilation.
            text = trace_segment_launcher(key, host().instruction_set, words, tables)
            return compile_function(text, "launch"), None
        text = trace_launcher(key, host().instruction_set, words, tables)
        return compile_function(text, "launch", quick=True), None

    caches = [_system.cache_bytes(level) for level in _system.COMMON_CACHE_BYTES]
    address, _ = _load_or_build(("launcher", key, words, tables, caches), build)
    return address


@once
def invoke() -> builtin.Invoke:
    return builtin.wrap(load_function(builtin.trace_invoke(), "invoke"))


@once
def driver() -> int:
    return load_function(trace_driver(builtin.find_allocator, host().instruction_set), "run")


@once
def openmp(runtime: Runtime) -> int:
    trace = teams.trace_gnu if runtime.has_gnu_interface else teams.trace_intel
    return load_function(trace(partial(builtin.find_in, runtime.library)), "openmp")


@once
def pool(generation: int) -> int:
    """The `parallel` of a pool. Each generation is a pool of its own."""
    memory = _pool_states[generation] = (ctypes.c_int64 * WORDS)()
    serve = load_function(trace_serve(), "serve")
    return load_function(trace_parallel(serve, ctypes.addressof(memory)), "parallel")


@once
def update(dtypes: tuple[str, str], counted: bool) -> int:
    def build() -> tuple[ObjectCode, None]:
        return compile_function(trace_update(dtypes, counted), "update"), None

    dump_function(f"running_statistics.{dtypes[0]}", partial(trace_update, dtypes, counted))
    address, _ = _load_or_build(("update", dtypes, counted), build)
    return address


def _label(key: KernelKey) -> str:
    """Such as `forward.rows.float32.x-weight-y`."""
    dtype = next(operand.dtype for operand in key.operands if operand.name == "x")
    return f"{key.formula.step}.{key.sweep}.{dtype}.{'-'.join(key.names)}"


def _load_or_build(
    inputs: tuple[Any, ...], build: Callable[[], tuple[ObjectCode, Any]]
) -> tuple[int, Any]:
    """Load the code that `build` compiles, from disk if an earlier process has left it there.

    The `repr` of `inputs` must hold all that the code depends on, apart from our source, Python,
    LLVM and the processor. `build` also gives facts about the code, which are stored as JSON. The
    result is the code's address, and those facts.
    """
    source, (cpu, features, instruction_set) = fingerprint(), host()
    compiler = sys.version_info[:2], llvmlite.__version__, llvm.llvm_version_info
    target = loadable_triple(), cpu, features, type(instruction_set).__name__
    key = repr((source, compiler, target, inputs))
    if source and (entry := disk_cache.read(key)):
        header, _, data = entry.partition(b"\n")
        symbol, facts = json.loads(header)
        return load_object(ObjectCode(symbol, data)), facts
    code, facts = build()
    if source:
        disk_cache.write(key, json.dumps([code.symbol, facts]).encode() + b"\n" + code.data)
    return load_object(code), facts
