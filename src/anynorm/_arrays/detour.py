"""The way of a call whose tensors cannot go straight to a kernel."""

from collections.abc import Callable
from typing import Any

import torch

from .._request import Request, results, sort
from . import composite, outline, routes


def take(function: Callable[..., Any], args: Any, kwargs: Any, request: Request) -> Any:
    settings, choices, arrays = sort(request)
    if overriders := routes.overriders(arrays.values()):
        return torch.overrides.handle_torch_function(function, overriders, *args, **kwargs)
    call = outline.check(settings, choices, arrays)
    return results(call, composite.run(call, arrays, request[3]), request[2])
