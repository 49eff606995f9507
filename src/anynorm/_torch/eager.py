"""Running our own Python between the graphs of a compiled function."""

from collections.abc import Callable
from typing import Any

from . import compat


def outside_dynamo(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as plain Python. Dynamo would otherwise take up each of its frames."""
    if not compat.is_dynamo_imported():
        return function(*arguments)
    from .untraced import untraced

    return untraced(function, *arguments)
