"""The interface of an instruction set, implemented in instructions that every processor has."""

from ..access import load, store
from ..spans import Span
from ..trace import INDEX, Code, Type, Value


class InstructionSet:
    """Half types and masks are passed as they lie in memory: as vectors of i16 and of i8."""

    name = "portable vector code"
    register_bytes = 16
    # How many logical vectors make one span of a loop that stores its results.
    vectors_per_store = 1
    # Whether bfloat16 is fastest in `paired` spans.
    pairs_bfloat16 = False
    # Whether a costly activation needs spans of twice the width to hide its latency.
    doubles_activations = False
    # Whether a float32 layer norm computes faster than the L2 cache delivers its values.
    outruns_cache = False
    # How many exponentials for each value a pass over main memory computes while it waits.
    free_exponentials = 0
    # Whether there are enough registers for one loop to apply a row and sum another.
    pipelines_rows = False
    # The `float_mode` that a process starts in: it rounds to nearest, and keeps subnormals.
    default_float_mode = 0

    def float_mode(self, code: Code) -> Value:
        """The word that tells how this thread rounds, and whether it flushes subnormals to zero.

        LLVM's portable way to it calls the C library by name, so here it is left alone.
        """
        return code.constant(INDEX, 0)

    def set_float_mode(self, mode: Value) -> None:
        """The inverse of `float_mode`."""

    def load_partial(self, address: Value, type: Type, span: Span) -> Value:
        """The first `span.count` lanes, and zeros. No memory past those lanes is touched.

        The vector grows from its end, by a piece for each bit that is set in the count.
        """
        assert span.count is not None
        code, count, itemsize = span.code, span.count, type.bits // 8
        result = code.variable(0, type)
        for is_whole in code.branch(count.equals(type.lanes)):
            if is_whole:
                result.value = load(address, type)
                continue
            value = code.constant(Type(type.element, 1), 0)
            while (piece := value.type.lanes) < type.lanes:
                both = range(2 * piece)
                longer = code.variable(value.pick(both, code.constant(value.type, 0)))
                with code.when((count & piece) > 0):
                    first = load(address.advance(count & (-2 * piece), itemsize), value.type)
                    longer.value = first.pick(both, value)
                value = longer.value
            result.value = value
        return result.value

    def store_partial(
        self, address: Value, value: Value, span: Span, among_non_temporal: Value | None = None
    ) -> None:
        """Store the first `span.count` lanes, which must be fewer than all.

        They go in pieces of halving size, one for each bit that is set in the count.
        """
        assert span.count is not None
        code, count, itemsize = span.code, span.count, value.type.bits // 8
        while piece := value.type.lanes // 2:
            low, high = value.halves()
            rest = code.variable(low)
            with code.when((count & piece) > 0):
                store(address.advance(count & (-2 * piece), itemsize), low)
                rest.value = high
            value = rest.value

    def widen_bfloat16(self, raw: Value, span: Span) -> Value:
        """From bfloat16 in memory order to float32 in the span's register order."""
        if not span.paired:
            return (raw.to("i32") << 16).view("float32")
        words = raw.view("i32")
        return (words << 16).pick(range(span.width), words & -0x10000).view("float32")

    def truncate_to_bfloat16(self, value: Value, span: Span) -> Value:
        """The inverse of `widen_bfloat16`, for values that need no rounding."""
        high, _ = self._split_words(value, span)
        return high

    def round_to_bfloat16(self, value: Value, span: Span) -> Value:
        """The same with rounding to nearest even. Subnormals are kept, and a NaN stays one.

        It works on 16-bit lanes, of which a register holds twice as many.
        """
        high, low = self._split_words(value, span)
        # Of the two NaNs with every bit of `high` set, the negative one is kept by the saturation
        # in `_add_carry`. The positive one becomes negative there, so the signed maximum drops it.
        return value.code.intrinsic("smax", self._add_carry(high, low), high)

    def _add_carry(self, high: Value, low: Value) -> Value:
        """`high`, plus 1 if `low` is above half, or is just half and `high` is odd."""
        code = high.code
        is_even = (high & 1) ^ 1
        carry = code.intrinsic("usub.sat", low, is_even) >> 15
        return code.intrinsic("uadd.sat", high, carry)

    def _split_words(self, value: Value, span: Span) -> tuple[Value, Value]:
        """The high and the low 16 bits of each float32, in memory order."""
        if not span.width:
            bits = value.view("i32")
            return (bits >> 16).to("i16"), bits.to("i16")
        words = value.view("i16")
        high = words.pick([2 * lane + 1 for lane in span.lanes])
        low = words.pick([2 * lane for lane in span.lanes])
        return high, low


def load_masked(address: Value, type: Type, mask: Value) -> Value:
    """For instruction sets that have such a load. For the others, LLVM branches on every lane."""
    code = address.code
    alignment, zeros = code.constant(Type("i32"), 1), code.constant(type, 0)
    return code.call(type, f"llvm.masked.load.{type.suffix}.p0", address, alignment, mask, zeros)
