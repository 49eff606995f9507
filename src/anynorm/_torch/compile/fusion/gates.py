"""The rules that extend a match over a product with a gate, after the norm or before it."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...._plan.operands import GATES
from ... import activations
from .graph import dtype_holds, is_float, operand_pairs, operation, same_shape, upcast_source, value
from .match import Match


def gated(match: Match, node: Node, factor: Node) -> Iterator[Match]:
    """The matches in which `node`, the product of the result and `factor`, becomes the gate."""
    if not match.has("mask"):  # The stock product would let a NaN under the mask through.
        for larger in _with_factor(match, "gate", factor):
            yield larger.then(node)


def pre_gated(match: Match) -> Iterator[Match]:
    """The matches that also cover a product in the input, or in either term of its sum."""
    x, term = match.arguments["input"], match.arguments.get("pre_add")
    if match.has("mask"):
        return
    for product, other in [(x, None)] if term is None else [(x, term), (term, x)]:
        for first, factor in operand_pairs(product, "mul"):
            if not (is_float(first) and is_float(factor) and same_shape(first, match.result)):
                continue
            # With an add, backward keeps three operands. Stock operators keep the sum, and each
            # factor only for the gradient of the other.
            keeps_factor = value(first).requires_grad or not same_shape(factor, first)
            is_trained = value(factor).requires_grad and keeps_factor
            keeps_no_more = other is None or is_trained or not value(match.result).requires_grad
            # Where both factors are large, the one with an activation is the gate.
            is_gate = (
                operation(factor) in activations.GATES or operation(first) not in activations.GATES
            )
            # A factor without axes does not promote the product, as a `pre_gate` does.
            if not (dtype_holds(product, first) and dtype_holds(product, factor)):
                continue
            if is_gate and keeps_no_more:
                ordered = match.before(product, input=first, pre_add=other)
                yield from _with_factor(ordered, "pre_gate", factor)


def without_upcasts(match: Match) -> Iterator[Match]:
    """A kernel widens a gate by itself. That of a sum decides its rounding, and so stays."""
    for name in ("gate",) if match.has("pre_add") else GATES:
        gate: Any = match.arguments.get(name)
        if (source := upcast_source(gate)) is not None:
            yield match.before(gate, **{name: source})


def _with_factor(match: Match, keyword: str, factor: Node) -> Iterator[Match]:
    """With its activation fused in, if it has one, and then as it is."""
    choices: list[tuple[tuple[Node, ...], Any, str | None]] = [((), factor, None)]
    if operation(factor) in activations.GATES and factor.args and is_float(factor.args[0]):
        choices.insert(0, ((factor,), factor.args[0], operation(factor)))
    for nodes, gate, activation in choices:
        # The two gates have one activation.
        if not match.has(*GATES) or match.arguments.get("gate_activation", "silu") == activation:
            yield match.before(*nodes, gate_activation=activation, **{keyword: gate})
