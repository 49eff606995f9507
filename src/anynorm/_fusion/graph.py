"""Reading the nodes of Dynamo's graph."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._frameworks.torch import compat
from .._frameworks.torch.tensors import DTYPES

# Their functions change an argument only if their name or their keywords say so.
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
    """What an argument was while tracing; for a tensor, a fake one."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def spelling(node: Any) -> str | None:
    """The name of a stock function or method, with `+=` and its kin as `add_`."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or getattr(node.target, "__module__", None) not in _STOCK:
        return None
    name = getattr(node.target, "__name__", "")
    return _AUGMENTED.get(name, name)


def operation(node: Any) -> str | None:
    """The same name for an operation in place and out of place; None if it has an `out`."""
    name = spelling(node)
    return None if name is None or "out" in node.kwargs else name.removesuffix("_")


def bind(node: Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def pair(node: Any, *operations: str) -> list[tuple[Any, Any]]:
    """The two operands of a plain binary operation, in both orders; for any other node, none."""
    if operation(node) not in operations or len(node.args) != 2 or node.kwargs:
        return []
    first, second = node.args
    return [(first, second), (second, first)]


def is_float(argument: Any) -> bool:
    found = value(argument)
    return isinstance(found, torch.Tensor) and found.dtype in DTYPES.values()


def is_number(argument: Any) -> bool:
    return isinstance(value(argument), int | float | torch.SymFloat)


def same_shape(first: Any, second: Any) -> bool:
    """For all sizes that the graph may meet."""
    return statically_known_true(sym_eq(tuple(value(first).shape), tuple(value(second).shape)))


def cast_source(node: Any) -> Node | None:
    """What `node` converts to another float dtype, if that is all it does."""
    if spelling(node) not in _CASTS or "memory_format" in node.kwargs:
        return None
    source = node.args[0]
    if is_float(node) and is_float(source) and value(node).device == value(source).device:
        return source
    return None


def holds(wide: Any, narrow: Any) -> bool:
    """Whether every value of the second tensor's dtype is one of the first's."""
    return torch.promote_types(value(wide).dtype, value(narrow).dtype) == value(wide).dtype


def widened(node: Any) -> Node | None:
    source = cast_source(node)
    return source if source is not None and holds(node, source) else None
