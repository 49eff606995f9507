"""Fusing an activation into a call with coefficients, which is two nodes of the graph.

The first half's backward pass writes the input's gradient, so it must know the whole formula. Only
an activation can be added to it: any other neighbour has operands that may not exist yet.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...._dispatch.request import RELAY
from . import patterns, rules
from .match import Match

_OF_ACTIVATION = ("activation", "negative_slope")


def activated(call: Match) -> Iterator[Match]:
    """The match that adds the following activation to a second half, if it can take one."""
    # Backward would have to keep a residual.
    if call.has("activation", "residual", "out", "out_scale") or call.arguments.get("return_sum"):
        return
    if call.has(RELAY) and _first_half(call) is None:
        return
    for larger in rules.after(call):
        if larger.has("activation") and not larger.operands("negative_slope"):
            yield larger


def tell_first_half(match: Match) -> None:
    """Give the activation of `match` to the first half, if that has a backward pass."""
    if first := _first_half(match):
        for keyword in _OF_ACTIVATION:
            if keyword in match.arguments:
                first.update_kwarg(keyword, match.arguments[keyword])


def _first_half(call: Match) -> Node | None:
    """The node that the relay comes from, unless a graph break lies between."""
    node: Any = next(iter(call.operands(RELAY)), None)
    while node is not None and node.target is operator.getitem:
        node = node.args[0]
    return node if node is not None and patterns.is_ours(node) else None
