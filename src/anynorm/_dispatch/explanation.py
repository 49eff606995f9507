"""A call's plan in words."""

from .._plan import planner
from .._plan.job import Job
from .._plan.operands import OPERANDS
from .._plan.plan import Copy, Plan
from .._plan.request import finite
from .binding import check_now
from .functions import Arguments, Function


def explanation(function: Function, arguments: Arguments) -> str:
    binding, call = check_now(function.name, arguments)
    if call.problem.running:
        finite("momentum", arguments["momentum"])
    job, executor, x = call.problem.forward(), call.executor, call.problem.specs["x"]
    lines = {"backend": f"{executor.name}, on {executor.device}"}
    if x.size == 0:
        lines["kernel"] = "none: the input is empty"
    elif executor.backend is None:
        lines["kernel"] = "the formula in float64 NumPy"
    else:
        plan = planner.plan(job)
        unreadable = [name for name, each in binding.descriptions.items() if not each.readable]
        copies = [f"{_label(name)}, to make it readable" for name in unreadable]
        copies += [_copy(copy, job) for copy in plan.copies]
        lines |= {
            "loops": _loops(plan),
            "kernel": _kernel(plan),
            "schedule": executor.backend.schedule(plan, executor.framework, executor.device),
            "copies": "; ".join(copies) or "none",
        }
    if communication := call.communication():
        lines["ranks"] = communication
    lines["bytes moved"] = f"{planner.bytes_moved(job) if x.size else 0:,} at the least"
    title = f"{function.name} of {x.dtype}, shape {x.shape}, strides {x.strides}"
    return "\n".join([title, *(f"  {label + ':':13}{text}" for label, text in lines.items())])


def _label(name: str) -> str:
    return "output" if name == "y" else OPERANDS[name].keyword or name


def _loops(plan: Plan) -> str:
    outer = " x ".join(str(loop.size) for loop in plan.outer if loop.size > 1) or "1"
    fold = f", fold {plan.fold.size}" if plan.fold.size > 1 else ""
    return f"outer {outer}, run {plan.run.size}, lane {plan.lane.size}{fold}"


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
