"""The tensors that a fused call saves for backward, where the stock operators save others.

Code outside the graph may write to such a tensor before backward, or may have made it in inference
mode. The stock model allows both, since it keeps a tensor of its own. So the call gets a copy.
"""

import torch
from torch.fx import Graph, Node

from ...stock_layouts import is_copied_by
from .. import dynamo
from . import patterns
from .effects import Effects, saved_keywords
from .graph import is_module_state, operand_pairs, operation, same_shape, value
from .match import Derived, Match, emitted

_SAVE_THEIR_INPUT = {"pow", "square", "var", "silu", "gelu", "conv1d", "conv2d", "conv3d"}


def with_copies(graph: Graph, effects: Effects, match: Match) -> Match:
    """The match, on copies of the operands that are at risk. They are added to `graph`."""
    copies = {}
    for keyword in saved_keywords(match):
        if any(is_at_risk(effects, match, node) for node in match.operands(keyword)):
            with graph.inserting_before(match.result):
                copies[keyword] = emitted(Derived("clone", match.arguments[keyword]), graph)
    return match.before(**copies)


def is_at_risk(effects: Effects, match: Match, saved: Node) -> bool:
    """Whether outside code can reach a tensor that the match saves, and stock operators do not."""
    if not value(match.result).requires_grad or not effects.is_seen_outside(saved):
        return False
    # A weight changes only between steps, and a copy of it would cost every norm a call.
    aliases = effects.aliases(saved)
    if any(map(is_module_state, aliases)) and not same_shape(saved, match.result):
        return False
    return not any(_saves(user, alias) for alias in aliases for user in alias.users)


def _saves(user: Node, operand: Node) -> bool:
    """Whether `user` is known to save this very tensor in the stock model."""
    result, x = value(user), value(operand)
    if not (isinstance(result, torch.Tensor) and result.requires_grad):
        return False
    if patterns.is_ours(user):  # The model itself has given it to a kernel.
        return not (user.kwargs.get(dynamo.COPIES_INPUT) and _is_input(user, operand))
    if norm := patterns.called(user):
        is_weight = operand is norm.arguments.get("weight")
        return is_weight or (_is_input(user, operand) and _saves_input(norm.function, x))
    if result.dtype != x.dtype and operation(user) != "mul":  # Autocast has made a copy.
        return False
    if operation(user) in _SAVE_THEIR_INPUT:
        return operand in user.args[:1]
    factors = [user.args[:2]] if operation(user) == "linear" else operand_pairs(user, "mul")
    return any(
        pair[0] is operand and getattr(value(pair[-1]), "requires_grad", False) for pair in factors
    )


def _is_input(norm: Node, operand: Node) -> bool:
    match = patterns.called(norm)
    return match is not None and operand is match.arguments["input"]


def _saves_input(function: str, x: torch.Tensor) -> bool:
    """Some of PyTorch's norms save a copy in another dtype or layout instead."""
    if function == "rms_norm":
        return x.element_size() >= 4
    return not is_copied_by(function, x)
