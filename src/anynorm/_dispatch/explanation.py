"""A call's plan in words."""

from collections.abc import Iterator, Sequence

from .._arrays import find_staging
from .._backends.executor import Executor
from .._plan import planner
from .._plan.dtypes import QUANTIZED
from .._plan.job import Job
from .._plan.operands import COEFFICIENTS, OPERANDS, STATISTIC_GRADIENTS, STATISTICS
from .._plan.plan import Copy, Plan
from .._plan.problem import Problem
from .._plan.request import finite
from .binding import check_now
from .functions import Arguments, Function


def explanation(function: Function, arguments: Arguments) -> str:
    if staging := find_staging(arguments["input"]):
        return staging.explanation(function.name, arguments)
    binding, call = check_now(function.name, arguments)
    if call.problem.running:
        finite("momentum", arguments["momentum"])
    problem, executor, x = call.problem, call.executor, call.problem.specs["x"]
    job = (problem if problem.request.half is None else problem.second_half()).forward()
    lines = {"backend": f"{executor.name}, on {executor.device}"}
    if x.size == 0:
        lines["kernel"] = "none: the input is empty"
    elif executor.backend is None:
        lines["kernel"] = "the formula in float64 NumPy"
    else:
        unreadable = [name for name, each in binding.descriptions.items() if not each.readable]
        copies = [f"{_label(name)}, to make it readable" for name in unreadable]
        if problem.request.half is not None and not problem.constant:
            first = _planned(problem.moments(), executor)
            lines["moments"] = f"{first['schedule']}; copies: {first['copies']}; then coefficients"
        lines |= _planned(job, executor, copies)
    if communication := call.communication():
        lines["ranks"] = communication
    lines["bytes moved"] = f"{planner.bytes_moved(job) if x.size else 0:,} at the least"
    if x.size and executor.backend is not None and call.problem.y.dtype not in QUANTIZED:
        lines["backward"] = "; then ".join(_backward(call.problem, executor))
    return in_words(call.problem, lines)


def in_words(problem: Problem, lines: dict[str, str]) -> str:
    """The `lines`, which are by label, under a title."""
    x = problem.specs["x"]
    title = f"{problem.request.function} of {x.dtype}, shape {x.shape}, strides {x.strides}"
    return "\n".join([title, *(f"  {label + ':':13}{text}" for label, text in lines.items())])


def _planned(job: Job, executor: Executor, copies: Sequence[str] = ()) -> dict[str, str]:
    """The lines about one job. `copies` are those that are made before it."""
    assert executor.backend is not None
    plan = planner.plan(job, executor.backend.SUMS)
    schedule = executor.backend.schedule(plan, executor.framework, executor.device)
    return plan_in_words(job, plan, schedule, copies)


def plan_in_words(
    job: Job, plan: Plan, schedule: str, copies: Sequence[str] = ()
) -> dict[str, str]:
    return {
        "loops": _loops(plan),
        "kernel": _kernel(plan),
        "schedule": schedule,
        "copies": "; ".join([*copies, *(_copy(copy, job) for copy in plan.copies)]) or "none",
    }


def _backward(problem: Problem, executor: Executor) -> Iterator[str]:
    """The jobs that give every operand's gradient, if the output's is laid out like the output."""
    present = {**problem.statistics_specs((*STATISTICS, "count")), **problem.specs}
    specs = {name: present[name] for name in problem.needed_by_backward} | {"dy": problem.y}
    if problem.request.return_sum:
        specs["dsum"] = problem.y.like(problem.sum_dtype)
    wanted = problem.differentiable
    if problem.passes_dy_to_residual:  # No kernel of the norm's is needed for that one.
        wanted = tuple(name for name in wanted if name != "residual")
    if problem.request.half is not None:
        specs |= problem.statistics_specs((*COEFFICIENTS, *STATISTIC_GRADIENTS))
        wanted += COEFFICIENTS
    if problem.group is None or problem.request.half is not None:
        jobs: Sequence[Job] = problem.backward_jobs(specs, wanted)
    else:
        jobs = problem.backward_halves(specs, wanted)
    for job in jobs:
        lines = _planned(job, executor)
        yield f"{lines['schedule']}; copies: {lines['copies']}"


def _label(name: str) -> str:
    if name not in OPERANDS:
        return f"gradient of the {_label(name.removeprefix('d'))}"
    return "output" if name == "y" else OPERANDS[name].keyword or name


def _loops(plan: Plan) -> str:
    outer = " x ".join(str(loop.size) for loop in plan.outer if loop.size > 1) or "1"
    fold = f", fold {plan.fold.size}" if plan.fold.size > 1 else ""
    loops = f"outer {outer}, run {plan.run.size}, lane {plan.lane.size}{fold}"
    if plan.segments:
        return (
            f"{loops}; its {plan.segments.rows} rows are cut into {plan.segments.size} segment(s)"
        )
    return loops


def _kernel(plan: Plan) -> str:
    key = plan.key
    formula = key.formula
    operands = ", ".join(
        f"{_label(name)} {dtype}" + (" transposed" if access == "transposed" else "")
        for name, dtype, access in key.operands
    )
    steps = "apply" if formula.constant else "reduce and apply"
    activation = " with an activation" if formula.activation else ""
    return f"{key.sweep}, {steps}{activation}, in {formula.compute} ({operands})"


def _copy(copy: Copy, job: Job) -> str:
    if copy.home:
        return f"{_label(copy.name)}, into the memory of the {_label(copy.home)}"
    direction = "out of" if copy.name in job.outputs else "into"
    return f"{_label(copy.name)}, {direction} a temporary of {copy.spec.nbytes:,} bytes"
