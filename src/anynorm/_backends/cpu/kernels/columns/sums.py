"""How the column sweep reduces a block of lines to float64 sums, or to moments, for each lane."""

from collections.abc import Sequence

from ...jit.spans import Span
from ...jit.trace import Type, Value
from ...jit.vector import Memory
from .. import moments
from ..places import Block, Chunk, Entry, Line, Position, Total
from ..sweep import Source, Sweep, Terms
from .line_groups import line_groups, line_spans


def add_block(
    sweep: Sweep, lanes: Value, block: Block, terms: Terms, totals: Sequence[Memory], start: Value
) -> None:
    """Add a block's terms to the float64 `totals`, which begin anew at the line `start`."""
    code = sweep.code
    # Plain moments take so few registers that any processor can sum two vectors at once, and so
    # need not wait for the latency of an addition.
    is_light = sweep.formula.step != "backward" and not sweep.has_mask and not sweep.paired
    width, doubled = 2 * sweep.width if is_light else None, sweep.doubles_spans("reduce")
    for group in line_groups(sweep, lanes, block):
        continues = group.top.run > start
        for span in group.spans(width, doubled):
            sums = [
                code.variable(0, Type(each.type.element, span.width))
                for each in sweep.accumulators(len(totals), sweep.compute)
            ]
            for at in group.positions(span, "reduce"):
                sweep.accumulate(sums, terms(at), None)
            for total, each in zip(totals, sums, strict=True):
                new = span.to_memory_order(each.value).to("float64")
                total.store(span, new + code.where(continues, total.load(span), 0))


def add_moments(sweep: Sweep, lanes: Value, block: Block, source: Source, chunk: Chunk) -> None:
    """Merge the moments of `source` over a block into the partial of its chunk."""
    center = sweep.formula.center
    if center:
        _sample_pivots(sweep, lanes, block, source)
    totals = [
        sweep.table(Total(f"block.{which}")) for which in range(moments.number_of_sums(sweep))
    ]

    def terms(at: Position) -> Sequence[tuple[Value, ...]]:
        return moments.deviations(at, source(at), at["pivot"] if center else None)

    add_block(sweep, lanes, block, terms, totals, start=block[0])

    weight = (block[1] - block[0]).to("float64") / (block[1] - chunk.run[0]).to("float64")
    for entry in sweep.entries():
        found = _settle(sweep, block, source, entry, [total.load(entry.slot) for total in totals])
        partials = [sweep.partial(chunk.number, which) for which in range(len(found))]
        partials.append(sweep.table(Total("lost")))
        for is_first in sweep.code.branch(block[0].equals(chunk.run[0])):
            merged = [*found, sweep.code.constant(Type("float64"), 0)]
            if not is_first:
                merged = moments.merge([each.load(entry.slot) for each in partials], found, weight)
            for partial, value in zip(partials, merged, strict=True):
                partial.store(entry.slot, value)


def _sample_pivots(sweep: Sweep, lanes: Value, block: Block, source: Source) -> None:
    """Fill the table of pivots from a few lines that are spread over the block."""
    code, count = sweep.code, block[1] - block[0]
    step = code.max(moments.sample_step(count), 1)
    for span in line_spans(sweep, lanes):

        def sample(index: Value, span: Span = span) -> Position:
            return Position(Line(sweep, block[0] + index * step), span)

        pivot = moments.sampled_pivot(source, sample, code.min(count, moments.SAMPLES))
        sweep.table("pivot").store(span, span.to_memory_order(pivot))


def _settle(
    sweep: Sweep, block: Block, source: Source, entry: Entry, sums: Sequence[Value]
) -> list[Value]:
    """A block's moments from its `sums`. Lanes where those lost accuracy are redone in float64."""
    code, center, span = sweep.code, sweep.formula.center, entry.span
    count = block[1] - block[0]
    found = moments.settle(sums, entry["pivot"] if center else None, count, sweep.compute)
    values = [code.variable(value) for value in found.values]
    with code.when((~found.good & span.mask()).any()):
        at = Position(Line(sweep, block[0]), span)
        first = at.masked(source(at))
        pivot = moments.better_pivot(found.mean, first).to("float64") if center else None
        wide = [code.variable(0, Type("float64", span.width)) for _ in range(2 if center else 1)]
        for run in code.range(*block, full=True):
            at = Position(Line(sweep, run), span)
            terms = moments.deviations(at, source(at).to("float64"), pivot)
            sweep.accumulate(wide, terms[: len(wide)], None)
        # A mask's count was exact the first time.
        totals = [*(each.value for each in wide), *sums[len(wide) :]]
        again = moments.settle(totals, pivot, count, "float64")
        for each, value in zip(values, again.values, strict=True):
            each.value = code.where(found.good, each.value, value)
    return [each.value for each in values]
