"""The rules that extend a match over the operations before and after the norm.

A rule proposes a larger match from the formula alone. The back end then checks that it can be run.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...._dispatch.request import KEEPS_OUTPUT
from ...._plan import saving
from ... import activations
from ...meta import layout
from . import gates
from .effects import USED_ELSEWHERE, is_in_place
from .graph import (
    bind,
    cast_source,
    dtype_holds,
    is_float,
    operand_pairs,
    operation,
    same_shape,
    upcast_source,
    value,
)
from .match import Derived, Match, example

_HAVE_CHANNELS = ("batch_norm", "instance_norm", "group_norm")


def after(match: Match) -> Iterator[Match]:
    """The matches that also cover the only user of this match's result, best first."""
    if len(match.result.users) != 1:
        return
    (node,) = match.result.users
    y = match.result
    if not is_float(node) or not same_shape(node, y):
        return
    # If the result is narrower than the input, by a cast or by `out_dtype`, the model may rely on
    # that rounding. Fusing a later operation would skip it.
    x = _narrowest(match.arguments["input"])
    if not dtype_holds(y, x):
        return
    is_cast = cast_source(node) is y and dtype_holds(node, x)
    if is_cast or _is_no_op_dropout(node):
        yield match.then(node)
    if not match.has("gate"):
        yield from _within_formula(match, node)
        # A gated call computes its result again in backward.
        keeps_more = value(node).requires_grad and _needs_more_for_argument(match)
        for first, factor in operand_pairs(node, "mul"):
            if first is y and is_float(factor) and not keeps_more:
                yield from gates.gated(match, node, factor)


def _within_formula(match: Match, node: Node) -> Iterator[Match]:
    """The matches in which `node` becomes a weight, a bias, a residual or the activation."""
    y = match.result
    if match.has("activation"):
        return
    # The fused call gives 0 at masked positions, so only operations that map 0 to 0 may be fused.
    if match.has("mask") and _moves_zero(node):
        return
    if node.args and node.args[0] is y and (activation := _activation(match, node)):
        yield from _activated(match, node, activation)
    if match.has("residual", "mask"):
        return
    for first, factor in operand_pairs(node, "mul"):
        if first is y and is_float(factor):
            yield from _scaled(match, node, factor)
    for first, term in operand_pairs(node, "add"):
        if first is y and is_float(term):
            yield from _shifted(match, node, term)
            yield match.then(node, residual=term)


def before(match: Match) -> Iterator[Match]:
    """The matches that also cover the node that computes this match's input or weight."""
    x: Node = match.arguments["input"]
    weight: Any = match.arguments.get("weight")
    if not match.has("weight_offset"):
        for base, offset in operand_pairs(weight, "add"):
            if is_float(base) and type(offset) in (int, float):
                yield match.before(weight, weight=base, weight_offset=float(offset))
    if (source := upcast_source(weight)) is not None:
        yield match.before(weight, weight=source)
    yield from gates.without_upcasts(match)
    if not match.has("pre_gate"):
        yield from gates.pre_gated(match)
    if match.has("pre_add"):
        return
    # RMS norm's default eps depends on the input's dtype.
    if (source := upcast_source(x)) is not None and (
        match.function != "rms_norm" or match.has("eps")
    ):
        yield match.before(x, input=source)
    for first, second in () if match.has("pre_gate") else operand_pairs(x, "add"):
        if is_float(first) and is_float(second) and same_shape(first, x):
            fused = match.before(x, input=first, pre_add=second)
            # In training, prefer to return the sum. Backward then keeps that one tensor instead of
            # both of its terms.
            if not (value(match.result).requires_grad and same_shape(second, x)):
                yield fused
            yield replace(fused.before(return_sum=True), sum=x)


def declined(match: Match) -> tuple[Node, str] | None:
    """An activation or add of the result for which `after` proposes nothing, and the reason."""
    y = match.result
    for node in () if match.has("activation", "gate") else y.users:
        is_activation = bool(node.args) and node.args[0] is y and _activation(match, node)
        is_add = not match.has("residual") and any(
            first is y and is_float(term) for first, term in operand_pairs(node, "add")
        )
        if not (is_activation or is_add):
            continue
        if len(y.users) > 1:
            return node, USED_ELSEWHERE
        if not same_shape(node, y):
            return node, "its result is larger than the norm's"
        if not dtype_holds(y, _narrowest(match.arguments["input"])):
            return node, "the model may rely on the rounding before it"
        if match.has("mask") and (is_add or _moves_zero(node)):
            return node, "it would change masked positions"
        return node, "backward would keep more than the stock operators do"
    return None


def _narrowest(x: Node) -> Node:
    """The tensor that `x` comes from through any number of upcasts."""
    source = upcast_source(x)
    return x if source is None else _narrowest(source)


def _moves_zero(node: Node) -> bool:
    activation = activations.BY_FUNCTION.get(operation(node))
    return activation is not None and not activation.maps_zero_to_zero


def _is_no_op_dropout(node: Node) -> bool:
    if operation(node) not in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        return False
    given = bind(node, "input", "p", "training")
    return given.get("training") is False or given.get("p") == 0


def _activation(match: Match, node: Node) -> dict[str, Any] | None:
    """The options that make the norm apply the activation `node`, or None if it cannot."""
    activation = activations.BY_FUNCTION.get(operation(node))
    if activation is None:
        return None
    if activation.ours == match.arguments.get("gate_activation") == "leaky_relu":
        return None  # The two would share one slope.
    settings = activation.settings | bind(node, "input", *activation.settings)
    if activation.function == "prelu":
        # PReLU's slopes lie along axis 1. A norm without a channel axis lays them along its last
        # axis, which is the same only for a matrix.
        on_axis_1 = _has_channels(match) or (
            match.function not in _HAVE_CHANNELS and value(node).ndim == 2
        )
        if not on_axis_1 and layout(value(settings["weight"])).size != 1:
            return None
    return activation.options(settings)


def _activated(match: Match, node: Node, options: dict[str, Any]) -> Iterator[Match]:
    """The match that applies the activation `node`, unless it would keep more for backward.

    Some activations keep their output alone. A fused call that computes their argument again needs
    the residual for that, and even a frozen norm's input. For ReLUs the output's sign will do.
    """
    name, slope = operation(node), options.get("negative_slope", 0)
    keeps_output = activations.BY_FUNCTION[name].keeps_only_output(is_in_place(node))
    if not (keeps_output and value(node).requires_grad and _needs_more_for_argument(match)):
        yield match.then(node, **options)
    elif name in ("relu", "leaky_relu") and isinstance(slope, int | float) and slope >= 0:
        yield match.then(node, **options, **{KEEPS_OUTPUT: True})


def _needs_more_for_argument(match: Match) -> bool:
    """Whether backward needs a further large tensor if it is to compute this match's result."""
    given = match.arguments
    return saving.needs_more_for_z(
        has_large_residual=match.has("residual") and same_shape(given["residual"], match.result),
        is_constant=match.function == "batch_norm" and not given.get("training"),
        trains_weight=match.has("weight") and example(given["weight"]).requires_grad,
    )


def _scaled(match: Match, node: Node, factor: Node) -> Iterator[Match]:
    """The matches in which `node`, a multiplication by `factor`, becomes part of the weight."""
    if not match.has("weight", "bias"):
        for base, offset in (
            operand_pairs(factor, "add") if match.function in _HAVE_CHANNELS else ()
        ):
            # `before` cannot find the `1 + scale` behind a reshaped weight, so match it here.
            if is_float(base) and type(offset) in (int, float) and (w := _parameter(match, base)):
                yield match.then(node, weight=w).before(factor, weight_offset=float(offset))
    if match.has("weight_offset") or not (scale := _parameter(match, factor)):
        return
    # If the norm has a weight or bias already, multiply those small tensors by the scale.
    folded = {
        name: _folded(node, "mul", match.arguments[name], scale)
        for name in ("weight", "bias")
        if match.has(name)
    }
    yield match.then(node, **({"weight": scale} | folded))


def _shifted(match: Match, node: Node, term: Node) -> Iterator[Match]:
    """The match in which `node`, an addition of `term`, becomes part of the bias."""
    if match.function != "rms_norm" and (shift := _parameter(match, term)):
        bias = match.arguments.get("bias")
        yield match.then(node, bias=shift if bias is None else _folded(node, "add", bias, shift))


def _folded(node: Node, method: str, *operands: Node | Derived) -> Derived:
    """Combine parameters in at least float32, as the model never rounded their combination."""
    dtype = torch.promote_types(value(node).dtype, torch.float32)
    wide = (
        each if example(each).dtype == dtype else Derived("to", each, dtype) for each in operands
    )
    return Derived(method, *wide)


def _has_channels(match: Match) -> bool:
    """Whether the norm has a channel axis, and it is axis 1."""
    return match.function in _HAVE_CHANNELS and match.arguments.get("channel_axis", 1) == 1


def _parameter(match: Match, operand: Node) -> Node | Derived | None:
    """`operand`, which broadcasts against the result, in the shape of a weight or a bias.

    Returns None if `operand` is as large as the result, or varies along an axis where a weight
    cannot.
    """
    own, full = layout(value(operand)), layout(value(match.result))
    missing = len(full.shape) - len(own.shape)
    if own.size == full.size and not missing:
        return None
    if match.has("segments"):  # The first axis of a weight would count segments, and not rows.
        return None
    if match.function not in _HAVE_CHANNELS:
        return operand
    batch, channels, *spatial = (1,) * missing + own.shape
    if not _has_channels(match) or channels != full.shape[1] or set(spatial) - {1}:
        return None
    return Derived("flatten", operand, 0 if batch == 1 else 1)
