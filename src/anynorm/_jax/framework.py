"""JAX, as `_arrays.protocol.Staging` describes. The layers below `_jax` see only this."""

from .._backends.cpu.launch import SUMS
from .._dispatch.explanation import in_words, plan_in_words
from .._dispatch.functions import Arguments
from .._plan import planner
from .arrays import NAME as NAME
from .arrays import autocast as autocast
from .arrays import dtype_name as dtype_name
from .arrays import to_numpy as to_numpy
from .arrays import widen as widen
from .calls import backward as backward
from .calls import checked_problem
from .calls import moments as moments
from .calls import reroute as reroute
from .primitive import why_no_kernels
from .stats import merge as merge


def explanation(function: str, arguments: Arguments) -> str:
    problem = checked_problem(function, arguments)
    job = (problem if problem.request.half is None else problem.second_half()).forward()
    lines = {"backend": "cpu, through XLA; elsewhere the formula"}
    if 0 in job.shape:
        lines["kernel"] = "none: the input is empty"
    elif problem.request.backend == "reference":
        lines = {"backend": "reference", "kernel": "the formula in float64 jax.numpy"}
    elif reason := why_no_kernels():
        lines = {"backend": "none", "kernel": f"the formula in jax.numpy, since {reason}"}
    else:
        lines |= plan_in_words(job, planner.plan(job, SUMS), "by the size of XLA's thread pool")
    return in_words(problem, lines)
