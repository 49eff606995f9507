"""`torch.compile(model, backend="anynorm")`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import functional
from .._dispatch import dynamo
from .._frameworks.torch import compat, meta
from .._frameworks.torch.allocation import run_in_model
from .._frameworks.torch.hooks import recomputing
from .._frameworks.torch.tensors import DTYPES
from .._plan.problem import Problem
from .._plan.spec import Shape, TensorSpec
from . import patterns, rules
from .effects import Effects, order_mutations, reshapes_in_place
from .graph import operation, same_shape, value
from .match import Match, emitted

# These take any memory order, and return no view.
_PASSES_ORDER_ON = {"pad", "interpolate", "add", *rules.ACTIVATIONS}
_CONVOLUTIONS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}


def compile_graph(
    module: GraphModule,
    inputs: list[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Replace each norm and its neighbours by one call. Further options are Inductor's."""
    if mode is not None:
        raise ValueError(
            f"backend='anynorm' got mode={mode!r}, but modes are Inductor's; pass "
            f"options={{'inductor': True, **{compat.INDUCTOR_MODE_OPTIONS}({mode!r})}}"
        )
    options = dict(options or {})
    inductor, recompute = options.pop("inductor", False), options.pop("recompute", False)
    if options and not inductor:
        raise ValueError(
            f"backend='anynorm' got the options {sorted(options)}, but takes only 'inductor', "
            "'recompute', and Inductor's own when 'inductor' is true"
        )
    for each in module.modules():  # Checkpointed regions and branches are graphs of their own.
        if isinstance(each, GraphModule):
            rewrite(each.graph, direct=not inductor)
            each.recompile()
    if not inductor:
        forward = recomputing()(module.forward) if recompute else module.forward
        return lambda *inputs: run_in_model(forward, inputs, {})
    return compat.compile_with_inductor(module, inputs, options)


def rewrite(graph: Graph, direct: bool) -> None:
    if compat.lack_for_graphs() or reshapes_in_place(graph):
        return
    order_mutations(graph)
    effects, replaced = Effects(graph), set[Node]()

    def is_possible(match: Match) -> bool:
        return _problem(match) is not None and effects.allow(match)

    for node in list(graph.nodes):
        match = None if node in replaced else patterns.find(node)
        if match is None or not is_possible(match):
            continue
        for grow in (rules.after, rules.before):
            while larger := next(filter(is_possible, grow(match)), None):
                match = larger
        _replace(graph, match, direct)
        replaced.update(match.nodes)
    graph.lint()


def _with_dtype(match: Match) -> Match:
    """Casts, promotion and autocast have all had their say in the example's dtype."""
    dtypes = {value(node).dtype for node in (match.result, *match.operands("input", "pre_add"))}
    if dtypes in ({torch.float32}, {torch.float64}) and not match.has("out_dtype"):
        return match
    return match.before(out_dtype=value(match.result).dtype)


def _problem(match: Match) -> Problem | None:
    problem = _with_dtype(match).problem()
    if problem is None or not same_shape(match.result, match.arguments["input"]):
        return None
    # An add in place, or one of a tensor without axes, does not promote as `pre_add` does.
    for node in match.nodes if match.has("pre_add") else ():
        is_sum = operation(node) == "add" and match.arguments["pre_add"] in node.args
        if is_sum and value(node).dtype != DTYPES[problem.sum_dtype]:
            return None
    return problem


def _replace(graph: Graph, match: Match, direct: bool) -> None:
    problem, match = _problem(match), _with_dtype(match)
    assert problem is not None
    with graph.inserting_before(match.result):
        arguments = {name: emitted(each, graph) for name, each in match.arguments.items()}
        if direct and dynamo.restore(arguments) == arguments:
            call = graph.call_function(getattr(functional, match.function), (), arguments)
        else:
            call = graph.call_function(dynamo.norm, (match.function,), arguments)
        olds = [match.result] if match.sum is None else [match.result, match.sum]
        for index, old in enumerate(olds):
            new = graph.call_function(operator.getitem, (call, index)) if match.sum else call
            new.meta = dict(old.meta)
            if (order := _order_needed(old, problem.y)) is not None:
                new = graph.call_function(meta.arrange, (new, order))
                new.meta = dict(old.meta)
            old.replace_all_uses_with(new, lambda user: user not in match.nodes)
    for node in sorted(match.nodes, reverse=True):
        graph.erase_node(node)


def _order_needed(node: Node, ours: TensorSpec) -> Shape | None:
    """The rest of the graph was traced for the stock result's strides, and may `view` it."""
    stock = meta.layout(value(node))
    return None if stock.steps == ours.steps or _takes(node, ours.order) else stock.order


def _takes(node: Node, order: Shape) -> bool:
    """Whether every use ends in a convolution whose result has this order in any case."""
    return all(
        meta.layout(value(user)).order == order
        if operation(user) in _CONVOLUTIONS
        else operation(user) in _PASSES_ORDER_ON and _takes(user, order)
        for user in node.users
    )
