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
    if call.group is None:
        return results(call, composite.run(call, arrays, request[3]), request[2])
    # Stock operators would use this rank's values alone. Ours can be shown to a dispatch mode.
    from .._compile import ops

    if call.device.type != "meta" and (reason := ops.hindrance(arrays, choices.backend)):
        raise ValueError(f"process_group needs the kernels, which cannot run, since {reason}")
    return results(call, ops.run(call, arrays, request[3]), request[2])
