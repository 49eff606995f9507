"""The one JAX primitive, which runs a `Step`, and what each transformation does to it.

It is a primitive, and no `custom_vjp`, because that would rule forward mode out. The derivative of
a forward step is a tangent step, and `grad` transposes that into a backward step. Any further
derivative is the formula's. Kernels or formula are chosen last, when the device is known.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from .._arrays.protocol import Array, Arrays
from .._backends import why_no_cpu_kernels
from .._plan.dtypes import QUANTIZED
from .._plan.operands import IN_SUM
from .._plan.problem import Problem
from . import ffi, formula
from .arrays import BITS, remainder, shape_as, statistic_shape, with_sharding
from .step import Result, Step, linear

_primitive = Primitive("anynorm")
_primitive.multiple_results = True


def bind(problem: Problem, kind: Any, arrays: Arrays, results: Sequence[Result]) -> list[Array]:
    step = Step(problem, kind, tuple(arrays), tuple(results))
    return _primitive.bind(*arrays.values(), step=step)


def why_no_kernels() -> str | None:
    """Why the CPU kernels cannot run under this JAX on this machine, or None if they can."""
    return why_no_cpu_kernels() or ffi.unsupported_reason()


@_primitive.def_impl
def _run_now(*operands: Array, step: Step) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, step=step)


@partial(jax.jit, static_argnames="step")
def _compiled(*operands: Array, step: Step) -> list[Array]:
    return _primitive.bind(*operands, step=step)


@_primitive.def_abstract_eval
def _result_types(*operands: Any, step: Step) -> list[Any]:
    """A result is sharded like the input, along the axes that it has in full."""
    x, types = operands[step.operands.index("x")], []
    for _, shape, dtype in step.results:
        sizes = zip(x.sharding.spec, shape, x.shape, strict=True)
        spec = jax.P(*(axis if size == whole else None for axis, size, whole in sizes))
        sharding = x.sharding.update(spec=spec)
        types.append(x.update(shape_as(dtype, shape), jnp.dtype(dtype), False, sharding=sharding))
    return types


def _lower(context: Any, *operands: Any, step: Step, on_cpu: bool) -> Any:
    compute = step.by_kernels if _takes_kernels(context, step, on_cpu) else step.by_formula
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(compute)(*context.avals_in)
    return mlir.lower_fun(jaxpr_as_fun(traced))(context, *operands)


def _takes_kernels(context: Any, step: Step, on_cpu: bool) -> bool:
    backend = step.problem.request.backend
    if backend == "reference" or not step.has_kernels(context.avals_in):
        return False
    reason = why_no_kernels() if on_cpu else "the program is not for the CPU"
    if backend == "cpu":
        if reason:
            raise ValueError(f"backend='cpu' cannot run, since {reason}")
        return True
    if context.module_context.lowering_parameters.for_export:
        return False  # It is for other processes, which have none of this one's handlers.
    if reason and on_cpu:
        warnings.warn(f"anynorm runs its formula and no kernels, since {reason}", stacklevel=1)
    return reason is None and not _is_partitioned(context.module_context.axis_context)


def _is_partitioned(axes: Any) -> bool:
    """Whether XLA is yet to spread the arrays over devices. It would gather a custom call's."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(
            size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    return axes.num_devices > 1


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, step: Step) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    results = tuple(result._replace(shape=(size, *result.shape)) for result in step.results)
    return _primitive.bind(*moved, step=replace(step, results=results)), [0] * len(results)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, step: Step) -> Any:
    arrays = dict(zip(step.operands, operands, strict=True))
    changes = {
        name: tangent
        for name, tangent in zip(step.operands, tangents, strict=True)
        if type(tangent) is not ad.Zero and name in (*step.problem.differentiable, *linear(arrays))
    }
    # Statistics are constants, except to the function that makes coefficients of them.
    is_constant = step.kind == "moments" and step.problem.request.half is None
    if is_constant or not changes:
        outputs, found = _primitive.bind(*operands, step=step), dict[str, Array]()
    elif step.kind == "forward":
        outputs, found = _forward_with_tangents(step, arrays, changes)
    elif step.kind == "moments":
        outputs, found = _moments_with_tangents(step, arrays, changes)
    else:
        outputs = _primitive.bind(*operands, step=step)
        found = _tangents_by_formula(step, arrays, changes)

    def tangent_of(result: Result, output: Array) -> Any:
        if result.name in found and result.dtype != BITS:
            return found[result.name]
        return ad.Zero(jax.typeof(output).to_tangent_aval())

    return outputs, list(map(tangent_of, step.results, outputs))


def _moments_with_tangents(step: Step, arrays: Arrays, changes: Arrays) -> tuple[Any, Arrays]:
    outputs = _primitive.bind(*arrays.values(), step=step)
    means = [mean for r, mean in zip(step.results, outputs, strict=True) if r.name == "mean"]
    given = arrays | {"d" + name: change for name, change in changes.items()}
    given |= {"mean": means[0], "rest": remainder(means[-1], means[0])}
    return outputs, formula.statistics_tangents(step.problem, given)


def _tangents_by_formula(step: Step, arrays: Arrays, changes: Arrays) -> Arrays:
    def results(changing: Arrays) -> list[Array]:
        return step.by_formula(*(arrays | changing).values())

    _, tangents = jax.jvp(results, ({name: arrays[name] for name in changes},), (changes,))
    return {result.name: tangent for result, tangent in zip(step.results, tangents, strict=True)}


def _forward_with_tangents(step: Step, arrays: Arrays, changes: Arrays) -> tuple[Any, Arrays]:
    """The step's results, and their tangents by name. What the tangent step reads, `grad` keeps."""
    problem, y = step.problem, step.results[0]
    if y.dtype in QUANTIZED:
        raise ValueError(
            f"{problem.request.function}: out_dtype={y.dtype} has no gradient, so its operands "
            "need jax.lax.stop_gradient"
        )
    shape = y.shape[: len(y.shape) - len(problem.norm.shape)] + statistic_shape(problem.norm)
    saved = [] if problem.constant else [Result(name, shape, BITS) for name in problem.statistics]
    results = list(dict.fromkeys([*step.results, *saved]))
    outputs = dict(zip(results, bind(problem, "forward", arrays, results), strict=True))
    available = arrays | {result.name: outputs[result] for result in saved}
    kept = {name: available[name] for name in problem.needed_by_backward if name in available}
    if problem.given and "count" in arrays:
        kept["count"] = arrays["count"]

    def is_like(name: str, other: Any) -> bool:
        return name in arrays and (arrays[name].shape, arrays[name].dtype.name) == other[1:]

    # Sums of tangents are taken outside the step, so that their terms share one gradient.
    changes, total = dict(changes), next((r for r in step.results if r.name == "sum"), None)
    x = Result("x", y.shape, arrays["x"].dtype.name)
    if is_like("x", x) and is_like("pre_add", x) and "pre_gate" not in arrays:
        if terms := [changes.pop(name) for name in ("x", "pre_add") if name in changes]:
            changes["x"] = sum(terms[1:], terms[0])
        if total is not None:  # The caller holds the sum anyway, so it is kept for its terms.
            kept["x"] = outputs[total]
            del kept["pre_add"]
    is_added = problem.passes_dy_to_residual and is_like("residual", y)
    added = changes.pop("residual", None) if is_added else None

    found: Arrays = {}
    if changes:
        moved = [y, total] if total is not None and changes.keys() & IN_SUM else [y]
        operands = kept | {"d" + name: change for name, change in changes.items()}
        wanted = [result._replace(name="d" + result.name) for result in moved]
        tangents = bind(problem, "tangent", operands, wanted)
        found = {result.name: tangent for result, tangent in zip(moved, tangents, strict=True)}
    if added is not None:
        found["y"] = found["y"] + added if found else added
    return [outputs[result] for result in step.results], found


def _transpose(cotangents: Sequence[Any], *operands: Any, step: Step) -> list[Array | None]:
    """From a tangent step to a backward one, or the reverse."""
    arrays = dict(zip(step.operands, operands, strict=True))
    wanted = {name: each.aval for name, each in arrays.items() if ad.is_undefined_primal(each)}
    if step.kind not in ("tangent", "backward") or wanted.keys() - linear(arrays):
        raise NotImplementedError(f"{step} is not linear, so it cannot be transposed")
    given = {
        result.name: ad.instantiate_zeros(cotangent)
        for result, cotangent in zip(step.results, cotangents, strict=True)
        if result.name == "dy" or type(cotangent) is not ad.Zero
    }
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(operands)
    kept = {name: array for name, array in arrays.items() if name not in linear(arrays)}
    results = [Result(name, aval.shape, aval.dtype.name) for name, aval in wanted.items()]
    kind = "backward" if step.kind == "tangent" else "tangent"
    found = dict(zip(wanted, bind(step.problem, kind, kept | given, results), strict=True))
    for name, aval in wanted.items():
        found[name] = with_sharding(found[name], aval.sharding.spec)
    return [found.get(name) for name in step.operands]


mlir.register_lowering(_primitive, partial(_lower, on_cpu=False))
mlir.register_lowering(_primitive, partial(_lower, on_cpu=True), platform="cpu")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
