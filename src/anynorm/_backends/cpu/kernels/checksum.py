"""The checksum of `_plan/checksum.py`: of the vectors that a kernel stores, or of an array."""

from ...._plan.checksum import STEP, WORD_BYTES, mix
from ..jit.access import load
from ..jit.instruction_sets import InstructionSet
from ..jit.spans import Span, spans
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import VECTOR_BYTES, Memory, halve

_LANES = VECTOR_BYTES // WORD_BYTES
_PREFETCH_BYTES = 4096


class Checksum:
    """One thread's part of the checksum of the array that begins at `origin`."""

    def __init__(self, origin: Value) -> None:
        self._origin = origin
        self._sums = origin.code.variable(0, Type("i32", _LANES))

    def add(self, address: Value, items: Value, span: Span) -> None:
        """Take in the `items` of a span, as they lie in memory from `address` on."""
        code, item_bytes = span.code, items.type.bits // 8
        word_bytes = min(item_bytes, WORD_BYTES)
        words = items.view(f"i{8 * word_bytes}").to("i32")
        offsets = [lane * word_bytes for lane in range(words.type.lanes)]
        start = (address.to("i64") - self._origin.to("i64")).to("i32")
        steps = code.constant(words.type, [offset * STEP % 2**32 for offset in offsets])
        terms = mix(words + (steps + start * STEP))
        if span.count is not None:
            terms = code.where(span.mask([offset // item_bytes for offset in offsets]), terms, 0)
        while terms.type.lanes < _LANES:
            terms = terms.join(code.constant(terms.type, 0))
        self._sums.value += halve(terms, _LANES)

    def publish(self, total: Value) -> None:
        """Add this part to the 32 bits at the address `total`."""
        part = halve(self._sums.value, 0)
        total.code.emit(part.type, f"atomicrmw add {total}, {part} monotonic")


def trace_checksum(word_bytes: int, header: int, instruction_set: InstructionSet) -> str:
    """A kernel for the driver that reads an array and nothing else.

    After the `header` words, its geometry has the array's address, its number of words, and the
    number of words in a share. The checksum is added to the start of the word after those.
    """
    code = Code("checksum", [ADDRESS, ADDRESS, INDEX, INDEX])
    call, _, _, share = code.arguments
    given = load(call, ADDRESS).advance(header, 8)
    origin = load(given, ADDRESS)
    size, share_size = (load(given.advance(index, 8), INDEX) for index in (1, 2))
    start = code.min(share * share_size, size)
    checksum, vector = Checksum(origin), Type(f"i{8 * word_bytes}", 2 * _LANES)
    for span in spans(code, start, code.min(start + share_size, size), vector.lanes, paired=False):
        address = origin.advance(span.start, word_bytes)
        if span.count is None:
            ahead = Span(code.constant(INDEX, _PREFETCH_BYTES), vector.lanes * word_bytes)
            Memory(address, "int8").prefetch(ahead)
            checksum.add(address, load(address, vector), span)
        else:
            checksum.add(address, instruction_set.load_partial(address, vector, span), span)
    checksum.publish(given.advance(3, 8))
    return code.finish()
