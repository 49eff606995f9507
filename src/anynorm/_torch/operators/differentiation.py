"""The operators under autograd."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Arrays
from ..._plan.operands import DIFFERENTIABLE, IN_SUM, SUMMANDS
from ..._plan.problem import Problem
from ..._plan.saving import Saving, kept_input
from .. import tensors
from ..recompute import marks
from .arguments import (
    BACKWARD_OPERANDS,
    FORWARD_OPERANDS,
    from_json,
    present,
    result_names,
    traced_problem,
    wanted_names,
)
from .library import LIBRARY, OUTPUT, PAIRS, pair_for

_SAVED = (*FORWARD_OPERANDS, "output")


def gradients(
    operator: Any,
    text: str,
    wanted: Collection[str],
    arrays: Arrays,
    surrogate: Tensor,
    sum_dtype: torch.dtype,
) -> Arrays:
    """Call a backward `operator`. The `surrogate` takes the place of an input that was not kept."""
    if arrays.get("x") is None:
        arrays = {**arrays, "x": surrogate.to(sum_dtype)}
    flags = [name in wanted for name in DIFFERENTIABLE]
    found = operator(text, flags, *[arrays.get(name) for name in BACKWARD_OPERANDS])
    return dict(zip(wanted_names(flags), found, strict=True))


def saving_of(problem: Problem, arrays: Arrays) -> Saving:
    return Saving(problem, [name for name in problem.differentiable if arrays[name].requires_grad])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.text, *operands = inputs
    request, problem = from_json(ctx.text), traced_problem(ctx.text, operands)
    given = present(FORWARD_OPERANDS, operands)
    y, total, mean, var, *counts = output
    available = given | dict(zip(result_names(problem, True), output, strict=True))
    saving = saving_of(problem, given)
    # The operator learns the call from its operands, so it also gets some that it does not read.
    saved = {
        name: available[name]
        for name in FORWARD_OPERANDS
        if name in available and name not in SUMMANDS
    }
    saved |= {name: available[source] for name, source in saving.kept.items()}
    ctx.gradient_of, ctx.surrogate = saving.gradient_of, saving.surrogate
    # Across ranks, backward must run even if only the residual has a gradient here.
    if problem.passes_dy_to_residual and request.process_group is None:
        saved["residual"], ctx.gradient_of["residual"] = None, "dy"
    elif "output" in saved and "residual" in saved:
        saved["residual"] = y
    ctx.sum_dtype = tensors.DTYPES[problem.sum_dtype]
    ctx.operator = pair_for(request.process_group, bool(counts)).backward
    ctx.save_for_backward(*map(saved.get, _SAVED))
    ctx.has_dsum = request.return_sum and any(given[n].requires_grad for n in IN_SUM if n in given)
    ctx.mark_non_differentiable(mean, var, *counts, *([] if ctx.has_dsum else [total]))


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a compiled norm, or one with process_group, has only a plain first derivative, but "
            "create_graph=True asks for a second one"
        )


def _differentiate(ctx: Any, dy: Tensor, dsum: Tensor, *_: Any) -> Any:
    refuse_second_derivative()
    needs = zip(FORWARD_OPERANDS, ctx.needs_input_grad[1:], strict=False)
    sources = {name: ctx.gradient_of[name] for name, needed in needs if needed}
    found = {"dy": dy}
    if wanted := set(sources.values()) - {"dy"}:
        arrays = dict(zip(_SAVED, ctx.saved_tensors, strict=True))
        arrays |= {"dy": dy, "dsum": dsum if ctx.has_dsum else None}
        surrogate = arrays[ctx.surrogate]
        found |= gradients(ctx.operator, ctx.text, wanted, arrays, surrogate, ctx.sum_dtype)
    # Autograd fits a shared gradient to each operand's shape and dtype.
    return None, *(found[sources[name]] if name in sources else None for name in FORWARD_OPERANDS)


class Recomputed(torch.autograd.Function):
    """The forward operator, with `y` from an operator of its own that backward can run again."""

    @staticmethod
    def forward(ctx: Any, text: str, *operands: Any) -> Any:
        request, given = from_json(text), dict(zip(FORWARD_OPERANDS, operands, strict=True))
        problem = traced_problem(text, operands)
        forward = pair_for(request.process_group, problem.counting.is_array).forward
        receipt, total, mean, var, *counts = forward(text, *operands)
        if not problem.applies_coefficients:
            given |= {"mean": mean, "var": var}
        if counts:
            given["count"] = counts[0]
        if kept_input(problem) == "sum":
            given |= {"x": total, "pre_add": None}
        with marks.marking(given["x"]) as ctx.marked:
            y = OUTPUT(text, receipt, *given.values())
        results = y, total, mean, var, *counts
        _save(ctx, (text, *operands), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        marks.unmark_if_exposed(ctx.marked)
        return _differentiate(ctx, *gradients)


for _pair in PAIRS:
    torch.library.register_autograd(_pair.forward, _differentiate, setup_context=_save, lib=LIBRARY)
