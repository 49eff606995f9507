"""The modules that `convert` is told to leave alone."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ..classes import unconverted

Exclusion = type[nn.Module] | nn.Module | str


def excluded(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> set[nn.Module]:
    """The modules of `model` that `exclude` names, with all that they contain."""
    # A string and a `Sequential` are iterable too.
    is_one = isinstance(exclude, str | type | nn.Module) or not isinstance(exclude, Iterable)
    named = list(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for item in [exclude] if is_one else exclude:  # type: ignore[union-attr]
        for module in _matches(item, named):
            found.update(module.modules())
    return found


def _matches(item: object, named: list[tuple[str, nn.Module]]) -> list[nn.Module]:
    if isinstance(item, type) and issubclass(item, nn.Module):
        return [module for _, module in named if isinstance(module, unconverted(item))]
    if isinstance(item, nn.Module):
        if not any(module is item for _, module in named):
            raise ValueError(
                f"convert: exclude has a {type(item).__name__} that is not a part of the model"
            )
        return [item]
    if isinstance(item, str):
        found = [module for name, module in named if name == item or fnmatchcase(name, item)]
        if not found:
            warnings.warn(
                f"convert: exclude has the pattern {item!r}, which matches no whole name of "
                "model.named_modules()",
                stacklevel=4,
            )
        return found
    raise TypeError(
        f"convert: exclude has {item!r}, but takes module classes, modules and name patterns"
    )
