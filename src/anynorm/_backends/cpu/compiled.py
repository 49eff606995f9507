"""From traced text to machine code for this processor: on first use, once, under a lock."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm

from ... import _system
from ..._plan.plan import Variant
from .jit.vector import fence
from .kernels.backward import backward, clear_and_collect
from .kernels.columns import Columns
from .kernels.forward import forward
from .kernels.frame import Frame, Step
from .kernels.rows import Rows
from .kernels.running import trace_update
from .runtime import builtin
from .runtime.driver import trace_driver, trace_openmp
from .runtime.pool import WORDS, trace_parallel, trace_serve

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.RLock()
_system.hold_across_fork(_lock)
_engines: list[Any] = []  # They own the machine code, and the memory that it names.


class Host(NamedTuple):
    cpu: str
    features: str
    vector_bits: int


class Kernel(NamedTuple):
    address: int
    words: dict[str, str]  # The geometry, as `struct` formats by name.
    tables: dict[str, int]


def _once(function: F) -> Any:
    cached = cache(function)

    @wraps(function)
    def locked(*args: Any) -> Any:
        with _lock:
            return cached(*args)

    locked.cache_info = cached.cache_info  # type: ignore[attr-defined]
    return locked


@_once
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if "sse2" in features and not all(features.get(name) for name in ("fma", "f16c")):
        # LLVM would call into a compiler's support library, which the process may not have.
        raise RuntimeError("anynorm's CPU kernels need an x86 processor with FMA and F16C")
    bits = 512 if features.get("avx512f") else 256 if features.get("avx") else 128
    return Host(llvm.get_host_cpu_name(), features.flatten(), bits)


def trace_kernel(variant: Variant) -> tuple[str, Frame]:
    frame = Frame(variant)
    code = frame.code
    for name in (*variant.parameter_gradients[:1], *variant.summed[:1]):
        clear_and_collect(frame, frame.slots(name))
    with code.when(frame.step.equals(Step.REDUCE) | frame.step.equals(Step.MAIN)):
        sweep = (Rows if variant.sweep == "rows" else Columns)(frame, variant)
        (backward if variant.formula.step == "backward" else forward)(sweep)
        with code.when(frame["far"] > 0):
            fence(code)
    return code.finish(), frame


def optimize(text: str, triple: str, cpu: str, features: str) -> tuple[Any, Any]:
    """The module, and the machine that turns it into code."""
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu, features, reloc="pic", codemodel="small", jit=True)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The trace is already vectorised, unrolled and hoisted; a full pipeline only adds compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module, machine


def _load(text: str, function: str) -> int:
    cpu, features, _ = host()
    module, machine = optimize(text, llvm.get_process_triple(), cpu, features)
    # The small code model needs constants near the code, which llvmlite's own allocator ensures.
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(function)


@_once
def kernel(variant: Variant) -> Kernel:
    text, frame = trace_kernel(variant)
    words = {name: "d" if type.is_float else "q" for name, type in frame.words.items()}
    return Kernel(_load(text, "kernel"), words, frame.tables)


@_once
def invoke() -> builtin.Invoke:
    return builtin.wrap(_load(builtin.trace_invoke(), "invoke"))


@_once
def driver() -> int:
    return _load(trace_driver(), "run")


@_once
def openmp(runtime: _system.OpenMP) -> int:
    return _load(trace_openmp(lambda code, name: builtin.at(code, runtime.address(name))), "openmp")


@_once
def pool(generation: int) -> int:
    """The `parallel` of a pool. Each generation is a pool of its own."""
    _engines.append(memory := (ctypes.c_int64 * WORDS)())
    serve = _load(trace_serve(), "serve")
    return _load(trace_parallel(serve, ctypes.addressof(memory)), "parallel")


@_once
def update(dtypes: tuple[str, str], counted: bool) -> int:
    return _load(trace_update(dtypes, counted), "update")
