"""The processor that code is generated for: this one, `ANYNORM_CPU`'s, or a C library's target."""

import os
import subprocess
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

from .instruction_sets import (
    AVX2,
    AVX512,
    AVX512_BF16,
    AVX512_VBMI,
    NEON,
    NEON_BF16,
    PORTABLE,
    InstructionSet,
)

# LLVM does not list a processor's features, so they are read from the code that it generates. It
# answers an unknown name with a warning or by ending the process, so another process asks.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2])
print(machine.emit_assembly(llvm.parse_assembly('''
    declare float @llvm.fma.f32(float, float, float)
    define half @required(float %x) {
        %y = call float @llvm.fma.f32(float %x, float %x, float %x)
        %z = fptrunc float %y to half
        ret half %z
    }
    define <32 x i16> @wide(<32 x i16> %x, <32 x i16> %y) "min-legal-vector-width"="512" {
        %z = mul <32 x i16> %x, %y
        ret <32 x i16> %z
    }
    define <16 x i8> @bytes(<32 x i8> %x) {
        %y = shufflevector <32 x i8> %x, <32 x i8> poison, <16 x i32> <
            i32 31, i32 0, i32 29, i32 2, i32 27, i32 4, i32 25, i32 6,
            i32 23, i32 8, i32 21, i32 10, i32 19, i32 12, i32 17, i32 14>
        ret <16 x i8> %y
    }
    define <8 x bfloat> @narrow(<8 x float> %x) {
        %y = fptrunc <8 x float> %x to <8 x bfloat>
        ret <8 x bfloat> %y
    }''')))
"""

# The features that the kernels of each x86 instruction set use, in LLVM's names, best first.
_AVX2_FEATURES = {"fma", "f16c"}
_AVX512_FEATURES = _AVX2_FEATURES | {"avx512bw", "avx512dq", "avx512vl"}
_X86_FEATURES = {
    AVX512_BF16: _AVX512_FEATURES | {"avx512vbmi", "avx512bf16"},
    AVX512_VBMI: _AVX512_FEATURES | {"avx512vbmi"},
    AVX512: _AVX512_FEATURES,
    AVX2: _AVX2_FEATURES,
}


class Processor(NamedTuple):
    cpu: str  # LLVM's name.
    features: str  # What differs from that name's features, as in "+fma,-avx512f".
    instruction_set: InstructionSet

    @property
    def vector_bits(self) -> int:
        return 8 * self.instruction_set.register_bytes


def unsupported_reason() -> str | None:
    """Why no generated code can run in this process, or None if it can."""
    triple = llvm.get_process_triple()
    if not runnable_instruction_sets():
        # LLVM would call into a compiler's support library, which the process may not have.
        return f"this processor ({llvm.get_host_cpu_name()}) lacks FMA or F16C"
    if is_windows(triple) and not _is_x86(triple):
        return "on Windows, the CPU kernels need an x64 build of Python"
    return None


def choose_processor() -> Processor:
    """The processor that this process runs on, or the one that `ANYNORM_CPU` names."""
    if reason := unsupported_reason():
        raise RuntimeError(
            f"anynorm's CPU kernels cannot run, since {reason}; backend='reference' needs none"
        )
    features = llvm.get_host_cpu_features()
    runnable = runnable_instruction_sets()
    name = os.environ.get("ANYNORM_CPU") or "native"
    # A fast path around each 64-bit division would take a tenth of a kernel's compile time.
    tuning = ",-idivq-to-divl" if _is_x86(llvm.get_process_triple()) else ""
    if name == "native":
        return Processor(llvm.get_host_cpu_name(), features.flatten() + tuning, runnable[0])
    setting = f"ANYNORM_CPU={name}"
    instruction_set = probe(llvm.get_process_triple(), name, setting)
    if instruction_set not in runnable:
        raise ValueError(
            f"{setting} needs {instruction_set.name}, but this processor "
            f"({llvm.get_host_cpu_name()}) has only {runnable[0].name}"
        )
    if not _is_x86(llvm.get_process_triple()):
        # Arm's systems report too few features to tell what is missing, so use none by name.
        return Processor("generic", features.flatten(), instruction_set)
    # LLVM may use any extension of the named processor, so those that this one lacks are off.
    missing = ",".join(f"-{feature}" for feature, present in features.items() if not present)
    return Processor(name, missing + tuning, instruction_set)


def runnable_instruction_sets() -> list[InstructionSet]:
    """Those that this machine can run, best first."""
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    triple = llvm.get_process_triple()
    if _is_arm(triple):
        return [NEON_BF16, NEON] if "bf16" in features else [NEON]
    if not _is_x86(triple):
        return [PORTABLE]
    return [each for each, needed in _X86_FEATURES.items() if needed <= features]


def probe(triple: str, cpu: str, setting: str) -> InstructionSet:
    """The instruction set of a processor that the user has named. Errors quote their `setting`."""
    command = sys.executable, "-c", _PROBE, triple, cpu
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode or f"'{cpu}'" in answer.stderr or cpu == "help":
        reason = answer.stderr.strip().splitlines()[:1]
        raise ValueError(
            f"{setting} must be LLVM's name of a processor for {triple}, "
            f"or native. LLVM says: {''.join(reason)}"
        )
    if _is_arm(triple):
        return NEON_BF16 if "bfcvtn" in answer.stdout else NEON
    if not _is_x86(triple):
        return PORTABLE
    # The function `narrow` may call a library, since the kernels never ask LLVM for that rounding.
    required, _, optional = answer.stdout.partition("wide:")
    if "fmaf" in required or "call" in required:
        raise ValueError(f"{setting} must have FMA and F16C, as x86-64-v3 has")
    if not any("vpmullw" in line and "zmm" in line for line in optional.splitlines()):
        return AVX2
    if "vpermb" not in optional:
        return AVX512
    return AVX512_BF16 if "vcvtneps2bf16" in optional else AVX512_VBMI


def is_windows(triple: str) -> bool:
    return llvm.get_triple_parts(triple).OS == "windows"


def _is_arm(triple: str) -> bool:
    return llvm.get_triple_parts(triple).Arch == "aarch64"


def _is_x86(triple: str) -> bool:
    return llvm.get_triple_parts(triple).Arch == "x86_64"
