"""Leaving Dynamo's trace. Importing this loads Dynamo, so import it only while that is running."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Break the graph, and run `function` and all that it calls as plain Python."""
    return function(*args, **kwargs)
