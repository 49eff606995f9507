"""A call made of stock operators, for tensors that no kernel may read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._dispatch.checked import Checked
from ..._plan import activations, norms
from ..._plan.operands import RUNNING
from ..._plan.problem import Settings, finite
from .. import Arrays
from .autograd import needs_gradient, refuse_out
from .decomposition import Decomposition, activate, masked, summed, update_running
from .guards import is_exporting
from .meta import arrange, layout


def run(call: Checked, arrays: Arrays, momentum: Any) -> Arrays:
    problem, exporting = call.problem, is_exporting()
    momentum = check_writes(call, arrays, momentum)
    if exporting and _has_stock_norm(call, momentum):
        s = summed(problem, arrays)
        z = _stock_norm(call, s, arrays, momentum)
        z = z + arrays["residual"] if "residual" in arrays else z
    else:
        # Float64 keeps the kernels' range and accuracy, but is slow or absent on other devices.
        formula = Decomposition(problem, arrays, wide=call.device.type == "cpu" and not exporting)
        s, z = formula.sum, formula.z
        if call.return_stats or problem.running:
            arrays |= formula.statistics()
        if problem.running:
            update_running(problem, arrays, momentum)
    y = _stock_activation(call.settings, arrays, z) if exporting else None
    y = masked(arrays, activate(problem, arrays, z) if y is None else y)
    y = y.to(getattr(torch, problem.y.dtype))
    if call.return_sum:
        s = s.to(getattr(torch, problem.sum_dtype), copy="pre_add" not in arrays)
        arrays["sum"] = _like_output(call, s)
    arrays["y"] = arrays["y"].copy_(y) if call.has_out else _like_output(call, y)
    return arrays


def check_writes(call: Checked, arrays: Arrays, momentum: Any) -> Any:
    """Refuse what the kernels' path refuses, and return the momentum."""
    if call.has_out and needs_gradient(arrays):
        raise refuse_out(arrays)
    if not call.problem.running:
        return 0.0
    if not isinstance(momentum, Tensor):
        return momentum if isinstance(momentum, torch.SymFloat) else finite("momentum", momentum)
    if momentum.numel() != 1:
        raise ValueError(f"momentum has shape {tuple(momentum.shape)}, but must be one number")
    return momentum.detach().reshape(())


def _like_output(call: Checked, tensor: Tensor) -> Tensor:
    output = call.problem.y
    return tensor if layout(tensor).steps == output.steps else arrange(tensor, output.order)


def _has_stock_norm(call: Checked, momentum: Any) -> bool:
    """An exported model should name its norms, so that a runtime can fold or fuse them."""
    problem, norm = call.problem, call.problem.norm
    parameters = [problem.specs.get(name) for name in ("weight", "bias", *RUNNING)]
    usual = (norm.parameter_shape, problem.sum_dtype)
    return (
        call.settings.define is not norms.standardize
        and norm.channel_axis in (None, 1)
        and not (call.return_stats or problem.given or problem.masked)
        and not isinstance(momentum, Tensor)
        and all((spec.shape, spec.dtype) == usual for spec in parameters if spec)
    )


def _stock_norm(call: Checked, s: Tensor, arrays: Arrays, momentum: float) -> Tensor:
    norm, (eps, _, offset) = call.problem.norm, call.problem.scalars
    weight, bias, mean, var = map(arrays.get, ("weight", "bias", *RUNNING))
    if offset:
        weight = arrays["weight"] + offset
    if norm.groups is not None:
        return F.group_norm(s, norm.groups, weight, bias, eps)
    if norm.channel_axis is not None:
        function = F.batch_norm if call.settings.define is norms.batch else F.instance_norm
        return function(s, mean, var, weight, bias, call.settings.training, momentum, eps)
    shape = list(s.shape[norm.axes[0] :])
    if norm.center:
        return F.layer_norm(s, shape, weight, bias, eps)
    return F.rms_norm(s, shape, weight, eps)


def _stock_activation(settings: Settings, arrays: Arrays, z: Tensor) -> Tensor | None:
    name = settings.activation
    if name not in activations.BUILT_IN or "slope" in arrays:
        return None
    if name == "leaky_relu":
        return F.leaky_relu(z, settings.negative_slope)
    return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(z)
