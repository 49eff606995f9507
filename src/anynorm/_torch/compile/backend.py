"""`torch.compile(model, backend="anynorm")`."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ... import functional
from ..._dispatch.request import IN_MODEL, RECOMPUTE
from ..._plan.problem import Problem
from ..._plan.spec import Shape, TensorSpec
from .. import activations, compat, meta
from ..recompute import hooks, marks, switch
from . import dynamo, handover, outcomes, regions
from .fusion import copies, dead, groups, halves, patterns, rules
from .fusion.effects import Effects, order_mutations, reshapes_in_place, saved_results
from .fusion.graph import operation, same_shape, value
from .fusion.match import Match, emitted

# These take any memory order, and return no view.
_PASSES_ORDER_ON = {"pad", "interpolate", "add", *activations.WITHOUT_SETTINGS}
_CONVOLUTIONS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}


class _Setting(NamedTuple):
    """How a graph is going to run."""

    inductor: bool
    recompute: bool
    aot_autograd: bool  # With Inductor or without.
    is_checkpointed: bool
    is_selectively_checkpointed: bool
    has_old_backward_hooks: bool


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
    graphs = regions.graphs(module)
    aot_autograd = inductor or not regions.can_run_eagerly(module)
    # `convert(recompute=True)` and `with recompute()` ask for it on their norms' nodes.
    recompute = recompute or any(RECOMPUTE in n.kwargs for each in graphs for n in each.graph.nodes)
    recompute = recompute or (aot_autograd and switch.is_on())  # A block around the call.
    outcomes.note_graph(compat.ends_at_graph_break(module), regions.has_shared_region(module))
    checkpointed, selective = regions.checkpointed(module), regions.selectively_checkpointed(module)
    has_old_backward_hooks = compat.has_old_backward_hooks()
    for each in graphs:
        setting = _Setting(
            inductor,
            recompute,
            aot_autograd,
            is_checkpointed=each in checkpointed,
            is_selectively_checkpointed=each in selective,
            has_old_backward_hooks=has_old_backward_hooks,
        )
        _rewrite(each.graph, setting)
        if each is module:  # A region may run again, with gradients.
            dead.mark_dead_operands(each.graph)
        each.recompile()
    if inductor:
        return compat.compile_with_inductor(module, inputs, options)
    if aot_autograd:
        return compat.compile_with_aot_autograd(module, inputs)
    forward = regions.eager_forward(module)
    return hooks.Block()(forward) if recompute else forward


def _rewrite(graph: Graph, setting: _Setting) -> None:
    """Replace the norms that kernels should run, and note what becomes of each for `report`."""
    if setting.is_selectively_checkpointed and not setting.aot_autograd:
        # Its policy chooses among stock operators, and a kernel cannot run under its mode.
        for norm in filter(None, map(patterns.find, graph.nodes)):
            _note(norm, False, "selective checkpointing must see its operators")
        return
    refusal = compat.missing_api_reason()
    if refusal is None and reshapes_in_place(graph):
        refusal = "its graph changes a tensor's shape in place"
    if refusal is None and setting.has_old_backward_hooks:
        refusal = "a hook of register_backward_hook must see the stock operators' gradients"
    if refusal is not None:
        for norm in filter(None, map(patterns.find, graph.nodes)):
            if patterns.is_ours(norm.result):
                _note(norm, True, f"its neighbours stay separate, since {refusal}")
            else:
                _note(norm, False, refusal)
        return

    order_mutations(graph)
    groups.move_views(graph)
    effects, replaced = Effects(graph), set[Node]()
    for node in list(graph.nodes):
        if node in replaced:
            continue
        if match := patterns.find(node):
            replaced.update(_rewrite_norm(graph, effects, match, setting))
        elif (match := patterns.called(node)) and isinstance(problem := match.validated(), Problem):
            if problem.applies_coefficients:
                replaced.update(_rewrite_second_half(graph, effects, match, problem))
            elif problem.request.half is None:
                _note(match, True, f"{outcomes.fused_into(problem)}, as it was called")
    for node in graph.nodes if setting.recompute and setting.aot_autograd else ():
        if patterns.is_ours(node):
            node.update_kwarg(RECOMPUTE, True)
    graph.lint()


def _rewrite_norm(
    graph: Graph, effects: Effects, norm: Match, setting: _Setting
) -> tuple[Node, ...]:
    """Rewrite one norm, and return the nodes that are gone."""
    # AOTAutograd chooses by itself what to save, and a checkpoint saves only its own tensors.
    saves_operands = not (setting.aot_autograd or setting.is_checkpointed)

    def objection(match: Match) -> str | None:
        if reason := match.refusal or effects.objection(match):
            return reason
        results = saved_results(match) if saves_operands else []
        if any(copies.is_at_risk(effects, match, result) for result in results):
            return "backward would need a result that other code may write to"
        return None

    is_excluded = not patterns.is_ours(norm.result) and outcomes.is_excluded(norm.result.meta)
    if reason := "it is excluded" if is_excluded else objection(norm):
        _note(norm, False, reason)
        return ()
    if setting.inductor and (reason := _handover_reason(norm)):
        _note(norm, False, reason)
        repeats = setting.recompute and handover.can_repeat(norm.problem)
        if repeats:
            _mark_tail(norm, objection)
        # The key of AOTAutograd's cache has no marks, so the graph's code must show the request.
        is_stock = not patterns.is_ours(norm.result)
        if is_stock and not (repeats or handover.needs_conditioning(norm.problem)):
            return ()
        _replace(graph, norm, dynamo.handed_over_norm)
        return norm.nodes

    match = norm
    for grow in (rules.after, rules.before):
        while larger := next((each for each in grow(match) if not objection(each)), None):
            match = larger
    remarks = [outcomes.fused_into(match.problem)]
    for node, why in _separate_neighbours(match, objection).items():
        remarks.append(f"{operation(node)} stays separate, since {why}")
    _note(norm, True, "; ".join(remarks))
    if saves_operands:
        match = copies.with_copies(graph, effects, match)
    _replace(graph, match, dynamo.norm if setting.aot_autograd else None)
    return match.nodes


def _rewrite_second_half(
    graph: Graph, effects: Effects, call: Match, problem: Problem
) -> tuple[Node, ...]:
    """The same for the node that applies coefficients. Its result may be a tuple, with the sum."""
    fitting = (m for m in halves.activated(call) if not (m.refusal or effects.objection(m)))
    match = next(fitting, None)
    _note(call, True, outcomes.fused_into(match.problem if match else problem))
    if match is None:
        return ()
    halves.tell_first_half(match)
    _replace(graph, match, dynamo.norm)
    return match.nodes


def _mark_tail(norm: Match, objection: Callable[[Match], Any]) -> None:
    """Have Inductor repeat in backward what a kernel would fuse. The norm marks itself."""
    match = norm
    while larger := next((each for each in rules.after(match) if not objection(each)), None):
        if larger.has("residual"):
            break
        match = larger
    for node in match.nodes:
        if same_shape(node, match.result) and node not in norm.nodes:
            marks.mark(node)


def _handover_reason(norm: Match) -> str | None:
    if norm.result.target is dynamo.norm:
        return None  # Whoever calls a norm function gets a kernel, and all its promises.
    x, y = value(norm.arguments["input"]), value(norm.result)
    return handover.reason(norm.problem, x, y.requires_grad)


def _separate_neighbours(match: Match, objection: Callable[[Match], Any]) -> dict[Node, str]:
    """The neighbours of a kind that can be fused, but that `match` lacks, and the reasons."""
    proposals = list(rules.after(match))
    declined = None if proposals else rules.declined(match)
    found = dict([declined] if declined else [])
    for larger in (*proposals, *rules.before(match)):
        node = next(node for node in reversed(larger.nodes) if node not in match.nodes)
        if why := objection(larger):
            found[node] = why
    return found


def _note(norm: Match, is_kernel: bool, words: str) -> None:
    name = norm.function
    if len(norm.nodes) > 1:
        name = "written-out layer norm" if norm.arguments["center"] else "written-out RMS norm"
    outcomes.note(norm.result.meta, is_kernel, name, words)


def _replace(graph: Graph, match: Match, target: Callable[..., Any] | None) -> None:
    """Put a node of `target` in the match's place; without one, a call of the function itself."""
    problem, match = match.problem, match.with_dtype()
    with graph.inserting_before(match.result):
        arguments = {name: emitted(each, graph) for name, each in match.arguments.items()}
        if target is None and dynamo.restore(arguments) == arguments:
            call = graph.call_function(
                getattr(functional, match.function), (), arguments | {IN_MODEL: True}
            )
        else:
            call = graph.call_function(target or dynamo.norm, (match.function,), arguments)
        olds = [match.result] if match.sum is None else [match.result, match.sum]
        call.meta["example_value"] = tuple(map(value, olds))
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
