"""NEON: thirty-two 128-bit registers and no masked loads or stores."""

from ..spans import Span
from ..trace import Value
from .portable import InstructionSet


class Neon(InstructionSet):
    """The portable code suits it: `shll` widens bfloat16, and `uzp1` and `uzp2` split words."""

    name = "NEON"


class NeonBf16(Neon):
    name = "NEON with bfloat16 instructions"

    def round_to_bfloat16(self, value: Value, span: Span) -> Value:
        """Unlike x86's conversion, `bfcvtn` keeps subnormals."""
        return span.to_memory_order(value.to("bfloat16").view("i16"))
