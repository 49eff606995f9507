"""The back ends, and the copies that stand between a job and a planned one."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

from .._frameworks import Array, Arrays, Framework
from .._plan import planner
from .._plan.job import Formula, Job, Running, Scalars
from .._plan.operands import RUNNING, STATISTICS
from .._plan.plan import Plan
from .._plan.spec import TensorSpec, dense
from . import reference

Run = Callable[[Arrays], None]
Update = Callable[[Arrays, float], None]

_MODULES = {"cpu": ".cpu.launch", "triton": ".triton.launch"}
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}


class Engine(Protocol):
    """A back end that runs plans: a module with these names."""

    SUMS: bool  # Whether it has "summed" access.

    def check(self, framework: Framework, device: Any) -> None:
        """Raise if this back end cannot run arrays of this framework on this device."""

    def launcher(self, plan: Plan, framework: Framework, device: Any) -> Run:
        """Compile `plan`. The result takes each operand by name, and fills the outputs.

        An array stands for its first element only; its shape and strides are the plan's.
        """

    def updater(self, running: Running, framework: Framework, device: Any) -> Update:
        """The result takes `mean`, `var`, any `count`, the running statistics and the momentum."""

    def schedule(self, plan: Plan, framework: Framework, device: Any) -> str:
        """How the plan would be run, in words."""


def default_backend(device: Any) -> str | None:
    return _DEFAULTS.get(getattr(device, "type", device))


class Backend:
    def __init__(self, name: str | None, framework: Framework, device: Any) -> None:
        self.framework, self.device = framework, device
        self.name = default_backend(device) if name is None else name
        if self.name is None:
            raise ValueError(f"input is on device {device}, which has no back end")
        if self.name not in (*_MODULES, "reference"):
            choices = ", ".join([*_MODULES, "reference"])
            raise ValueError(f"backend={name!r} must be None or one of {choices}")
        self.engine: Engine | None = None
        if self.name != "reference":
            self.engine = cast(Engine, importlib.import_module(_MODULES[self.name], __package__))
            self.engine.check(framework, device)

    def runner(self, job: Job) -> Run:
        """A function that adds the job's fresh outputs to the arrays given, and fills them."""
        fresh = [
            (name, self.framework.allocator(spec, self.device)) for name, spec in job.fresh.items()
        ]
        if 0 in job.shape:
            fill = self._zeros(job)
        elif self.engine is None:
            fill = self._reference(job)
        elif _sums_dy(job):
            fill = self._with_summed_dy(job, self.engine)
        else:
            fill = self._planned(job, self.engine)

        def run(arrays: Arrays) -> None:
            for name, allocate in fresh:
                arrays[name] = allocate()
            fill(arrays)

        return run

    def updater(self, running: Running) -> Update:
        framework = self.framework
        if self.engine is not None:
            return self.engine.updater(running, framework, self.device)

        def update(arrays: Arrays, momentum: float) -> None:
            values = {name: framework.to_numpy(arrays[name]) for name in running.operands}
            results = reference.update(running, momentum, **values)
            for name, spec, new in zip(RUNNING, (running.mean, running.var), results, strict=True):
                framework.assign(framework.view(arrays[name], spec), framework.from_numpy(new))

        return update

    def _zeros(self, job: Job) -> Run:
        def fill(arrays: Arrays) -> None:
            for name in job.fresh:
                arrays[name][...] = 0

        return fill

    def _reference(self, job: Job) -> Run:
        framework = self.framework

        def fill(arrays: Arrays) -> None:
            views = {n: framework.view(arrays[n], view) for n, view in job.views.items()}
            inputs = {
                n: framework.to_numpy(view) for n, view in views.items() if n not in job.outputs
            }
            results = reference.evaluate(job, inputs)
            for name in job.outputs:
                framework.assign(views[name], framework.from_numpy(results[name]))

        return fill

    def _planned(self, job: Job, engine: Engine) -> Run:
        framework, plan = self.framework, planner.plan(job, engine.SUMS)
        launch = engine.launcher(plan, framework, self.device)
        if not plan.copies:
            return launch
        allocators = {name: framework.allocator(spec, self.device) for name, spec, _ in plan.copies}
        returns = {
            name: self._summed(spec, job.views[name], spec.dtype)
            for name, spec, _ in plan.copies
            if name in job.outputs
        }

        def fill(arrays: Arrays) -> None:
            reachable = dict(arrays)
            for name, spec, home in plan.copies:
                stand_in = framework.view(arrays[home], spec) if home else allocators[name]()
                reachable[name] = stand_in
                if name not in returns:
                    framework.assign(
                        stand_in, framework.view(arrays[name], _without_repeats(job.views[name]))
                    )
            launch(reachable)
            for name, summed in returns.items():
                framework.assign(
                    framework.view(arrays[name], job.views[name]), summed(reachable[name])
                )

        return fill

    def _with_summed_dy(self, job: Job, engine: Engine) -> Run:
        views, framework = dict(job.views), self.framework
        target = views.pop("dresidual")
        outputs = tuple(name for name in job.outputs if name in views)
        fresh = {name: job.fresh[name] for name in outputs}
        rest = replace(job, views=views, outputs=outputs, fresh=fresh)
        run = self._planned(rest, engine) if outputs else None
        summed = self._summed(views["dy"], target, job.formula.compute, views.get("mask"))

        def fill(arrays: Arrays) -> None:
            if run:
                run(arrays)
            total = summed(arrays["dy"], arrays.get("mask"))
            framework.assign(framework.view(arrays["dresidual"], target), total)

        return fill

    def _summed(
        self, source: TensorSpec, target: TensorSpec, compute: str, mask: TensorSpec | None = None
    ) -> Callable[..., Array]:
        """Sum over the axes that `target` broadcasts along, leaving out what is masked.

        This takes a mean with the norm's own kernel: a framework's sum depends on the thread count.
        """
        if source.shape == target.shape:
            return lambda array: array
        axes = tuple(a for a, size in enumerate(target.shape) if size != source.shape[a])
        names = (*STATISTICS, "count") if mask else STATISTICS
        stats = dict.fromkeys(names, dense(target.shape, "float64", source.order))
        views = {"x": source} | stats | ({"mask": mask} if mask else {})
        formula = Formula("moments", True, False, None, False, source.dtype, compute)
        job = Job(formula, Scalars(), source.shape, axes, views, names, stats)
        run, count = self.runner(job), source.size // target.size

        def summed(array: Array, mask: Array | None = None) -> Array:
            arrays = {"x": array, "mask": mask}
            run(arrays)
            arrays["mean"] *= arrays.get("count", count)
            return arrays["mean"]

        return summed


def _sums_dy(job: Job) -> bool:
    """With no activation, a broadcast residual's gradient needs no full-size stand-in: dy is it."""
    view = job.views.get("dresidual")
    return view is not None and view.shape != job.shape and job.formula.activation is None


def _without_repeats(view: TensorSpec) -> TensorSpec:
    shape = tuple(size if step else 1 for size, step in zip(view.shape, view.steps, strict=True))
    return view._replace(shape=shape)
