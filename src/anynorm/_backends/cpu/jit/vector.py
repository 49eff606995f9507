"""Vectors in and out of memory. Kernels see compute dtypes; storage dtypes end here."""

from typing import NamedTuple

from ...._plan.dtypes import HALVES, ITEMSIZE, QUANTIZED
from .access import CACHE_LINE, load, store, store_non_temporal
from .instruction_sets import PORTABLE, InstructionSet
from .quantize import quantize
from .spans import Span
from .trace import INDEX, INT, Type, Value

# The logical vector, on every processor: two AVX2 registers, one of AVX-512, four of NEON.
# Sums are ordered by it, so their bits do not depend on the instruction set.
VECTOR_BYTES = 64


class Memory(NamedTuple):
    """Elements from an address on. Half types load as float32, and lanes past the end as zero."""

    address: Value
    dtype: str
    instruction_set: InstructionSet = PORTABLE
    # Scratch of our own is padded to whole spans, and kept in register order.
    scratch: bool = False

    def plus(self, count: Value | int) -> "Memory":
        return self._replace(address=self.address.advance(count, ITEMSIZE[self.dtype]))

    def opaque(self) -> "Memory":
        return self._replace(address=self.address.opaque())

    def get(self) -> Value:
        """The first element."""
        return self.load(Span(self.address.code.constant(INDEX, 0)))

    def increase(self, value: Value) -> None:
        """Add to the first element."""
        self.add(Span(self.address.code.constant(INDEX, 0)), value)

    def load(self, span: Span) -> Value:
        raw = self._read(span, "i16" if self.dtype in HALVES else self.dtype)
        if self.dtype == "bfloat16":
            return self.instruction_set.widen_bfloat16(raw, span)
        value = raw.view("float16").to("float32") if self.dtype == "float16" else raw
        return value if self.scratch else span.to_register_order(value)

    def load_flags(self, span: Span) -> Value:
        """Bytes as conditions. The lanes past the end of a partial span are false."""
        raw = self._read(span, "i8")
        if not span.paired:
            return raw.to("i32") > 0
        pairs = raw.view("i16").to("i32")
        return (pairs & 0xFF).join(pairs >> 8) > 0

    def load_ones(self, span: Span) -> Value:
        """The same as bytes of 1 and 0, which are counted in a quarter of the registers."""
        return span.to_register_order(span.code.intrinsic("umin", self._read(span, "i8"), 1))

    def store(
        self, span: Span, value: Value, non_temporal: Value | None = None, exact: bool = False
    ) -> Value:
        """If `non_temporal` holds, which needs an `aligned` address, write past the caches.

        A partial span is never written so, and `non_temporal` then tells that its neighbours are.
        An `exact` value needs no rounding. The result is what was stored, in the order of memory.
        """
        address, raw = self.plus(span.start).address, self._encode(span, value, exact)
        if span.count is not None and not self.scratch:
            self.instruction_set.store_partial(address, raw, span, non_temporal)
        elif non_temporal is None:
            # Left alone, LLVM stores float16 in two halves, which is a tenth slower.
            store(address, raw, whole=self.dtype == "float16")
        else:
            for taken in span.code.branch(non_temporal, likely=True):
                (store_non_temporal if taken else store)(address, raw)
        return raw

    def add(self, span: Span, value: Value) -> None:
        self.store(span, self.load(span) + value.to(self.dtype))

    def aligned(self, width: int) -> Value:
        """Whether a span of `width` elements may be stored here non-temporally."""
        return (self.address.to("i64") & (self._alignment(width) - 1)).equals(0)

    def until_aligned(self, width: int) -> Value:
        """The number of elements before the next aligned address."""
        distance = (0 - self.address.to("i64")) & (self._alignment(width) - 1)
        return distance // ITEMSIZE[self.dtype]

    def prefetch(self, span: Span) -> None:
        """A hint, which may name any address: it reads nothing and cannot fault."""
        code, start = span.code, self.plus(span.start).address
        # For reading, into every level of the cache, as data.
        options = [code.constant(INT, each) for each in (0, 3, 1)]
        for offset in range(0, max(span.width, 1) * ITEMSIZE[self.dtype], CACHE_LINE):
            code.call(None, "llvm.prefetch.p0", start.advance(offset), *options)

    def _read(self, span: Span, element: str) -> Value:
        address, type = self.plus(span.start).address, Type(element, span.width)
        if span.count is None or self.scratch:
            return load(address, type)
        return self.instruction_set.load_partial(address, type, span)

    def _encode(self, span: Span, value: Value, exact: bool) -> Value:
        """The bits to store, in the order of memory."""
        if self.dtype in QUANTIZED:
            return span.to_memory_order(quantize(value, self.dtype)).to("i8")
        value = value.to("float32" if self.dtype in HALVES else self.dtype)
        value = span.code.like(value, Type(value.type.element, span.width))
        if self.dtype == "bfloat16" and exact:
            return self.instruction_set.truncate_to_bfloat16(value, span)
        if self.dtype == "bfloat16":
            return self.instruction_set.round_to_bfloat16(value, span)
        if not self.scratch:
            value = span.to_memory_order(value)
        return value.to("float16").view("i16") if self.dtype == "float16" else value

    def _alignment(self, width: int) -> int:
        return min(CACHE_LINE, width * ITEMSIZE[self.dtype])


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
        low, high = value.halves()
        value = low + high
    return value if lanes else value.lane(0)
