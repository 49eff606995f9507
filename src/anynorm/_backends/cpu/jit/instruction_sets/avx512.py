"""AVX-512: thirty-two 512-bit registers, mask registers, and shuffles of any 16-bit lanes."""

from collections.abc import Callable

from ..spans import Span
from ..trace import BOOL, INT, Code, Type, Value
from .portable import load_masked
from .x86 import X86

_FLOATS = 16  # In a register.
_SUBNORMAL_OR_NAN = 0x21  # As `vfpclassps` encodes these two classes.


class Avx512(X86):
    name = "AVX-512"
    register_bytes = 64
    # Two vectors of a half type fill one register, and one cache line.
    vectors_per_store = 2
    outruns_cache = True
    free_exponentials = 1
    pipelines_rows = True

    def load_partial(self, address: Value, type: Type, span: Span) -> Value:
        return load_masked(address, type, _first_lanes(span))

    def store_partial(
        self, address: Value, value: Value, span: Span, among_non_temporal: Value | None = None
    ) -> None:
        """A masked store is slow if its unused lanes lie where non-temporal stores go."""
        code, function = span.code, f"llvm.masked.store.{value.type.suffix}.p0"
        for in_pieces in [False] if among_non_temporal is None else code.branch(among_non_temporal):
            if in_pieces:
                super().store_partial(address, value, span)
            else:
                code.call(None, function, value, address, code.constant(INT, 1), _first_lanes(span))

    def widen_bfloat16(self, raw: Value, span: Span) -> Value:
        if span.width % _FLOATS or not span.width:
            return super().widen_bfloat16(raw, span)
        if span.width > 2 * _FLOATS:
            return _by_halves(self.widen_bfloat16, raw, span)
        # One masked shuffle for each register puts the values in the high halves, and zeros in
        # the low ones. With a mask that it can see, LLVM takes two or three instructions.
        registers = [
            self._to_high_halves(raw, span.elements[first : first + _FLOATS]).view("float32")
            for first in range(0, span.width, _FLOATS)
        ]
        return registers[0] if len(registers) == 1 else registers[0].join(registers[1])

    def _to_high_halves(self, raw: Value, elements: list[int]) -> Value:
        words = raw.pick([element for element in elements for _ in range(2)])
        return raw.code.where(_hidden_mask(raw.code, "10" * _FLOATS), words, 0)

    def _add_carry(self, high: Value, low: Value) -> Value:
        code = high.code
        # With the lowest bit of `high` in it, a tie is above half just when `high` is odd.
        above_half = ((low | (high & 1)) ^ -0x8000) > 0
        return code.where(above_half, code.intrinsic("uadd.sat", high, 1), high)


class Avx512Vbmi(Avx512):
    name = "AVX-512 with byte shuffles"

    def _to_high_halves(self, raw: Value, elements: list[int]) -> Value:
        """On Intel's processors a shuffle of bytes is one micro-operation, and one of words two.

        The bytes that the mask clears form no word, or LLVM would shuffle words after all.
        """
        indices = [2 * element + byte for element in elements for byte in (0, 0, 0, 1)]
        is_high = _hidden_mask(raw.code, "1100" * _FLOATS)
        return raw.code.where(is_high, raw.view("i8").pick(indices), 0)


class Avx512Bf16(Avx512Vbmi):
    name = "AVX-512 with bfloat16 instructions"

    def round_to_bfloat16(self, value: Value, span: Span) -> Value:
        """The processor's conversion flushes subnormals to zero and treats a NaN's payload in its
        own way. So a vector that holds either is rounded with integers, as everywhere else."""
        if span.width > 2 * _FLOATS:
            return _by_halves(self.round_to_bfloat16, value, span)
        if span.width not in (_FLOATS, 2 * _FLOATS):
            return super().round_to_bfloat16(value, span)
        code = span.code
        registers = [value] if span.width == _FLOATS else list(value.halves())
        flags = [_is_subnormal_or_nan(register) for register in registers]
        result = code.variable(0, Type("i16", span.width))
        for is_ordinary in code.branch((flags[0] | flags[-1]).equals(0), likely=True):
            if is_ordinary:
                result.value = span.to_memory_order(_convert(registers))
            else:
                result.value = super().round_to_bfloat16(value, span)
        return result.value


def _by_halves(convert: Callable[[Value, Span], Value], value: Value, span: Span) -> Value:
    """Convert a span that is not paired, and is too wide for one instruction."""
    low, high = (convert(half, Span(span.start, span.width // 2)) for half in value.halves())
    return low.join(high)


def _first_lanes(span: Span) -> Value:
    """The mask register of a partial span, in memory order."""
    count = span.count
    assert count is not None

    def from_bits() -> Value:
        bits = (span.code.constant(count.type, 1) << count) - 1
        return bits.view(BOOL.element, lanes=64).pick(range(span.width))

    return span.scope.once("first lanes", from_bits)


def _hidden_mask(code: Code, bits: str) -> Value:
    """A mask register that LLVM cannot see through. The last of the `bits` is for lane 0."""
    number = code.constant(Type(f"i{len(bits)}"), int(bits, 2))
    return code.entry.once(bits, lambda: number.opaque().view(BOOL.element, lanes=len(bits)))


def _is_subnormal_or_nan(register: Value) -> Value:
    """A bit for each lane."""
    code, flags = register.code, Type("bool", _FLOATS)
    classes = code.constant(INT, _SUBNORMAL_OR_NAN)
    return code.call(flags, "llvm.x86.avx512.fpclass.ps.512", register, classes).view("i16", 0)


def _convert(registers: list[Value]) -> Value:
    code, result = registers[0].code, Type("bfloat16", _FLOATS * len(registers))
    name = "cvtneps2bf16" if len(registers) == 1 else "cvtne2ps2bf16"
    # The instruction takes the upper lanes first.
    return code.call(result, f"llvm.x86.avx512bf16.{name}.512", *reversed(registers)).view("i16")
