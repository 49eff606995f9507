"""The formulas in float64 NumPy. They share the definitions with the kernels, and nothing else."""

import ctypes
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays.numpy import dtype_of
from .._plan.activations import Activation
from .._plan.checksum import STEP, mix
from .._plan.dtypes import QUANTIZED, SMALLEST_SCALE, Quantized
from .._plan.job import Job, Running
from .._plan.programs import Program

Values = dict[str, np.ndarray]

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    **{name: getattr(np, name) for name in ("where", "maximum", "minimum", "exp", "tanh")},
    "constant": np.float64,
    "div": np.divide,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def evaluate(job: Job, inputs: Values) -> Values:
    """The job's outputs. Each input has the rank of `job.shape`, and broadcasts to it."""
    with np.errstate(all="ignore"):
        if "segments" in inputs:
            return _by_segment(job, inputs)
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
    count: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The new running mean and variance, as `Running` defines them."""

    def moved(old: np.ndarray, new: np.ndarray, least: int) -> np.ndarray:
        new = new.reshape(-1, running.channels)
        used = np.full(new.shape, True) if count is None else count.reshape(new.shape) >= least
        average = np.where(used, new, 0).sum(axis=0) / used.sum(axis=0)
        return np.where(used.any(axis=0), (1 - momentum) * old + momentum * average, old)

    with np.errstate(all="ignore"):
        correction = running.correction if count is None else count / (count - 1)
        return moved(running_mean, mean, 1), moved(running_var, var * correction, 2)


def checksum(address: int, size: int, word_bytes: int) -> int:
    """That of `size` words of memory."""
    words = np.frombuffer(ctypes.string_at(address, size * word_bytes), f"u{word_bytes}")
    offsets = (np.arange(size) * word_bytes).astype(np.uint32)
    return int(mix(words + offsets * np.uint32(STEP)).sum(dtype=np.uint32).view(np.int32))


def _by_segment(job: Job, inputs: Values) -> Values:
    outputs = {name: np.zeros(job.views[name].shape) for name in job.outputs}

    def parts(arrays: Values, segment: int, rows: slice) -> Values:
        found = {name: array for name, array in arrays.items() if name != "segments"}
        for name, array in found.items():
            if len(array) > 1:
                found[name] = array[segment, None] if job.is_per_segment(name) else array[rows]
        return found

    for segment, (start, stop) in enumerate(pairwise(map(int, inputs["segments"].flat))):
        if start == stop:
            continue
        read, written = (parts(each, segment, slice(start, stop)) for each in (inputs, outputs))
        views = {n: job.views[n]._replace(shape=a.shape) for n, a in (read | written).items()}
        alone = replace(job, shape=(stop - start, *job.shape[1:]), views=views)
        for name, values in evaluate(alone, read).items():
            written[name] += values
    return outputs


def _forward(job: Job, inputs: Values) -> Values:
    formula, scalars = job.formula, job.scalars
    s, mask = inputs["x"] * _gate(job, inputs, "pre_gate"), _mask(job, inputs)
    if "pre_add" in inputs:
        dtype = dtype_of(formula.sum_dtype)
        s = (s + inputs["pre_add"]).astype(dtype).astype(np.float64)
    if "scale" in inputs:
        mean, var = inputs.get("center", np.zeros(())), np.zeros(inputs["scale"].shape)
    elif formula.constant:
        mean, var = inputs["mean"] if formula.center else np.zeros(()), inputs["var"]
    else:
        mean = _mean(s, job, mask) if formula.center else np.zeros(())
        centered = s - mean
        if formula.center:
            # Add the first mean's rounding error, or a constant input would not give exactly zero.
            rest = _mean(centered, job, mask)
            mean, centered = mean + rest, centered - rest
        var = _mean(centered * centered, job, mask)
    rstd, share = inputs.get("scale", 1 / np.sqrt(var + scalars.eps)), np.ones(())
    if formula.is_l2:
        count = inputs.get("count", mask.sum(axis=job.axes, keepdims=True))
        length = np.sqrt(var) * np.sqrt(count)
        rstd, share = 1 / np.maximum(length, scalars.eps), np.where(length < scalars.eps, 0, count)
    x_hat = (s - mean) * rstd
    scale = inputs["weight"] + scalars.offset if "weight" in inputs else np.ones(())
    z = x_hat * scale + inputs.get("bias", 0) + inputs.get("residual", 0)
    slope = inputs.get("slope", np.asarray(scalars.slope))
    activated = _activate(job, formula.activation, z, slope)
    return {
        **_stored(job, inputs, np.where(mask, activated * _gate(job, inputs, "gate"), 0)),
        "activated": activated,
        "share": share,  # The factor of `mean_gx`.
        "sum": s,
        "mean": np.broadcast_to(mean, np.shape(var)),
        "var": var,
        "count": mask,  # Like every output, it is summed to the shape of its view.
        "rstd": rstd,
        "x_hat": x_hat,
        "scale": scale,
        "z": z,
        "slope": slope,
    }


def _backward(job: Job, inputs: Values, forward: Values) -> Values:
    formula, x_hat, mask = job.formula, forward["x_hat"], _mask(job, inputs)
    z, dy = inputs.get("output", forward["z"]), inputs["dy"]
    dactivated = dy * _gate(job, inputs, "gate")
    dz, dslope = _differentiate(job, formula.activation, z, forward["slope"], dactivated)
    ds = g = dz * forward["scale"]
    if not formula.constant:
        mean_g = _mean(g, job, mask) if formula.center else 0
        ds = g - mean_g - x_hat * _mean(g * x_hat, job, mask) * forward["share"]
    elif "mean_gx" in inputs:
        ds = g - inputs.get("mean_g", 0) - x_hat * inputs["mean_gx"] * forward["share"]
    ds = ds * forward["rstd"]
    if "dvar" in inputs:
        count = inputs.get("count", mask.sum(axis=job.axes, keepdims=True))
        deviation = forward["sum"] - inputs.get("mean", 0)
        ds = ds + (inputs.get("dmean", 0) + 2 * inputs["dvar"] * deviation) / count
    ds = np.where(mask, ds, 0) + inputs.get("dsum", 0)
    terms = {
        "dresidual": dz,
        "dgate": _gate_gradient(job, inputs, "gate", dy * forward["activated"]),
        "dweight": dz * x_hat,
        "dbias": dz,
        "dslope": dslope,
        "sum_g": g,
        "sum_gx": g * x_hat,
        "dcenter": -g * forward["rstd"],
        "dscale": g * (forward["sum"] - forward["mean"]),
    }
    wanted = {name: np.where(mask, term, 0) for name, term in terms.items() if name in job.outputs}
    counts = mask | ("dsum" in inputs)  # The sum has a gradient even where the mask is false.
    dpre_gate = _gate_gradient(job, inputs, "pre_gate", ds * inputs["x"])
    return wanted | {
        "dx": np.where(counts, ds * _gate(job, inputs, "pre_gate"), 0),
        "dpre_add": ds,
        "dpre_gate": np.where(counts, dpre_gate, 0),
    }


def _activate(job: Job, activation: Activation | None, z: np.ndarray, slope: Any) -> np.ndarray:
    return z if activation is None else _run(job, activation.value, z=z, slope=slope)[0]


def _differentiate(
    job: Job, activation: Activation | None, z: np.ndarray, slope: Any, dy: np.ndarray
) -> list[np.ndarray]:
    """The gradients of `z` and `slope`."""
    if activation is None:
        return [dy, np.zeros(())]
    return _run(job, activation.gradient, z=z, slope=slope, dy=dy)


def _run(job: Job, program: Program, **inputs: Any) -> list[np.ndarray]:
    values = [job.constants[name] for name in program.constant_names]
    return program.with_values(values).run(OPERATIONS, **inputs)


def _gate(job: Job, inputs: Values, name: str) -> np.ndarray:
    if name not in inputs:
        return np.ones(())
    return _activate(job, job.formula.gate_activation, inputs[name], job.scalars.slope)


def _gate_gradient(job: Job, inputs: Values, name: str, dfactor: np.ndarray) -> np.ndarray:
    gate = inputs.get(name, np.zeros(()))
    return _differentiate(job, job.formula.gate_activation, gate, job.scalars.slope, dfactor)[0]


def _stored(job: Job, inputs: Values, y: np.ndarray) -> Values:
    """`y` as it is, or as an 8-bit output holds it, and then with its scales."""
    if "y" not in job.views or job.views["y"].dtype not in QUANTIZED:
        return {"y": y}
    limits = QUANTIZED[job.views["y"].dtype]
    scale = inputs.get("out_scale", np.asarray(job.scalars.out_scale))
    if "row_scale" in job.views:
        largest = np.abs(y).max(axis=job.axes, keepdims=True)
        scale = np.maximum(largest / limits.most, SMALLEST_SCALE).astype(np.float32)
        scale = np.where(largest == 0, 1, scale)
    return {"y": _quantize(y / scale, limits), "row_scale": scale}


def _quantize(y: np.ndarray, limits: Quantized) -> np.ndarray:
    y = np.clip(y, limits.least, limits.most)
    if limits.mantissa is None:
        return np.rint(np.nan_to_num(y))
    exponent = np.maximum(np.frexp(y)[1] - 1, limits.least_exponent)
    step = 2.0 ** (exponent - limits.mantissa)
    return np.rint(y / step) * step


def _mask(job: Job, inputs: Values) -> np.ndarray:
    return np.broadcast_to(inputs.get("mask", 1) != 0, job.shape)


def _mean(values: np.ndarray, job: Job, mask: np.ndarray) -> np.ndarray:
    # Dividing first keeps a long sum of squares from overflowing. A power of two divides exactly.
    power = 2.0 ** math.prod(job.shape[axis] for axis in job.axes).bit_length()
    shape = tuple(1 if axis in job.axes else size for axis, size in enumerate(job.shape))
    count = np.maximum(mask.sum(axis=job.axes, keepdims=True), 1)
    return _sum_to(np.where(mask, values / power, 0), shape) / (count / power)


def _sum_to(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy sums pairwise only along contiguous memory, so the summed axes are moved there."""
    values = np.asarray(values)
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    if not axes:
        return values
    rows = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return np.ascontiguousarray(rows).sum(axis=1).reshape(shape)
