"""The arguments and results of the operators.

An operator's schema has no type for a `Request`, so that is passed as JSON, which means the same in
a process that reads a compile cache. The operands follow it in a fixed order.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..._arrays.protocol import Arrays
from ..._dispatch.functions import Values
from ..._dispatch.request import describe
from ..._plan import activations
from ..._plan.operands import DIFFERENTIABLE, OPERANDS, RUNNING, STATISTIC_GRADIENTS, STATISTICS
from ..._plan.problem import Problem, Specs
from ..._plan.programs import Program
from ..._plan.request import Request
from ..._plan.spec import dense
from ..._symbolic.sizes import Sizes, substitute

# In the forward, `mean`, `var` and `count` are the given or frozen statistics, if there are any.
FORWARD_OPERANDS = tuple(name for name, role in OPERANDS.items() if "forward" in role.read_by)
BACKWARD_OPERANDS = (*FORWARD_OPERANDS, "dy", "dsum", "output", *STATISTIC_GRADIENTS)


def to_json(
    problem: Problem, return_stats: bool, sizes: Sizes = (), recompute: bool = False
) -> str:
    """The operators' first argument. `sizes` are the values of any symbols in the problem."""
    request = problem.request._replace(
        # The sizes may be symbolic, so only their number is kept.
        normalized_shape=(0,) * len(problem.request.normalized_shape),
        eps=problem.scalars.eps,
        momentum=None,
        dead=None,  # An operator promises not to write to its operands.
        process_group=problem.group,
        out_dtype=problem.y.dtype,
        return_stats=return_stats,
        recompute=recompute,
    )
    return json.dumps(substitute(request, sizes))


@lru_cache(1024)
def from_json(text: str) -> Request:
    request = Request(*json.loads(text))
    for keyword in activations.KEYWORDS:
        if isinstance(steps := getattr(request, keyword), list):
            program: Any = Program.from_json(steps)
            request = request._replace(**{keyword: program})
    return request if request.axes is None else request._replace(axes=tuple(request.axes))


def restore(text: str, specs: Specs) -> tuple[Request, Specs]:
    """The forward's request and specs, from the arguments of either operator."""
    request = from_json(text)
    if rank := len(request.normalized_shape):
        request = request._replace(normalized_shape=specs["x"].shape[-rank:])
    statistics = {name: specs[name] for name in (*STATISTICS, "count") if name in specs}
    restored = {
        n: spec for n, spec in specs.items() if n in FORWARD_OPERANDS and n not in statistics
    }
    if request.stats_centered is not None:
        restored |= statistics
    elif request.training is False and request.half != "apply":
        for name, spec in zip(RUNNING, (specs["mean"], specs["var"]), strict=True):
            # Backward gets forward's copies of them, which for instance norm repeat over the batch.
            restored[name] = spec if len(spec.shape) == 1 else dense(spec.shape[-1:], spec.dtype)
    return request, restored


def present(names: Sequence[str], operands: Values) -> Arrays:
    return {n: tensor for n, tensor in zip(names, operands, strict=True) if tensor is not None}


def wanted_names(wanted: list[bool]) -> tuple[str, ...]:
    return tuple(name for name, chosen in zip(DIFFERENTIABLE, wanted, strict=True) if chosen)


def result_names(problem: Problem, with_statistics: bool) -> list[str]:
    """With statistics, an empty array stands for a result that the call does not have."""
    names = ["y", "sum"] if with_statistics or problem.request.return_sum else ["y"]
    if with_statistics and problem.applies_coefficients:
        names += ["no mean", "no var"]
    elif with_statistics:
        names += [*STATISTICS, "count"] if problem.counting.is_array else STATISTICS
    if problem.request.half == "moments":
        return ["no y", "no sum", *names[2:]]
    return [*names, "row_scale"] if problem.scales_rows else names


def traced_problem(text: str, operands: Values) -> Problem:
    descriptions = describe(present(FORWARD_OPERANDS, operands))
    return Problem(*restore(text, {name: each.spec for name, each in descriptions.items()}))
