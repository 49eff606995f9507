"""`convert(recompute=True)`: the modules whose calls run inside `recompute()`.

That block must enclose the operators after the norms, so the model itself gets a scope that opens
it. Each norm gets a flag, which is all that a compiled graph needs.
"""

import inspect
from collections.abc import Container, Iterator

from torch import nn

from ..classes import EqualToStock, stock_class
from .scope import add_scope, remove_scope
from .switch import RECOMPUTES


def mark(model: nn.Module, left: Container[nn.Module]) -> None:
    """Have a converted model recompute, apart from the modules that are `left` stock."""
    for module in _modules_to_mark(model, left):
        vars(module)[RECOMPUTES] = True
        restore(module)


def restore(module: nn.Module) -> None:
    """Give a marked module its scope. In a pickle of version 0.1, it has only the flag."""
    has_norm_inside = any(_is_ours(each) for each in module.modules() if each is not module)
    if RECOMPUTES in vars(module) and has_norm_inside:
        add_scope(module)


def unmark(module: nn.Module) -> None:
    vars(module).pop(RECOMPUTES, None)
    remove_scope(module)


def _modules_to_mark(model: nn.Module, left: Container[nn.Module]) -> list[nn.Module]:
    """The converted norms, the model, and those of its parts that have such a norm.

    Methods such as `decode`, `generate` and `training_step` call the parts, but not the model.
    """
    norms = {module for module in model.modules() if module not in left and _is_ours(module)}
    callers = [
        module
        for module in (model, *_parts(model))
        if module not in left
        and not norms.isdisjoint(module.modules())
        and _has_forward(module)
        and (stock_class(module) or _pickles_plainly(type(module)))
    ]
    return [*norms, *callers]


def _is_ours(module: nn.Module) -> bool:
    """Whether it is converted, or is lazy and will be."""
    return bool(stock_class(module)) or isinstance(vars(module).get("cls_to_become"), EqualToStock)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children, and in place of a list or dictionary of modules its items."""
    for child in module.children():
        yield from [child] if _has_forward(child) else _parts(child)


def _has_forward(module: nn.Module) -> bool:
    # A scripted module's class raises when it is asked for its forward.
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _pickles_plainly(cls: type) -> bool:
    """Traced, scripted and compiled modules manage their calls and pickles themselves."""
    return cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
