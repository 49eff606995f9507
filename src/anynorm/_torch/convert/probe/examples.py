"""Building a module of a class that is known only by the arguments of its constructor."""

import inspect
from functools import partial
from typing import Any

from torch import nn

# It is a multiple of the usual default numbers of groups.
_WIDTH = 64


class _AnyConfig:
    """Stands in for a model's configuration, with a plausible value for whatever is read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _plausible(name)


def example(cls: type[nn.Module], **given: Any) -> nn.Module | None:
    """A module of `cls`, with plausible values for the required arguments that are not `given`."""
    required = [
        each.name
        for each in _parameters(cls)
        if each.default is each.empty and each.name not in given
    ]
    attempts = [
        partial(cls, **{name: _plausible(name, width) for name in required})
        for width in (_WIDTH, (4, _WIDTH))  # Some take the shape of a weight for each head.
    ]
    for attempt in (*attempts, partial(cls, _WIDTH)):
        try:
            return attempt(**given)
        except Exception:  # Another's code, on arguments that may not suit it.
            continue
    return None


def _parameters(cls: type) -> list[inspect.Parameter]:
    """Those of the first constructor that names any, and does not just pass them on."""
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        _, *found = inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
        named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if named or not found:
            return named
    return []


def _plausible(name: str, width: int | tuple[int, ...] = _WIDTH) -> Any:
    if "config" in name or name in ("cfg", "args"):
        return _AnyConfig()
    if "eps" in name:
        return 1e-5
    if name.endswith("act"):
        return "relu"
    if name == "spatial_dims":
        return 2
    return 4 if "group" in name or "heads" in name else width
