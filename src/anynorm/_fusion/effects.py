"""Whether replacing nodes by one call, where the last of them stood, could be noticed."""

import inspect
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from .._frameworks.torch import compat
from . import patterns
from .graph import bind, is_float, spelling, value
from .match import Match

Memory = frozenset[Hashable]

# After one of these, the examples of earlier nodes no longer tell what their shapes were.
_RESHAPING = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


def reshapes_in_place(graph: Graph) -> bool:
    return any(spelling(node) in _RESHAPING for node in graph.nodes)


def order_mutations(graph: Graph) -> None:
    """After `y.relu_()`, let later nodes use that call's result, so that users tell the truth."""
    for node in graph.nodes:
        target = node.args[0] if _is_in_place(node) else None
        if isinstance(target, Node) and is_float(node) and value(node) is value(target):
            target.replace_all_uses_with(node, node.__lt__)


class Effects:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.memory, self.writes = cache(self._memory), cache(self._writes)
        self.inputs = {
            storage: tensor.dtype
            for node in graph.nodes
            if node.op in ("placeholder", "get_attr")
            for tensor, storage in _storages(node)
        }

    def allow(self, match: Match) -> bool:
        inside = set(match.nodes)
        return (
            inside.isdisjoint(match.operands())
            and all(self._is_private(node, match) for node in inside - {match.result})
            and all(self._can_wait(node, match) for node in inside)
            and all(self._is_unseen(node) for node in inside if _is_in_place(node))
            and self._stays_saved(match)
            and not any(_keeps_old_history(node) for node in inside if _is_in_place(node))
            and not (match.sum and value(match.sum).requires_grad and _escapes(match.sum))
        )

    def _is_private(self, node: Node, match: Match) -> bool:
        others = set(node.users).difference(match.nodes)
        return all(node is match.sum and user > match.result for user in others)

    def _can_wait(self, node: Node, match: Match) -> bool:
        reads, writes = self._reads(node), self.writes(node)
        dtypes = {self.inputs[storage] for storage in reads if storage in self.inputs}
        for other in _between(node, match.result):
            if other in match.nodes:
                continue
            changed = self.writes(other)
            if _changes_modes(other) or changed & reads or writes & self._reads(other):
                return False
            if _may_communicate(node) and _may_communicate(other):
                return False  # A rank with other sizes may fuse less, and must keep the same order.
            # Nothing guards against inputs that share memory in a later call. Only a norm's
            # running statistics are taken not to, or no shortcut of a ResNet could be passed.
            if not patterns.called(other) and any(self.inputs.get(s) in dtypes for s in changed):
                return False
        return True

    def _is_unseen(self, mutation: Node) -> bool:
        """The fused call leaves the target as it was, which nothing may be able to tell."""
        target = self.writes(mutation)
        aliases = (n for n in self.graph.nodes if n < mutation and self.memory(n) & target)
        return target.isdisjoint(self.inputs) and not any(
            user > mutation for alias in aliases for user in alias.users
        )

    def _stays_saved(self, match: Match) -> bool:
        """Backward reads operands that the stock operators may not have kept."""
        if not value(match.result).requires_grad:
            return True
        saved = [match.sum] if match.sum else match.operands("input", "pre_add")
        saved += match.operands("weight", "negative_slope")
        if match.has("activation"):
            saved += match.operands("bias", "residual")
        memory = self._union(saved)
        return not any(self.writes(node) & memory for node in _between(match.result, None))

    def _reads(self, node: Node) -> Memory:
        return self._union(node.all_input_nodes)

    def _union(self, arguments: Iterable[Any]) -> Memory:
        return frozenset().union(*(self.memory(a) for a in arguments if isinstance(a, Node)))

    def _memory(self, node: Node) -> Memory:
        return frozenset(storage for _, storage in _storages(node))

    def _writes(self, node: Node) -> Memory:
        if norm := patterns.called(node):
            given = norm.arguments
            updates = given.get("training", given.get("use_input_stats", True))
            names = ("out", "running_mean", "running_var") if updates else ("out",)
            return self._union(norm.operands(*names))
        name = spelling(node)
        if name is None or "batch_norm" in name or "fake_quant" in name:
            # A custom operator or a subgraph may write to any of its arguments.
            return self._reads(node) if node.op != "output" else frozenset()
        written = [node.args[0] if _is_in_place(node) else None, node.kwargs.get("out")]
        if name in ("embedding", "embedding_bag") and (given := _bound(node)).get("max_norm"):
            written.append(given["weight"])
        return self._union(compat.tree_leaves(written))


def _may_communicate(node: Node) -> bool:
    if norm := patterns.called(node):
        return norm.has("process_group")
    return node.op.startswith("call") and spelling(node) is None


def _is_in_place(node: Node) -> bool:
    name = spelling(node)
    if name is None or not node.args:
        return False
    if name.endswith("__"):
        return name == "__setitem__" or name.startswith("__i")
    if name.endswith("_") or name == "setitem":
        return True  # Also for `operator.and_`, which at worst costs a fusion.
    return bool(_bound(node).get("inplace"))


def _bound(node: Node) -> dict[str, Any]:
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return bind(node, *names)


def _keeps_old_history(mutation: Node) -> bool:
    """Changed under `no_grad`, a tensor still passes gradients to what made it; a new one won't."""
    if not value(mutation).requires_grad:
        return False
    node = mutation
    while (node := node.prev).op != "root":
        if node.target is compat.SET_GRAD_ENABLED:
            return not node.args[0]
        if node.target is compat.ENTER_INFERENCE_MODE:
            return True
    return not torch.is_grad_enabled()


def _escapes(node: Node) -> bool:
    """Whether other code gets this very tensor, and so may ask for its gradient.

    A returned sum is the sibling of the norm's result, so its gradient lacks the norm's share.
    """
    return any(
        spelling(user) in ("retain_grad", "register_hook")
        or (spelling(user) is None and not patterns.called(user))
        or (value(user) is value(node) and _escapes(user))
        for user in node.users
    )


def _changes_modes(node: Node) -> bool:
    """Entering `no_grad`, autocast or a stream neither takes nor gives a tensor."""
    data = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    involved = compat.tree_leaves([value(each) for each in (node, *node.all_input_nodes)])
    return node.op.startswith("call") and not any(isinstance(each, data) for each in involved)


def _between(first: Node, last: Node | None) -> Iterator[Node]:
    node = first
    while node is not last and node.op != "output":
        node = node.next
        if node is not last:
            yield node


def _storages(node: Node) -> Iterator[tuple[torch.Tensor, Hashable]]:
    for tensor in compat.tree_leaves(value(node)):
        if isinstance(tensor, compat.FakeTensor) and tensor.layout == torch.strided:
            yield tensor, StorageWeakRef(tensor.untyped_storage())
