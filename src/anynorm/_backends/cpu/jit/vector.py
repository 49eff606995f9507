"""Vectors in and out of memory. A storage dtype exists here and nowhere else in a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from ...._plan.dtypes import ITEMSIZE
from .spans import Span
from .trace import ADDRESS, INDEX, Code, Type, Value

# The logical vector, on every processor: two AVX2 registers, one of AVX-512, four of NEON.
# Sums are ordered by it, so their bits do not depend on the instruction set.
VECTOR_BYTES = 64


class Memory(NamedTuple):
    """Elements from an address on. Half types load as float32, and masked lanes as zero."""

    address: Value
    dtype: str
    # Scratch of our own is padded to whole vectors and kept in register order.
    scratch: bool = False

    def plus(self, count: Value | int) -> "Memory":
        return self._replace(address=self.address.advance(count, ITEMSIZE[self.dtype]))

    def opaque(self) -> "Memory":
        return self._replace(address=self.address.opaque())

    def get(self) -> Value:
        return self.load(Span(self.address.code.constant(INDEX, 0)))

    def increase(self, value: Value) -> None:
        self.add(Span(self.address.code.constant(INDEX, 0)), value)

    def load(self, span: Span) -> Value:
        address, type = self.plus(span.start).address, self._type(span)
        if self.scratch or span.count is None:
            raw = load(address, type)
        elif type.bits == 16:
            raw = _load_some_halves(address, span)
        else:
            raw = _masked_load(address, type, span.mask(list(range(span.width))))
        if self.dtype == "bfloat16":
            return _from_bfloat16(raw, span.paired)
        value = raw.view("float16").to("float32") if self.dtype == "float16" else raw
        return value.pick(span.elements) if span.paired and not self.scratch else value

    def load_flags(self, span: Span) -> Value:
        """Bytes as conditions. The lanes past the end of a partial span are false."""
        raw = self._bytes(span)
        if not span.paired:
            return raw.to("i32") > 0
        pairs = raw.view("i16").to("i32")
        return (pairs & 0xFF).pick(range(span.width), pairs >> 8) > 0

    def load_ones(self, span: Span) -> Value:
        """The same as bytes of 1 and 0, which are counted in a quarter of the registers."""
        ones = span.code.intrinsic("umin", self._bytes(span), 1)
        return ones.pick(span.elements) if span.paired else ones

    def store(
        self, span: Span, value: Value, non_temporal: Value | None = None, exact: bool = False
    ) -> None:
        """If `non_temporal` holds, which needs an `aligned` address, write past the caches.

        An `exact` value needs no rounding.
        """
        code, address = value.code, self.plus(span.start).address
        half = ITEMSIZE[self.dtype] == 2
        value = value.to("float32" if half else self.dtype)
        raw = code.like(value, Type(value.type.element, span.width))
        if self.dtype == "bfloat16":
            raw = _to_bfloat16(raw, span.paired, exact)
        else:
            if span.paired and not self.scratch:
                raw = raw.pick([span.elements.index(i) for i in range(span.width)])
            raw = raw.to("float16").view("i16") if half else raw
        if span.count is not None and not self.scratch:
            _store_some(address, raw, span.count)
        elif non_temporal is None:
            # Left alone, LLVM stores float16 in two halves, which is a tenth slower.
            store(address, raw, whole=self.dtype == "float16")
        else:
            for taken in code.branch(non_temporal, likely=True):
                (store_non_temporal if taken else store)(address, raw)

    def add(self, span: Span, value: Value) -> None:
        self.store(span, self.load(span) + value.to(self.dtype))

    def aligned(self, width: int) -> Value:
        return (self.address.to("i64") & (_alignment(width, ITEMSIZE[self.dtype]) - 1)).equals(0)

    def until_aligned(self, width: int) -> Value:
        """The number of elements before the next aligned address."""
        itemsize = ITEMSIZE[self.dtype]
        return ((0 - self.address.to("i64")) & (_alignment(width, itemsize) - 1)) // itemsize

    def prefetch(self, span: Span) -> None:
        """A hint, which may name any address: it reads nothing and cannot fault."""
        code = span.code
        options = (code.constant(Type("i32"), each) for each in (0, 3, 1))
        code.call(None, "llvm.prefetch.p0", self.plus(span.start).address, *options)

    def _bytes(self, span: Span) -> Value:
        address = self.plus(span.start).address
        if span.count is None:
            return load(address, Type("i8", span.width))
        return _load_some_bytes(address, span)

    def _type(self, span: Span) -> Type:
        return Type("i16" if ITEMSIZE[self.dtype] == 2 else self.dtype, span.width)


def load(address: Value, type: Type) -> Value:
    return address.code.emit(type, f"load {type}, {address}, align 1")


def store(address: Value, value: Value, whole: bool = False) -> None:
    address.code.do(f"store {'volatile ' * whole}{value}, {address}, align 1")


def row(code: Code, words: Sequence[Value]) -> Value:
    """The address of some 64-bit words on the stack."""
    address = code.entry.once(object(), lambda: code.emit(ADDRESS, f"alloca [{len(words)} x i64]"))
    for index, word in enumerate(words):
        store(address.advance(index, 8), word)
    return address


def store_non_temporal(address: Value, value: Value) -> None:
    """`address` must be aligned to the vector's size."""
    alignment = _alignment(value.type.lanes, value.type.bits // 8)
    # Volatile, or LLVM merges it with the ordinary store of another branch.
    address.code.do(
        f"store volatile {value}, {address}, align {alignment}, !nontemporal !{{i32 1}}"
    )


def fence(code: Code) -> None:
    """Stores that bypass the caches are not ordered by anything weaker."""
    code.do("fence seq_cst")


def rounded(value: Value, dtype: str) -> Value:
    """The sum of two `dtype` values as `dtype` would hold it, still in the type of `value`."""
    if dtype == "bfloat16":
        # A NaN here came from bfloat16 or from the processor, so its low half cannot carry.
        bits = value.to("float32").view("i32")
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view("float32")
    else:
        nearest = value.to("float32").to(dtype) if dtype == "float16" else value.to(dtype)
    return nearest.to(value.type.element)


def halve(value: Value, lanes: int) -> Value:
    """Add a vector's upper half to its lower half, until `lanes` are left; 0 gives the scalar."""
    while value.type.lanes > max(lanes, 1):
        half = value.type.lanes // 2
        value = value.pick(range(half)) + value.pick(range(half, 2 * half))
    return value if lanes else value.lane(0)


def _alignment(lanes: int, itemsize: int) -> int:
    return min(VECTOR_BYTES, lanes * itemsize)


def _from_bfloat16(raw: Value, paired: bool) -> Value:
    if not paired:
        return (raw.to("i32") << 16).view("float32")
    words = raw.view("i32")
    return (words << 16).pick(range(raw.type.lanes), words & -0x10000).view("float32")


def _to_bfloat16(value: Value, paired: bool, exact: bool) -> Value:
    """Round to nearest even on 16-bit lanes, of which a register holds twice as many."""
    code, bits, width = value.code, value.view("i32"), value.type.lanes
    if paired:
        even, odd = bits.pick(range(width // 2)), bits.pick(range(width // 2, width))
        blend = [i + width * (i % 2) for i in range(width)]
        high = (even >> 16).view("i16").pick(blend, odd.view("i16"))
        low = even.view("i16").pick(blend, (odd << 16).view("i16"))
    else:
        high, low = (bits >> 16).to("i16"), bits.to("i16")
    if exact:
        return high
    # The top bit of low, if it is still set after a tie with an even `high` is taken below half.
    carry = code.intrinsic("usub.sat", low, (high & 1) ^ 1) >> 15
    # Saturating, and then the signed maximum, keep the two all-ones NaNs from wrapping to zero.
    return code.intrinsic("smax", code.intrinsic("uadd.sat", high, carry), high)


def _masked_load(address: Value, type: Type, mask: Value) -> Value:
    code = address.code
    arguments = address, code.constant(Type("i32"), 1), mask, code.constant(type, 0)
    return code.call(type, f"llvm.masked.load.{type.suffix}.p0", *arguments)


def _load_some_halves(address: Value, span: Span) -> Value:
    """AVX2 masks words but not halves, so whole pairs load as words, and the last one alone."""
    assert span.count is not None
    code, last = span.code, span.count - 1
    pairs = span.mask(list(range(1, span.width, 2)))
    halves = _masked_load(address, Type("i32", span.width // 2), pairs).view("i16")
    is_last = code.constant(Type("i16", span.width), range(span.width)).equals(last.to("i16"))
    return code.where(is_last, load(address.advance(last, 2), Type("i16")), halves)


def _load_some_bytes(address: Value, span: Span) -> Value:
    """Whole words under a mask, and then the last three bytes, or the first one again."""
    assert span.count is not None
    code, width = span.code, span.width
    words = span.mask(list(range(3, width, 4)))
    raw = _masked_load(address, Type("i32", width // 4), words).view("i8")
    places = code.constant(Type("i8", width), range(width))
    for back in (1, 2, 3):
        index = code.max(span.count - back, 0)
        raw = code.where(
            places.equals(index.to("i8")), load(address.advance(index), Type("i8")), raw
        )
    return raw


def _store_some(address: Value, value: Value, count: Value) -> None:
    """Fewer than all lanes, in pieces of halving size: AMD's masked stores are microcoded."""
    code, itemsize = address.code, value.type.bits // 8
    while piece := value.type.lanes // 2:
        low, high = value.pick(range(piece)), value.pick(range(piece, 2 * piece))
        rest = code.variable(low)
        with code.when((count & piece) > 0):
            store(address.advance(count & (-2 * piece), itemsize), low)
            rest.value = high
        value = rest.value
