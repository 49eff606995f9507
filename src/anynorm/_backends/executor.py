"""Running a job on a back end: planning it, allocating its outputs, and making its copies."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._arrays.offsets import check_offsets
from .._arrays.protocol import Arrays, Framework, Variables
from .._plan import planner
from .._plan.job import Formula, Job, Running, Scalars
from .._plan.operands import PER_STATISTIC, RUNNING, STATISTICS
from .._plan.plan import Plan
from .._plan.spec import Shape, TensorSpec, dense
from .._symbolic.routine import Routine, Variable
from . import default_backend, load_backend, raw, reference
from .protocol import Backend, DeviceBackend


class Update(NamedTuple):
    """An update of running statistics that follows a job."""

    running: Running
    momentum: Variable


class Executor:
    """Writes jobs into one routine, for one back end, framework and device.

    Kernels are compiled as they are written, but nothing runs until the routine does.
    """

    def __init__(self, name: str | None, framework: Framework, device: Any, static: bool) -> None:
        """With `static`, or on a back end that needs it, the routine fits only one set of sizes."""
        self.framework, self.device = framework, device
        self.name = default_backend(device) if name is None else name
        if self.name is None:
            raise ValueError(f"input is on device {device}, which has no back end")
        self.backend = load_backend(self.name)
        if self.backend is not None:
            self.backend.check(framework, device)
        self.needs_static = self.backend is None or not self.backend.SYMBOLIC_SIZES
        self.routine = Routine(static or self.needs_static)
        self.in_model = False  # As `Request.in_model`.
        self.recomputes = False  # Whether the call is inside an eager `recompute`.

    @property
    def reads_on_host(self) -> bool:
        """Whether Python may read an operand's values with no further wait for a device."""
        return self.backend is None or getattr(self.device, "type", self.device) == "cpu"

    def run(
        self,
        job: Job,
        arrays: Variables,
        as_raw: Collection[str] = (),
        update: Update | None = None,
        checksum: bool = False,
    ) -> Variables:
        """Compute `job` from `arrays`, and return its fresh outputs, some `as_raw` arrays.

        Any `update` follows it, with the statistics that the job has written or read. With
        `checksum`, the result has that of `y` too, if the kernel could take it along the way.
        """
        fresh: Variables = {
            name: raw.allocate(self.routine, spec) if name in as_raw else self.allocate(spec)
            for name, spec in job.fresh.items()
        }
        self.routine.name(fresh)
        available = arrays | fresh
        arrays = {name: available[name] for name in job.views}
        if 0 in job.shape or self.backend is None or not self.backend.CHECKS_OFFSETS:
            self.check_offsets(arrays, job.shape)
        if 0 in job.shape:
            for name, output in fresh.items():
                self.routine.do("{}[...] = {}", output, 1 if name == "row_scale" else 0)
        elif self.backend is None:
            self.routine.call(partial(_run_reference, self.framework, job), arrays, job.constants)
        elif residual_gradient_is_summed_dy(job):
            self._run_with_summed_dy(job, self.backend, arrays)
        else:
            # That makes the update too.
            return fresh | self._run_planned(job, self.backend, available, update, checksum)
        if update:
            self._update(update, available)
        return fresh

    def check_offsets(self, arrays: Variables, shape: Shape) -> None:
        """Check any segments of an input of `shape`, unless that makes the host wait."""
        if "segments" in arrays and self.reads_on_host:
            self.routine.call(check_offsets, self.framework, arrays["segments"], shape[0])

    def allocate(self, spec: TensorSpec) -> Variable:
        # `recompute` frees outputs between tensors that stay. The C library seldom fills such holes
        # with aligned blocks, so without the pool the process would shrink by much less.
        recycles = self.recomputes or not self.in_model
        return self.framework.allocate(self.routine, spec, self.device, recycles)

    def assign(self, target: Variable, source: Variable) -> None:
        self.routine.call(self.framework.assign, target, source)

    def _view(self, array: Variable, spec: TensorSpec) -> Variable:
        if isinstance(array, raw.RawArray):
            array = self.routine.call(self.framework.from_buffer, array, array.spec)
        return self.routine.call(self.framework.view, array, spec)

    def _update(self, update: Update, arrays: Variables) -> None:
        """Move the running statistics among `arrays`."""
        running, momentum = update
        arrays = {name: arrays[name] for name in running.operands}
        if self.backend is None:
            self.routine.call(partial(_update_reference, self.framework, running), arrays, momentum)
        else:
            self.backend.update(
                self.routine, running, arrays, momentum, self.framework, self.device
            )

    def _run_planned(
        self,
        job: Job,
        backend: Backend,
        arrays: Variables,
        update: Update | None = None,
        checksum: bool = False,
    ) -> Variables:
        """Launch the job's kernel, on dense stand-ins for the operands that it cannot reach.

        The result has the checksum, if one was taken.
        """
        plan, stand_ins = replace(planner.plan(job, backend.SUMS), in_model=self.in_model), {}
        for name, spec, home in plan.copies:
            stand_ins[name] = self._view(arrays[home], spec) if home else self.allocate(spec)
            if name not in job.outputs:
                source = self._view(arrays[name], _without_repeats(job.views[name]))
                self.assign(stand_ins[name], source)
        operands = {name: arrays[name] for name in job.views} | stand_ins
        if checksum and backend.CHECKSUMS and _stores_y_directly(job, plan):
            plan = replace(plan, key=plan.key._replace(takes_checksum=True))
            operands["checksum"] = raw.integer(self.routine)
        if update and isinstance(backend, DeviceBackend) and not stand_ins.keys() & PER_STATISTIC:
            operands |= {name: arrays[name] for name in update.running.operands}
            backend.launch_and_update(
                self.routine, plan, update.running, operands, update.momentum, self.device
            )
            update = None
        else:
            backend.launch(self.routine, plan, operands, self.framework, self.device)
        for name, spec, _ in plan.copies:
            if name in job.outputs:
                total = self._summed(stand_ins[name], spec, job.views[name], spec.dtype)
                self.assign(self._view(arrays[name], job.views[name]), total)
        if update:
            self._update(update, arrays)
        if plan.key.takes_checksum:
            return {"checksum": self.routine.evaluate("{}[0]", operands["checksum"])}
        return {}

    def _run_with_summed_dy(self, job: Job, backend: Backend, arrays: Variables) -> None:
        """Run the job without `dresidual`, and then sum `dy` into that."""
        views = dict(job.views)
        target = views.pop("dresidual")
        if outputs := tuple(name for name in job.outputs if name in views):
            fresh = {name: job.fresh[name] for name in outputs}
            rest = replace(job, views=views, outputs=outputs, fresh=fresh)
            self._run_planned(rest, backend, arrays)
        mask = (arrays["mask"], views["mask"]) if "mask" in views else None
        total = self._summed(arrays["dy"], views["dy"], target, job.formula.compute, mask)
        self.assign(self._view(arrays["dresidual"], target), total)

    def _summed(
        self,
        array: Variable,
        spec: TensorSpec,
        target: TensorSpec,
        compute: str,
        mask: tuple[Variable, TensorSpec] | None = None,
    ) -> Variable:
        """`array`, summed over the axes that `target` broadcasts along, without masked positions.

        This takes a mean with the norm's own kernel and multiplies it by the count, because a
        framework's sum depends on the thread count.
        """
        if spec.shape == target.shape:
            return array
        job = mean_job(spec, target, compute, mask[1] if mask else None)
        found = self.run(job, {"x": array} | ({"mask": mask[0]} if mask else {}))
        self.routine.do("{} *= {}", found["mean"], found.get("count", spec.size // target.size))
        return found["mean"]


def mean_job(spec: TensorSpec, target: TensorSpec, compute: str, mask: TensorSpec | None) -> Job:
    """The mean of `x` over the axes that `target` broadcasts along, and under a mask its count."""
    axes = tuple(axis for axis, size in enumerate(target.shape) if size != spec.shape[axis])
    names = (*STATISTICS, "count") if mask else STATISTICS
    stats = dict.fromkeys(names, dense(target.shape, "float64", spec.order))
    views = {"x": spec} | stats | ({"mask": mask} if mask else {})
    formula = Formula(
        step="moments",
        center=True,
        constant=False,
        activation=None,
        has_offset=False,
        sum_dtype=spec.dtype,
        compute=compute,
    )
    return Job(formula, Scalars(), spec.shape, axes, views, names, stats)


def _run_reference(
    framework: Framework, job: Job, arrays: Arrays, constants: dict[str, float]
) -> None:
    views = {name: framework.view(arrays[name], view) for name, view in job.views.items()}
    inputs = {n: framework.to_numpy(view) for n, view in views.items() if n not in job.outputs}
    results = reference.evaluate(replace(job, constants=constants), inputs)
    for name in job.outputs:
        framework.assign(views[name], framework.from_numpy(results[name]))


def _update_reference(
    framework: Framework, running: Running, arrays: Arrays, momentum: float
) -> None:
    values = {name: framework.to_numpy(array) for name, array in arrays.items()}
    results = reference.update(running, momentum, **values)
    for name, spec, new in zip(RUNNING, (running.mean, running.var), results, strict=True):
        framework.assign(framework.view(arrays[name], spec), framework.from_numpy(new))


def residual_gradient_is_summed_dy(job: Job) -> bool:
    """If it is just `dy`, a broadcast residual's gradient needs no full-size stand-in."""
    view = job.views.get("dresidual")
    is_linear = job.formula.activation is None and "gate" not in job.views
    return view is not None and view.shape != job.shape and is_linear


def _stores_y_directly(job: Job, plan: Plan) -> bool:
    """Whether one kernel stores its vectors straight into a `y` that is known to have no gaps."""
    if plan.segments:
        return False
    is_vector = any(name == "y" and access == "vector" for name, _, access in plan.key.operands)
    return is_vector and "y" in job.fresh and all(copy.name != "y" for copy in plan.copies)


def _without_repeats(view: TensorSpec) -> TensorSpec:
    shape = tuple(size if step else 1 for size, step in zip(view.shape, view.steps, strict=True))
    return view._replace(shape=shape)
