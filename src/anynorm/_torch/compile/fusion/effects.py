"""Checking that a fusion does not change what the program does.

The fused call takes the place of a match's last node. So the earlier nodes run later than they did,
their results vanish, and their in-place writes no longer happen.
"""

import inspect
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ...._dispatch.request import KEEPS_OUTPUT
from ...._plan import saving
from ...._plan.operands import DIFFERENTIABLE, RUNNING, argument
from ... import compat
from . import patterns
from .graph import bind, cast_source, is_float, stock_name, value
from .match import Match

Memory = frozenset[Hashable]  # A set of storages.

USED_ELSEWHERE = "something else uses an intermediate result"

# These change a tensor's shape in place, so the example values of earlier nodes become wrong.
_RESHAPING = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


def reshapes_in_place(graph: Graph) -> bool:
    # An assignment to `data` comes as a call of the unbound `Tensor.set_`.
    return any(
        stock_name(node) in _RESHAPING or node.target is torch.Tensor.set_ for node in graph.nodes
    )


def order_mutations(graph: Graph) -> None:
    """Make the nodes after `y.relu_()` use that call's result instead of `y`.

    A node's users are then exactly the nodes that see its value.
    """
    for node in graph.nodes:
        target = node.args[0] if is_in_place(node) else None
        if isinstance(target, Node) and is_float(node) and value(node) is value(target):
            target.replace_all_uses_with(node, node.__lt__)


class Effects:
    """Which storages the nodes of a graph read and write, and so which fusions are safe."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.memory, self.writes = cache(self._memory), cache(self._writes)
        # The dtype of each storage that comes from outside the graph.
        self.inputs = {
            storage: tensor.dtype
            for node in graph.nodes
            if node.op in ("placeholder", "get_attr")
            for tensor, storage in _storages(node)
        }

    def objection(self, match: Match) -> str | None:
        """Why the nodes of `match` cannot safely be replaced by one call, or None if they can."""
        inside = set(match.nodes)
        mutations = [node for node in match.nodes if is_in_place(node)]
        if not inside.isdisjoint(match.operands()) or not all(
            self._has_no_outside_users(node, match) for node in inside - {match.result}
        ):
            return USED_ELSEWHERE
        for node in match.nodes:
            if obstacle := self._obstacle(node, match):
                return obstacle
        if not all(map(self._can_drop_write, mutations)):
            return "it works in place on an input of the graph, or on a tensor that has a view"
        if not self._saved_operands_survive(match):
            return "backward would need a tensor that is written to later"
        if any(map(_keeps_old_history, mutations)):
            return "it works in place under no_grad, on a tensor that requires a gradient"
        total = value(match.sum)
        if match.sum and total.requires_grad and _escapes(match.sum, total):
            return "its sum leaves the graph, where other code may ask for its gradient"
        return None

    def is_seen_outside(self, node: Node) -> bool:
        """Whether the memory of `node` comes from outside the graph, or is returned from it."""
        (output,) = self.graph.find_nodes(op="output")
        return not self.memory(node).isdisjoint({*self.inputs, *self._reads(output)})

    def aliases(self, node: Node) -> list[Node]:
        """The nodes whose values share memory with that of `node`."""
        return [each for each in self.graph.nodes if self.memory(each) & self.memory(node)]

    def _has_no_outside_users(self, node: Node, match: Match) -> bool:
        """Whether only the match uses `node`. A returned sum may have users after the match too."""
        others = set(node.users).difference(match.nodes)
        return all(node is match.sum and user > match.result for user in others)

    def _obstacle(self, node: Node, match: Match) -> str | None:
        """Why `node` cannot move down to the match's result, past the nodes in between."""
        reads, writes = self._reads(node), self.writes(node)
        dtypes = {self.inputs[storage] for storage in reads if storage in self.inputs}
        for other in nodes_between(node, match.result):
            if other in match.nodes:
                continue
            changed = self.writes(other)
            if changes_modes(other):
                return "grad mode or autocast may change in between"
            if changed & reads or writes & self._reads(other):
                return "a tensor is written to, and used in between"
            if _may_communicate(node) and _may_communicate(other):
                # Collectives must keep their order, because another rank may fuse differently.
                return "the norm would move past something else that may communicate"
            # Two inputs of the graph may share memory in a later call, and no guard checks that. So
            # a write to one input counts as a write to all of its dtype. Running statistics are
            # exempt, or no norm could move past the one in a ResNet's shortcut.
            if not patterns.called(other) and any(self.inputs.get(s) in dtypes for s in changed):
                return "an input of the graph is written to in between"
        return None

    def _can_drop_write(self, mutation: Node) -> bool:
        """Whether nothing reads this in-place write later. The fused call does not make it."""
        target = self.writes(mutation)
        aliases = (n for n in self.graph.nodes if n < mutation and self.memory(n) & target)
        # A custom function or a hook may keep the tensor, and read it in backward.
        return target.isdisjoint(self.inputs) and not any(
            user > mutation or _is_opaque(user) for alias in aliases for user in alias.users
        )

    def _saved_operands_survive(self, match: Match) -> bool:
        """Whether no later node overwrites an operand that the fused call saves for backward.

        The stock operators may not have saved it, in which case the model is free to change it.
        """
        if not value(match.result).requires_grad:
            return True
        keywords = saved_keywords(match)
        memory = self._union([*match.operands(*keywords), *saved_results(match)])
        return not any(self.writes(node) & memory for node in nodes_between(match.result, None))

    def _reads(self, node: Node) -> Memory:
        return self._union(node.all_input_nodes)

    def _union(self, arguments: Iterable[Any]) -> Memory:
        return frozenset().union(*(self.memory(a) for a in arguments if isinstance(a, Node)))

    def _memory(self, node: Node) -> Memory:
        return frozenset(storage for _, storage in _storages(node))

    def _writes(self, node: Node) -> Memory:
        """The storages that `node` may write to."""
        if norm := patterns.called(node):
            given = norm.arguments
            updates = given.get("training", given.get("use_input_stats", True))
            names = ("out", *map(argument, RUNNING)) if updates else ("out",)
            return self._union(norm.operands(*names))
        name = stock_name(node)
        if name is None or "batch_norm" in name or "fake_quant" in name:
            # A custom operator or a subgraph may write to any of its arguments.
            return self._reads(node) if node.op != "output" else frozenset()
        written = [node.args[0] if is_in_place(node) else None, node.kwargs.get("out")]
        if name in ("embedding", "embedding_bag") and (given := _bound(node)).get("max_norm"):
            written.append(given["weight"])
        return self._union(compat.tree_leaves(written))


def saved_keywords(match: Match) -> list[str]:
    """The arguments that the fused call may save for backward.

    Fusion adds no mask and no statistics, so the original call has saved those too.
    """
    kept = saving.most_kept(match.problem)
    return [argument(name) for name in DIFFERENTIABLE if kept.get(name) == name]


def saved_results(match: Match) -> list[Node]:
    """The results of the fused call that it saves, although the stock operators may not."""
    found = [match.sum] if match.sum and saving.kept_input(match.problem) == "sum" else []
    if match.has(KEEPS_OUTPUT) and cast_source(match.result) is not None:
        found.append(match.result)  # The stock ReLU saves its result before the cast.
    return found


def _is_opaque(node: Node) -> bool:
    """Whether `node` hands its operands to code of which nothing is known."""
    return stock_name(node) is None and not patterns.called(node)


def _may_communicate(node: Node) -> bool:
    """Whether `node` may be a collective: a norm across ranks, or any unknown function."""
    if norm := patterns.called(node):
        return norm.has("process_group")
    return node.op.startswith("call") and stock_name(node) is None


def is_in_place(node: Node) -> bool:
    name = stock_name(node)
    if name is None or not node.args:
        return False
    if name.endswith("__"):
        return name == "__setitem__" or name.startswith("__i")
    if name.endswith("_") or name == "setitem":
        return True  # This includes `operator.and_`, which at worst prevents a fusion.
    return bool(_bound(node).get("inplace"))


def _bound(node: Node) -> dict[str, Any]:
    """The node's arguments by keyword. Positional ones are included only for a Python function."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return bind(node, *names)


def _keeps_old_history(mutation: Node) -> bool:
    """Whether `mutation` changes a tensor that requires a gradient while autograd is off.

    Such a tensor still passes gradients to what computed it, but the fused call's result would not.
    """
    if not value(mutation).requires_grad:
        return False
    node = mutation
    while (node := node.prev).op != "root":
        if node.target is compat.SET_GRAD_ENABLED:
            return not node.args[0]
        if node.target is compat.ENTER_INFERENCE_MODE:
            return True
    return not torch.is_grad_enabled()


def _escapes(node: Node, tensor: torch.Tensor) -> bool:
    """Whether other code gets `tensor` itself from `node`, and so may ask for its gradient.

    The fused call returns the sum beside the norm's result, instead of computing one from the
    other. So the gradient seen at the sum lacks the part that comes through the norm.
    """
    return any(
        stock_name(user) in ("retain_grad", "register_hook")
        or _is_opaque(user)
        or (_passes_on(user, tensor) and _escapes(user, tensor))
        for user in node.users
    )


def _passes_on(node: Node, tensor: torch.Tensor) -> bool:
    """Whether this very tensor is among the results, as it may be of `contiguous`."""
    return any(result is tensor for result in compat.tree_leaves(value(node)))


def changes_modes(node: Node) -> bool:
    """Whether `node` may enter or leave `no_grad`, autocast or a stream.

    Such calls are recognized by neither taking nor returning a tensor or a symbolic number.
    """
    if node.target is compat.LOG_API_USAGE:  # A module has been built, as `ACT2FN[name]` does.
        return False
    data = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    involved = compat.tree_leaves([value(each) for each in (node, *node.all_input_nodes)])
    return node.op.startswith("call") and not any(isinstance(each, data) for each in involved)


def nodes_between(first: Node, last: Node | None) -> Iterator[Node]:
    """The nodes strictly between two nodes, or all those after `first` if `last` is None."""
    node = first
    while node is not last and node.op != "output":
        node = node.next
        if node is not last:
            yield node


def _storages(node: Node) -> Iterator[tuple[torch.Tensor, Hashable]]:
    for tensor in compat.tree_leaves(value(node)):
        if isinstance(tensor, compat.FakeTensor) and tensor.layout == torch.strided:
            yield tensor, StorageWeakRef(tensor.untyped_storage())
