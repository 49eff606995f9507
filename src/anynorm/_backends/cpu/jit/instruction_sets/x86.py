"""What AVX2 and AVX-512 have in common."""

from ..access import load, row
from ..trace import INDEX, INT, Code, Value
from .portable import InstructionSet


class X86(InstructionSet):
    doubles_activations = True

    default_float_mode = 0x1F80  # The bits that mask the exceptions.

    def float_mode(self, code: Code) -> Value:
        address = row(code, [code.constant(INDEX, 0)])
        code.call(None, "llvm.x86.sse.stmxcsr", address)
        return load(address, INT).to(INDEX.element)

    def set_float_mode(self, mode: Value) -> None:
        mode.code.call(None, "llvm.x86.sse.ldmxcsr", row(mode.code, [mode]))
