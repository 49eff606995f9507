"""Growing a norm over the operations around it.

Each rule proposes a larger match from the formula alone; the back end checks that it can be run.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from .._frameworks.torch.meta import layout
from .graph import bind, cast_source, holds, is_float, operation, pair, same_shape, value, widened
from .match import Derived, Match, example

ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "sigmoid", "tanh")

_HAVE_CHANNELS = ("batch_norm", "instance_norm", "group_norm")


def after(match: Match) -> Iterator[Match]:
    """The ways to take in the one user of the match's result."""
    if len(match.result.users) != 1:
        return
    (node,) = match.result.users
    y = match.result
    if not is_float(node) or not same_shape(node, y):
        return
    # A cast to less than the input's precision is there for its rounding, as is such an out_dtype.
    x = _narrowest(match.arguments["input"])
    if not holds(y, x):
        return
    is_cast = cast_source(node) is y and holds(node, x)
    if is_cast or _is_idle_dropout(node):
        yield match.then(node)
    if match.has("activation"):
        return
    # Masked positions are 0 after the fused call, so only what leaves 0 alone may join it.
    if match.has("mask") and operation(node) == "sigmoid":
        return
    if node.args and node.args[0] is y and (activation := _activation(match, node)):
        yield match.then(node, **activation)
    if match.has("residual", "mask"):
        return
    for first, factor in pair(node, "mul"):
        if first is y and is_float(factor):
            yield from _scaled(match, node, factor)
    for first, term in pair(node, "add"):
        if first is y and is_float(term):
            yield from _shifted(match, node, term)
            yield match.then(node, residual=term)


def before(match: Match) -> Iterator[Match]:
    """The ways to take in what makes the match's input or weight."""
    x: Node = match.arguments["input"]
    weight: Any = match.arguments.get("weight")
    if not match.has("weight_offset"):
        for base, offset in pair(weight, "add"):
            if is_float(base) and type(offset) in (int, float):
                yield match.before(weight, weight=base, weight_offset=float(offset))
    if (source := widened(weight)) is not None:
        yield match.before(weight, weight=source)
    if match.has("pre_add"):
        return
    # RMS norm's default eps depends on the input's dtype.
    if (source := widened(x)) is not None and (match.function != "rms_norm" or match.has("eps")):
        yield match.before(x, input=source)
    for first, second in pair(x, "add"):
        if is_float(first) and is_float(second) and same_shape(first, x):
            fused = match.before(x, input=first, pre_add=second)
            # In training, the sum is one tensor to keep for backward in place of two.
            if not (value(match.result).requires_grad and same_shape(second, x)):
                yield fused
            yield replace(fused.before(return_sum=True), sum=x)


def _narrowest(x: Node) -> Node:
    source = widened(x)
    return x if source is None else _narrowest(source)


def _is_idle_dropout(node: Node) -> bool:
    if operation(node) not in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        return False
    given = bind(node, "input", "p", "training")
    return given.get("training") is False or given.get("p") == 0


def _activation(match: Match, node: Node) -> dict[str, Any] | None:
    name = operation(node)
    if name in ACTIVATIONS:
        return {"activation": name}
    if name == "gelu":
        exact = node.kwargs.get("approximate", "none") == "none"
        return {"activation": "gelu" if exact else "gelu_tanh"}
    if name == "hardtanh":
        given = bind(node, "input", "min_val", "max_val")
        bounds = given.get("min_val"), given.get("max_val")
        return {"activation": "relu6"} if bounds == (0, 6) else None
    if name == "leaky_relu":
        slope = bind(node, "input", "negative_slope").get("negative_slope", 0.01)
        return {"activation": name, "negative_slope": slope}
    if name == "prelu":
        slope = bind(node, "input", "weight")["weight"]
        # PReLU's channels are on axis 1; a norm without channels takes them to be on the last.
        on_axis_1 = _has_channels(match) or (
            match.function not in _HAVE_CHANNELS and value(node).ndim == 2
        )
        if on_axis_1 or layout(value(slope)).size == 1:
            return {"activation": "leaky_relu", "negative_slope": slope}
    return None


def _scaled(match: Match, node: Node, factor: Node) -> Iterator[Match]:
    if not match.has("weight", "bias"):
        for base, offset in pair(factor, "add") if match.function in _HAVE_CHANNELS else ():
            # The weight will be a reshaped one, behind which `before` does not look.
            if is_float(base) and type(offset) in (int, float) and (w := _parameter(match, base)):
                yield match.then(node, weight=w).before(factor, weight_offset=float(offset))
    if match.has("weight_offset") or not (scale := _parameter(match, factor)):
        return
    # Modulation after a norm's own weight and bias folds into them, on tensors that are small.
    folded = {
        name: _folded(node, "mul", match.arguments[name], scale)
        for name in ("weight", "bias")
        if match.has(name)
    }
    yield match.then(node, **({"weight": scale} | folded))


def _shifted(match: Match, node: Node, term: Node) -> Iterator[Match]:
    if match.function != "rms_norm" and (shift := _parameter(match, term)):
        bias = match.arguments.get("bias")
        yield match.then(node, bias=shift if bias is None else _folded(node, "add", bias, shift))


def _folded(node: Node, method: str, *operands: Node | Derived) -> Derived:
    """The model never rounded these to each other, so they meet in the kernel's precision."""
    dtype = torch.promote_types(value(node).dtype, torch.float32)
    wide = (
        each if example(each).dtype == dtype else Derived("to", each, dtype) for each in operands
    )
    return Derived(method, *wide)


def _has_channels(match: Match) -> bool:
    return match.function in _HAVE_CHANNELS and match.arguments.get("channel_axis", 1) == 1


def _parameter(match: Match, operand: Node) -> Node | Derived | None:
    """A tensor that broadcasts against the result, as the function takes a weight or a bias."""
    own, full = layout(value(operand)), layout(value(match.result))
    missing = len(full.shape) - len(own.shape)
    if own.size == full.size and not missing:
        return None
    if match.function not in _HAVE_CHANNELS:
        return operand
    batch, channels, *spatial = (1,) * missing + own.shape
    if not _has_channels(match) or channels != full.shape[1] or set(spatial) - {1}:
        return None
    return Derived("flatten", operand, 0 if batch == 1 else 1)
