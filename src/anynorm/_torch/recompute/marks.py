"""Telling AOTAutograd to compute a node again in backward, instead of saving its result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from .. import compat, meta

# Their operators write to nothing, once AOTAutograd has made a graph functional.
_TRUSTED_NAMESPACES = ("aten", "prims", "anynorm")


def mark(node: Node) -> None:
    """Give `node` the mark of checkpointing. A node of Dynamo's hands it on to its operators."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)


@contextmanager
def marking(like: Tensor) -> Iterator[list[Node]]:
    """Mark the operators that are traced inside, if their results have as many values as `like`.

    The list that is yielded gets the marked nodes.
    """
    marked: list[Node] = []
    if (tracing := get_proxy_mode()) is None:
        yield marked
        return
    nodes = tracing.tracer.graph.nodes
    before = next(iter(reversed(nodes)))
    yield marked
    for node in takewhile(lambda node: node is not before, reversed(nodes)):
        result = node.meta.get("val")
        if isinstance(result, Tensor) and meta.layout(result).size == meta.layout(like).size:
            mark(node)
            marked.append(node)


def review_in_backward(y: Tensor, marked: list[Node]) -> None:
    """Call `unmark_if_exposed` when the backward pass of `y` is traced."""
    if marked and y.grad_fn is not None:
        y.grad_fn.register_prehook(lambda gradients: unmark_if_exposed(marked))


def unmark_if_exposed(marked: list[Node]) -> None:
    """Have the results saved after all, if an outside operator gets one of them or of their inputs.

    Such an operator may write to an argument without declaring it. By the time that a node's
    backward is traced, the graph has all that uses the node.
    """
    marked = list(marked)
    for node in marked:  # It grows by the activations that the back end has marked after them.
        marked += [user for user in node.users if _is_marked(user) and user not in marked]
    inputs = [each for node in marked for each in node.all_input_nodes]
    if any(map(_is_outside_operator, _users_of_memory([*marked, *inputs]))):
        for node in marked:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_marked(node: Node) -> bool:
    return node.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE


def _users_of_memory(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes that take one of `nodes`, or a tensor on the same storage."""
    pending, seen = list(nodes), set[Node]()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield from node.users
            storages = _storages(node)
            neighbours = (*node.users, *node.all_input_nodes)
            pending += [each for each in neighbours if not storages.isdisjoint(_storages(each))]


def _storages(node: Node) -> set[Any]:
    values = compat.tree_leaves(node.meta.get("val"))
    return {each.untyped_storage() for each in values if isinstance(each, Tensor)}


def _is_outside_operator(node: Node) -> bool:
    target = node.args[1] if node.target is compat.WITH_EFFECTS else node.target
    # Python's own functions, such as `getitem`, have no namespace.
    return getattr(target, "namespace", "aten") not in _TRUSTED_NAMESPACES
