"""The operands that a fused call may write its result over, which spares the caches a tensor.

Example values cannot prove that a tensor has no alias: `contiguous` or an idle dropout may copy an
example and return the real tensor itself. So only operators that are known by name are trusted.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ...._dispatch.request import DEAD, IN_MODEL
from ...._plan.operands import argument
from ...._plan.problem import Problem
from ... import activations, compat
from . import patterns
from .effects import changes_modes, is_in_place, nodes_between
from .graph import is_float, operation, stock_name, value
from .match import Match

# Unless they work in place, these return new memory, and keep no operand but for a gradient.
_ALLOCATE = {
    *(f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *(f"{name}_pool{rank}d" for name in ("avg", "max") for rank in (1, 2, 3)),
    *("linear", "matmul", "mm", "bmm", "addmm", "embedding", "interpolate", "pad", "cat", "clone"),
    *("add", "sub", "mul", "div", "truediv", *activations.BY_FUNCTION),
}
# These return their first operand's memory, or a copy of it.
_PASS_ON = {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "contiguous"}


def mark_dead_operands(graph: Graph) -> None:
    """Tell each fused call of one operand that it may overwrite, if it has any.

    The call itself checks that the real tensor has the dtype, shape and strides of its result.
    """
    for node in graph.nodes:
        if _is_fused(node) and (call := patterns.called(node)) and (name := _dead_operand(call)):
            node.update_kwarg(DEAD, name)


def _dead_operand(call: Match) -> str | None:
    for name in ("x", "residual"):
        operand: Any = call.arguments.get(argument(name))
        is_dead = call.operands().count(operand) == 1 and _dies_at(operand, call.result)
        problem = call.validated() if is_dead else None
        if isinstance(problem, Problem) and problem.specs[name] == problem.y:
            return name
    return None


def _dies_at(tensor: Node, last: Node) -> bool:
    """Whether the memory of `tensor` was made in this graph, and only `last` has a use for it."""
    others = [user for user in tensor.users if user is not last and stock_name(user) != "size"]
    if not all(user < last and _allocates(user) for user in others) or not _is_plain(last):
        return False
    # A tensor of inference mode, or of another stream, is not what `last` would have allocated.
    if any(map(changes_modes, nodes_between(tensor, last))):
        return False
    if stock_name(tensor) in _PASS_ON or (is_in_place(tensor) and operation(tensor) in _ALLOCATE):
        source: Any = tensor.args[0] if tensor.args else None
        return is_float(source) and _dies_at(source, tensor)
    return _allocates(tensor)


def _allocates(node: Any) -> bool:
    """Whether the result of `node` has memory of its own, and nothing keeps it or the operands."""
    if node.target is operator.getitem:
        # It picks the result or the sum from a pair. Of a single result, it makes a view.
        call = node.args[0]
        return isinstance(value(call), tuple) and _is_fused(call) and _is_plain(node)
    is_known = _is_fused(node) or (operation(node) in _ALLOCATE and not is_in_place(node))
    return is_known and _is_plain(node)


def _is_fused(node: Node) -> bool:
    """Whether the back end has made this call. It takes over an operand only after all its uses."""
    return IN_MODEL in node.kwargs


def _is_plain(node: Node) -> bool:
    """Whether autograd does not record `node`, and no tensor subclass runs it its own way."""
    results = compat.tree_leaves(value(node))
    operands = compat.tree_leaves([value(each) for each in node.all_input_nodes])
    tensors = [each for each in (*results, *operands) if isinstance(each, Tensor)]
    is_recorded = any(getattr(each, "requires_grad", False) for each in results)
    return not is_recorded and all(type(each) is compat.FakeTensor for each in tensors)
