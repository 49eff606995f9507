"""From a list of functions to the header and the static library."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .._backends.cpu.jit.compile import optimize
from .._backends.cpu.jit.trace import ADDRESS, Code, Value
from .._backends.cpu.runtime.driver import by_name, trace_driver
from .._backends.cpu.runtime.teams import trace_gnu
from .._backends.cpu.store.compiled import trace_kernel
from .._plan.plan import KernelKey
from .archive import Member, archive
from .entry import trace_entry
from .header import header
from .interface import Function
from .launcher import trace_launcher
from .packaging import package_files
from .plans import PlanTemplate
from .target import Target


def export(directory: Path, functions: Sequence[Function], target: Target, openmp: bool) -> None:
    """Write anynorm.h, libanynorm.a and the files for build systems into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    members = list(_members(functions, target, openmp))
    (directory / "libanynorm.a").write_bytes(archive(members, target.object_format == "MachO"))
    texts = {"anynorm.h": header(functions, target, openmp)} | package_files(target, openmp)
    for name, text in texts.items():
        (directory / name).write_bytes(text.encode())


def compiled(functions: Sequence[Function], target: Target, openmp: bool) -> tuple[Any, Any]:
    """An optimized module that exports only `functions`, and the target machine for it."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    linker = _Linker(target, openmp)
    for function in functions:
        linker.add(trace_entry(function, linker.table), function.name)
    text = linker.finish([function.name for function in functions])
    if target.object_format == "ELF":
        text = _in_sections(text)
    module, _ = optimize(text, target.triple, target.cpu, target.features)
    # The machine that `optimize` returns is meant for code in this process, not for a linker.
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, reloc="pic", codemodel="small"
    )
    return module, machine


def _members(functions: Sequence[Function], target: Target, openmp: bool) -> Iterator[Member]:
    """Functions that share kernels share an object file, so that the kernels can be private."""
    for index, (_, group) in enumerate(groupby(functions, lambda f: (f.dtype, f.activation))):
        together = list(group)
        module, machine = compiled(together, target, openmp)
        yield Member(f"anynorm{index}.o", machine.emit_object(module), [f.name for f in together])


class _Linker:
    """Links traced functions into one module, with the kernels that their tables refer to."""

    def __init__(self, target: Target, openmp: bool) -> None:
        self.target, self.openmp = target, openmp
        self.module = llvm.parse_assembly("")
        self.templates: dict[PlanTemplate, str] = {}
        self.data: list[str] = []
        self.add(trace_driver(by_name, target.instruction_set), "run")
        if openmp:
            self.add(trace_gnu(by_name), "openmp")

    def add(self, text: str, name: str, new_name: str | None = None) -> None:
        """Link the function `name`. Its helpers become private, as their names recur."""
        part = llvm.parse_assembly(text)
        for function in part.functions:
            if function.name == name:
                function.name = new_name or name
            elif not function.is_declaration:
                function.linkage = "internal"
        self.module.link_in(part)

    def table(self, code: Code, templates: list[PlanTemplate | None]) -> Value:
        """Define a global array of pointers to `templates` (null for None) for `code`."""
        name = f"plans{len(self.data)}"
        rows = ", ".join(f"ptr {self._address(template)}" for template in templates)
        self.data.append(f"@{name} = constant [{len(templates)} x ptr] [{rows}]")
        return code.define(name, lambda: f"@{name} = external constant {ADDRESS}")

    def finish(self, public: Sequence[str]) -> str:
        """Add the kernels and tables, hide every symbol but `public`, and return the LLVM text."""
        for index, key in enumerate(dict.fromkeys(template.key for template in self.templates)):
            self._add_kernel(f"{key.formula.step}_{key.sweep}{index}", key)
        self.module.link_in(llvm.parse_assembly("\n".join(self.data)))
        for symbol in (*self.module.functions, *self.module.global_variables):
            if not symbol.is_declaration and symbol.name not in public:
                symbol.linkage = "internal" if symbol.is_function else "private"
        return str(self.module)

    def _address(self, template: PlanTemplate | None) -> str:
        return (
            self.templates.setdefault(template, f"@plan{len(self.templates)}")
            if template
            else "null"
        )

    def _add_kernel(self, name: str, key: KernelKey) -> None:
        """Add a kernel, its launcher, and the data of each template that uses it."""
        templates = [template for template in self.templates if template.key == key]
        launcher = f"launch_{name}"
        text, frame = trace_kernel(key, self.target.instruction_set)
        self.add(text, "kernel", name)
        self.add(trace_launcher(launcher, templates, name, frame, self.openmp), launcher)
        self.data.append(f"declare i64 @{launcher}()")
        for template in templates:
            array = f"[{len(template.numbers)} x i8]"
            numbers = "".join(f"\\{number:02x}" for number in template.numbers)
            value = f'{{ptr @{launcher}, {array} c"{numbers}"}}'
            self.data.append(f"{self.templates[template]} = constant {{ptr, {array}}} {value}")


def _in_sections(text: str) -> str:
    """Give each function and table its own section, so that `--gc-sections` drops unused ones."""
    text = re.sub(r"^(define .*?@([\w.]+)\(.*) \{$", r'\1 section ".text.\2" {', text, flags=re.M)
    return re.sub(r"^@(plans?\d+) = .*$", r'\g<0>, section ".data.rel.ro.\1"', text, flags=re.M)
