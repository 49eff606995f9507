"""Running a job on the CPU kernels, as custom calls. This is `Executor` for immutable arrays.

It is traced while a program is lowered, with float64 enabled. Each array has the shape of its view,
and XLA makes any copy, to give it the memory order that the plan asks for.
"""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp

from .._arrays.protocol import Array, Arrays
from .._backends.cpu.launch import SUMS
from .._backends.executor import mean_job, residual_gradient_is_summed_dy
from .._plan import planner
from .._plan.job import Job
from .._plan.spec import Shape, TensorSpec, dense
from . import handler
from .arrays import BITS, converted, shape_as


def run(job: Job, arrays: Arrays, as_bits: Collection[str] = ()) -> Arrays:
    """The job's outputs. The float64 ones among `as_bits` may come as bits."""
    views = job.views
    if 0 in job.shape:
        return {
            name: jnp.full(views[name].shape, int(name == "row_scale"), views[name].dtype)
            for name in job.outputs
        }
    if not residual_gradient_is_summed_dy(job):
        return _run_planned(job, arrays, as_bits)
    mask = (arrays["mask"], views["mask"]) if "mask" in views else None
    total = _summed(arrays["dy"], views["dy"], views["dresidual"], job.formula.compute, mask)
    rest = replace(
        job,
        views={name: view for name, view in views.items() if name != "dresidual"},
        outputs=tuple(name for name in job.outputs if name != "dresidual"),
    )
    return {"dresidual": total} | (_run_planned(rest, arrays, as_bits) if rest.outputs else {})


def _run_planned(job: Job, arrays: Arrays, as_bits: Collection[str]) -> Arrays:
    plan = replace(planner.plan(job, SUMS), in_model=True)
    stand_ins = {copy.name: copy.spec for copy in plan.copies}
    specs = job.views | stand_ins
    outputs = tuple(name for name in plan.key.arrays if name in job.outputs)
    inputs = {name: arrays[name] for name in plan.key.arrays if name not in outputs}
    for name in inputs.keys() & stand_ins:
        inputs[name] = jnp.broadcast_to(
            converted(inputs[name], specs[name].dtype), specs[name].shape
        )
    results = {}
    for name in outputs:
        dtype = BITS if name in as_bits and name not in stand_ins else specs[name].dtype
        results[name] = jax.ShapeDtypeStruct(shape_as(dtype, specs[name].shape), dtype)

    words = handler.words(plan)
    call = jax.ffi.ffi_call(
        handler.target(plan.key, outputs, len(words)),
        list(results.values()),
        input_layouts=[_layout(specs[name], array.ndim) for name, array in inputs.items()],
        output_layouts=[_layout(specs[name], array.ndim) for name, array in results.items()],
    )
    found = dict(zip(outputs, call(*inputs.values(), words=words), strict=True))
    for name in outputs:
        if name in stand_ins:
            found[name] = _summed(found[name], specs[name], job.views[name], specs[name].dtype)
    return found


def _summed(
    array: Array,
    spec: TensorSpec,
    target: TensorSpec,
    compute: str,
    mask: tuple[Array, TensorSpec] | None = None,
) -> Array:
    """`array`, summed over the axes that `target` broadcasts along, without masked positions."""
    if spec.shape == target.shape:
        return array
    job = mean_job(spec, target, compute, mask[1] if mask else None)
    found = run(job, {"x": array} | ({"mask": mask[0]} if mask else {}))
    return found["mean"] * found.get("count", spec.size // target.size)


def _layout(spec: TensorSpec, rank: int) -> Shape:
    """An array's axes from the outermost in memory. Bits have one axis more than their `spec`."""
    is_row_major = spec.steps == dense(spec.shape, spec.dtype).steps
    order = () if is_row_major else spec.order
    return (*order, *range(len(order), rank))
