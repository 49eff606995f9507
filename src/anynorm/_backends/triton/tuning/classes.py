"""Keeping batch and spatial sizes out of the kernels' code.

A model fixes its widths and channels, so tiles may fit those closely. The sizes of its *variable*
loops change from call to call, and each new tile costs a compilation. So the tiles are searched for
a plan that stands for many sizes, and the real size only chooses among a few of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ...._plan.plan import Loop, Plan
from ...._plan.spec import round_up
from .config import KernelConfig

MOST_VARIABLE_PADDING = 1.5  # Positions computed along the variable loops, over those that exist.
# A variable loop is padded to a multiple of at most one of these. They are few, and so are kernels.
GRANULES = (8192, 1024, 256, 64, 16, 4, 1)
ENDLESS = 1 << 20  # The size of a variable loop in the search: a multiple of every tile's.


def variable_loops(plan: Plan) -> list[str]:
    """Those of "run" and "lane" that are variable. As in a tile, the lane includes the fold."""
    names = ["lane" if name == "fold" else name for name in plan.variable_loops]
    return list(dict.fromkeys(names))


def size_class(size: int) -> tuple[int, int]:
    """The least and the most of the sizes that share a whole kernel with this one.

    The most is 2^k or 3 * 2^k, which one or three tiles fit exactly, and less than 1.5 * least.
    """
    least, most = 1, 2
    while size > most:
        least, most = most + 1, most // 3 * 4 if most % 3 == 0 else most // 2 * 3
    return least, most


def representative(plan: Plan, sizes: Mapping[str, int] | None = None) -> Plan:
    """The plan that tiles are searched for. Its variable loops have these `sizes`, or no end.

    Of a stride, it tells only whether that is 0, 1 or more.
    """

    def resized(loop: Loop, size: int) -> Loop:
        kinds = {n: 0 if each == 0 else 1 if each == 1 else 2 for n, each in loop.strides.items()}
        return Loop(size, kinds)

    def inner(name: str, loop: Loop) -> Loop:
        is_variable = name in plan.variable_loops
        return resized(loop, (sizes or {}).get(name, ENDLESS) if is_variable else loop.size)

    outer = tuple(resized(loop, ENDLESS if loop.size > 1 else 1) for loop in plan.outer)
    run, lane, fold = inner("run", plan.run), inner("lane", plan.lane), inner("fold", plan.fold)
    model = replace(plan, outer=outer, run=run, lane=lane, fold=fold)
    return model.with_loop_size(plan.key.segments.loop, ENDLESS) if plan.key.segments else model


def padding(plan: Plan, config: KernelConfig, loops: Sequence[str]) -> float:
    """The positions that are computed along these loops, over those that exist."""
    sizes = {"run": plan.run.size, "lane": plan.lane.size * plan.fold.size}
    padded = prod(round_up(sizes[loop], config.granule(loop)) for loop in loops)
    return padded / prod(sizes[loop] for loop in loops)


def first_that_fits(
    plan: Plan, ranked: Sequence[KernelConfig], loops: Sequence[str]
) -> KernelConfig:
    """Among the best of `ranked` for each of the `GRANULES`, the first that pads `loops` little."""
    granules = [[config.granule(loop) for loop in loops] for config in ranked]
    menu = set()
    for limits in product(GRANULES, repeat=len(loops)):
        within = (i for i, each in enumerate(granules) if all(map(int.__le__, each, limits)))
        # The finest tile stands in where none is fine enough.
        menu.add(next(within, granules.index(min(granules, key=prod))))
    for i in sorted(menu):
        if padding(plan, ranked[i], loops) <= MOST_VARIABLE_PADDING:
            return ranked[i]
    return ranked[min(menu, key=lambda i: (prod(granules[i]), i))]
