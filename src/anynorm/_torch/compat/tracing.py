"""Tracers: their sizes, their tensors, and the containers that they look into."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .lookup import find, require

FakeTensor = require("torch._subclasses.fake_tensor:FakeTensor")
_FunctionalTensor = require("torch._subclasses.functional_tensor:FunctionalTensor")
# The classes of the tensors that Dynamo and AOTAutograd trace with.
TRACING_TENSORS = (FakeTensor, _FunctionalTensor)

# The second is the older name.
is_fx_tracing = find("torch.fx._symbolic_trace:is_fx_symbolic_tracing") or require(
    "torch.fx._symbolic_trace:is_fx_tracing"
)

# It lets a tracer assume a condition on sizes, where `bool` would refuse a data-dependent one.
assume = require("torch:_check")

_get_tracing_state = find("torch._C:_get_tracing_state")
_set_tracing_state = find("torch._C:_set_tracing_state")


@contextmanager
def tracer_paused() -> Iterator[None]:
    """Under `torch.jit.trace`, sizes are tensors, and reading their values gives a warning."""
    if _get_tracing_state is None or _set_tracing_state is None or not torch.jit.is_tracing():
        yield
        return
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def example_size(size: Any) -> int:
    """The value of a possibly symbolic size in the example, without specialising a graph on it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node = size.node
    if node.hint is not None:
        return node.hint
    # It depends on the data. Any size serves but 0 and 1, which have rules of their own.
    is_renamed = hasattr(node.shape_env, "backed_var_to_val")
    known = node.shape_env.backed_var_to_val if is_renamed else node.shape_env.var_to_val
    return int(node.expr.subs({s: known.get(s, 2) for s in node.expr.free_symbols}))


def example_float(value: torch.SymFloat) -> float:
    return value.node.hint


# The public way knows only tuples, lists and dictionaries.
_tree_map = find("torch.utils._pytree:tree_map")


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_aggregate(tree, function) if _tree_map is None else _tree_map(function, tree)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return leaves
