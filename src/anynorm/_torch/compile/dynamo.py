"""A call of a norm function, as a single node of Dynamo's graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.traceback import get_current_meta

from ..._arrays.protocol import Arrays
from ..._dispatch import coefficients
from ..._dispatch.functions import FUNCTIONS, Arguments, Values, named
from ..._dispatch.request import HALF, IN_MODEL, RECOMPUTE, RELAY, read_arrays, read_request
from ..._dispatch.results import results
from ..._plan import activations
from ..._plan.problem import Problem
from ..._stats import Stats
from .. import compat, guards, tensors
from ..meta import check_traced
from ..operators import custom_ops
from ..ranks.collectives import group_name
from ..recompute import switch
from ..untraced import untraced
from . import handover, outcomes
from .numpy_scalars import with_plain_numbers

# A keyword of a module's node: whether the stock module keeps a copy of its input for backward.
COPIES_INPUT = "_copies_input"


def record(function: str, values: Values, options: Arguments) -> Any:
    """Dynamo traces this in place of a call of the public `function`."""
    return _record(None, function, values, options)


def record_for_module(
    module: nn.Module, public: Callable[..., Any], values: Values, options: Arguments
) -> Any:
    """The same for a module's call, of which `values` may be only the first few."""
    return _record(module, public.__name__, values, options)


def _record(module: nn.Module | None, function: str, values: Values, options: Arguments) -> Any:
    """A node's arguments and results may be only tensors and plain data."""
    entry = FUNCTIONS[function]
    # PyTorch 2.7's Dynamo cannot trace `zip` with `strict=False`.
    given = {entry.keywords[index]: value for index, value in enumerate(values)}
    arguments = {**entry.defaults, **given, **options}
    x, stats, group = arguments["input"], options.get("stats"), options.get("process_group")
    if not isinstance(x, torch.Tensor) or (group is not None and compat.MISSING):
        return untraced(entry.public, **arguments)
    if type(x) not in custom_ops.ORDINARY and guards.overriders([x]):
        # Dynamo would not show our node to the subclass, and may run the graph with it disabled.
        return type(x).__torch_function__(entry.public, (type(x),), *entry.split(arguments))
    plain = with_plain_numbers(arguments)
    if plain is None:
        return untraced(entry.public, **arguments)
    if callable(options.get("coefficients")):
        return _record_halves(module, function, arguments)
    if switch.is_on(module):
        plain[RECOMPUTE] = True
    for keyword in activations.KEYWORDS:
        if callable(options.get(keyword)):
            # Running the function here makes Dynamo guard the values that it closes over.
            plain[keyword] = activations.record(options[keyword], keyword)
    if isinstance(stats, Stats):
        plain["stats"] = {"mean": stats.mean, "var": stats.var, "centered": stats.centered}
        plain["stats"]["count"] = stats.count if function == "normalize" else None
    if group is not None:
        plain["process_group"] = {"name": group_name(group)}
    node = norm if module is None else module_norm
    found = node(function, **plain)
    if (place := _place_of_stats(options)) is None:
        return found
    mean, var, counts = found[place : place + 3]
    centered = function not in ("rms_norm", "normalize") and bool(arguments.get("center", True))
    stats = Stats(_count(arguments, mean, counts), mean, var, centered)
    return (*found[:place], stats, *found[place + 3 :])


def _record_halves(module: nn.Module | None, function: str, arguments: Arguments) -> Any:
    """A node for each half of a call, with the operators of its coefficients between them."""
    given = {keyword: arguments[keyword] for keyword in arguments if keyword != COPIES_INPUT}
    if arguments.get(COPIES_INPUT):
        given["input"] = given["input"].clone()
    found = _record(module, function, (), {**given, "coefficients": None, HALF: "moments"})
    moves_running = given.get("running_mean") is not None and found[1].count is not None

    def run(values: Values, options: Arguments) -> Any:
        return _record(module, function, values, options)

    return coefficients.finish(run, (), given, found, moves_running)


def _place_of_stats(options: Arguments) -> int | None:
    """Among the results, if they are there."""
    if options.get(HALF) == "moments":
        return 1
    if not options.get("return_stats"):
        return None
    return 2 if options.get("return_sum") else 1


# Dynamo may break the graph at a node, as for an `out` that is not contiguous. The node then runs
# between two graphs, where tracing its call of the function would only lead to the node again.
@torch.compiler.allow_in_graph
@compat.never_compiled
def norm(function: str, /, **plain: Any) -> Any:
    """The node. On real tensors it is the eager call; traced further, it is the custom operator."""
    return _run(function, plain, _as_operator)


@torch.compiler.allow_in_graph
@compat.never_compiled
def module_norm(function: str, /, **plain: Any) -> Any:
    """The node of a module's norm. Traced further, it decides whether Inductor runs the norm."""
    return _run(function, plain, None)


@torch.compiler.allow_in_graph
@compat.never_compiled
def handed_over_norm(function: str, /, **plain: Any) -> Any:
    """The node of a norm that our back end has decided to give Inductor as stock operators."""
    return _run(function, plain, handover.run)


NODES = (norm, module_norm, handed_over_norm)

# How a node is traced further. It adds the results to the arrays.
Lowering = Callable[[Problem, Arrays], None]


def _run(function: str, plain: Arguments, lowering: Lowering | None) -> Any:
    arguments = restore(plain) | {IN_MODEL: True}
    copies_input = bool(plain.get(COPIES_INPUT))
    if is_traced := isinstance(arguments["input"], compat.TRACING_TENSORS):
        found = _traced(function, arguments, lowering, copies_input)
    elif copies_input:
        found = _keeping_a_copy(FUNCTIONS[function].public, arguments)
    else:
        found = FUNCTIONS[function].public(**arguments)
    if (place := _place_of_stats(plain)) is None:
        return found
    if plain.get(HALF) == "moments" and not (found[0] or is_traced):
        # The graph may unpack a relay, which this run lacks if a mode has made it fall back.
        found = (None,) * len(coefficients.RELAYED), found[1]
    stats = found[place]
    count = stats.count
    if not isinstance(count, torch.Tensor):
        # Sizes give it, unless it is over ranks. The node's results must be tensors either way.
        over_ranks = count is not None and plain.get("process_group") is not None
        count = torch.full_like(stats.mean, count) if over_ranks else stats.mean.new_empty(0)
    return (*found[:place], stats.mean, stats.var, count, *found[place + 1 :])


def _keeping_a_copy(run: Callable[..., Any], arguments: Arguments) -> Any:
    """A module's call, of which backward does not read the input itself.

    A returned sum is a copy that the kernel stores, and that no compiler can replace by the input.
    """
    if arguments.get("pre_gate") is not None:  # The sum is then a product.
        return run(**arguments | {"input": arguments["input"].clone()})
    y, _ = run(**arguments | {"return_sum": True})
    return y


def restore(plain: Arguments) -> Arguments:
    """The function's own arguments, from the plain data that `record` has made of them."""
    arguments = {keyword: value for keyword, value in plain.items() if keyword != COPIES_INPUT}
    if RELAY in plain and plain[RELAY][0] is None:
        del arguments[RELAY]
    for keyword in activations.KEYWORDS:
        if isinstance(recording := plain.get(keyword), tuple):
            arguments[keyword] = activations.replay(recording)
    if isinstance(stats := plain.get("stats"), dict):
        arguments["stats"] = Stats(**stats)
    if isinstance(group := plain.get("process_group"), dict):
        arguments["process_group"] = compat.find_group(group["name"])
    return arguments


def _count(arguments: Arguments, mean: torch.Tensor, counts: torch.Tensor) -> Any:
    """The `count` of the returned statistics, as an eager call would give it."""
    if arguments.get("stats") is not None:
        return arguments["stats"].count
    if not arguments.get("training", arguments.get("use_input_stats", True)):
        return None
    reduces_segments = arguments.get("segments") is not None and "normalized_shape" not in arguments
    if arguments.get("mask") is not None or reduces_segments:
        return counts
    if arguments.get("process_group") is None:
        return arguments["input"].numel() // max(mean.numel(), 1)
    # A graph cannot choose between an integer and an array by the values.
    count = counts.sum() / max(counts.numel(), 1)
    message = "with return_stats in a compiled graph, every rank must give a mask if any does"
    compat.assert_in_graph((counts == count).all(), message)
    return count.long().item()


def _traced(
    function: str, arguments: Arguments, lowering: Lowering | None, copies_input: bool
) -> Any:
    try:
        arrays = read_arrays(function, arguments)
        if reason := custom_ops.fallback_reason(arrays, arguments.get("backend")):
            if lowering is None:
                _note(False, function, reason)
            return FUNCTIONS[function].public(**arguments)
        problem = check_traced(read_request(function, arguments, arrays), arrays)
        if lowering is None and problem.request.half == "moments":
            lowering = _as_operator  # The note of the second half stands for both.
        if lowering is None:
            if compat.is_inductor_tracing():
                reason = handover.reason(problem, arrays["x"], tensors.needs_gradient(arrays))
            _note(reason is None, function, reason or outcomes.fused_into(problem))
            lowering = handover.run if reason else _as_operator
        if copies_input and lowering is _as_operator:
            return _keeping_a_copy(
                lambda **given: _traced(function, given, _as_operator, False), arguments
            )
        if RELAY in arguments:
            arrays["relay"] = arguments[RELAY]
        lowering(problem, arrays)
        return results(problem, arrays, arguments.get("stats"))
    except (TypeError, ValueError) as error:
        raise named(function, error) from None


def _as_operator(problem: Problem, arrays: Arrays) -> None:
    if problem.group is not None:
        compat.forbid_misplaced_donations()
    custom_ops.run(problem, arrays)


def _note(is_kernel: bool, function: str, words: str) -> None:
    """A node runs several times while it is compiled. What counts is the run that is recorded."""
    if get_proxy_mode() is not None:
        outcomes.note(get_current_meta(), is_kernel, function, words)
