"""A call of one of the six functions, as a single node of Dynamo's graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .. import functional
from .._frameworks.torch import guards, meta
from .._plan import activations
from .._stats import Stats
from . import custom_ops
from .distributed import find_group, group_name
from .request import named, results, sort


@torch.compiler.disable
def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this. A node's arguments and results may be only tensors and plain data."""
    function = getattr(functional, name)
    x = args[0] if args else kwargs.get("input")
    if not isinstance(x, torch.Tensor):
        return untraced(function, *args, **kwargs)
    if type(x) not in custom_ops.ORDINARY and guards.overriders([x]):
        # Dynamo would not show our node to the subclass, and may run the graph with it disabled.
        return type(x).__torch_function__(function, (type(x),), args, kwargs)
    plain, stats = dict(kwargs), kwargs.get("stats")
    if callable(kwargs.get("activation")):
        # Running the function here makes Dynamo guard the values that it closes over.
        plain["activation"] = activations.record(kwargs["activation"])
    if isinstance(stats, Stats):
        plain["stats"] = {"mean": stats.mean, "var": stats.var, "centered": stats.centered}
    if (group := kwargs.get("process_group")) is not None:
        plain["process_group"] = {"name": group_name(group)}
    found = norm(name, *args, **plain)
    if not kwargs.get("return_stats"):
        return found
    *rest, mean, var, count = found
    head = function.__wrapped__(*args, **kwargs)[0]
    if stats is not None:
        count = stats.count
    elif len(head) > 3 and not head[3]:
        count = None  # The running statistics were used.
    elif kwargs.get("mask") is not None:
        pass
    elif group is not None:
        count = _one_count(count)
    else:
        count = x.numel() // max(mean.numel(), 1)
    centered = name != "rms_norm" and bool(kwargs.get("center", True))
    return (*rest, Stats(count, mean, var, centered))


@torch.compiler.allow_in_graph
def norm(name: str, *args: Any, **plain: Any) -> Any:
    """The node. On real tensors it is the eager call; traced further, it is the custom operator."""
    function, options = getattr(functional, name), restore(plain)
    x = args[0] if args else options["input"]
    traced = isinstance(x, FakeTensor | FunctionalTensor)
    found = _traced(function, args, options) if traced else function(*args, **options)
    if not plain.get("return_stats"):
        return found
    *rest, stats = found
    count = stats.count
    if not isinstance(count, torch.Tensor):
        # Sizes give it, unless it is over ranks. The node's results must be tensors either way.
        over_ranks = count is not None and plain.get("process_group") is not None
        count = torch.full_like(stats.mean, count) if over_ranks else stats.mean.new_empty(0)
    return (*rest, stats.mean, stats.var, count)


def restore(plain: dict[str, Any]) -> dict[str, Any]:
    options = dict(plain)
    if isinstance(recording := plain.get("activation"), tuple):
        options["activation"] = activations.replay(recording)
    if isinstance(stats := plain.get("stats"), dict):
        options["stats"] = Stats(None, **stats)
    if isinstance(group := plain.get("process_group"), dict):
        options["process_group"] = find_group(group["name"])
    return options


def _one_count(counts: torch.Tensor) -> Any:
    """A graph cannot choose between an integer and an array by the values."""
    count = counts.sum() / max(counts.numel(), 1)
    message = "with return_stats in a compiled graph, every rank must give a mask if any does"
    torch._assert_async((counts == count).all(), message)
    return count.long().item()


def _traced(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    request = function.__wrapped__(*args, **options)
    try:
        settings, choices, arrays = sort(request)
        if custom_ops.hindrance(arrays, choices.backend):
            return function(*args, **options)
        call = meta.check(settings, choices, arrays)
        return results(call, custom_ops.run(call, arrays, request[3]), request[2])
    except (TypeError, ValueError) as error:
        raise named(function.__name__, error) from None
