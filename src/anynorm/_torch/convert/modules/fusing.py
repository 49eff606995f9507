"""Whether the layers after a norm can be fused into it, or left out.

This is decided on every call, because hooks, children and training mode can all change after
`convert`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ...._dispatch.request import KEEPS_OUTPUT
from ... import checkpoints, compat
from ...activations import BY_MODULE
from ...guards import is_autocast_on
from ..premises.reach import premises_of_code
from . import shortcuts
from .base import has_known_call

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# The classes whose calls may be left out.
_PREMISES = {cls: premises_of_code(cls) for cls in (*BY_MODULE, nn.Identity, *DROPOUTS)}


def activation_options(module: Any, per_channel: bool) -> dict[str, Any] | None:
    """The options that make a norm apply the activation `module`, or None if it cannot.

    `per_channel` tells whether the norm's parameters lie along axis 1, as PReLU's slopes do.
    """
    activation = BY_MODULE.get(type(module))
    if activation is None or not (_is_stock(module) and is_unmodified(module)):
        return None
    # Autocast gives PReLU a dtype of its own.
    if type(module) is nn.PReLU and (not per_channel or is_autocast_on(module.weight.device)):
        return None
    return activation.options({name: getattr(module, name) for name in activation.settings})


def without_more_memory(module: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """The `options` of the activation `module`, for a frozen norm, whose stock form keeps no input.

    Some activations keep their output alone. The fused call does so too for ReLUs. For the others
    it would keep the input, so the result is None.
    """
    activation, in_place = BY_MODULE[type(module)], getattr(module, "inplace", False)
    if not (torch.is_grad_enabled() and activation.keeps_only_output(in_place)):
        return options
    return options | {KEEPS_OUTPUT: True} if activation.ours in ("relu", "leaky_relu") else None


def is_no_op(module: Any) -> bool:
    """Whether `module` would return its input unchanged, and so can be left out."""
    cls = type(module)
    no_op = cls is nn.Identity or (cls in DROPOUTS and not (module.training and module.p))
    return no_op and _is_stock(module) and is_unmodified(module)


def leave_out(layers: Iterable[nn.Module]) -> None:
    """Say that these layers are not called, since each is fused or `is_no_op`."""
    for layer in () if is_dynamo_compiling() else layers:
        shortcuts.note_left_out(layer, _PREMISES[type(layer)])


def _is_stock(module: nn.Module) -> bool:
    """Whether nobody has patched the code that the module's class would run."""
    premises = _PREMISES[type(module)]
    if is_dynamo_compiling():
        from ..premises.in_graph import hold_in_graph  # Dynamo really runs an import that it meets.

        return hold_in_graph(premises, module)
    return premises.hold(module)


def is_unmodified(module: nn.Module) -> bool:
    """Whether a call of `module` runs only its class's `forward`, with no hook or override."""
    is_modified = compat.may_have_hooks(module) or "forward" in module.__dict__
    if is_dynamo_compiling():
        from ..premises.in_graph import holds_now  # Dynamo really runs an import that it meets.

        return not is_modified and holds_now(has_known_call, type(module))
    is_modified = is_modified or not has_known_call(type(module))
    if is_modified or checkpoints.repeating:
        # A hook may have come or gone between the two runs of a checkpointed region.
        return not checkpoints.takes_detour(("fusion", id(module)), is_modified, is_mode=False)
    return not is_modified
