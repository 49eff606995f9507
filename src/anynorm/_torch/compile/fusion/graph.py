"""Helpers that read the nodes of Dynamo's graph."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...._plan.dtypes import FLOATS
from ... import compat
from ...tensors import DTYPES

# A function from these modules mutates an argument only if its name or its keywords say so.
_STOCK = {"_operator", "builtins", "math", *compat.STOCK_MODULES}
_AUGMENTED = {
    "i" + name: name + "_"
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}


def value(argument: Any) -> Any:
    """The example value of a node, such as a fake tensor. Constants pass through."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def stock_name(node: Any) -> str | None:
    """The name of the Python or PyTorch function or method that `node` calls, or else None.

    Augmented assignments get PyTorch's in-place names, so `+=` is "add_".
    """
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or getattr(node.target, "__module__", None) not in _STOCK:
        return None
    name = getattr(node.target, "__name__", "")
    return _AUGMENTED.get(name, name)


def operation(node: Any) -> str | None:
    """Like `stock_name`, but without the in-place underscore, and None for a call with `out`."""
    name = stock_name(node)
    return None if name is None or "out" in node.kwargs else name.removesuffix("_")


def bind(node: Node, *names: str) -> dict[str, Any]:
    """The node's arguments by keyword, given the `names` of the positional ones."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def operand_pairs(node: Any, *operations: str) -> list[tuple[Any, Any]]:
    """The two operands in both orders, if `node` is one of these binary operations.

    The list is empty for any other node, and for a call with keywords such as `alpha`.
    """
    if operation(node) not in operations or len(node.args) != 2 or node.kwargs:
        return []
    first, second = node.args
    return [(first, second), (second, first)]


def is_float(argument: Any) -> bool:
    found = value(argument)
    return isinstance(found, torch.Tensor) and found.dtype in map(DTYPES.get, FLOATS)


def is_module_state(node: Node) -> bool:
    """Whether `node` is a parameter, a buffer or another attribute of a module."""
    is_parameter = isinstance(value(node), torch.nn.Parameter)
    return is_parameter or node.op == "get_attr" or compat.is_read_from_module(node)


def is_number(argument: Any) -> bool:
    return isinstance(value(argument), int | float | torch.SymFloat)


def same_shape(first: Any, second: Any) -> bool:
    """Whether two nodes have equal shapes for all values of the graph's symbolic sizes."""
    return statically_known_true(sym_eq(tuple(value(first).shape), tuple(value(second).shape)))


def cast_source(node: Any) -> Node | None:
    """What `node` converts to another float dtype, if that is all it does."""
    if stock_name(node) not in _CASTS or "memory_format" in node.kwargs:
        return None
    source = node.args[0]
    if is_float(node) and is_float(source) and value(node).device == value(source).device:
        return source
    return None


def dtype_holds(wide: Any, narrow: Any) -> bool:
    """Whether the dtype of `wide` can represent every value of the dtype of `narrow`."""
    return torch.promote_types(value(wide).dtype, value(narrow).dtype) == value(wide).dtype


def upcast_source(node: Any) -> Node | None:
    """What `node` converts to another float dtype, if that conversion loses nothing."""
    source = cast_source(node)
    return source if source is not None and dtype_holds(node, source) else None
