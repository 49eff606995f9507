"""Running the regions that Dynamo has made graphs of their own, as the stock model runs them.

Dynamo wraps such a region in a higher-order operator, and expects AOTAutograd to come next. Run as
they are, some of these operators give wrong gradients. So each is either known to be right, or is
turned back into what the model called. A graph with any other is for AOTAutograd.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from ..._plan.operands import RUNNING
from .. import compat
from ..untraced import untraced
from .fusion import patterns
from .fusion.graph import is_module_state, value
from .modes import leaving_modes_on_error
from .traced_function import apply_traced

_CHECKPOINTS = {"tag_activation_checkpoint", "wrap_activation_checkpoint"}
_RESTORED = {*_CHECKPOINTS, "autograd_function_apply", "invoke_subgraph", "register_hook"}
# The stock model runs these very operators in eager mode.
_RIGHT_AS_THEY_ARE = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention"),
    *("hints_wrapper", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}


def graphs(module: GraphModule) -> list[GraphModule]:
    """The graph itself, and those of its regions at any depth."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def can_run_eagerly(module: GraphModule) -> bool:
    names = {compat.higher_order_name(node) for _, node in _nodes(module)}
    return names <= {None, *_RESTORED, *_RIGHT_AS_THEY_ARE}


def checkpointed(module: GraphModule) -> set[GraphModule]:
    """The graphs that run inside a checkpoint."""
    return {each for body in _bodies(module, _CHECKPOINTS) for each in graphs(body)}


def selectively_checkpointed(module: GraphModule) -> set[GraphModule]:
    bodies = filter(compat.checkpoint_context, _bodies(module, _CHECKPOINTS))
    return {each for body in bodies for each in graphs(body)}


def has_shared_region(module: GraphModule) -> bool:
    """Whether one graph stands for several calls, as under `nested_compile_region`."""
    bodies = _bodies(module, {"invoke_subgraph"})
    return len(set(bodies)) < len(bodies)


def eager_forward(module: GraphModule) -> Callable[..., Any]:
    """Restore the regions of a graph that `can_run_eagerly`, and give the function that runs it."""
    state = _module_state(module)

    @cache
    def forward_of(owner: GraphModule) -> Callable[..., Any]:
        for node in owner.graph.nodes:
            name = compat.higher_order_name(node)
            if name in _CHECKPOINTS:
                body, operands = _body(owner, node), node.args[1:]
                is_state = [id(value(operand)) in state for operand in operands]
                node.target, node.args = _checkpointing(forward_of(body), is_state, body), operands
            elif name == "invoke_subgraph":
                # Its backward pass runs the region again, with other random numbers.
                node.target, node.args = forward_of(_body(owner, node)), node.args[2:]
            elif name == "autograd_function_apply" and "saved_for_backward_idx" in node.kwargs:
                node.target = apply_traced
            elif name == "register_hook":
                node.target = _register_hook
        owner.recompile()
        return leaving_modes_on_error(owner)

    for each in graphs(module):  # The branches of a `cond` may have regions too.
        forward_of(each)
    return forward_of(module)


def _checkpointing(
    forward: Callable[..., Any], is_state: list[bool], body: GraphModule
) -> Callable[..., Any]:
    """A real `checkpoint` around `forward`, which takes the node's operands and options.

    Dynamo passes a region its modules' parameters and buffers too. The stock model does not pass
    them to `checkpoint`, which would save them, and refuse running statistics that have moved.
    """
    context_fn = compat.checkpoint_context(body)
    context: dict[str, Any] = {} if context_fn is None else {"context_fn": context_fn}
    places = [place for place, flag in enumerate(is_state) if not flag]

    def run_region(state: dict[int, Any], *arguments: Any) -> Any:
        operands = state | dict(zip(places, arguments, strict=True))
        return untraced(forward, *(operands[place] for place in sorted(operands)))

    def run_checkpointed(*operands: Any, **options: Any) -> Any:
        state = {place: operands[place] for place, flag in enumerate(is_state) if flag}
        arguments = [operands[place] for place in places]
        return checkpoint(partial(run_region, state), *arguments, **options, **context)

    return run_checkpointed


def _register_hook(tensor: Tensor, hook: GraphModule, *captured: Any) -> Tensor:
    """The first pass of a reentrant checkpoint records no gradients, although Dynamo's did."""
    if tensor.requires_grad or torch.is_grad_enabled():
        tensor.register_hook(lambda gradient: hook.forward(gradient, *captured))
    return tensor


def _module_state(module: GraphModule) -> set[int]:
    """The `id` of the example of each parameter and buffer. A region's input has the same one."""
    state = []
    for _, node in _nodes(module):
        if is_module_state(node):
            state.append(node)
        elif norm := patterns.called(node):
            state += norm.operands(*RUNNING)
    return {id(value(node)) for node in state if isinstance(value(node), Tensor)}


def _nodes(module: GraphModule) -> Iterator[tuple[GraphModule, Node]]:
    return ((each, node) for each in graphs(module) for node in each.graph.nodes)


def _bodies(module: GraphModule, operators: set[str]) -> list[GraphModule]:
    return [
        _body(owner, node)
        for owner, node in _nodes(module)
        if compat.higher_order_name(node) in operators
    ]


def _body(owner: GraphModule, node: Node) -> GraphModule:
    attribute: Any = node.args[0]
    return attrgetter(attribute.target)(owner)
