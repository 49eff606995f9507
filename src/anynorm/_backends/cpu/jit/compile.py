"""From LLVM's text to an object file, and from an object file to code in this process.

Such code calls nothing by name, but only through addresses that it is given. A call by name needs
a stub once its target is far away. LLVM's loader makes none for Mach-O on Arm, and llvmlite's
allocator reserves no room for one, so the process would abort.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from .... import _dump
from . import names
from .helper_thread import once
from .processor import Processor, choose_processor, is_windows

# Windows grows a stack by one page at a time. So before a function takes more than a page, LLVM has
# it call `__chkstk`, which must touch the pages of the next %rax bytes in order, and keep every
# register. Each object file has its own, since none may be called by name.
_WINDOWS_STACK_PROBE = """
module asm ".text"
module asm "__chkstk:"
module asm "    pushq %rcx"
module asm "    pushq %rax"
module asm "    leaq 24(%rsp), %rcx"
module asm "1:  subq $4096, %rcx"
module asm "    testb %al, (%rcx)"
module asm "    subq $4096, %rax"
module asm "    ja 1b"
module asm "    popq %rax"
module asm "    popq %rcx"
module asm "    retq"
"""


class ObjectCode(NamedTuple):
    """An object file that defines one public function."""

    symbol: str
    data: bytes


@once
def host() -> Processor:
    """The processor that this process generates its own code for."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return choose_processor()


def loadable_triple() -> str:
    """This process's triple, with an object format that LLVM can load.

    Its loader for COFF, the format of Windows, aborts if constants land at a lower address than it
    expects. An ELF file holds the same instructions, with the calling convention of Windows.
    """
    triple = llvm.get_process_triple()
    return f"{triple}-elf" if is_windows(triple) else triple


def optimize(
    text: str, triple: str, cpu: str, features: str, quick: bool = False
) -> tuple[Any, Any]:
    """The module, and the machine that turns it into code. That is shared, so no engine may own it.

    `quick` compiles ten times faster, for code that has no loop and so gains little from more.
    """
    machine = _machine(triple, cpu, features, quick)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    with (
        llvm.create_pipeline_tuning_options(2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        _passes(quick).run(module, builder)
    return module, machine


def compile_function(text: str, function: str, quick: bool = False) -> ObjectCode:
    """Compile `text` for this process. Call this, and the next two, under `once`."""
    (cpu, features, _), triple = host(), loadable_triple()
    # All loaded code shares one table of symbols.
    symbol = f"{function}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    if is_windows(triple):
        text = _WINDOWS_STACK_PROBE + text
    module, machine = optimize(text, triple, cpu, features, quick)
    with module:
        module.get_function(function).name = symbol
        return ObjectCode(symbol, machine.emit_object(module))


def load_object(code: ObjectCode) -> int:
    """The address of its function, which stays loaded for good."""
    engine = _engine(loadable_triple())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
    engine.finalize_object()
    return engine.get_function_address(code.symbol)


def load_function(text: str, function: str) -> int:
    """Compile `text`, and return the address of `function`."""
    return load_object(compile_function(text, function))


def dump_function(label: str, trace: Callable[[], str]) -> None:
    """Write a function's text and assembly to any `ANYNORM_DUMP_DIR`. Call this under `once`.

    It is traced and compiled anew, with names, so the code that runs is the same either way.
    """
    if not _dump.is_dumping():
        return
    with names.wanted():
        text = trace()
    _dump.dump(label, ".ll", text)
    module, machine = optimize(text, loadable_triple(), host().cpu, host().features)
    with module:
        machine.set_asm_verbosity(True)  # Comments then give the names of the blocks.
        _dump.dump(label, ".s", machine.emit_assembly(module), made_from=text)


def _new_machine(triple: str, cpu: str, features: str, quick: bool) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, 0 if quick else 2, reloc="pic", codemodel="small", jit=True
    )


_machine = cache(_new_machine)  # One that has compiled holds most of a megabyte.


@cache  # llvmlite never frees one.
def _passes(quick: bool) -> Any:
    # The trace is already vectorised, unrolled and hoisted; a full pipeline only adds compile time.
    passes = llvm.create_new_module_pass_manager()
    if quick:
        passes.add_dead_code_elimination_pass()
    else:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    return passes


@cache
def _engine(triple: str) -> Any:
    """The loader, which owns all the machine code. It is given object files, and compiles none."""
    module = llvm.parse_assembly(f'target triple = "{triple}"')
    machine = _new_machine(triple, host().cpu, host().features, quick=True)
    # The small code model needs constants near the code, which llvmlite's own allocator ensures.
    return llvm.create_mcjit_compiler(module, machine, use_lmm=True)
