"""The formula and its gradients in stock operators, which PyTorch can differentiate again.

Sizes may be symbolic here, so only axes are taken from the problem, and sizes from the tensors.
"""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Arrays
from ..._plan.activations import Activation
from ..._plan.operands import COEFFICIENTS, IN_SUM, PARAMETERS, RUNNING, STATISTICS
from ..._plan.problem import Problem
from .segments import Packing


class Decomposition:
    """One evaluation, up to the activation's argument `z`. `wide` computes in float64.

    The first half of a call with coefficients ends at the statistics.
    """

    def __init__(self, problem: Problem, arrays: Arrays, wide: bool) -> None:
        self.problem, self.norm, self.arrays = problem, problem.norm, arrays
        self.dtype = torch.float64 if wide else getattr(torch, problem.compute)
        self.packing = Packing(arrays) if "segments" in arrays else None
        self.sum = self._sum(arrays)
        s = self._masked(self.sum)
        if "pre_gate" in arrays and "mask" in arrays:
            # Autograd would multiply the zero gradient of the padding by a factor that may be NaN.
            s = self._sum(arrays | {n: self._masked(arrays[n]) for n in IN_SUM if n in arrays})
        s = self._grouped(s)
        self.count = self._count(s) if problem.counting.varies else None
        if not problem.applies_coefficients:
            self.from_mean = self.deviation = self._take_moments(s)
        if "scale" in arrays:
            self.deviation, self.rstd = self._from_center(s), self._over_axes(arrays["scale"])
        elif problem.request.half is not None:
            return
        else:
            # Without a value or an eps, rstd would be infinite, and its derivative NaN.
            var = self.var if self.count is None else self.var.where(self.count > 0, 1)
            self.rstd, self.share = self._rstd(var)
        self.x_hat = z = self._masked(self._ungrouped(self.deviation * self._spread(self.rstd)))
        if "weight" in arrays:
            z = z * self._scale()
        for name in ("bias", "residual"):
            if name in arrays:
                z = z + self._operand(name)
        self.z = self._masked(z)

    def statistics(self) -> Arrays:
        """They have a gradient only if coefficients are to be made of them."""
        found = {"mean": self.mean, "var": self.var, "count": self.count}
        return {
            name: self._as_statistic(values if self.problem.request.half else values.detach())
            for name, values in found.items()
            if values is not None
        }

    def gradients(self, wanted: Collection[str]) -> Arrays:
        """From `dy` and `dsum` among the arrays, each in the shape and dtype of its operand."""
        problem, arrays = self.problem, self.arrays
        dy = self._masked(arrays["dy"].to(self.dtype))
        dz, dslope = self._masked(gated(problem, arrays, "gate", dy)), None
        if problem.activation is not None:
            program = problem.activation.gradient
            z = arrays["output"].to(self.dtype) if "output" in arrays else self.z
            dz, dslope = program.run(_operations(z), z=z, slope=_slope(problem, arrays, z), dy=dz)
            dz, dslope = (self._masked(each.expand_as(z)) for each in (dz, dslope))
        found: Arrays = {"residual": dz, "bias": dz, "slope": dslope}
        if "weight" in wanted:
            found["weight"] = dz * self.x_hat
        if "gate" in wanted:
            dfactor = dy * activate(problem, arrays, self.z)
            found["gate"] = self._masked(self._gate_gradient("gate", dfactor))
        g = self._grouped(dz * self._scale() if "weight" in arrays else dz)
        if any(name in wanted for name in COEFFICIENTS):
            found["center"] = -self.rstd * self._total(g)
            found["scale"] = self._total(g * self.deviation)
        if any(name in wanted for name in IN_SUM):
            if not problem.constant and problem.request.half is None:
                x_hat = self._grouped(self.x_hat)
                along = x_hat * self._spread(self._average(g * x_hat))
                along = along if self.share is None else along * self.share
                g = (g - self._spread(self._average(g)) if self.norm.center else g) - along
            ds = g * self._spread(self.rstd)
            if "dvar" in arrays:
                ds = ds + self._moments_gradient()
            ds = self._masked(self._ungrouped(ds))
            found |= self._gradients_from_sum(ds + arrays["dsum"] if "dsum" in arrays else ds)
        return {name: self._summed_to_operand(name, found[name]) for name in wanted}

    def _take_moments(self, s: Tensor) -> Tensor:
        """Set `mean` and `var`, and give the deviations from that mean."""
        if self.problem.constant:
            names = STATISTICS if "mean" in self.arrays else RUNNING
            self.mean, self.var = (self._over_axes(self.arrays[name].detach()) for name in names)
            return s - self._spread(self.mean) if self.norm.center else s
        if not self.norm.center:
            self.var = self._average(s * s)
            self.mean = torch.zeros_like(self.var)
            return s
        # A rough mean is subtracted first, so that the sums below are of small numbers.
        pivot = self._average(s.detach())
        deviation = s - self._spread(pivot)
        rest = self._average(deviation)
        self.mean, deviation = pivot + rest, deviation - self._spread(rest)
        self.var = self._average(deviation * deviation)
        return deviation

    def _from_center(self, s: Tensor) -> Tensor:
        """In float32, what rounding has taken from the center is subtracted apart."""
        if (center := self.arrays.get("center")) is None:
            return s
        deviation = s - self._spread(self._over_axes(center))
        if center.element_size() <= s.element_size():
            return deviation
        return deviation - self._spread(self._over_axes((center - center.to(s.dtype)).detach()))

    def _moments_gradient(self) -> Tensor:
        """The part of the gradient of s that comes through the statistics."""
        count = self.norm.count if self.count is None else self.count.clamp(min=1)

        def per_value(name: str) -> Tensor:
            return self._spread(self._over_axes(self.arrays[name]) / count)

        through_var = 2 * per_value("dvar") * self.from_mean
        return through_var + per_value("dmean") if self.norm.center else through_var

    def _as_statistic(self, values: Tensor) -> Tensor:
        """A contiguous copy in the shape and dtype of the statistics."""
        values = values.reshape([values.shape[axis] for axis in self.norm.stats_axes])
        values = values.expand(stats_sizes(self.problem, self.arrays))
        return values.to(widest(values.device), copy=True, memory_format=torch.contiguous_format)

    def _gradients_from_sum(self, ds: Tensor) -> Arrays:
        if "pre_gate" not in self.arrays:
            return {"x": ds, "pre_add": ds}
        products = {
            "x": gated(self.problem, self.arrays, "pre_gate", ds),
            "pre_gate": self._gate_gradient("pre_gate", ds * self._operand("x")),
        }
        if "dsum" not in self.arrays:
            products = {name: self._masked(each) for name, each in products.items()}
        return products | {"pre_add": ds}

    def _gate_gradient(self, name: str, dfactor: Tensor) -> Tensor:
        activation, gate = self.problem.gate_activation, self._operand(name)
        if activation is None:
            return dfactor
        slope = self.problem.scalars.slope
        found, _ = activation.gradient.run(_operations(gate), z=gate, slope=slope, dy=dfactor)
        return found.expand_as(dfactor)

    def _count(self, s: Tensor) -> Tensor:
        """In integers: a sum of float32 ones stops at 2^24."""
        if "mask" in self.arrays or self.packing is None:
            return self._total(self._grouped(self.arrays["mask"].expand_as(self.sum)).long())
        in_row = math.prod(s.shape[axis] for axis in self.norm.axes[1:])
        return _at(self.packing.lengths * in_row, (0,), s.ndim)

    def _rstd(self, var: Tensor) -> tuple[Tensor, Tensor | None]:
        """With it comes an L2 norm's factor of the mean of g * x_hat."""
        eps = self.problem.scalars.eps
        if not self.norm.is_l2:
            return torch.rsqrt(var + eps), None
        count: Any = self.count
        if self.problem.given:
            count = self._over_axes(self.arrays["count"])
        elif count is None:
            count = math.prod(self.sum.shape[axis] for axis in self.norm.axes)
        squares = var * count
        # A root of 0 would have no derivative, even where `eps` takes its place.
        is_clamped = (squares.detach().sqrt() < eps) | (squares == 0)
        rstd = (
            squares.where(~is_clamped, 1).rsqrt().where(~is_clamped, 1 / eps if eps else math.inf)
        )
        return rstd, (~is_clamped).to(var.dtype) * count

    def _sum(self, arrays: Arrays) -> Tensor:
        problem = self.problem
        if "pre_gate" in arrays:
            exact = gated(problem, arrays, "pre_gate", arrays["x"].to(self.dtype))
            if "pre_add" not in arrays:
                return exact
            exact = exact + arrays["pre_add"].to(self.dtype)
            rounded = exact.to(getattr(torch, problem.sum_dtype))
        else:
            rounded = summed(problem, arrays)
            if "pre_add" not in arrays or rounded.element_size() > 2:
                return rounded.to(self.dtype)
            exact = self._operand("x") + self._operand("pre_add")
        # The value is rounded, but its gradient must not be before it is summed.
        return exact + (rounded - exact).detach().nan_to_num(0, math.inf, -math.inf)

    def _summed_to_operand(self, name: str, gradient: Tensor) -> Tensor:
        if name in COEFFICIENTS:
            return self._as_statistic(gradient)
        shape, _, dtype = self.problem.specs[name]
        broadcast = placed(self.problem, name, torch.empty(shape, device="meta")).shape
        if self.packing and _is_per_segment(self.problem, name):
            by_row = gradient.sum_to_size(gradient.shape[0], *broadcast[1:])
            gradient = self.packing.total(by_row, widest(gradient.device))
        return gradient.sum_to_size(broadcast).reshape(shape).to(getattr(torch, dtype))

    def _operand(self, name: str) -> Tensor:
        return _operand(self.problem, self.arrays, name, self.dtype)

    def _scale(self) -> Tensor:
        weight, offset = self._operand("weight"), self.problem.scalars.offset
        return weight + offset if offset else weight

    def _over_axes(self, statistic: Tensor) -> Tensor:
        """Shaped to broadcast. Instance norm's running statistics lack the batch axis."""
        axes = self.norm.stats_axes[len(self.norm.stats_axes) - statistic.ndim :]
        return _at(statistic, axes, len(self.norm.shape)).to(self.dtype)

    def _spread(self, statistic: Tensor) -> Tensor:
        """A statistic of each segment, repeated for its rows. Any other broadcasts as it is."""
        if self.packing is None or not self.norm.reduces_segments:
            return statistic
        segments = self.packing.lengths.shape[0]
        return self.packing.spread(statistic.expand(segments, *statistic.shape[1:]))

    def _average(self, values: Tensor) -> Tensor:
        if self.count is not None:
            counted = self._grouped(self._masked(self._ungrouped(values)))
            return self._total(counted) / self.count.clamp(min=1)
        axes = self.norm.axes
        return values.mean(axes, True) if axes and self.norm.count else self._total(values)

    def _total(self, values: Tensor) -> Tensor:
        if self.packing is None or not self.norm.reduces_segments:
            return _sum_over(values, self.norm.axes)
        return self.packing.total(_sum_over(values, self.norm.axes[1:]), widest(values.device))

    def _masked(self, values: Tensor) -> Tensor:
        return masked(self.arrays, values)

    def _grouped(self, values: Tensor) -> Tensor:
        groups, axis, shape = self.norm.groups, self.norm.channel_axis, values.shape
        if groups is None or axis is None:
            return values
        return values.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])

    def _ungrouped(self, values: Tensor) -> Tensor:
        return values if self.norm.groups is None else values.reshape(self.sum.shape)


def stats_sizes(problem: Problem, arrays: Arrays) -> list[int]:
    """`Norm.stats_shape`, from the tensors' own sizes."""
    norm, shape = problem.norm, arrays["x"].shape
    sizes = [shape[axis] if norm.groups is None or axis == 0 else norm.groups for axis in norm.kept]
    return [arrays["segments"].shape[0] - 1, *sizes] if norm.reduces_segments else sizes


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def summed(problem: Problem, arrays: Arrays) -> Tensor:
    x, dtype = arrays["x"], getattr(torch, problem.sum_dtype)
    if "pre_gate" in arrays:
        x = gated(problem, arrays, "pre_gate", x.to(dtype))
    return x.to(dtype) + arrays["pre_add"].to(dtype) if "pre_add" in arrays else x


def gated(problem: Problem, arrays: Arrays, name: str, values: Tensor) -> Tensor:
    """`values`, multiplied by the activation of the gate `name` if there is one."""
    if name not in arrays:
        return values
    gate = arrays[name].to(values.dtype)
    if name == "gate":
        gate = masked(arrays, gate)
    return values * _run(problem.gate_activation, gate, problem.scalars.slope)


def masked(arrays: Arrays, values: Tensor) -> Tensor:
    """Zero where the mask is false. Unlike a product, this stops a NaN, and its gradient's too."""
    return values.where(arrays["mask"], 0) if "mask" in arrays else values


def activate(problem: Problem, arrays: Arrays, z: Tensor) -> Tensor:
    return _run(problem.activation, z, _slope(problem, arrays, z))


def _run(activation: Activation | None, z: Tensor, slope: Any) -> Tensor:
    if activation is None:
        return z
    (y,) = activation.differentiable.run(_operations(z), z=z, slope=slope)
    return y.expand_as(z)


def update_running(problem: Problem, arrays: Arrays, momentum: Any) -> None:
    """Move the running statistics towards `mean` and `var`. The momentum may be a tensor."""
    assert problem.running
    shape, counted = arrays["x"].shape, problem.running.counting.is_array
    count: Any = arrays["count"] if counted else math.prod(shape[a] for a in problem.norm.axes)
    for name, statistic in zip(RUNNING, STATISTICS, strict=True):
        running, new = arrays[name], arrays[statistic]
        if running.requires_grad:
            running = running.detach()
        old = running.to(new.dtype)
        if statistic == "var":
            new = new + new / (count - 1)
        if counted:
            used = count >= (2 if statistic == "var" else 1)
            instances = used.reshape(-1, *old.shape).sum(0)
            new = new.where(used, 0).reshape(-1, *old.shape).sum(0) / instances
        elif new.ndim > 1:
            new = new.mean(tuple(range(new.ndim - 1)))
        moved = (1 - momentum) * old + momentum * new
        running.copy_(moved.where(instances > 0, old) if counted else moved)


def _slope(problem: Problem, arrays: Arrays, z: Tensor) -> Any:
    if "slope" not in arrays:
        return problem.scalars.slope
    return _operand(problem, arrays, "slope", z.dtype)


def _operand(problem: Problem, arrays: Arrays, name: str, dtype: torch.dtype) -> Tensor:
    """Shaped to broadcast against the input, with a segment's parameters in each of its rows."""
    operand = placed(problem, name, arrays[name]).to(dtype)
    return Packing(arrays).spread(operand) if _is_per_segment(problem, name) else operand


def _is_per_segment(problem: Problem, name: str) -> bool:
    is_packed = problem.norm.segments is not None
    return is_packed and name in PARAMETERS and problem.views[name].shape[0] != 1


def _sum_over(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    return values.sum(axes, True) if axes else values  # To PyTorch, no axes mean all of them.


def placed(problem: Problem, name: str, operand: Tensor) -> Tensor:
    """The operand in the shape in which it broadcasts against the input."""
    norm, axis = problem.norm, problem.norm.channel_axis
    if name == "slope" and problem.specs[name].size == 1:
        return operand.reshape(())
    if axis is None and _is_per_segment(problem, name):
        rank = len(norm.input_shape)
        return _at(operand, (0, *range(rank - operand.ndim + 1, rank)), rank)
    if axis is None or name not in PARAMETERS:
        return operand
    if problem.norm.takes_unit_axes and operand.ndim != 1:
        operand = operand.reshape(-1)
    return _at(operand, (0, axis)[-operand.ndim :], len(problem.norm.input_shape))


def _at(tensor: Tensor, axes: tuple[int, ...], rank: int) -> Tensor:
    if len(axes) == rank:  # Indexing would make an alias, which batched gradients do not support.
        return tensor
    return tensor[tuple(slice(None) if axis in axes else None for axis in range(rank))]


def _operations(z: Tensor) -> dict[str, Callable[..., Any]]:
    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
        **{name: getattr(torch, name) for name in ("where", "exp", "tanh", "sigmoid", "erf")},
        "constant": lambda value: z.new_full((), value),
        "div": operator.truediv,
        # PyTorch's own split the gradient at a tie, where the kernels give it to `b`.
        "maximum": lambda a, b: torch.where((a <= b) | b.isnan(), b, a),
        "minimum": lambda a, b: torch.where((a >= b) | b.isnan(), b, a),
    }
