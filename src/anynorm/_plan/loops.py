"""Merging axes into the few loops of the canonical form."""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple

from .plan import OUTER_LOOPS
from .spec import Shape

Axes = tuple[int, ...]  # The axes that one loop visits, outermost first; () is a loop of size 1.

# A row of more values than this repays the work of starting it.
FEW_PIXELS = 32


class Kinds(NamedTuple):
    """Which axes are reduced, and along which a parameter varies. A loop has axes of one kind."""

    shape: Shape
    reduced: Collection[int]
    varying: Collection[int]  # A parameter varies along these.
    channels: Collection[int]  # A parameter would vary along these, if there were one.

    def of(self, axis: int) -> tuple[bool, bool]:
        """Whether `axis` is reduced, and whether a parameter varies along it."""
        return axis in self.reduced, axis in self.varying


class Nest(NamedTuple):
    """The axes of each loop of a `Plan`."""

    sweep: Literal["rows", "columns"]
    outer: tuple[Axes, ...]
    run: Axes
    lane: Axes
    fold: Axes = ()

    @property
    def loops(self) -> tuple[Axes, ...]:
        return (*self.outer, self.run, self.lane, self.fold)


def adjacent(axes: Axes, shape: Shape, strides: Shape) -> bool:
    """Whether one stride steps through all of `axes`."""
    return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(axes))


def coalesce(order: Iterable[int], kinds: Kinds, operands: Sequence[Shape]) -> list[Axes]:
    """The fewest loops that visit the axes in `order` with one stride for each of `operands`."""
    loops: list[Axes] = []
    for axis in order:
        if kinds.shape[axis] == 1:
            continue
        pair = (loops[-1][-1], axis) if loops else None
        if (
            pair
            and kinds.of(pair[0]) == kinds.of(axis)
            and all(adjacent(pair, kinds.shape, strides) for strides in operands)
        ):
            loops[-1] += (axis,)
        else:
            loops.append((axis,))
    return loops


def nest(loops: list[Axes], kinds: Kinds) -> Nest | None:
    """Give each loop its role, or return None if they do not fit the canonical form."""
    reduced = [loop for loop in loops if loop[0] in kinds.reduced]
    kept = [loop for loop in loops if loop[0] not in kinds.reduced]

    def is_channel(loop: Axes) -> bool:
        return loop[0] in kinds.varying or loop[0] in kinds.channels

    if kept and kept[-1] == loops[-1]:
        # The innermost loop is kept, as in channels-last batch norm.
        run, lane = reduced[0] if reduced else (), kept.pop()
        if len(reduced) > 1 or (run and run[0] in kinds.varying and lane[0] in kinds.varying):
            return None
        found = Nest("columns", (), run, lane)
    elif len(reduced) == 2 and is_channel(reduced[1]) and not is_channel(reduced[0]):
        # Pixels outside and a group's channels inside, as in channels-last group norm.
        lane = kept.pop() if kept and kept[-1] == loops[-2] else ()
        found = Nest("columns", (), reduced[0], lane, fold=reduced[1])
    elif len(reduced) <= 2:
        run, lane = [(), (), *reduced][-2:]
        found = Nest("rows", (), run, lane)
    else:
        return None
    # One outer loop must stay free for the batch axis, which the planner may add later.
    if sum(loop != (0,) for loop in kept) >= OUTER_LOOPS:
        return None
    return found._replace(outer=((),) * (OUTER_LOOPS - len(kept)) + tuple(kept))


def as_rows(found: Nest) -> Nest | None:
    """`found` as a row sweep, if it is one or its statistics have a single value each."""
    if found.sweep == "rows":
        return found
    if found.run or found.fold or found.outer[0]:
        return None
    return Nest("rows", (*found.outer[1:], found.lane), (), ())


def folded(rows: Nest, kinds: Kinds) -> Nest | None:
    """A column sweep in place of the row sweep of a batch norm on few pixels, or else None.

    A sample's channels and pixels then make one line. That fills the vectors, but gives each pixel
    of each channel its own tables, so there must be more samples than pixels.
    """
    *outer, channels = rows.outer
    if rows.sweep != "rows" or not channels or not rows.run:
        return None
    lies_between = rows.run[-1] < channels[0] < rows.lane[0]
    if not lies_between or rows.run[0] in kinds.varying or rows.lane[0] in kinds.varying:
        return None
    samples, pixels = (prod(kinds.shape[axis] for axis in loop) for loop in (rows.run, rows.lane))
    if pixels >= samples or pixels > FEW_PIXELS:
        return None
    return Nest("columns", ((), *outer), rows.run, channels, fold=rows.lane)
