"""The processor and system that a library is compiled for."""

from typing import NamedTuple

import llvmlite.binding as llvm

from .._backends.cpu.jit.compile import host
from .._backends.cpu.jit.instruction_sets import PORTABLE, InstructionSet
from .._backends.cpu.jit.processor import probe

# The oldest processors that have every instruction the kernels rely on.
PORTABLE_CPUS = {"x86_64": "x86-64-v3", "aarch64": "generic"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""
    instruction_set: InstructionSet = PORTABLE

    @property
    def object_format(self) -> str:
        """ELF, MachO or COFF."""
        return llvm.get_object_format(self.triple)


def find_target(triple: str | None, cpu: str | None) -> Target:
    own = llvm.get_process_triple()
    triple = _normalized(own if triple is None else triple)
    architecture = llvm.get_triple_parts(triple).Arch
    if cpu != "native":
        cpu = PORTABLE_CPUS[architecture] if cpu is None else cpu
        return Target(triple, cpu, "", probe(triple, cpu, f"--cpu {cpu}"))
    if architecture != llvm.get_triple_parts(own).Arch:
        raise ValueError(f"--cpu native is a processor for {own}, but the target is {triple}")
    return Target(triple, *host())


def _normalized(triple: str) -> str:
    """The code generator reads the words by position, and assumes ELF if it finds no system."""
    parts = llvm.get_triple_parts(triple)
    if parts.Arch in PORTABLE_CPUS and not parts.Env.endswith("32"):
        if parts.OS in ("linux", "windows"):  # GCC's names for them have other words.
            return f"{parts.Arch}-{parts.Vendor}-{parts.OS}-{parts.Env}".removesuffix("-unknown")
        if triple.count("-") >= 2 and (parts.OS != "unknown" or triple.endswith("-elf")):
            return triple
    raise ValueError(
        f"--target {triple} must be a 64-bit triple for x86_64 or aarch64, "
        "such as aarch64-linux-gnu"
    )
