"""Finding norms: calls of PyTorch's functions or ours, and those that are written out."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional as F

from .... import functional
from ...._dispatch.functions import FUNCTIONS
from ...._dispatch.request import HALF
from ...._plan.spec import Shape
from .. import dynamo
from .graph import (
    bind,
    is_float,
    is_number,
    operand_pairs,
    operation,
    stock_name,
    upcast_source,
    value,
)
from .match import Match

_PARAMETERS = {name: function.keywords for name, function in FUNCTIONS.items()}
_RUNNING_LAST = ("input", "weight", "bias", "running_mean", "running_var")

# For each target, our function of the same meaning, and the names of the positional arguments.
_TARGETS: dict[Any, tuple[str, tuple[str, ...]]] = {
    **{
        getattr(module, name): (name, names[: names.index("eps") + 1])
        for name, names in _PARAMETERS.items()
        for module in (F, torch, functional)
        if hasattr(module, name)
    },
    torch.batch_norm: ("batch_norm", (*_RUNNING_LAST, "training", "momentum", "eps")),
    torch.instance_norm: ("instance_norm", (*_RUNNING_LAST, "use_input_stats", "momentum", "eps")),
}


def find(node: Node) -> Match | None:
    """The norm that has `node` as its only result, if there is one."""
    found = called(node)
    if found is None:
        return _written_out(node)
    has_more_results = any(map(found.arguments.get, ("return_sum", "return_stats")))
    return None if has_more_results or found.has("out", "out_scale", HALF) else found


def called(node: Node) -> Match | None:
    """The match for `node` alone, if it calls one of PyTorch's norm functions or one of ours."""
    if node.op != "call_function":
        return None
    if is_ours(node):
        function = str(node.args[0])
        arguments = bind(node, "name", *_PARAMETERS[function])
    elif node.target in _TARGETS:
        function, names = _TARGETS[node.target]
        arguments = bind(node, *names)
    else:
        return None
    for name in ("name", "cudnn_enable", "cudnn_enabled", dynamo.COPIES_INPUT):
        arguments.pop(name, None)
    return Match(function, arguments, (node,), node)


def is_ours(node: Node) -> bool:
    """Whether the model has called one of our functions or modules at `node`."""
    return node.target in dynamo.NODES


def _written_out(node: Node) -> Match | None:
    """Match a norm written as `x * rsqrt(mean(x ** 2) + eps)`, or as `x / sqrt(...)`.

    It is a layer norm if `x` is itself some input less its mean.
    """
    for x, root in operand_pairs(node, "mul"):
        if _power(root) == -0.5 and (found := _scaled_by_root(node, x, root)):
            return found
    for x, root in operand_pairs(node, "div", "truediv")[:1]:
        if _power(root) == 0.5:
            return _scaled_by_root(node, x, root)
    return None


def _scaled_by_root(node: Node, x: Any, root: Node) -> Match | None:
    """Match `node`, which scales `x` by `root`, if that is a root of `mean(x ** 2) + eps`."""
    total: Any = root.args[0]
    for spread, eps in operand_pairs(total, "add"):
        if is_number(eps) and is_float(x) and (axes := _reduced_axes(spread)):
            found = _layer(x, spread, axes) or _rms(x, spread)
            if found is None:
                return None
            # Unlike PyTorch's norms, standardize keeps the memory order, as these operations do.
            arguments = {"input": found.input, "axes": axes, "eps": eps, "center": found.center}
            return Match("standardize", arguments, (*found.nodes, spread, total, root, node), node)
    return None


class _Spread(NamedTuple):
    """What a variance or a mean square is taken of."""

    input: Node
    center: bool
    nodes: tuple[Node, ...]  # Those between the input and the reduction.


def _rms(x: Node, spread: Node) -> _Spread | None:
    square: Any = spread.args[0]
    if operation(spread) != "mean" or _power(square) != 2:
        return None
    if (squared := square.args[0]) is x:
        return _Spread(x, False, (square,))
    # T5 upcasts only the copy of x that it squares.
    return _Spread(x, False, (squared, square)) if upcast_source(squared) is x else None


def _layer(deviation: Node, spread: Node, axes: Shape) -> _Spread | None:
    terms = operand_pairs(deviation, "sub")
    if not terms or stock_name(deviation) != "sub":
        return None
    x, mean = terms[0]
    if operation(mean) != "mean" or mean.args[0] is not x or _reduced_axes(mean) != axes:
        return None
    source: Any = spread.args[0]
    if operation(spread) == "var":
        return _Spread(x, True, (mean, deviation)) if source is x else None
    # The deviation may have been computed a second time for the variance.
    again: Any = source.args[0] if _power(source) == 2 else None
    if operand_pairs(again, "sub")[:1] != terms[:1] or stock_name(again) != "sub":
        return None
    return _Spread(x, True, tuple(dict.fromkeys((mean, deviation, again, source))))


def _reduced_axes(node: Any) -> Shape | None:
    """The axes of a mean or a biased variance that keeps them, or None for any other node."""
    if operation(node) not in ("mean", "var") or not node.args:
        return None
    if operation(node) == "mean":
        given = bind(node, "input", "dim", "keepdim")
    else:
        given = bind(node, "input", "dim", "unbiased", "keepdim")
        if given.get("correction", given.get("unbiased", True)) not in (0, False):
            return None
    axes: Any = given.get("dim", given.get("axis"))
    axes = (axes,) if isinstance(axes, int) else axes
    if given.get("keepdim", given.get("keepdims")) is not True or "dtype" in given:
        return None
    are_integers = isinstance(axes, tuple | list) and {type(axis) for axis in axes} == {int}
    return tuple(axes) if are_integers else None


def _power(node: Any) -> float | None:
    """The power that `node` raises its first argument to."""
    name = operation(node)
    if name is None or not node.args or not is_float(node.args[0]):
        return None
    if operand_pairs(node, "pow"):
        return node.args[1] if type(value(node.args[1])) in (int, float) else None
    if operand_pairs(node, "mul") and node.args[0] is node.args[1]:
        return 2
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(name)
