"""Whether a call of a converted module goes to the kernels, or to the module's stock forward."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .._dispatch.binding import fallback_reason
from .._frameworks.torch import compat
from .._frameworks.torch.tensors import DTYPES
from .._plan.dtypes import FLOATS
from .._plan.operands import RUNNING
from . import _runs

_FLOATS = tuple(DTYPES[name] for name in FLOATS)


def takes_kernels(module: nn.Module, x: Any) -> bool:
    """Whether kernels can normalize `x`, here and now. If not, the reason is noted for `report`."""
    if not isinstance(x, Tensor):
        return not isinstance(x, fx.Proxy)
    if is_dynamo_compiling():
        from ._compiling import has_kernels  # Dynamo really runs an import that it meets.

        return _unusual_input(x) is None and has_kernels(x.device)
    # Finding the reason costs as much as a small norm, so each situation is examined only once.
    situation = None
    if not has_torch_function((x, *compat.own_parameters(module).values())):
        situation = type(x), x.dtype, x.layout, x.is_nested, x.is_cpu or x.device, compat.watchers()
        if (known := _runs.verdict(module, situation)) is not None:
            return known
    words = _why_stock(module, x)
    if words is not None:
        _runs.note_words(module, words)
    if situation is not None:
        _runs.note_verdict(module, situation, words is None)
    return words is None


def _why_stock(module: nn.Module, x: Tensor) -> str | None:
    """What `report` says about a call that kernels cannot run, or None if they can."""
    if reason := _unusual_input(x) or _unusual_module(module):
        return f"its stock forward: {reason}"
    if reason := fallback_reason({"x": x}, None):
        return f"composite: {reason}"
    if compat.has_function_mode():
        return "composite: a function mode is watching the calls"
    return None


def _unusual_input(x: Tensor) -> str | None:
    if x.is_nested:  # `TransformerEncoder` may turn a padded batch into one by itself.
        return "the input is a nested tensor"
    if x.layout != torch.strided:
        return f"the input has layout {x.layout}"
    if x.dtype not in _FLOATS:
        return f"the input has dtype {x.dtype}"
    return None


def _unusual_module(module: nn.Module) -> str | None:
    if isinstance(vars(module).get("eps"), Tensor):
        return "eps is a tensor"
    for name, buffer in compat.own_buffers(module).items():
        if name in RUNNING and buffer is not None and buffer.dim() != 1:
            return f"{name} has shape {tuple(buffer.shape)}"
    # Such a weight, as for per-sample gradients, expects to meet PyTorch's own functions.
    for name, parameter in compat.own_parameters(module).items():
        if compat.overrides_functions(type(parameter)):
            return f"{name} is a {type(parameter).__name__}"
    return None
