"""The kernel that moves running statistics."""

import struct

from .trace import ADDRESS, INDEX, Code, Type, Value
from .vector import Memory, Span, load, spans

# Instances, channels, the two strides, the correction; the momentum; the four arrays.
ARGUMENTS = struct.Struct("4q2d4P")
_TYPES = [INDEX] * 4 + [Type("float64")] * 2 + [ADDRESS] * 4
_WIDTH = 8


def trace_update(dtypes: tuple[str, str]) -> str:
    code = Code("update", [ADDRESS])
    words = [load(code.arguments[0].advance(i, 8), type) for i, type in enumerate(_TYPES)]
    instances, channels, *strides, correction, momentum = words[:6]
    weight = momentum / instances.to("float64")
    for which, dtype in enumerate(dtypes):
        new, running = Memory(words[6 + which], "float64"), Memory(words[8 + which], dtype)
        factor = weight * correction if which else weight

        def move(span: Span, old: Memory, new: Memory = new, factor: Value = factor) -> None:
            total = code.variable(0, Type("float64", span.width))
            for instance in code.range(0, instances, full=True):
                total.value += new.plus(instance * channels).load(span)
            old.store(
                span, code.fma(old.load(span).to("float64"), 1 - momentum, total.value * factor)
            )

        for contiguous in code.branch(strides[which].equals(1)):
            if contiguous:
                for _, span in spans(code, 0, channels, _WIDTH, paired=False):
                    move(span, running)
            else:
                for channel in code.range(0, channels, full=True):
                    move(Span(channel), running.plus(channel * (strides[which] - 1)))
    return code.finish()
