"""The way of a call whose tensors cannot go straight to a kernel."""

from collections.abc import Callable
from typing import Any

import torch

from .._frameworks.torch import fallback, guards, meta
from .request import Request, results, sort


def take(function: Callable[..., Any], args: Any, kwargs: Any, request: Request) -> Any:
    settings, choices, arrays = sort(request)
    if overriders := guards.overriders(arrays.values()):
        return torch.overrides.handle_torch_function(function, overriders, *args, **kwargs)
    call = meta.check(settings, choices, arrays)
    if call.group is None:
        return results(call, fallback.run(call, arrays, request[3]), request[2])
    # Stock operators would use this rank's values alone. Ours can be shown to a dispatch mode.
    from . import custom_ops

    if call.device.type != "meta" and (reason := custom_ops.hindrance(arrays, choices.backend)):
        raise ValueError(f"process_group needs the kernels, which cannot run, since {reason}")
    return results(call, custom_ops.run(call, arrays, request[3]), request[2])
