"""The processor and system that a library is compiled for."""

import subprocess
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

from .._backends.cpu.jit.compile import host

# The oldest processors that have every instruction the kernels rely on.
PORTABLE_CPUS = {"x86_64": "x86-64-v3", "aarch64": "generic"}

# LLVM answers an unknown processor with a warning or by ending the process, so another one asks.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:])
print(machine.emit_assembly(llvm.parse_assembly('''
    declare float @llvm.fma.f32(float, float, float)
    define half @probe(float %x) {
        %y = call float @llvm.fma.f32(float %x, float %x, float %x)
        %z = fptrunc float %y to half
        ret half %z
    }''')))
"""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""

    @property
    def object_format(self) -> str:
        """ELF, MachO or COFF."""
        return llvm.get_object_format(self.triple)


def find_target(triple: str | None, cpu: str | None) -> Target:
    own = llvm.get_process_triple()
    triple = _normalized(own if triple is None else triple)
    architecture = llvm.get_triple_parts(triple).Arch
    if cpu != "native":
        return _checked(Target(triple, PORTABLE_CPUS[architecture] if cpu is None else cpu))
    if architecture != llvm.get_triple_parts(own).Arch:
        raise ValueError(f"--cpu native is a processor for {own}, but the target is {triple}")
    return Target(triple, host().cpu, host().features)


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


def _checked(target: Target) -> Target:
    probe = subprocess.run([sys.executable, "-c", _PROBE, *target], capture_output=True, text=True)
    if probe.returncode or f"'{target.cpu}'" in probe.stderr:
        reason = probe.stderr.strip().splitlines()[:1]
        raise ValueError(
            f"--cpu {target.cpu} must be LLVM's name of a processor for {target.triple}, "
            f"or native. LLVM says: {''.join(reason)}"
        )
    if "fmaf" in probe.stdout or "call" in probe.stdout:
        raise ValueError(f"--cpu {target.cpu} must have FMA and F16C, as x86-64-v3 has")
    return target
