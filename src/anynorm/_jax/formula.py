"""The formula in `jax.numpy`, which runs on any device and which JAX can differentiate at will.

Each operand has the shape of its view, behind any leading axes that `vmap` has added. The formula
is accurate in float32, since TPUs have no float64 and most GPUs little.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from .._arrays.protocol import Array, Arrays
from .._plan.activations import Activation
from .._plan.dtypes import HALVES, QUANTIZED, SMALLEST_SCALE
from .._plan.operands import DIFFERENTIABLE, IN_SUM, PARAMETERS
from .._plan.problem import Problem
from .._plan.spec import Shape
from .arrays import converted, remainder
from .reductions import Reduction, SegmentReduction, Segments


def compute_dtype(problem: Problem) -> Any:
    is_reference = problem.request.backend == "reference"
    return jax.dtypes.canonicalize_dtype("float64" if is_reference else problem.compute)


def _one_call_at_a_time(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Segments lie along axis 0, so with those, the axes that `vmap` added go back to `vmap`."""

    @wraps(function)
    def mapped(problem: Problem, arrays: Arrays) -> Arrays:
        if "segments" not in arrays or arrays["x"].ndim == len(problem.norm.shape):
            return function(problem, arrays)
        (size,) = jnp.broadcast_shapes(*(array.shape[:1] for array in arrays.values()))
        shared = {name: array[0] for name, array in arrays.items() if len(array) != size}
        varying = {name: array for name, array in arrays.items() if name not in shared}
        return jax.vmap(lambda own: mapped(problem, own | shared))(varying)

    return mapped


@_one_call_at_a_time
def forward(problem: Problem, arrays: Arrays) -> Arrays:
    """Every output of the forward pass, not yet rounded to its dtype."""
    norm, scalars, dtype = problem.norm, problem.scalars, compute_dtype(problem)
    wide = {name: arrays[name].astype(dtype) for name in DIFFERENTIABLE if name in arrays}
    over = _reduction(problem, arrays)
    if "segments" in arrays:
        segments = Segments(arrays["segments"], norm.shape[0])
        wide |= {name: segments.spread(wide[name]) for name in PARAMETERS if name in wide}

    found = {"sum": _sum(problem, wide), "count": jnp.asarray(over.count)}
    s = _masked_sum(problem, wide, over)
    if problem.applies_coefficients:
        deviation = s - over.spread(arrays["center"]) if "center" in arrays else s
        z = (deviation * over.spread(arrays["scale"])).astype(dtype)
    elif problem.constant:
        z = _with_given_statistics(problem, s, arrays, over)
    else:
        found |= _standardized(problem, s, over)
        z = found["x_hat"]
    z = over.masked(z)
    if "weight" in wide:
        z = z * (wide["weight"] + scalars.offset)
    for name in ("bias", "residual"):
        if name in wide:
            z = z + wide[name]
    y = activate(problem.activation, over.masked(z), wide.get("slope", scalars.slope))
    if "gate" in wide:
        y = y * activate(problem.gate_activation, over.masked(wide["gate"]), scalars.slope)
    found["y"] = over.masked(y)
    if problem.y.dtype in QUANTIZED:
        found |= _quantized(problem, arrays, found["y"], over.axes)
    return found


@_one_call_at_a_time
def statistics_tangents(problem: Problem, arrays: Arrays) -> Arrays:
    """Those of the mean and the variance. `arrays` has tangents such as `dx`, and the mean.

    `rest` is the mean's remainder. Transposed, this reduces nothing, and so is one pass.
    """
    over, dtype = _reduction(problem, arrays), arrays["mean"].dtype
    wide = {name: arrays[name].astype(compute_dtype(problem)) for name in IN_SUM if name in arrays}
    changes = {n: arrays["d" + n].astype(wide[n].dtype) for n in wide if "d" + n in arrays}
    s, ds = jax.jvp(
        lambda changing: _masked_sum(problem, wide | changing, over).astype(dtype),
        ({name: wide[name] for name in changes},),
        (changes,),
    )
    deviation = (s - over.spread(arrays["mean"])) - over.spread(arrays["rest"])
    found = {"var": 2 * over.plain_mean(deviation * ds)}
    return found | {"mean": over.plain_mean(ds)} if problem.norm.center else found


def _standardized(problem: Problem, s: Array, over: Reduction) -> Arrays:
    """`x_hat`, and the statistics in the widest dtype, since float32 cannot hold them."""
    eps, center, is_l2 = problem.scalars.eps, problem.norm.center, problem.norm.is_l2
    deviation = s
    if center:
        # A rough mean goes first, so that the sums below are of small numbers. This one's own sum
        # is scaled down, lest it overflow.
        pivot = over.mean(stop_gradient(s) * 2.0**-16) * 2.0**16
        rest = over.mean(s - over.spread(pivot))
        deviation = (s - over.spread(pivot)) - over.spread(rest)
    # In this unit, neither the squares nor eps can overflow, and one of the two is about 1.
    least, tiny = eps if is_l2 else math.sqrt(eps), float(jnp.finfo(s.dtype).tiny)
    unit = jnp.clip(over.magnitude(stop_gradient(deviation)), max(least, tiny), 1 / tiny)
    scaled, scaled_eps = deviation / over.spread(unit), jnp.square(least / unit)
    mean_square = over.mean(scaled * scaled)
    if is_l2:
        squares = mean_square * jnp.asarray(over.count, s.dtype)
        squares = jnp.where(squares < scaled_eps, scaled_eps, squares)
    else:
        squares = mean_square + scaled_eps
    if not isinstance(over.count, int):
        squares = jnp.where(over.count > 0, squares, 1)  # Or its derivative could be NaN.
    if not center:
        pivot = rest = jnp.zeros_like(unit)
    x_hat = scaled * over.spread(jax.lax.rsqrt(squares))
    pivot, rest, unit, mean_square = (a.astype(float) for a in (pivot, rest, unit, mean_square))
    return {"x_hat": x_hat, "mean": pivot + rest, "var": mean_square * unit * unit}


def _reduction(problem: Problem, arrays: Arrays) -> Reduction:
    norm, shape, mask = problem.norm, arrays["x"].shape, arrays.get("mask")
    axes = tuple(axis - len(norm.shape) for axis in norm.axes)
    if norm.reduces_segments:
        return SegmentReduction(shape, axes[1:], mask, Segments(arrays["segments"], shape[0]))
    return Reduction(shape, axes, mask)


def _masked_sum(problem: Problem, wide: Arrays, over: Reduction) -> Array:
    """Masking the terms too keeps a NaN in the padding out of their gradients."""
    return over.masked(_sum(problem, {n: over.masked(wide[n]) for n in IN_SUM if n in wide}))


def activate(activation: Activation | None, z: Array, slope: Any) -> Array:
    if activation is None:
        return z
    return _activate(activation, z, jnp.asarray(slope, z.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activate(activation: Activation, z: Array, slope: Array) -> Array:
    (y,) = activation.value.run(_operations(z), z=z, slope=slope)
    return jnp.broadcast_to(y, jnp.broadcast_shapes(y.shape, z.shape, slope.shape))


@_activate.defjvp
def _activate_jvp(activation: Activation, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The kernels' own derivative, which is accurate in the tails and decides at a kink."""
    z, slope = primals
    by_z, by_slope = activation.gradient.run(_operations(z), z=z, slope=slope, dy=jnp.ones_like(z))
    return _activate(activation, z, slope), by_z * tangents[0] + by_slope * tangents[1]


def _operations(z: Array) -> dict[str, Callable[..., Any]]:
    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
        **{name: getattr(jnp, name) for name in ("where", "maximum", "minimum", "exp", "tanh")},
        "constant": partial(jnp.asarray, dtype=z.dtype),
        "div": operator.truediv,
        "sigmoid": jax.lax.logistic,
        "erf": jax.lax.erf,
    }


def _sum(problem: Problem, wide: Arrays) -> Array:
    s = wide["x"]
    if "pre_gate" in wide:
        s = s * activate(problem.gate_activation, wide["pre_gate"], problem.scalars.slope)
    if "pre_add" not in wide:
        return s
    s = s + wide["pre_add"]
    if problem.sum_dtype not in HALVES and s.dtype.name != "float64":
        return s
    # The value is rounded, but not its gradient. XLA would drop a pair of plain conversions.
    exact = stop_gradient(s)
    narrow = exact.astype(jax.dtypes.canonicalize_dtype(problem.sum_dtype))
    error = jax.lax.optimization_barrier(narrow).astype(s.dtype) - exact
    return s + jnp.where(jnp.isnan(error), 0, error)


def _with_given_statistics(problem: Problem, s: Array, arrays: Arrays, over: Reduction) -> Array:
    """x_hat. As in the kernels, the mean is applied as a high and a low part."""
    eps = problem.scalars.eps
    with jax.enable_x64(True):
        mean, var = (converted(arrays[name], "float64") for name in ("mean", "var"))
        if problem.norm.is_l2:
            count = converted(arrays["count"], "float64")
            rstd = 1 / jnp.maximum(jnp.sqrt(var) * jnp.sqrt(count), eps)
        else:
            rstd = 1 / jnp.sqrt(var + eps)
        high, rstd = mean.astype(s.dtype), rstd.astype(s.dtype)
    # Without the barrier, XLA would add up the two parts if they are constants.
    low = jax.lax.optimization_barrier(remainder(arrays["mean"], high))
    high, low, rstd = map(over.spread, (high, low, rstd))
    return ((s - high) - low if problem.norm.center else s) * rstd


def _quantized(problem: Problem, arrays: Arrays, y: Array, axes: Shape) -> Arrays:
    limits, scale = QUANTIZED[problem.y.dtype], arrays.get("out_scale", problem.scalars.out_scale)
    if problem.scales_rows:
        largest = jnp.abs(y).max(axes, keepdims=True, initial=0)
        scale = jnp.maximum((largest / limits.most).astype("float32"), SMALLEST_SCALE)
        scale = jnp.where(largest == 0, 1, scale)
    scale = jnp.asarray(scale, y.dtype)
    y = jnp.clip(y / scale, limits.least, limits.most)
    return {"y": jnp.rint(jnp.nan_to_num(y)) if limits.mantissa is None else y, "row_scale": scale}
