"""The formulas in float64 NumPy. They share the definitions with the kernels, and nothing else."""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ._plan.job import Job, Running

Values = dict[str, np.ndarray]

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    **{name: getattr(np, name) for name in ("where", "maximum", "minimum", "exp", "tanh")},
    "constant": np.float64,
    "div": np.divide,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def evaluate(job: Job, inputs: Values) -> Values:
    """The job's outputs, from its inputs over the axes of `job.shape`."""
    with np.errstate(all="ignore"):
        values = _forward(job, inputs)
        if job.formula.step == "backward":
            values = _backward(job, inputs, values)
        return {name: _sum_to(values[name], job.views[name].shape) for name in job.outputs}


def update(
    running: Running,
    momentum: float,
    mean: np.ndarray,
    var: np.ndarray,
    running_mean: np.ndarray,
    running_var: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    def moved(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return (1 - momentum) * old + momentum * new.reshape(-1, running.channels).mean(axis=0)

    with np.errstate(all="ignore"):
        return moved(running_mean, mean), moved(running_var, var * running.correction)


def _forward(job: Job, inputs: Values) -> Values:
    formula, scalars = job.formula, job.scalars
    s = inputs["x"]
    if "pre_add" in inputs:
        dtype = getattr(ml_dtypes, formula.sum_dtype, formula.sum_dtype)
        s = (s + inputs["pre_add"]).astype(dtype).astype(np.float64)
    if formula.constant:
        mean, var = inputs["mean"] if formula.center else np.zeros(()), inputs["var"]
        centered = s - mean
    else:
        mean = _mean(s, job) if formula.center else np.zeros(())
        centered = s - mean
        if formula.center:
            # What the first mean lost to rounding: without it, a constant would not give zero.
            rest = _mean(centered, job)
            mean, centered = mean + rest, centered - rest
        var = _mean(centered * centered, job)
    rstd = 1 / np.sqrt(var + scalars.eps)
    x_hat = centered * rstd
    scale = inputs["weight"] + scalars.offset if "weight" in inputs else np.ones(())
    y = z = x_hat * scale + inputs.get("bias", 0) + inputs.get("residual", 0)
    slope = inputs.get("slope", np.asarray(scalars.slope))
    if formula.activation is not None:
        (y,) = formula.activation.value.run(_OPERATIONS, z=z, slope=slope)
    return {
        "y": np.broadcast_to(y, job.shape),
        "sum": s,
        "mean": np.broadcast_to(mean, np.shape(var)),
        "var": var,
        "rstd": rstd,
        "x_hat": x_hat,
        "scale": scale,
        "z": z,
        "slope": slope,
    }


def _backward(job: Job, inputs: Values, forward: Values) -> Values:
    formula, x_hat = job.formula, forward["x_hat"]
    dz, dslope = inputs["dy"], np.zeros(())
    if formula.activation is not None:
        dz, dslope = formula.activation.gradient.run(
            _OPERATIONS, z=forward["z"], slope=forward["slope"], dy=dz
        )
    dz = np.broadcast_to(dz, job.shape)
    g = dz * forward["scale"]
    if not formula.constant:
        g = g - (_mean(g, job) if formula.center else 0) - x_hat * _mean(g * x_hat, job)
    dx = g * forward["rstd"] + inputs.get("dsum", 0)
    return {
        "dx": dx,
        "dpre_add": dx,
        "dresidual": dz,
        "dweight": dz * x_hat,
        "dbias": dz,
        "dslope": np.broadcast_to(dslope, job.shape),
    }


def _mean(values: np.ndarray, job: Job) -> np.ndarray:
    # Dividing first keeps a long sum of squares from overflowing; a power of two rounds nothing.
    count = math.prod(job.shape[axis] for axis in job.axes)
    power = 2.0 ** count.bit_length()
    shape = tuple(1 if axis in job.axes else size for axis, size in enumerate(job.shape))
    return _sum_to(values / power, shape) / (count / power)


def _sum_to(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy sums pairwise only along contiguous memory, so the summed axes are moved there."""
    values = np.asarray(values)
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    if not axes:
        return values
    rows = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return np.ascontiguousarray(rows).sum(axis=1).reshape(shape)
