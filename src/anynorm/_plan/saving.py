"""What a call keeps for its backward pass. Eager calls, graphs and `recompute` all ask here."""

from collections.abc import Collection, Iterable

from .operands import OPERANDS, SUMMANDS, Saved
from .problem import Problem


class Saving:
    """The least that autograd must keep for the gradients of the `wanted` operands."""

    def __init__(self, problem: Problem, wanted: Collection[str]) -> None:
        # For each operand of the backward pass, the array of the forward pass that is kept for it.
        self.kept = kept = _arrays_for(problem, _operands_read(problem, wanted))
        # Of an operand that is not kept, backward needs only a shape and a dtype. It gets this one
        # instead, which it reads anyway.
        self.surrogate = "output" if "output" in kept else "dy"
        # For each operand, the one whose gradient it gets. The terms of a sum share theirs.
        self.gradient_of = {name: name for name in problem.differentiable}
        if "pre_add" in problem.specs and "pre_add" not in kept:
            self.gradient_of["pre_add"] = "x"
        # Whether the output can be made again without keeping a large tensor more. A residual may
        # take the place of an output that would be kept.
        has_residual = "residual" in kept or "output" in kept or not problem.is_large("residual")
        self.can_recompute = "x" in kept and has_residual


def most_kept(problem: Problem) -> dict[str, str]:
    """`Saving.kept`, if every gradient is wanted and the output is not kept."""
    return _arrays_for(problem, problem.needed_by_backward)


def kept_input(problem: Problem) -> str:
    """A returned sum is kept in place of its terms, since the caller holds it anyway."""
    if "pre_gate" in problem.specs or problem.request.half is not None:
        return "x"  # The moments that coefficients come from are taken before there is a sum.
    return "sum" if problem.request.return_sum else "x"


def needs_more_for_z(has_large_residual: bool, is_constant: bool, trains_weight: bool) -> bool:
    """Whether backward needs a further large tensor to compute the activation's argument."""
    return has_large_residual or not _needs_x_hat(is_constant, trains_weight)


def _needs_x_hat(is_constant: bool, trains_weight: bool) -> bool:
    return trains_weight or not is_constant


def _operands_read(problem: Problem, wanted: Collection[str]) -> list[str]:
    """If the request allows it, the "output" is read wherever that spares a large operand.

    Whatever uses the output keeps it too, as a rule.
    """
    read, request = list(problem.needed_by_backward), problem.request
    if problem.is_gated or request.half is not None:
        return read
    is_relu = request.activation in ("relu", "leaky_relu") and "slope" not in problem.specs
    may_keep_output = request.keeps_output and is_relu and problem.scalars.slope >= 0
    is_constant, trains_weight = problem.constant, "weight" in wanted
    needs_more = needs_more_for_z(problem.is_large("residual"), is_constant, trains_weight)
    if may_keep_output and needs_more:
        read = [name for name in read if OPERANDS[name].saved is Saved.ALWAYS] + ["output"]
    if (may_keep_output or problem.activation is None) and not _needs_x_hat(
        is_constant, trains_weight
    ):
        read = [name for name in read if name not in SUMMANDS]
    return read


def _arrays_for(problem: Problem, operands: Iterable[str]) -> dict[str, str]:
    renamed = {"x": kept_input(problem), "output": "y"}
    kept = {name: renamed.get(name, name) for name in operands}
    if kept.get("x") == "sum":
        kept.pop("pre_add", None)
    return kept
