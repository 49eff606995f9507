"""AVX2: sixteen 256-bit registers, slow shuffles across their halves, masks of 32-bit lanes."""

from ..access import load
from ..spans import Span
from ..trace import Type, Value
from .portable import load_masked
from .x86 import X86


class Avx2(X86):
    """Partial stores stay portable, because AMD's masked stores are microcoded."""

    name = "AVX2"
    register_bytes = 32
    pairs_bfloat16 = True

    def load_partial(self, address: Value, type: Type, span: Span) -> Value:
        if type.bits >= 32:
            return load_masked(address, type, span.mask(list(range(span.width))))
        # Whole 32-bit words load under a mask. The few elements of the last word load one by one,
        # and where there are too few of them, the first element loads again.
        assert span.count is not None
        code, per_word = span.code, 32 // type.bits
        whole_words = span.mask(list(range(per_word - 1, span.width, per_word)))
        words = load_masked(address, Type("i32", span.width // per_word), whole_words)
        value, places = words.view(type.element), code.constant(type, range(span.width))
        for back in range(1, per_word):
            index = span.count - 1 if back == 1 else code.max(span.count - back, 0)
            element = load(address.advance(index, type.bits // 8), Type(type.element))
            value = code.where(places.equals(index.to(type.element)), element, value)
        return value

    def _split_words(self, value: Value, span: Span) -> tuple[Value, Value]:
        bits = value.view("i32")
        if not span.paired:
            return (bits >> 16).to("i16"), bits.to("i16")
        even, odd = bits.halves()
        alternate = [lane + span.width * (lane % 2) for lane in range(span.width)]
        high = (even >> 16).view("i16").pick(alternate, odd.view("i16"))
        low = even.view("i16").pick(alternate, (odd << 16).view("i16"))
        return high, low
