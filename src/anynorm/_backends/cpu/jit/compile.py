"""From LLVM's text to machine code for this processor."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import llvmlite.binding as llvm

from .... import _system
from .processor import Processor, choose_processor

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.RLock()
_system.hold_across_fork(_lock)
_engines: list[Any] = []  # They own the machine code.


def once(function: F) -> Any:
    """Cache a function that compiles. LLVM is not thread-safe, so they all share one lock."""
    cached = cache(function)

    @wraps(function)
    def locked(*args: Any) -> Any:
        with _lock:
            return cached(*args)

    locked.cache_info = cached.cache_info  # type: ignore[attr-defined]
    return locked


@once
def host() -> Processor:
    """The processor that this process generates its own code for."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return choose_processor()


def optimize(
    text: str, triple: str, cpu: str, features: str, quick: bool = False
) -> tuple[Any, Any]:
    """The module, and the machine that turns it into code.

    `quick` compiles ten times faster, for code that has no loop and so gains little from more.
    """
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(
        cpu, features, 0 if quick else 2, reloc="pic", codemodel="small", jit=True
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The trace is already vectorised, unrolled and hoisted; a full pipeline only adds compile time.
    passes = llvm.create_new_module_pass_manager()
    if quick:
        passes.add_dead_code_elimination_pass()
    else:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module, machine


def load_function(text: str, function: str, quick: bool = False) -> int:
    """Compile `text`, and return the address of `function`. Call this under `once`."""
    cpu, features, _ = host()
    module, machine = optimize(text, llvm.get_process_triple(), cpu, features, quick)
    # The small code model needs constants near the code, which llvmlite's own allocator ensures.
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(function)
