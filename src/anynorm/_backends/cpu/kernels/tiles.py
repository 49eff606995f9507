"""The loop over a share's tiles.

A *task* is a piece of each kept loop, and holds one or more tiles. A *tile* is a few neighbouring
statistics, and its values are cut into *chunks*. A *share* is the work of one thread. A whole
schedule gives a share all the chunks of its tiles; a split one may give it only some.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..jit.trace import INDEX, Scope, Value
from ..tiling.loops import KEPT
from .frame import Frame


class Tile(NamedTuple):
    origin: tuple[Value, ...]  # Its first index in each kept loop.
    statistics: Value  # How many it has.
    number: Value  # Its place among all the tiles of the call.
    is_last: Value  # Whether its task's piece of the innermost kept loop ends with it.
    has_successor: Value  # Whether the share goes on with a full tile, right after this one.
    chunks: tuple[Value, Value]  # The range of its chunks that belongs to this share.
    copy: Value  # Its task's copy of the partial sums of parameter gradients.
    before: Scope  # For code that runs once, before the share's first tile.


def tiles(frame: Frame) -> Iterator[Tile]:
    code, geometry = frame.code, frame.geometry
    chunks = geometry.chunks
    before = Scope(code)
    granule = code.where(geometry.split > 0, 1, chunks)
    first, last = frame.portion(geometry.tasks * chunks, granule)
    end = (last + chunks - 1) // chunks
    for task in code.range(first // chunks, end):
        own_chunks = code.max(first - task * chunks, 0), code.min(last - task * chunks, chunks)
        pieces, copy = _pieces(frame, task)
        *outer_pieces, (start, stop) = pieces
        for outer in _indices(frame, outer_pieces):
            for index in code.range(start, stop, geometry.statistics, full=True):
                origin = (*outer, index)
                statistics = code.min(geometry.statistics, stop - index)
                is_last = (index + statistics).equals(stop)
                has_successor = index + 2 * geometry.statistics <= geometry.loop("tile").size
                has_successor &= ~is_last | (task + 1 < end)
                number = _number(frame, origin)
                yield Tile(
                    origin, statistics, number, is_last, has_successor, own_chunks, copy, before
                )
    frame.publish_checksum()


def _pieces(frame: Frame, task: Value) -> tuple[list[tuple[Value, Value]], Value]:
    """A task's range in each kept loop, and its copy of the partial sums."""
    ranges: list[tuple[Value, Value]] = []
    copy = frame.code.constant(INDEX, 0)
    for loop in reversed(KEPT):
        count = frame.geometry.loop(loop).pieces
        task, piece = task // count, task % count
        ranges.insert(0, frame.piece(loop, piece))
        copy += piece * frame.geometry.loop(loop).copies
    return ranges, copy


def _indices(frame: Frame, ranges: list[tuple[Value, Value]]) -> Iterator[tuple[Value, ...]]:
    """A nest of loops, one for each range."""
    if not ranges:
        yield ()
        return
    for index in frame.code.range(*ranges[0], full=True):
        for inner in _indices(frame, ranges[1:]):
            yield index, *inner


def _number(frame: Frame, origin: tuple[Value, ...]) -> Value:
    number = origin[0]
    for loop, index in zip(KEPT[1:-1], origin[1:-1], strict=True):
        number = number * frame.geometry.loop(loop).size + index
    return number * frame.geometry.tiles + origin[-1] // frame.geometry.statistics
