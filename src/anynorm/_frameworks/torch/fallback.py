"""A call made of stock operators, for tensors that no kernel may read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._plan import activations
from ..._plan.operands import RUNNING
from ..._plan.problem import Problem
from ..._plan.request import finite
from ..protocol import Arrays
from .decomposition import Decomposition, activate, masked, summed, update_running
from .guards import is_exporting
from .meta import arrange, layout
from .tensors import DTYPES, check_out


def run(problem: Problem, arrays: Arrays) -> None:
    """Add to `arrays` what a kernel would, and move any running statistics."""
    check_out(arrays)
    momentum, exporting = checked_momentum(problem), is_exporting()
    if exporting and _has_stock_norm(problem, momentum):
        s = summed(problem, arrays)
        z = _stock_norm(problem, s, arrays, momentum)
        z = z + arrays["residual"] if "residual" in arrays else z
    else:
        # Float64 keeps the kernels' range and accuracy, but is slow or absent on other devices.
        formula = Decomposition(problem, arrays, wide=arrays["x"].is_cpu and not exporting)
        s, z = formula.sum, formula.z
        if problem.request.return_stats or problem.running:
            arrays |= formula.statistics()
        if problem.running:
            update_running(problem, arrays, momentum)
    y = _stock_activation(problem, arrays, z) if exporting else None
    y = masked(arrays, activate(problem, arrays, z) if y is None else y)
    y = y.to(DTYPES[problem.y.dtype])
    if problem.request.return_sum:
        s = s.to(DTYPES[problem.sum_dtype], copy="pre_add" not in arrays)
        arrays["sum"] = _like_output(problem, s)
    arrays["y"] = arrays["y"].copy_(y) if problem.has_out else _like_output(problem, y)


def checked_momentum(problem: Problem) -> Any:
    """In a traced graph it may stay a tensor or a symbolic number."""
    momentum = problem.request.momentum
    if not problem.running:
        return 0.0
    if not isinstance(momentum, Tensor):
        return momentum if isinstance(momentum, torch.SymFloat) else finite("momentum", momentum)
    if momentum.numel() != 1:
        raise ValueError(f"momentum has shape {tuple(momentum.shape)}, but must be one number")
    return momentum.detach().reshape(())


def _like_output(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor if layout(tensor).steps == problem.y.steps else arrange(tensor, problem.y.order)


def _has_stock_norm(problem: Problem, momentum: Any) -> bool:
    """An exported model should name its norms, so that a runtime can fold or fuse them."""
    request, norm = problem.request, problem.norm
    parameters = [problem.specs.get(name) for name in ("weight", "bias", *RUNNING)]
    usual = (norm.parameter_shape, problem.sum_dtype)
    return (
        request.function != "standardize"
        and norm.channel_axis in (None, 1)
        and not (request.return_stats or problem.given or problem.masked)
        and not isinstance(momentum, Tensor)
        and all((spec.shape, spec.dtype) == usual for spec in parameters if spec)
    )


def _stock_norm(problem: Problem, s: Tensor, arrays: Arrays, momentum: float) -> Tensor:
    request, norm, (eps, _, offset) = problem.request, problem.norm, problem.scalars
    weight, bias, mean, var = map(arrays.get, ("weight", "bias", *RUNNING))
    if offset:
        weight = arrays["weight"] + offset
    if norm.groups is not None:
        return F.group_norm(s, norm.groups, weight, bias, eps)
    if norm.channel_axis is not None:
        function = getattr(F, request.function)
        return function(s, mean, var, weight, bias, request.training, momentum, eps)
    shape = list(s.shape[norm.axes[0] :])
    if norm.center:
        return F.layer_norm(s, shape, weight, bias, eps)
    return F.rms_norm(s, shape, weight, eps)


def _stock_activation(problem: Problem, arrays: Arrays, z: Tensor) -> Tensor | None:
    name = problem.request.activation
    if not isinstance(name, str) or name not in activations.BUILT_IN or "slope" in arrays:
        return None
    if name == "leaky_relu":
        return F.leaky_relu(z, problem.scalars.slope)
    return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(z)
