"""Folding an activation module into the norm before it, where a class fixes their order.

This is decided on every call: hooks, children and training mode all change after `convert`.
"""

from typing import Any, cast

from torch import nn

from .._frameworks.torch import compat
from .._frameworks.torch.guards import is_autocast_on
from ._modules import FUSING
from ._sync import SyncBatchNorm

_NORMS = (*FUSING, SyncBatchNorm)
_ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def keywords(module: Any, per_channel: bool) -> dict[str, Any] | None:
    """The keywords that make a norm do the work of `module` too, if there are any."""
    cls = type(module)
    if not (isinstance(module, nn.Module) and _may_be_bypassed(module)):
        return None
    if cls in _ACTIVATIONS:
        return {"activation": _ACTIVATIONS[cls]}
    if cls is nn.GELU:
        return {"activation": "gelu" if module.approximate == "none" else "gelu_tanh"}
    if cls is nn.LeakyReLU:
        return {"activation": "leaky_relu", "negative_slope": module.negative_slope}
    # Autocast gives PReLU a dtype of its own.
    if cls is nn.PReLU and per_channel and not is_autocast_on(cast(nn.PReLU, module).weight.device):
        return {"activation": "leaky_relu", "negative_slope": module.weight}
    return None


def is_idle(module: Any) -> bool:
    cls = type(module)
    idle = cls is nn.Identity or (cls in DROPOUTS and not (module.training and module.p))
    return idle and _may_be_bypassed(module)


def sequence(self: nn.Sequential, input: Any) -> Any:
    """`Sequential.forward`, with each norm taking over the activation that follows it."""
    layers, x, at = list(self), input, 0
    while at < len(layers):
        layer: Any = layers[at]
        at += 1
        if type(layer) in _NORMS and _may_be_bypassed(layer) and layer._fuses(x):
            after = at
            while after < len(layers) and is_idle(layers[after]):
                after += 1
            if after < len(layers) and (options := keywords(layers[after], per_channel=True)):
                x, at = layer._normalize(x, **options), after + 1
                continue
        x = layer(x)
    return x


def _may_be_bypassed(module: nn.Module) -> bool:
    """Whether calling it would do nothing but run its class's `forward`."""
    return not (compat.may_have_hooks(module) or "forward" in module.__dict__)
