"""Finding norms: calls of PyTorch's functions or ours, and RMS norms that are written out."""

from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional as F

from .. import functional
from .._dispatch import dynamo
from .._dispatch.functions import FUNCTIONS
from .graph import bind, is_float, is_number, operand_pairs, operation, upcast_source, value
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
    return None if any(map(found.arguments.get, ("return_sum", "return_stats", "out"))) else found


def called(node: Node) -> Match | None:
    """The match for `node` alone, if it calls one of PyTorch's norm functions or one of ours."""
    if node.op != "call_function":
        return None
    if node.target in (dynamo.norm, dynamo.module_norm):
        function = str(node.args[0])
        arguments = bind(node, "name", *_PARAMETERS[function])
    elif node.target in _TARGETS:
        function, names = _TARGETS[node.target]
        arguments = bind(node, *names)
    else:
        return None
    for name in ("name", "cudnn_enable", "cudnn_enabled"):
        arguments.pop(name, None)
    return Match(function, arguments, (node,), node)


def _written_out(node: Node) -> Match | None:
    """Match an RMS norm written as `x * rsqrt(mean(x ** 2) + eps)`, or as `x / sqrt(...)`."""
    for x, root in operand_pairs(node, "mul"):
        if _power(root) == -0.5 and (found := _rms(node, x, root)):
            return found
    for x, root in operand_pairs(node, "div", "truediv")[:1]:
        if _power(root) == 0.5:
            return _rms(node, x, root)
    return None


def _rms(node: Node, x: Any, root: Node) -> Match | None:
    """Match `node`, which scales `x` by `root`, if that is a root of `mean(x ** 2) + eps`."""
    total: Any = root.args[0]
    terms = [
        t for t in operand_pairs(total, "add") if operation(t[0]) == "mean" and is_number(t[1])
    ]
    if not terms:
        return None
    mean, eps = terms[0]
    given = bind(mean, "input", "dim", "keepdim")
    square, axes = given["input"], given.get("dim", given.get("axis"))
    keeps = given.get("keepdim", given.get("keepdims"))
    if keeps is not True or "dtype" in given or _power(square) != 2 or not is_float(x):
        return None
    axes = (axes,) if isinstance(axes, int) else axes
    if not isinstance(axes, tuple | list) or {type(axis) for axis in axes} != {int}:
        return None
    # T5 upcasts only the copy of x that it squares.
    squared = square.args[0]
    cast = () if squared is x else (squared,)
    if cast and upcast_source(squared) is not x:
        return None
    # Unlike rms_norm, standardize keeps the memory order, as these operations do.
    arguments = {"input": x, "axes": tuple(axes), "eps": eps, "center": False}
    return Match("standardize", arguments, (*cast, square, mean, total, root, node), node)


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
