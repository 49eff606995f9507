"""Whether a call of a converted module goes to the kernels, or to the module's stock forward."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ...._dispatch.binding import fallback_reason
from ...._plan.dtypes import FLOATS
from ...._plan.operands import RUNNING
from ... import checkpoints, compat
from ...masks.lookup import refuse_mask
from ...records import RECORDS, note_words, record_of
from ...tensors import DTYPES

_FLOATS = tuple(DTYPES[name] for name in FLOATS)


def premises_hold(module: Any) -> bool:
    """Whether the stock forward's code and settings are still those that ours stands for."""
    premises = module._premises
    if is_dynamo_compiling():
        from ..premises.in_graph import hold_in_graph  # Dynamo really runs an import that it meets.

        if hold_in_graph(premises, module):
            return True
        refuse_mask(module, "its code or settings have changed")
    elif premises.hold(module):
        return True
    else:
        refuse_mask(module, reason := premises.why_not(module))
        note_words(module, f"its stock forward: {reason}")
    return False


def takes_kernels(module: nn.Module, x: Any) -> bool:
    """Whether kernels can normalize `x`, here and now. If not, the reason is noted for `report`."""
    if is_dynamo_compiling():
        return not compat.has_hook_on_last_node(module) and _takes_kernels_in_graph(x)
    # Examining a call costs as much as a small norm, so the last answer is kept.
    record = RECORDS.get(id(module))
    if record is not None:
        is_as_before, answer = record.last
        if is_as_before is not None and is_as_before(module, x):
            return answer
    return _examine(module, x)


def _takes_kernels_in_graph(x: Any) -> bool:
    from .compiling import has_kernels  # Dynamo really runs an import that it meets.

    return not isinstance(x, Tensor) or (_unusual_input(x) is None and has_kernels(x.device))


def _examine(module: nn.Module, x: Any) -> bool:
    if not isinstance(x, Tensor):
        return not isinstance(x, fx.Proxy)  # A registered forward may take anything.
    words = _why_stock(module, x)
    if not is_compiling():
        if words is not None:
            note_words(module, words)
        record = record_of(module)
        record.last, record.noted = (compat.same_situation(module, x), words is None), ()
    return words is None


def _why_stock(module: nn.Module, x: Tensor) -> str | None:
    """What `report` says about a call that kernels cannot run, or None if they can."""
    if reason := _unusual_input(x) or _unusual_module(module):
        return f"its stock forward: {reason}"
    reason, has_function_mode = fallback_reason({"x": x}, None), compat.has_function_mode()
    has_mode = not compat.MISSING and (has_function_mode or compat.dispatch_modes())
    if has_mode and not checkpoints.takes_detour(id(module), has_cause=True, is_mode=True):
        with compat.without_dispatch_modes():
            reason, has_function_mode = fallback_reason({"x": x}, None), False
    if reason:
        return f"composite: {reason}"
    if has_function_mode:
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
    if compat.has_hook_on_last_node(module):
        return "a hook from register_backward_hook expects the stock operator's gradients"
    if isinstance(vars(module).get("eps"), Tensor):
        return "eps is a tensor"
    for name, buffer in compat.own_buffers(module).items():
        if name in RUNNING and buffer is not None and buffer.dim() != 1:
            return f"{name} has shape {tuple(buffer.shape)}"
    # Such a weight, as for per-sample gradients, expects to meet PyTorch's own functions.
    for name, tensor in (compat.own_buffers(module) | dict(compat.own_parameters(module))).items():
        if compat.overrides_functions(type(tensor)):
            return f"{name} is a {type(tensor).__name__}"
    return None
