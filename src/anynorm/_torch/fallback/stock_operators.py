"""A call made of stock operators, for tensors that no kernel may read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._arrays.protocol import Arrays
from ..._plan.dtypes import QUANTIZED
from ..._plan.operands import RUNNING
from ..._plan.problem import Problem
from ..._plan.request import finite
from .. import compat
from ..guards import is_exporting
from ..meta import arrange, layout
from ..tensors import DTYPES, check_out
from .decomposition import Decomposition, activate, gated, masked, placed, summed, update_running
from .quantization import check_scale, quantized
from .segments import check_segments


def run(problem: Problem, arrays: Arrays, has_backend: bool) -> None:
    """Add to `arrays` what a kernel would, and move any running statistics.

    Where a back end exists, results should not depend on whether it can be reached, so the formula
    is written out with its accuracy. But a device that has none should run at its usual speed, and
    an exported model should name its norms, so those take PyTorch's own.
    """
    check_out(problem.request, arrays)
    check_scale(problem, arrays)
    check_segments(arrays)
    momentum, is_stock = checked_momentum(problem), is_exporting() or not has_backend
    # Float64 keeps the kernels' range and accuracy, but is slow or absent on other devices.
    wide = arrays["x"].is_cpu and not is_stock
    if problem.request.half == "moments":
        arrays |= Decomposition(problem, arrays, wide).statistics()
        return
    if is_stock and _has_stock_norm(problem, momentum):
        s = summed(problem, arrays)
        z = _stock_norm(problem, s, arrays, momentum)
        z = z + arrays["residual"] if "residual" in arrays else z
    else:
        formula = Decomposition(problem, arrays, wide)
        s, z = formula.sum, formula.z
        if problem.request.return_stats or (problem.running and not problem.applies_coefficients):
            arrays |= formula.statistics()
        if problem.running:
            update_running(problem, arrays, momentum)
    y = _stock_activation(problem, arrays, z) if is_stock else None
    y = activate(problem, arrays, z) if y is None else y
    y = masked(arrays, gated(problem, arrays, "gate", y))
    if problem.y.dtype in QUANTIZED:
        y = quantized(problem, arrays, y)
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
    running = [problem.specs[name].dtype for name in RUNNING if name in problem.specs]
    return (
        bool(problem.norm.axes)
        and problem.norm.channel_axis != 0
        and problem.norm.segments is None
        and not problem.applies_coefficients
        and problem.specs["x"].size > 0
        and not (problem.request.return_stats or problem.given or problem.has_mask)
        and not isinstance(momentum, Tensor)
        and (not running or running[0] == running[1] == _parameter_dtype(problem))
    )


def _parameter_dtype(problem: Problem) -> str:
    """The dtype of the parameters that PyTorch's norm takes with this input and its statistics."""
    running = problem.specs.get("running_mean")
    is_half = problem.sum_dtype in ("float16", "bfloat16")
    is_mixed = is_half and running is not None and running.dtype == "float32"
    return "float32" if is_mixed else problem.sum_dtype


def _stock_norm(problem: Problem, s: Tensor, arrays: Arrays, momentum: float) -> Tensor:
    """PyTorch's norm. A weight or a bias that it does not take is applied after it."""
    operands = {name: arrays[name] for name in ("weight", "bias") if name in arrays}
    if problem.scalars.offset:
        operands["weight"] = operands["weight"] + problem.scalars.offset
    usual = (problem.norm.parameter_shape, _parameter_dtype(problem))
    specs = [problem.specs[name] for name in operands]
    is_usual = problem.norm.parameter_axes and all((p.shape, p.dtype) == usual for p in specs)
    weight = operands.pop("weight", None) if is_usual else None
    bias = operands.pop("bias", None) if is_usual and problem.norm.center else None

    if problem.norm.channel_axis is None:
        z = _norm_over_axes(problem, s, weight, bias)
    else:
        z = _norm_of_channels(problem, s, weight, bias, arrays, momentum)
    if "weight" in operands:
        z = z * placed(problem, "weight", operands["weight"])
    if "bias" in operands:
        z = z + placed(problem, "bias", operands["bias"])
    return z


def _norm_over_axes(problem: Problem, s: Tensor, weight: Any, bias: Any) -> Tensor:
    axes, eps = problem.norm.axes, problem.scalars.eps
    if problem.norm.is_l2:
        return F.normalize(s, dim=axes, eps=eps)  # type: ignore[arg-type]
    last = tuple(range(s.ndim - len(axes), s.ndim))
    s = _moved(s, axes, last)
    # Under the tracer the sizes would be tensors, and ONNX takes only constants here.
    with compat.tracer_paused():
        shape = list(s.shape[last[0] :])
    if problem.norm.center:
        return _moved(F.layer_norm(s, shape, weight, bias, eps), last, axes)
    return _moved(F.rms_norm(s, shape, weight, eps), last, axes)


def _norm_of_channels(
    problem: Problem, s: Tensor, weight: Any, bias: Any, arrays: Arrays, momentum: float
) -> Tensor:
    request, norm, eps = problem.request, problem.norm, problem.scalars.eps
    s = _moved(s, norm.channel_axis, 1)
    if norm.groups is not None:
        z = torch.group_norm(s, norm.groups, weight, bias, eps)  # `F` refuses a lone value.
    else:
        mean, var = map(arrays.get, RUNNING)
        function = getattr(F, request.function)
        z = function(s, mean, var, weight, bias, request.training, momentum, eps)
    return _moved(z, 1, norm.channel_axis)


def _moved(tensor: Tensor, source: Any, destination: Any) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _stock_activation(problem: Problem, arrays: Arrays, z: Tensor) -> Tensor | None:
    name = problem.request.activation
    if not isinstance(name, str) or "slope" in arrays:
        return None
    if name == "leaky_relu":
        return F.leaky_relu(z, problem.scalars.slope)
    return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(z)
