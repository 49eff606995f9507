"""One call's arguments, checked, and the jobs that they make."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from . import activations
from .dtypes import promote
from .job import Formula, Job, Running, Scalars
from .norms import Norm
from .operands import (
    DIFFERENTIABLE,
    MEANS,
    PARAMETER_GRADIENTS,
    PARAMETERS,
    PER_STATISTIC,
    RUNNING,
    STATISTICS,
    SUMS,
    Pass,
    argument,
)
from .spec import Shape, TensorSpec, dense

# This keeps rstd below 1e8. Without such a bound, rstd or rstd * weight can overflow float32.
_SMALLEST_FLOAT32_EPS = 1e-16


class Settings(NamedTuple):
    """The arguments that are not arrays. Hashable, and unchecked until they make a `Problem`."""

    define: Callable[..., Norm]
    definition: tuple[Any, ...]  # What `define` takes after the input's shape.
    eps: Any
    training: Any = None  # None for a norm that has no running statistics.
    activation: Any = None
    negative_slope: Any = 0.01
    weight_offset: Any = 0.0
    out_dtype: Any = None
    centered: bool | None = None  # That of `stats=`, if given.
    spread: bool = False  # The reduced axes continue on other ranks, or in other tiles.


class Problem:
    def __init__(self, settings: Settings, specs: Mapping[str, TensorSpec]) -> None:
        x = specs["x"]
        self.specs = specs
        self.norm = settings.define(x.shape, *settings.definition)
        self.views = self._views(specs)
        self.given = settings.centered is not None
        self.frozen = settings.training is not None and not settings.training and not self.given
        self.constant = self.given or self.frozen
        self.spread = settings.spread and not self.constant
        self.masked = "mask" in specs
        # The input's own statistics: a mask gives each a count of its own.
        self.statistics = (*STATISTICS, *["count"] * (self.masked and not self.constant))
        self.sum_dtype = promote(x.dtype, specs.get("pre_add", x).dtype)
        self.activation = (
            None if settings.activation is None else activations.define(settings.activation)
        )
        self.scalars = Scalars(
            self._eps(settings),
            finite("negative_slope", settings.negative_slope),
            finite("weight_offset", settings.weight_offset),
        )
        self._check_options(settings)
        self._check_statistics(settings)
        self.y = self._output(settings.out_dtype)
        self.running = self._running()
        arithmetic = (spec.dtype for name, spec in specs.items() if name in DIFFERENTIABLE)
        wide = "float64" in (self.y.dtype, *arithmetic) or self.scalars.eps < _SMALLEST_FLOAT32_EPS
        self.compute = "float64" if wide else "float32"
        if self.activation is not None:
            self.activation.check_constants(self.compute)

    def forward(self, *, keep_stats: bool, keep_sum: bool = False, step: Pass = "forward") -> Job:
        """If spread, "moments" is over this rank's values, and "forward" reads the merged ones."""
        views = {name: view for name, view in self.views.items() if name not in RUNNING}
        fresh = {} if "y" in views else {"y": self.y}
        if keep_sum:
            fresh["sum"] = self.y.like(self.sum_dtype)
        if self.frozen:
            views |= {"mean": self.views["running_mean"], "var": self.views["running_var"]}
        elif self.spread:
            views |= self._views(self._per_statistic(STATISTICS))
        elif not self.given and (keep_stats or self.running):
            fresh |= self._per_statistic(self.statistics)
        views |= self._views(fresh)
        job = self._job("forward", views, tuple({"y": self.y} | fresh), fresh)
        if step == "forward":
            return job
        read = {name: views[name] for name in ("x", "pre_add", "mask") if name in views}
        fresh = self._per_statistic(self.statistics)
        part = self._job(step, read | self._views(fresh), tuple(fresh), fresh)
        return replace(part, whole=job)

    def backward(self, specs: Mapping[str, TensorSpec], wanted: Collection[str]) -> Job:
        """`specs` describes the arrays as they are now: autograd may hand back other strides."""
        views = self._views(specs)
        if self.spread or "count" not in self.statistics:
            views.pop("count", None)
        fresh = {"d" + name: self._gradient(name) for name in DIFFERENTIABLE if name in wanted}
        views |= {name: self._view(name[1:], spec) for name, spec in fresh.items()}
        return self._job("backward", views, tuple(fresh), fresh)

    def halves(self, specs: Mapping[str, TensorSpec], wanted: Collection[str]) -> tuple[Job, Job]:
        """A spread `backward`: up to this rank's `SUMS`, and on from all ranks' `MEANS`."""
        whole, first = self.backward(specs, wanted), 0 if self.norm.center else 1
        sums, means = self._per_statistic(SUMS[first:]), self._per_statistic(MEANS[first:])
        small = {name: spec for name, spec in whole.fresh.items() if name in PARAMETER_GRADIENTS}
        large = {name: spec for name, spec in whole.fresh.items() if name not in small}

        def half(
            fresh: dict[str, TensorSpec], added: dict[str, TensorSpec], dropped: Collection[str]
        ) -> Job:
            views = {name: view for name, view in whole.views.items() if name not in dropped}
            views |= self._views(added)
            return replace(whole, views=views, outputs=tuple(fresh), fresh=fresh, whole=whole)

        return half(small | sums, sums, (*large, "dsum")), half(large, means, small)

    def _per_statistic(self, names: Collection[str]) -> dict[str, TensorSpec]:
        return dict.fromkeys(names, dense(self.norm.stats_shape, "float64"))

    def _views(self, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {name: self._view(name, spec) for name, spec in specs.items()}

    def _job(
        self,
        step: Pass,
        views: dict[str, TensorSpec],
        outputs: tuple[str, ...],
        fresh: dict[str, TensorSpec],
    ) -> Job:
        norm = self.norm
        formula = Formula(
            step,
            norm.center,
            self.constant or (self.spread and step != "moments"),
            self.activation,
            self.scalars.offset != 0,
            self.sum_dtype,
            self.compute,
        )
        weight = norm.parameter_view("weight", dense(norm.parameter_shape, "float32"))
        channels = tuple(axis for axis, size in enumerate(weight.shape) if size > 1)
        return Job(formula, self.scalars, norm.shape, norm.axes, views, outputs, fresh, channels)

    def _gradient(self, name: str) -> TensorSpec:
        x = self.specs["x"]
        if name in ("weight", "bias") and name not in self.specs:
            other = self.specs.get("bias" if name == "weight" else "weight")
            like = other or dense(self.norm.parameter_shape, x.dtype)
            return dense(like.shape, like.dtype)
        spec = self.specs.get(name, x)
        if name in PARAMETERS:
            return dense(spec.shape, spec.dtype)
        if spec.shape == x.shape:
            return x.like(spec.dtype)
        missing = len(x.shape) - len(spec.shape)
        return dense(spec.shape, spec.dtype, [a - missing for a in x.order if a >= missing])

    def _view(self, name: str, spec: TensorSpec) -> TensorSpec:
        norm = self.norm
        if name == "slope" and spec.size == 1:
            return norm.view(dense((), spec.dtype))
        if name in PARAMETERS:
            return norm.parameter_view(argument(name), spec)
        if name in ("residual", "pre_add", "mask"):
            return norm.broadcast_view(name, spec)
        if name in RUNNING:
            _check_shape(name, spec, norm.parameter_shape, norm)
            return norm.parameter_view(name, spec)
        if name in PER_STATISTIC:
            _check_shape(name, spec, norm.stats_shape, norm)
            return spec.placed(norm.kept, len(norm.shape))
        _check_shape(name, spec, norm.input_shape, norm)
        return norm.view(spec)

    def _eps(self, settings: Settings) -> float:
        if settings.eps is None and not self.norm.center:
            return 2.0**-52 if self.sum_dtype == "float64" else 2.0**-23
        eps = finite("eps", settings.eps)
        if eps < 0:
            raise ValueError(f"eps={eps} must not be negative")
        is_batch_norm = settings.training is not None and len(self.norm.kept) == 1
        if eps == 0 and is_batch_norm and not self.constant:
            raise ValueError(f"eps={eps} must be positive in training")
        return eps

    def _check_options(self, settings: Settings) -> None:
        if "slope" in self.specs and settings.activation != "leaky_relu":
            raise ValueError(
                "an array as negative_slope needs activation='leaky_relu', "
                f"not {settings.activation!r}"
            )
        if self.scalars.offset and "weight" not in self.specs:
            raise ValueError(f"weight_offset={self.scalars.offset} needs a weight to be added to")

    def _check_statistics(self, settings: Settings) -> None:
        running = [name for name in RUNNING if name in self.specs]
        if self.given and running:
            raise ValueError(f"stats cannot be given together with {running[0]}; pass None for it")
        if self.given:
            self.check_centering("stats", settings.centered)
        if len(running) == 1:
            raise ValueError(
                f"only {running[0]} is given; running_mean and running_var must come together"
            )
        if self.frozen and not running:
            raise ValueError(
                "running_mean and running_var are None, but must be given (or stats) when the "
                "input's own statistics are not used"
            )
        if settings.training and not (self.given or self.spread) and self.norm.count == 1:
            raise ValueError(
                f"input has shape {self.norm.input_shape}, but must have more than 1 value per "
                "channel when training"
            )

    def check_centering(self, name: str, centered: bool | None) -> None:
        if centered != self.norm.center:
            raise ValueError(
                f"{name} has centered={centered}, but this norm needs centered={self.norm.center}"
            )

    def _output(self, out_dtype: str | None) -> TensorSpec:
        out = self.specs.get("y")
        if out is None:
            return self.norm.output(self.specs["x"], out_dtype or self.sum_dtype)
        if out.dtype != (out_dtype or self.sum_dtype):
            raise TypeError(
                f"out has dtype {out.dtype}, but the result has {out_dtype or self.sum_dtype}; "
                "out_dtype sets another"
            )
        _check_writable("y", out)
        return out

    def _running(self) -> Running | None:
        statistics, count = math.prod(self.norm.stats_shape), self.norm.count
        if self.constant or "running_mean" not in self.specs:
            return None
        if statistics == 0 or (count == 0 and not self.spread):
            return None
        mean, var = (_check_writable(name, self.specs[name]) for name in RUNNING)
        counted = self.masked or self.spread
        correction = 1.0 if counted else count / (count - 1)
        return Running(statistics // mean.size, mean.size, correction, mean, var, counted)


def finite(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} must be a number")
    if (isinstance(value, int) and abs(value) > sys.float_info.max) or not math.isfinite(value):
        raise ValueError(f"{name}={value!r} must be finite")
    return float(value)


def _check_shape(name: str, spec: TensorSpec, shape: Shape, norm: Norm) -> None:
    if spec.shape != shape:
        raise ValueError(
            f"{argument(name)} has shape {spec.shape}, but must have shape {shape} for an input "
            f"of shape {norm.input_shape}"
        )


def _check_writable(name: str, spec: TensorSpec) -> TensorSpec:
    if spec.may_overlap_itself:
        raise ValueError(
            f"{argument(name)} has shape {spec.shape} and strides {spec.strides}, but is written "
            "to, so its elements must not overlap"
        )
    return spec
