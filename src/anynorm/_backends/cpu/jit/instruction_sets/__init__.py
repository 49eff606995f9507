"""The instruction sets that kernels are generated for."""

from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    register_bytes: int


AVX2 = InstructionSet("AVX2", 32)
AVX512 = InstructionSet("AVX-512", 64)
AVX512_BF16 = InstructionSet("AVX-512 with bfloat16 instructions", 64)
NEON = InstructionSet("NEON", 16)
