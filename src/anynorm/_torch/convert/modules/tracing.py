"""Giving FX the stock modules, since its passes test their classes with `is`."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn

from ... import compat

StockClass = Callable[[nn.Module], Any]

_GRAPHS: weakref.WeakSet[fx.Graph] = weakref.WeakSet()  # Those that already have the hook below.


def is_active() -> bool:
    """Whether FX is tracing, alone or for `torch.export`."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return compat.is_fx_tracing() or torch.compiler.is_exporting()


def keep_stock_modules(arguments: Iterable[Any], stock_class: StockClass) -> None:
    """Have the `GraphModule` that results from this trace hold stock modules, not converted ones.

    It takes its modules from the model after the trace, and then generates its code. That is the
    first moment at which they can be replaced without changing the model.
    """
    tracer: Any = next((each.tracer for each in arguments if isinstance(each, fx.Proxy)), None)
    if not isinstance(tracer, fx.Tracer) or tracer.graph in _GRAPHS:
        return
    graph, model = tracer.graph, tracer.root
    _GRAPHS.add(graph)

    def replace_once(previous: Any) -> Callable[[list[str]], list[str]]:
        def transform(body: list[str]) -> list[str]:
            if graph.owning_module is not None:
                _replace_modules(graph.owning_module, model, stock_class)
                graph.on_generate_code(lambda _: previous)
            return previous(body) if previous else body

        return transform

    graph.on_generate_code(replace_once)


def _replace_modules(traced: nn.Module, model: nn.Module, stock_class: StockClass) -> None:
    shared = set(model.modules())
    for parent in set(traced.modules()) - shared:
        for name, child in list(compat.own_children(parent).items()):
            stock = stock_class(child)
            # A parametrized module's class holds a part of its state, so it cannot have a twin.
            if stock is not None and type(child) == stock:  # noqa: E721
                # The two share all their state, as a traced model does with the stock one.
                twin = object.__new__(stock)
                object.__setattr__(twin, "__dict__", vars(child))
                setattr(parent, name, twin)
