"""The ways to run a model that are compared, all on the user's own modules.

A copy of a model would not do: its lambdas and compiled functions still call the original's
modules. So the modules stay, and get other classes, attributes and records for each route's turn.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import compat
from ..classes import stock_class
from ..compile import outcomes
from ..compile.backend import compile_graph
from ..convert.conversion import convert, revert
from ..records import EXCLUDED, RECORDS, Outcome, Record, known_of, record_of
from ..report.borrowing import copy_of, lent, same_random_numbers


class Route(NamedTuple):
    name: str
    compiles: bool = False
    recomputes: bool = False

    def line(self, excluded: list[str]) -> str:
        """The code with which a user takes this route."""
        arguments = ["model", *([f"exclude={excluded!r}"] if excluded else [])]
        if not self.compiles:
            arguments += ["recompute=True"] if self.recomputes else []
            return f"anynorm.convert({', '.join(arguments)})"
        model = f"anynorm.convert({', '.join(arguments)})" if excluded else "model"
        options = ', options={"recompute": True}' if self.recomputes else ""
        return f'model = torch.compile({model}, backend="anynorm"{options})'


STOCK, CONVERT, COMPILE = Route("stock"), Route("convert"), Route("compile", compiles=True)
# The simplest are first. If time is short, the last are left out.
ROUTES = (
    CONVERT,
    COMPILE,
    Route("convert+recompute", recomputes=True),
    Route("compile+recompute", compiles=True, recomputes=True),
)


class ModelState:
    """The class, the dictionary of attributes and the record that each module has now."""

    def __init__(self, model: nn.Module) -> None:
        self._states = [(each, type(each), vars(each), record_of(each)) for each in model.modules()]

    def install(self) -> None:
        for module, cls, attributes, record in self._states:
            object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", attributes)
            RECORDS[id(module)] = record

    def install_copy(self, copy: Callable[[Any], Any] = lambda value: value) -> None:
        """Install it with new dictionaries and records, so that changes to them do not reach it."""
        self.install()
        for module, _, attributes, _ in self._states:
            RECORDS[id(module)] = Record()
            if not isinstance(module, torch.jit.ScriptModule):  # Its attributes are in C++.
                copied = {name: copy(value) for name, value in attributes.items()}
                object.__setattr__(module, "__dict__", copied)


@contextmanager
def as_stock(model: nn.Module) -> Iterator[ModelState]:
    """Make the model stock and uncompiled, with copies of all that it holds. Then put it back."""
    own, memo = ModelState(model), {id(module): module for module in model.modules()}
    # `lent` looks after the tensors that cannot be copied, and those that closures hold.
    with same_random_numbers(model), lent(model, {}), compat.separate_dynamo_state():
        try:
            own.install_copy(lambda value: copy_of(value, memo))
            for module in model.modules():
                _uncompile(module)
            revert(model)
            yield ModelState(model)
        finally:
            own.install()


def _uncompile(module: nn.Module) -> None:
    vars(module).pop(compat.COMPILED_CALL, None)
    if "forward" in vars(module) and (compiled := compat.as_compiled(module)):
        is_wrapper = compiled.subject is not module and isinstance(compiled.subject, nn.Module)
        vars(module)["forward"] = compiled.subject if is_wrapper else inspect.unwrap(module.forward)


def excluded_names(model: nn.Module) -> list[str]:
    """The outermost modules that `convert` has been told to leave alone."""
    names: list[str] = []
    for name, module in model.named_modules():
        is_inside = any(outer == "" or name.startswith(f"{outer}.") for outer in names)
        if known_of(module).left_because == EXCLUDED and not is_inside:
            names.append(name)
    return names


@dataclass
class Variant:
    """The model as one route runs it."""

    route: Route
    state: ModelState
    forward: Callable[..., Any]
    converted: set[str]  # The names of the modules that are.

    @classmethod
    def of(cls, route: Route, model: nn.Module, excluded: list[str]) -> "Variant":
        """Take the route, with a model that is stock."""
        if route != STOCK and (excluded or not route.compiles):
            exclude = [model.get_submodule(name) for name in excluded]
            convert(model, exclude=exclude, recompute=route.recomputes and not route.compiles)
        forward = _compiled(model, route.recomputes) if route.compiles else model
        converted = {name for name, module in model.named_modules() if stock_class(module)}
        return cls(route, ModelState(model), forward, converted)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.state.install()
        # Functions that the user has compiled would be compiled again for our classes.
        with torch.compiler.set_stance("default" if self.route.compiles else "force_eager"):
            yield

    def outcomes(self) -> list[Outcome]:
        """What the back end has done with each norm."""
        compiled = compat.as_compiled(self.forward) if self.route.compiles else None
        notes = compiled and outcomes.noted_for(compiled)
        return list(notes.outcomes) if notes else []


def _compiled(model: nn.Module, recompute: bool) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object and back end. Both are new, so none is the user's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return compile_graph(graph, inputs, options={"recompute": recompute})

    function = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(function, backend=backend, **compat.separate_cache_options())
