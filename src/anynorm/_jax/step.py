"""One pass of a norm, as JAX's primitive carries it, and the two ways to compute it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from .._arrays.protocol import Array, Arrays
from .._plan.job import Job
from .._plan.operands import COEFFICIENT_GRADIENTS, OPERANDS, PER_STATISTIC, Extent
from .._plan.problem import Problem
from .._plan.spec import Shape, TensorSpec, dense
from . import formula, kernels
from .arrays import BITS, converted, shape_as, spec_of, varying_like


class Result(NamedTuple):
    name: str
    shape: Shape  # Of the values, also if the dtype is that of bits.
    dtype: str


@dataclass(frozen=True, repr=False)
class Step:
    """Operands and results have the shapes of their views, behind any axes that `vmap` has added.

    An array that does not vary along one of those has size 1 there.

    A "tangent" step is the transpose of a "backward" one. It reads the tangent of an operand under
    the name of that one's gradient, such as `dx`, and writes `dy` and `dsum`. Only the formula has
    it, but `grad` never runs one: it only transposes it.
    """

    problem: Problem
    kind: Literal["moments", "forward", "tangent", "backward"]
    operands: tuple[str, ...]
    results: tuple[Result, ...]

    def __repr__(self) -> str:
        return f"{self.problem.request.function}.{self.kind}({', '.join(self.operands)})"

    def by_formula(self, *operands: Array) -> list[Array]:
        arrays = dict(zip(self.operands, operands, strict=True))
        if self.kind == "tangent":
            found = self._tangents(arrays)
        elif self.kind == "backward":
            found = self._gradients(arrays)
        else:
            found = formula.forward(self.problem, arrays)
        return self._in_order(found, arrays["x"])

    def has_kernels(self, operands: Iterable[Any]) -> bool:
        """`vmap` can rule them out, since they need segments along axis 0, and one `out_scale`."""
        scale = dict(zip(self.operands, operands, strict=True)).get("out_scale")
        if scale is not None and scale.size > 1:
            return False
        is_mapped = len(self.results[0].shape) > len(self.problem.norm.shape)
        return self.kind != "tangent" and not (is_mapped and "segments" in self.operands)

    def by_kernels(self, *operands: Array) -> list[Array]:
        arrays, shape = dict(zip(self.operands, operands, strict=True)), self.problem.norm.shape
        shapes = [spec_of(array).shape for array in operands] + [r.shape for r in self.results]
        batch = jnp.broadcast_shapes(*(each[: len(each) - len(shape)] for each in shapes))
        for name, array in arrays.items():
            if OPERANDS[name].extent is Extent.INPUT:
                arrays[name] = jnp.broadcast_to(array, batch + shape)
            elif name == "count" and array.dtype != BITS:
                arrays[name] = converted(array, "float64")
        specs = {name: spec_of(array) for name, array in arrays.items()}
        specs |= {
            r.name: dense(r.shape, r.dtype) for r in self.results if r.name not in PER_STATISTIC
        }
        # XLA makes bits of a float64 more cheaply than the reverse.
        as_bits = {r.name for r in self.results} - {r.name for r in self.results if r.dtype != BITS}
        found: Arrays = {}
        for job in self._jobs():
            found |= kernels.run(_with_batch(job, batch, specs), arrays, as_bits)
        for name, wanted, _ in self.results:
            if name in COEFFICIENT_GRADIENTS:  # The calls under a `vmap` may share a coefficient.
                shared = [axis for axis, size in enumerate(batch) if wanted[axis] != size]
                found[name] = found[name].sum(shared, keepdims=True)
        return self._in_order(found, arrays["x"])

    def _jobs(self) -> list[Job]:
        """Those of one call, without the axes of `vmap`."""
        problem, names = self.problem, [result.name for result in self.results]
        if self.kind == "moments":
            return [problem.moments()]
        if self.kind == "forward":
            return [problem.forward(keep_stats="var" in names)]
        specs = {**problem.specs, **problem.statistics_specs(PER_STATISTIC)}
        specs |= dict.fromkeys(("dy", "dsum"), problem.y)
        read = {name: specs[name] for name in self.operands}
        return problem.backward_jobs(read, [name[1:] for name in names])

    def _in_order(self, found: Arrays, x: Array) -> list[Array]:
        return [
            varying_like(jnp.broadcast_to(converted(found[name], dtype), shape_as(dtype, shape)), x)
            for name, shape, dtype in self.results
        ]

    def _tangents(self, arrays: Arrays) -> Arrays:
        tangents = {
            name: arrays[name].astype(self._wide(arrays[name].dtype)) for name in linear(arrays)
        }
        zeros = {name: jnp.zeros_like(tangent) for name, tangent in tangents.items()}
        return jax.jvp(lambda changes: self._changed(arrays, changes), (zeros,), (tangents,))[1]

    def _gradients(self, arrays: Arrays) -> Arrays:
        def loss(changes: Arrays) -> Array:
            found = self._changed(arrays, changes)
            return sum((found[n] * arrays[n].astype(found[n].dtype)).sum() for n in linear(arrays))

        def zeros(shape: Shape, dtype: str) -> Array:
            if shape == x.shape:  # These are sharded like it.
                return jnp.zeros_like(x, self._wide(dtype))
            return varying_like(jnp.zeros(shape, self._wide(dtype)), x)

        x = arrays["x"]
        return jax.grad(loss)({name: zeros(shape, dtype) for name, shape, dtype in self.results})

    def _wide(self, dtype: Any) -> Any:
        return jnp.promote_types(dtype, formula.compute_dtype(self.problem))

    def _changed(self, arrays: Arrays, changes: Arrays) -> Arrays:
        """`dy` and `dsum`, as the outputs for operands that have had their `changes` added.

        An operand that is absent, or that no derivative depends on, takes a neutral value.
        """
        changed = dict(arrays)
        for name, change in changes.items():
            neutral = jnp.asarray(int(name == "dweight"))
            changed[name[1:]] = arrays.get(name[1:], neutral).astype(change.dtype) + change
        found = formula.forward(self.problem, changed)
        return {"dy": found["y"], "dsum": found["sum"]}


def linear(names: Iterable[str]) -> list[str]:
    """The tangents and gradients among a step's operands. It is linear in those."""
    return [name for name in names if name.startswith("d")]


def _with_batch(job: Job, batch: Shape, specs: dict[str, TensorSpec]) -> Job:
    """`job` with leading axes that it keeps, and with the views `specs` as far as they go."""
    rank, views = len(batch) + len(job.shape), {}
    for name, view in job.views.items():
        leading = batch if name in job.outputs else (1,) * len(batch)
        views[name] = specs.get(name, dense(leading + view.shape, view.dtype))
    return replace(
        job,
        shape=batch + job.shape,
        axes=tuple(len(batch) + axis for axis in job.axes),
        channel_axes=tuple(len(batch) + axis for axis in job.channel_axes),
        views={name: view.placed(range(rank), rank) for name, view in views.items()},
        whole=job.whole and _with_batch(job.whole, batch, specs),
    )
