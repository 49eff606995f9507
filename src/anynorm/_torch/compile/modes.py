"""Leaving autocast and other modes when an exception passes through a graph.

Dynamo turns a `with` block into two nodes, and an exception between them skips the second. That
happens in ordinary training, since `checkpoint` stops its recomputation with an exception. Autocast
would then never clear its cache again, and the model would go on with the weights of that step.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .. import compat
from .fusion.effects import changes_modes


def leaving_modes_on_error(module: GraphModule) -> Callable[..., Any]:
    """A function that runs the graph, and after an exception still runs its remaining switches."""

    def run_graph(*inputs: Any) -> Any:
        return module.forward(*inputs)

    # Nothing is saved without gradients, and `checkpoint` restores grad mode by itself.
    if all(
        node.target is compat.SET_GRAD_ENABLED for node in filter(_is_switch, module.graph.nodes)
    ):
        return run_graph

    # It gets a further input, and Dynamo goes on reading those of its own graph.
    graph = copy.deepcopy(module.graph)
    switches = list(filter(_is_switch, graph.nodes))
    with graph.inserting_before(next(iter(graph.nodes))):
        record = graph.placeholder("switched")
    for node in switches:
        with graph.inserting_after(node):
            graph.call_function(operator.setitem, (record, node.name, node))
    recording = GraphModule(module, graph)

    def run_and_leave_modes(*inputs: Any) -> Any:
        results: dict[str, Any] = {}
        try:
            return recording.forward(results, *inputs)
        except BaseException:
            for node in switches[len(results) :]:
                # A `vmap` that is entered only to be left may have any size.
                args = map_arg(node.args, lambda source: results.get(source.name, 1))
                switch: Any = node.target
                results[node.name] = switch(*args, **node.kwargs)
            raise

    return run_and_leave_modes


def _is_switch(node: Node) -> bool:
    """Whether `node` enters or leaves a mode, and needs the results of no other kind of node."""
    if compat.enters_vmap(node):
        return True
    is_call = node.op == "call_function" and changes_modes(node)
    return is_call and all(map(_is_switch, node.all_input_nodes))
