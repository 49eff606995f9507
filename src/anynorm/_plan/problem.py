"""A validated request, and the jobs that compute it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from . import activations, norms, quantization
from .counting import Counting
from .dtypes import promote
from .job import Formula, Job, Running, Scalars
from .operands import (
    COEFFICIENT_GRADIENTS,
    COEFFICIENTS,
    COPIED_STATISTICS,
    DIFFERENTIABLE,
    GATES,
    IN_SUM,
    MEANS,
    OPERANDS,
    PARAMETER_GRADIENTS,
    PARAMETERS,
    RUNNING,
    STATISTIC_GRADIENTS,
    STATISTICS,
    SUMS,
    Extent,
    Pass,
    Saved,
    argument,
)
from .request import Request
from .spec import Shape, TensorSpec, dense

Specs = Mapping[str, TensorSpec]  # By operand.

# This keeps rstd below 1e8. Without such a bound, rstd or rstd * weight can overflow float32.
SMALLEST_FLOAT32_EPS = 1e-16


class Problem:
    """A request together with the specs of its arrays, but without their data.

    Making one runs every check that needs no data, whether a kernel or the fallback will compute
    it. So both refuse the same arguments in the same words.
    """

    def __init__(self, request: Request, specs: Specs) -> None:
        x = specs["x"]
        self.request, self.specs = request, specs
        self.norm = norms.define(request, x.shape, specs.get("segments"))
        self.views = self._views(specs)
        self.has_mask, self.has_out = "mask" in specs, "y" in specs

        # The statistics are given as `stats`, or frozen as running ones, or else computed.
        self.given = request.stats_centered is not None
        # The second half of a call with coefficients has those in their place.
        self.applies_coefficients = request.half == "apply"
        self.frozen = request.training is False and not (self.given or self.applies_coefficients)
        self.constant = self.given or self.frozen or self.applies_coefficients
        # Constant statistics are the same whatever other ranks or tiles hold.
        self.group = None if self.constant else request.process_group
        self.counting = self._counting()
        # What a reduction of the input gives.
        self.statistics = (*STATISTICS, "count") if self.counting.varies else STATISTICS

        self.differentiable = tuple(name for name in DIFFERENTIABLE if name in specs)
        self.sum_dtype = reduce(promote, (specs[name].dtype for name in IN_SUM if name in specs))
        self.is_gated = any(name in specs for name in GATES)
        self.activation = None
        if request.activation is not None:
            self.activation = activations.define(request.activation)
        self.gate_activation = self._gate_activation()
        self.scales_rows = request.out_scale == quantization.ROW
        out_scale = quantization.checked_scale(request, specs)
        self.scalars = Scalars(
            self._eps(), request.negative_slope, request.weight_offset, out_scale
        )
        self._check_options()
        if not self.applies_coefficients:  # The first half has done that.
            self._check_statistics()
        self.y = self._output()
        self.running = self._running()
        dtypes = [specs[name].dtype for name in self.differentiable if name not in COEFFICIENTS]
        has_tiny_eps = request.half is None and self.scalars.eps < SMALLEST_FLOAT32_EPS
        needs_float64 = "float64" in (self.y.dtype, *dtypes) or has_tiny_eps
        self.compute = "float64" if needs_float64 else "float32"
        self.constants: dict[str, Any] = {}  # Those of a user's activations.
        for activation in filter(None, (self.activation, self.gate_activation)):
            activation.check_constants(self.compute)
            self.constants.update(activation.value.constants)

    @property
    def needed_by_backward(self) -> tuple[str, ...]:
        """The operands and statistics of the forward pass that the backward pass reads."""
        present = {*self.specs, *STATISTICS}
        if self.counting.is_array:
            present.add("count")
        if self.request.half is not None:
            present -= {*STATISTICS, "count"} if self.applies_coefficients else {"var"}
        needs_z = self.activation is not None or "gate" in self.specs
        rules = [Saved.ALWAYS, Saved.WITH_ACTIVATION] if needs_z else [Saved.ALWAYS]
        return tuple(n for n, role in OPERANDS.items() if n in present and role.saved in rules)

    @property
    def passes_dy_to_residual(self) -> bool:
        """Whether the residual's gradient is the output's."""
        return self.activation is None and not self.has_mask and "gate" not in self.specs

    def is_large(self, name: str) -> bool:
        """Whether the operand `name` is given, and has the input's shape."""
        return name in self.specs and self.specs[name].shape == self.norm.input_shape

    def forward(self, *, keep_stats: bool = False, has_y: bool = False) -> Job:
        """If the input is partial, this job reads the statistics of the whole.

        With `has_y`, the caller brings an array like `self.y` for the output.
        """
        views = {name: view for name, view in self.views.items() if name not in RUNNING}
        views |= self._views({"y": self.y} if has_y else {})
        fresh = {} if self.has_out or has_y else {"y": self.y}
        if self.request.return_sum:
            fresh["sum"] = self.y.like(self.sum_dtype)
        if self.scales_rows:
            fresh["row_scale"] = dense(self.norm.stats_shape, "float32")
        if self.applies_coefficients:  # Any statistics are only there to move the running ones.
            views = _without(views, (*STATISTICS, "count"))
        elif self.frozen:
            views |= {"mean": self.views["running_mean"], "var": self.views["running_var"]}
        elif self.counting.is_partial:
            names = (*STATISTICS, "count") if self.norm.is_l2 else STATISTICS
            views |= self._views(self.statistics_specs(names))
        elif not self.given and (keep_stats or self._needs_statistics):
            fresh |= self.statistics_specs(self.statistics)
        views |= self._views(fresh)
        return self._job("forward", views, tuple({"y": self.y} | fresh), fresh)

    def with_copied_statistics(self, job: Job) -> Job:
        """A forward `job` from constant statistics, which then also writes `COPIED_STATISTICS`."""
        copies = self.statistics_specs(COPIED_STATISTICS)
        views, outputs = job.views | self._views(copies), (*job.outputs, *copies)
        return replace(job, views=views, outputs=outputs, fresh=job.fresh | copies)

    def moments(self) -> Job:
        """The statistics of this input alone, summed in the order in which `forward` sums them."""
        read = {n: view for n, view in self.views.items() if "moments" in OPERANDS[n].read_by}
        fresh = self.statistics_specs(self.statistics)
        job = self._job("moments", read | self._views(fresh), tuple(fresh), fresh)
        return replace(job, whole=self.forward(keep_stats=True))

    def output_again(self, specs: Specs) -> Job:
        """`y` alone, from the forward's statistics and in the forward's loops, so with its bits."""
        fresh = {"y": self.y}
        job = self._job("forward", self._views({**specs, **fresh}), ("y",), fresh)
        formula = job.formula._replace(constant=True)
        return replace(job, formula=formula, whole=self.forward(keep_stats=True))

    def backward(self, specs: Specs, wanted: Collection[str]) -> Job:
        """`specs` describes the arrays as they are now: autograd may hand back other strides."""
        views = self._views(specs)
        is_partial = self.counting.is_partial
        divides_by_count = self.counting.varies and not is_partial
        if self.request.half is not None:
            views = _without(views, ["var"] if self.norm.center else ["var", "mean", "dmean"])
        elif not (divides_by_count or (self.norm.is_l2 and (self.given or is_partial))):
            views.pop("count", None)
        if "output" in views:
            views = {n: v for n, v in views.items() if OPERANDS[n].saved != Saved.WITH_ACTIVATION}
        fresh = {"d" + name: self._gradient(name) for name in DIFFERENTIABLE if name in wanted}
        views |= {name: self._view(name[1:], spec) for name, spec in fresh.items()}
        return self._job("backward", views, tuple(fresh), fresh)

    def backward_halves(self, specs: Specs, wanted: Collection[str]) -> tuple[Job, Job]:
        """`backward` across ranks: one job up to this rank's `SUMS`, one on from all `MEANS`."""
        whole, first = self.backward(specs, wanted), 0 if self.norm.center else 1
        sums, means = self.statistics_specs(SUMS[first:]), self.statistics_specs(MEANS[first:])
        small = {name: spec for name, spec in whole.fresh.items() if name in PARAMETER_GRADIENTS}
        large = {name: spec for name, spec in whole.fresh.items() if name not in small}

        def half(fresh: dict[str, TensorSpec], added: Specs, dropped: Collection[str]) -> Job:
            views = {name: view for name, view in whole.views.items() if name not in dropped}
            views |= self._views(added)
            return replace(whole, views=views, outputs=tuple(fresh), fresh=fresh, whole=whole)

        return half(small | sums, sums, (*large, "dsum")), half(large, means, small)

    def backward_jobs(self, specs: Specs, wanted: Collection[str]) -> list[Job]:
        """`backward` as the jobs that run it: with coefficients, one on each side of those."""
        whole = self.backward(specs, wanted)
        if self.request.half is None:
            return [whole] if wanted else []
        small = [n for n in whole.outputs if n in (*PARAMETER_GRADIENTS, *COEFFICIENT_GRADIENTS)]
        large = [name for name in whole.outputs if name not in small]
        of_moments = ("mean", "count", *STATISTIC_GRADIENTS)
        jobs = []
        for outputs, dropped in (small, (*large, "dsum", *of_moments)), (large, small):
            views, fresh = _without(whole.views, dropped), _without(whole.fresh, dropped)
            if outputs:
                jobs.append(replace(whole, views=views, outputs=tuple(outputs), fresh=fresh))
        return jobs

    def second_half(self) -> "Problem":
        """For the first half of a call with coefficients, the problem that will follow it."""
        specs = _without(self.specs, (*STATISTICS, "count")) | self.statistics_specs(COEFFICIENTS)
        request = self.request._replace(half="apply", stats_centered=None, return_stats=False)
        return Problem(request, specs)

    def statistics_specs(self, names: Collection[str]) -> dict[str, TensorSpec]:
        """The layout of the arrays that this library makes with one value for each statistic."""
        return dict.fromkeys(names, dense(self.norm.stats_shape, "float64"))

    def check_centering(self, keyword: str, centered: bool | None) -> None:
        if centered != self.norm.center:
            raise ValueError(
                f"{keyword} has centered={centered}, but this norm needs "
                f"centered={self.norm.center}"
            )

    def _job(
        self,
        step: Pass,
        views: dict[str, TensorSpec],
        outputs: tuple[str, ...],
        fresh: dict[str, TensorSpec],
    ) -> Job:
        norm = self.norm
        formula = Formula(
            step=step,
            center=norm.center,
            constant=self.constant or (self.counting.is_partial and step != "moments"),
            activation=self.activation and self.activation.without_values(),
            has_offset=self.scalars.offset != 0,
            sum_dtype=self.sum_dtype,
            compute=self.compute,
            gate_activation=self.gate_activation and self.gate_activation.without_values(),
            is_l2=norm.is_l2,
        )
        if "scale" in views:
            formula = formula._replace(center="center" in views, constant=True, is_l2=False)
        weight = norm.parameter_view("weight", dense(norm.parameter_shape, "float32"))
        channels = tuple(axis for axis, size in enumerate(weight.shape) if size > 1)
        job = Job(formula, self.scalars, norm.shape, norm.axes, views, outputs, fresh, channels)
        return replace(job, constants=self.constants, variable_axes=norm.variable_axes)

    def _gradient(self, name: str) -> TensorSpec:
        """The layout of an operand's gradient. `backward` may ask for an absent operand's too."""
        x = self.specs["x"]
        if name in ("weight", "bias") and name not in self.specs:
            other = self.specs.get("bias" if name == "weight" else "weight")
            like = other or dense(self.norm.parameter_shape, x.dtype)
            return dense(like.shape, like.dtype)
        if name in COEFFICIENTS:
            return self.statistics_specs([name])[name]
        spec = self.specs.get(name, x)
        if name in PARAMETERS:
            return dense(spec.shape, spec.dtype)
        missing = len(x.shape) - len(spec.shape)
        if not missing and spec.shape == x.shape:
            return x.like(spec.dtype)
        return dense(spec.shape, spec.dtype, [a - missing for a in x.order if a >= missing])

    def _views(self, specs: Specs) -> dict[str, TensorSpec]:
        return {name: self._view(name, spec) for name, spec in specs.items()}

    def _view(self, name: str, spec: TensorSpec) -> TensorSpec:
        """Check an operand's shape, and lay it over the norm's axes."""
        norm = self.norm
        if name == "out_scale" or (name == "slope" and spec.size == 1):
            return norm.view(dense((), spec.dtype))
        match OPERANDS[name].extent:
            case Extent.PARAMETER:
                return norm.parameter_view(argument(name), spec)
            case Extent.BROADCAST:
                return norm.broadcast_view(argument(name), spec)
            case Extent.CHANNEL:
                self._check_shape(name, spec, norm.parameter_shape)
                return norm.parameter_view(argument(name), spec)
            case Extent.STATISTIC:
                self._check_shape(name, spec, norm.stats_shape)
                return spec.placed(norm.stats_axes, len(norm.shape))
            case Extent.OFFSETS:
                self._check_shape(name, spec, self.specs[name].shape)
                return spec.placed((0,), len(norm.shape))
            case Extent.INPUT:
                self._check_shape(name, spec, norm.input_shape)
                return norm.view(spec)

    def _check_shape(self, name: str, spec: TensorSpec, shape: Shape) -> None:
        if spec.shape != shape:
            raise ValueError(
                f"{argument(name)} has shape {spec.shape}, but must have shape {shape} for an "
                f"input of shape {self.norm.input_shape}"
            )

    @property
    def _needs_statistics(self) -> bool:
        """A masked L2 norm passes its counts from one GPU kernel to the next in their array."""
        is_masked_l2 = self.norm.is_l2 and self.has_mask
        return self.request.return_stats or self.running is not None or is_masked_l2

    def _counting(self) -> Counting:
        counting = Counting.BY_SHAPE
        if self.constant:
            return counting
        if self.has_mask:
            counting |= Counting.MASK
        if self.norm.reduces_segments:
            counting |= Counting.SEGMENTS
        if self.request.is_tile:
            counting |= Counting.TILE
        if self.group is not None:
            counting |= Counting.RANKS
        return counting

    def _gate_activation(self) -> activations.Activation | None:
        chosen = self.request.gate_activation
        if chosen == "leaky_relu" and "slope" in self.specs:
            raise ValueError("gate_activation='leaky_relu' needs a number as negative_slope")
        # A wrong name is refused even where there is no gate.
        defined = None if chosen is None else activations.define(chosen, "gate_activation")
        return defined if self.is_gated else None

    def _eps(self) -> float:
        eps = self.request.eps
        if eps is None:
            if self.norm.center or self.norm.is_l2:
                raise TypeError("eps=None must be a number")
            return 2.0**-52 if self.sum_dtype == "float64" else 2.0**-23
        if eps < 0:
            raise ValueError(f"eps={eps} must not be negative")
        divides_by_batch = self.request.function == "batch_norm" and self.request.half is None
        if eps == 0 and divides_by_batch and not self.constant:
            raise ValueError(f"eps={eps} must be positive in training")
        return eps

    def _check_options(self) -> None:
        if "slope" in self.specs and self.request.activation != "leaky_relu":
            raise ValueError(
                "an array as negative_slope needs activation='leaky_relu', "
                f"not {self.request.activation!r}"
            )
        if self.scalars.offset and "weight" not in self.specs:
            raise ValueError(f"weight_offset={self.scalars.offset} needs a weight to be added to")

    def _check_statistics(self) -> None:
        running = [name for name in RUNNING if name in self.specs]
        if self.given and running:
            raise ValueError(f"stats cannot be given together with {running[0]}; pass None for it")
        if self.given:
            self.check_centering("stats", self.request.stats_centered)
        if len(running) == 1:
            raise ValueError(
                f"only {running[0]} is given; running_mean and running_var must come together"
            )
        if self.frozen and not running:
            raise ValueError(
                "running_mean and running_var are None, but must be given (or stats) when the "
                "input's own statistics are not used"
            )
        is_whole = not (self.given or self.counting.is_partial or self.norm.reduces_segments)
        if self.request.training and is_whole and self.norm.count == 1:
            raise ValueError(
                f"input has shape {self.norm.input_shape}, but must have more than 1 value per "
                "channel when training"
            )

    def _output(self) -> TensorSpec:
        dtype, out = self.request.out_dtype or self.sum_dtype, self.specs.get("y")
        if out is None:
            return self.norm.output(self.specs["x"], dtype)
        if out.dtype != dtype:
            raise TypeError(
                f"out has dtype {out.dtype}, but the result has {dtype}; out_dtype sets another"
            )
        return _check_writable("y", out)

    def _running(self) -> Running | None:
        """The update of the running statistics, if this call makes one."""
        counting, moves = self.counting, not self.constant and self.request.half is None
        if self.applies_coefficients:
            # It gets the first half's statistics and their counts, wherever those were taken.
            counting, moves = Counting.MASK | Counting.RANKS, "count" in self.specs
        if not moves or "running_mean" not in self.specs:
            return None
        statistics, count = math.prod(self.norm.stats_shape), self.norm.count
        if statistics == 0 or (count == 0 and not counting.is_partial):
            return None
        mean, var = (_check_writable(name, self.specs[name]) for name in RUNNING)
        return Running(statistics // mean.size, mean.size, count, mean, var, counting)


def _without(specs: Specs, names: Collection[str]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if name not in names}


def _check_writable(name: str, spec: TensorSpec) -> TensorSpec:
    if spec.may_overlap_itself:
        raise ValueError(
            f"{argument(name)} has shape {spec.shape} and strides {spec.strides}, but is written "
            "to, so its elements must not overlap"
        )
    return spec
