"""The kernel that moves running statistics."""

from ..jit.access import load
from ..jit.spans import Span, spans
from ..jit.trace import ADDRESS, BOOL, INDEX, Code, Type
from ..jit.vector import Memory
from .elementary import at_least

# Instances, channels, the two strides, the correction and the momentum. Then come the addresses of
# mean, var, their running forms and any count.
_NUMBERS = [INDEX] * 4 + [Type("float64")] * 2
_WIDTH = 8


def trace_update(dtypes: tuple[str, str], counted: bool) -> str:
    code = Code("update", [ADDRESS])
    types = _NUMBERS + [ADDRESS] * (4 + counted)
    words = [load(code.arguments[0].advance(i, 8), type) for i, type in enumerate(types)]
    (instances, channels, *strides, correction, momentum), arrays = words[:6], words[6:]

    def move(is_var: int, span: Span, old: Memory) -> None:
        total, seen = (code.variable(0, Type("float64", span.width)) for _ in range(2))
        for instance in code.range(0, instances, full=True):
            new, *count = (
                Memory(address, "float64").plus(instance * channels).load(span)
                for address in (arrays[is_var], *arrays[4:])
            )
            if is_var:
                new *= count[0] / at_least(count[0] - 1, 1) if counted else correction
            present = count[0] > is_var if counted else code.constant(BOOL, 1)
            total.value += code.where(present, new, 0)
            seen.value += code.where(present, code.like(1, new.type), 0)
        before = old.load(span).to("float64")
        after = code.fma(before, 1 - momentum, total.value * (momentum / seen.value))
        old.store(span, code.where(seen.value > 0, after, before))

    for is_var, dtype in enumerate(dtypes):
        running, stride = Memory(arrays[2 + is_var], dtype), strides[is_var]
        for contiguous in code.branch(stride.equals(1)):
            if contiguous:
                for span in spans(code, 0, channels, _WIDTH, paired=False):
                    move(is_var, span, running)
            else:
                for channel in code.range(0, channels, full=True):
                    move(is_var, Span(channel), running.plus(channel * (stride - 1)))
    return code.finish()
