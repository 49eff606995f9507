"""NEON: thirty-two 128-bit registers and no masked loads or stores."""

from ..spans import Span
from ..trace import INDEX, Code, Value
from .portable import InstructionSet


class Neon(InstructionSet):
    """The portable code suits it: `shll` widens bfloat16, and `uzp1` and `uzp2` split words."""

    name = "NEON"

    def float_mode(self, code: Code) -> Value:
        return code.call(INDEX, "llvm.aarch64.get.fpcr")

    def set_float_mode(self, mode: Value) -> None:
        mode.code.call(None, "llvm.aarch64.set.fpcr", mode)


class NeonBf16(Neon):
    name = "NEON with bfloat16 instructions"

    def round_to_bfloat16(self, value: Value, span: Span) -> Value:
        """Unlike x86's conversion, `bfcvtn` keeps subnormals."""
        return span.to_memory_order(value.to("bfloat16").view("i16"))
