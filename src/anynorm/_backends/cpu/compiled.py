"""The kernels and the runtime as machine code. Each is compiled on first use."""

import ctypes
from typing import Any, NamedTuple

from ... import _system
from ..._plan.plan import KernelKey
from .jit.access import fence
from .jit.compile import host, load_function, once
from .jit.instruction_sets import InstructionSet
from .jit.trace import Type
from .kernels.backward import backward, clear_and_collect
from .kernels.columns import Columns
from .kernels.forward import forward
from .kernels.frame import Frame, Step, Table
from .kernels.rows import Rows
from .kernels.running import trace_update
from .kernels.tiles import tiles
from .runtime import builtin
from .runtime.driver import trace_driver, trace_openmp
from .runtime.launcher import trace_launcher
from .runtime.pool import WORDS, trace_parallel, trace_serve

_pool_states: dict[int, Any] = {}  # Generated code holds their addresses, so they must stay alive.


class Kernel(NamedTuple):
    address: int
    words: dict[str, Type]  # The geometry that it reads, in order.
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
        with code.when(frame["streaming"] > 0):
            fence(code)
    return code.finish(), frame


@once
def kernel(key: KernelKey) -> Kernel:
    text, frame = trace_kernel(key, host().instruction_set)
    return Kernel(load_function(text, "kernel"), frame.words, frame.tables)


@once
def launcher(key: KernelKey) -> int:
    _, words, tables = kernel(key)
    text = trace_launcher(key, host().instruction_set, words, tables)
    return load_function(text, "launch", quick=True)


@once
def invoke() -> builtin.Invoke:
    return builtin.wrap(load_function(builtin.trace_invoke(), "invoke"))


@once
def driver() -> int:
    return load_function(trace_driver(), "run")


@once
def openmp(runtime: _system.OpenMP) -> int:
    return load_function(
        trace_openmp(lambda code, name: builtin.at(code, runtime.address(name))), "openmp"
    )


@once
def pool(generation: int) -> int:
    """The `parallel` of a pool. Each generation is a pool of its own."""
    memory = _pool_states[generation] = (ctypes.c_int64 * WORDS)()
    serve = load_function(trace_serve(), "serve")
    return load_function(trace_parallel(serve, ctypes.addressof(memory)), "parallel")


@once
def update(dtypes: tuple[str, str], counted: bool) -> int:
    return load_function(trace_update(dtypes, counted), "update")
