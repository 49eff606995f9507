"""Running a call as one of the operators."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._arrays.protocol import Arrays
from ..._backends import missing_backend
from ..._plan.operands import RUNNING, STATISTICS, argument
from ..._plan.problem import Problem
from .. import compat, guards, tensors
from ..fallback.decomposition import update_running
from ..fallback.stock_operators import checked_momentum
from . import coefficients
from .arguments import FORWARD_OPERANDS, result_names, to_json
from .differentiation import Recomputed, saving_of
from .library import INFERENCE, pair_for

ORDINARY = (Tensor, torch.nn.Parameter, *compat.TRACING_TENSORS)


def fallback_reason(arrays: Arrays, backend: str | None) -> str | None:
    """Why these tensors cannot take the operators."""
    if reason := compat.missing_api_reason():
        return reason
    for name, tensor in arrays.items():
        if type(tensor) not in ORDINARY:
            return f"{argument(name)} is a {type(tensor).__name__}"
    return guards.transformation() or missing_backend(arrays["x"].device, backend)


def run(problem: Problem, arrays: Arrays) -> None:
    """Add to `arrays` what a kernel would, and move any running statistics."""
    tensors.check_out(problem.request, arrays)
    momentum, out = checked_momentum(problem), arrays.get("y")
    if "relay" in arrays:
        arrays |= coefficients.without_large_gradients(arrays)
    operands = {name: arrays.get(name) for name in FORWARD_OPERANDS}
    if problem.applies_coefficients:  # Any statistics are only there to move the running ones.
        operands |= dict.fromkeys((*STATISTICS, "count"))
    elif problem.constant:
        constants = RUNNING if problem.frozen else STATISTICS
        operands |= zip(STATISTICS, (arrays[name].detach() for name in constants), strict=True)
    if problem.request.half == "moments":
        arrays |= coefficients.first_half(problem, operands)
        _exempt_from_checkpointing(problem)
        return
    needs_statistics = problem.request.return_stats or problem.running or problem.group is not None
    needs_gradient = tensors.needs_gradient(arrays)
    needs_statistics = bool(needs_statistics or needs_gradient)
    recomputes = (
        problem.request.recompute and needs_gradient and saving_of(problem, arrays).can_recompute
    )
    operator = INFERENCE
    if recomputes:
        operator = Recomputed.apply
    elif needs_statistics and not problem.scales_rows:
        operator = pair_for(problem.group, problem.counting.is_array).forward
    found = operator(to_json(problem, needs_statistics, recompute=recomputes), *operands.values())
    arrays |= zip(result_names(problem, needs_statistics), found, strict=True)
    _exempt_from_checkpointing(problem)
    if "relay" in arrays:
        coefficients.connect_relay(arrays)
    if problem.running:
        update_running(problem, arrays, momentum)
    if out is not None:
        arrays["y"] = out.copy_(arrays["y"])


def _exempt_from_checkpointing(problem: Problem) -> None:
    """AOTAutograd cannot repeat an effect in backward. Untagged, its results are saved instead."""
    if problem.group is not None and (tracing := get_proxy_mode()) and not compat.MISSING:
        effects = tracing.tracer.graph.find_nodes(op="call_function", target=compat.WITH_EFFECTS)
        for node in effects[-1:]:
            node.meta.pop("recompute", None)
