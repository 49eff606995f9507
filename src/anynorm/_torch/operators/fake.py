"""The operators on fake tensors, which give only the layouts of their results."""

from typing import Any

import torch
from torch import Tensor

from ..._plan.operands import STATISTICS
from ..._plan.spec import TensorSpec
from .. import tensors
from ..fallback.decomposition import stats_sizes
from .arguments import (
    BACKWARD_OPERANDS,
    FORWARD_OPERANDS,
    present,
    result_names,
    traced_problem,
    wanted_names,
)


def forward(text: str, *operands: Any) -> Any:
    problem, x = traced_problem(text, operands), operands[0]
    sizes = stats_sizes(problem, present(FORWARD_OPERANDS, operands))
    y = x.new_empty((), dtype=torch.int64) if problem.request.recompute else _empty(x, problem.y)
    found = {"y": y}
    if problem.request.return_sum:
        found["sum"] = _empty(x, problem.y.like(problem.sum_dtype))
    found |= {name: x.new_empty(sizes, dtype=torch.float64) for name in (*STATISTICS, "count")}
    found["row_scale"] = x.new_empty(sizes, dtype=torch.float32)
    names = result_names(problem, problem.request.return_stats)
    return tuple(found[name] if name in found else x.new_empty(0) for name in names)


def output(text: str, receipt: Tensor, *operands: Any) -> Any:
    return _empty(operands[0], traced_problem(text, operands).y)


def inference(text: str, *operands: Any) -> Any:
    return list(forward(text, *operands))


def backward(text: str, wanted: list[bool], *operands: Any) -> Any:
    arrays, names = present(BACKWARD_OPERANDS, operands), wanted_names(wanted)
    fresh = traced_problem(text, operands[: len(FORWARD_OPERANDS)]).backward({}, names).fresh
    return [_empty(arrays[name], fresh["d" + name]) for name in names]


def _empty(like: Tensor, spec: TensorSpec) -> Tensor:
    dtype = tensors.DTYPES[spec.dtype]
    return torch.empty_permuted(like.shape, spec.order, dtype=dtype, device=like.device)
