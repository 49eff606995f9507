"""A call of a norm function, and the nodes that it could replace."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ...._backends import missing_backend
from ...._dispatch.functions import FUNCTIONS
from ...._dispatch.request import read_arrays, read_request
from ...._plan.problem import Problem
from ... import compat
from ...meta import check_traced
from ...tensors import DTYPES
from ..dynamo import restore
from .graph import operation, same_shape, value


class Derived:
    """A small tensor that the fused call needs but the graph lacks, such as a reshaped weight.

    It stands for `args[0].method(*args[1:])`, and becomes a node only if the match is used.
    """

    def __init__(self, method: str, *args: Any) -> None:
        self.method, self.args = method, args
        receiver, *rest = map(example, args)
        self.value = getattr(receiver, method)(*rest)

    def emit(self, graph: Graph) -> Node:
        node = graph.call_method(self.method, tuple(emitted(arg, graph) for arg in self.args))
        node.meta["example_value"] = self.value
        return node


@dataclass(frozen=True)
class Match:
    """The nodes of a norm and its neighbours, and the one call that computes the same."""

    function: str
    arguments: dict[str, Any]  # By keyword; a tensor is a `Node` or `Derived`.
    nodes: tuple[Node, ...]
    result: Node  # The last of the nodes.
    sum: Node | None = None  # The addition whose result `return_sum` supplies.

    def before(self, *nodes: Node, **arguments: Any) -> "Match":
        """This match with `nodes` added in front, and with `arguments` updated."""
        return replace(self, arguments=self.arguments | arguments, nodes=(*nodes, *self.nodes))

    def then(self, node: Node, **arguments: Any) -> "Match":
        """This match with `node` as its new result, and with `arguments` updated."""
        nodes = (*self.nodes, node)
        return replace(self, arguments=self.arguments | arguments, nodes=nodes, result=node)

    def has(self, *names: str) -> bool:
        """Whether any of the named arguments is given."""
        return any(self.arguments.get(name) is not None for name in names)

    def operands(self, *names: str) -> list[Node]:
        """The nodes behind the named arguments, or behind all of them."""
        return [n for name in names or self.arguments for n in _nodes(self.arguments.get(name))]

    def with_dtype(self) -> "Match":
        """Casts, promotion and autocast have all had their say in the example's dtype."""
        nodes = (self.result, *self.operands("input", "pre_add", "pre_gate"))
        dtypes = {value(node).dtype for node in nodes}
        if dtypes in ({torch.float32}, {torch.float64}) and not self.has("out_dtype"):
            return self
        return self.before(out_dtype=value(self.result).dtype)

    @property
    def refusal(self) -> str | None:
        """Why no call computes the same as the nodes, or None if one does."""
        if isinstance(self._fused, str):
            return self._fused
        if not same_shape(self.result, self.arguments["input"]):
            return "the result is larger than the input"
        # An add in place, or one of a tensor without axes, does not promote as `pre_add` does.
        for node in self.nodes if self.has("pre_add") else ():
            is_sum = operation(node) == "add" and self.arguments["pre_add"] in node.args
            if is_sum and value(node).dtype != DTYPES[self._fused.sum_dtype]:
                return "its sum has another dtype than pre_add would give"
        return None

    @property
    def problem(self) -> Problem:
        """The call of a match that has no `refusal`."""
        assert isinstance(self._fused, Problem)
        return self._fused

    @cached_property
    def _fused(self) -> Problem | str:
        return self.with_dtype().validated()

    def validated(self) -> Problem | str:
        """The validated call, or else why the function would refuse it or has no kernel for it."""
        try:
            given = restore({name: example(each) for name, each in self.arguments.items()})
            arguments = FUNCTIONS[self.function].arguments(**given)
            arrays = read_arrays(self.function, arguments)
            for tensor in arrays.values():
                if type(tensor) is not compat.FakeTensor:
                    return f"an operand is a {type(tensor).__name__}"
            request = read_request(self.function, arguments, arrays)
            missing = missing_backend(arrays["x"].device, request.backend)
            return missing or check_traced(request, arrays)
        except (TypeError, ValueError) as error:
            return str(error)


def example(argument: Any) -> Any:
    """The argument with each node and `Derived` replaced by its example value."""

    def each(leaf: Any) -> Any:
        found = leaf.value if isinstance(leaf, Derived) else value(leaf)
        # Taking a symbolic float's value any other way would specialise the graph on it.
        return compat.example_float(found) if isinstance(found, torch.SymFloat) else found

    return map_aggregate(argument, each)


def emitted(argument: Any, graph: Graph) -> Any:
    """The argument as the graph can take it: a `Derived` is added to `graph` as a node."""
    return argument.emit(graph) if isinstance(argument, Derived) else argument


def _nodes(argument: Any) -> list[Node]:
    if isinstance(argument, Derived):
        argument = argument.args
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, tuple | list):
        return [node for each in argument for node in _nodes(each)]
    return [argument] if isinstance(argument, Node) else []
