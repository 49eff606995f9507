"""The plain formula in float64, with gradients by autograd. It shares nothing with anynorm.

No norm of PyTorch's is called: only its float64 arithmetic is trusted.
"""

import math
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from .arrays import dtype_name, is_array, values

OPERANDS = ("input", "weight", "bias", "residual", "pre_add", "negative_slope", "gate", "pre_gate")

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": None,  # It needs the slope.
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "hardswish": lambda z: z * F.relu6(z + 3) / 6,
    # PyTorch's own derivatives of these two cancel where they saturate.
    "sigmoid": lambda z: F.logsigmoid(z).exp(),
    "tanh": lambda z: 2 * F.logsigmoid(2 * z).exp() - 1,
}
KINKS = (-3, 0, 3, 6)


def _on_tensors(function):
    def lift(value):
        return value if isinstance(value, torch.Tensor) else _tensor(np.array(float(value)))

    return lambda *args: function(*map(lift, args))


_NAMES = ("exp", "tanh", "sigmoid", "erf", "maximum", "minimum", "where")
_MATH = SimpleNamespace(**{name: _on_tensors(getattr(torch, name)) for name in _NAMES})


class Expected(NamedTuple):
    """A true value, with the `scale` that `assert_close` takes for it."""

    value: np.ndarray
    scale: Any


class Truth:
    """What the function named `norm` must give for `arguments`, all of them keywords."""

    def __init__(self, norm, **arguments):
        given = {name: value for name, value in arguments.items() if value is not None}
        self.leaves = {
            name: _tensor(given[name]).requires_grad_()
            for name in OPERANDS
            if is_array(given.get(name))
        }
        # Each operand as the formula sees it, so that a gradient's terms can be had unsummed.
        self._terms = {}
        self._norm, self._given = norm, given
        self._gate_activation = arguments.get("gate_activation", "silu")
        self._shape = shape = tuple(given["input"].shape)
        self._channel = given.get("channel_axis", 1) % max(len(shape), 1)

        # With segments, the sample that each row belongs to.
        self._sample = None
        if "segments" in given:
            lengths = _tensor(given["segments"]).long().diff()
            self._samples, self._sample = len(lengths), torch.repeat_interleave(lengths)

        mask = _tensor(given["mask"]) != 0 if "mask" in given else torch.tensor(True)
        self._mask = mask = mask.expand(shape)
        s, self.sum_dtype = self._sum()
        x_hat = self._standardize(s.where(mask, 0)).where(mask, 0)
        weight = self._operand("weight", 1) + given.get("weight_offset", 0)
        bias, residual = self._operand("bias", 0), self._operand("residual", 0)
        weight, bias, residual = (t.where(mask, 0) for t in (weight, bias, residual))
        z = x_hat * weight + bias + residual
        activated, factor = self._activate(z), self._gate("gate")
        y = (activated * factor).where(mask, 0)

        self._outputs, self._x_hat, self._weight = (y, s), x_hat.detach(), weight.detach()
        sizes = torch.stack([torch.ones_like(z), weight, x_hat * weight, bias, residual])
        self.z, self.sum = values(z), values(s)
        size = sizes.abs().amax(0).nan_to_num(1, 1)
        # An activation is accurate relative to 1, or to its argument if that is larger.
        self._factor = self._gate_size("gate")
        self._z_size = size.detach()
        product = self._terms["input"].abs() * self._gate_size("pre_gate")
        self.gated_sum = Expected(self.sum, values(product.clamp(min=1)))
        self.y = Expected(values(y), values(size * self._factor))

    def gradients(self, dy, dsum=None):
        """An `Expected` for each operand. Its scale is the size of the terms that may cancel."""
        dy = _tensor(dy).where(self._mask, 0)
        dsum = torch.zeros_like(dy) if dsum is None else _tensor(dsum)
        found = torch.autograd.grad(
            self._outputs,
            [*self.leaves.values(), *self._terms.values()],
            (dy, dsum),
            retain_graph=True,
        )
        count = len(self.leaves)
        terms = dict(zip(self._terms, found[count:], strict=True))
        dgate, dy = dy * self._z_size * self._factor, dy * self._factor
        through = (dy * self._weight * self._rstd).abs() + dsum.abs()
        x_hat = torch.maximum(self._x_hat.abs(), self._typical)
        # An activation's derivative is itself a sum of terms near 1, so `dy` is their size.
        sizes = {"pre_add": through, "weight": dy * x_hat, "gate": dgate}
        sizes["input"] = through * self._gate_size("pre_gate")
        sizes["pre_gate"] = through * self._terms["input"].detach()
        expected = {}
        for (name, leaf), gradient in zip(self.leaves.items(), found, strict=False):
            size = torch.maximum(sizes.get(name, dy).abs(), terms[name].abs()).nan_to_num(0, 0)
            # A sum of n terms of either sign is about sqrt(n) of them large.
            squares = size.square().sum_to_size(self._placed(name, leaf).shape)
            if self._is_per_segment(name, leaf):
                squares = squares.new_zeros(len(leaf), *squares.shape[1:]).index_add(
                    0, self._sample, squares
                )
            expected[name] = Expected(values(gradient), math.sqrt(values(squares).max(initial=0)))
        return expected

    def _sum(self):
        """s, and its dtype."""
        given, s = self._given, self._operand("input")
        if "pre_gate" in given:
            s = self._without_hidden_nan(s) * self._gate("pre_gate")
        names = [name for name in ("input", "pre_add", "pre_gate") if name in given]
        dtype = reduce(torch.promote_types, (getattr(torch, dtype_name(given[n])) for n in names))
        if "pre_add" in given:
            s = s + self._operand("pre_add")
            s = s + (s.to(dtype).double() - s).detach().nan_to_num(0, math.inf, -math.inf)
        return s, str(dtype).removeprefix("torch.")

    def _gate(self, name):
        if name not in self.leaves:
            return 1
        gate, activation = self._without_hidden_nan(self._operand(name)), self._gate_activation
        if activation == "leaky_relu":
            return F.leaky_relu(gate, self._given.get("negative_slope", 0.01))
        return _activated(activation, gate)

    def _without_hidden_nan(self, factor):
        """In a product, a NaN under the mask would reach the other factor's gradient."""
        return factor.where(self._mask | (factor.abs() < 1e4), 0)

    def _gate_size(self, name):
        if name not in self.leaves:
            return 1
        return self._without_hidden_nan(self._terms[name].detach()).abs().clamp(min=1)

    def _standardize(self, s):
        norm, given, shape = self._norm, self._given, self._shape
        view, axes = _reduction(norm, given, shape, self._channel)
        kept = tuple(size for axis, size in enumerate(view) if axis not in axes)
        spread = tuple(1 if axis in axes else size for axis, size in enumerate(view))
        mask = self._mask.reshape(view)
        is_packed = self._sample is not None and norm in _HAVE_CHANNELS
        if is_packed:
            kept, spread = (self._samples, *kept[1:]), (self._samples, *spread[1:])

        def total(t):
            t = t.sum(axes, keepdim=True) if axes else t
            return t.new_zeros(spread).index_add(0, self._sample, t) if is_packed else t

        def by_row(t):
            return t[self._sample] if is_packed else t

        count = total(mask.long())
        # With a mask, each statistic has its own.
        self.count = math.prod(view[axis] for axis in axes)
        if "mask" in given or is_packed:
            self.count = count.reshape(kept).numpy()
        self.centered = given.get("center", norm not in ("rms_norm", "normalize"))
        default = torch.finfo(torch.float64 if self.sum_dtype == "float64" else torch.float32).eps
        self.eps = given.get("eps", {"rms_norm": default, "normalize": 1e-12}.get(norm, 1e-5))

        def average(t):
            return total(t.where(mask, 0)) / count.clamp(min=1)

        s = s.reshape(view)
        if "stats" in given:
            stats = given["stats"]
            mean, var = (_tensor(t).reshape(spread) for t in (stats.mean, stats.var))
            deviation = s - by_row(mean)
        elif not given.get("training", given.get("use_input_stats", norm != "batch_norm")):
            running = (_tensor(given[name]) for name in ("running_mean", "running_var"))
            mean, var = (self._placed("weight", t).expand(spread) for t in running)
            deviation = s - by_row(mean)
        else:
            # Any constant may be subtracted first. This one makes what is left small and exact.
            pivot = average(s).detach() if self.centered else torch.zeros(spread).double()
            rest = average(s - by_row(pivot)) if self.centered else pivot
            mean, deviation = pivot + rest, s - by_row(pivot) - by_row(rest)
            var = average(deviation * deviation)
        rstd = 1 / torch.sqrt((var + self.eps).where(count > 0, 1))
        if norm == "normalize":
            if "stats" in given:
                count = _tensor(given["stats"].count + np.zeros(kept)).reshape(spread)
            squares = var * count
            is_short = squares.sqrt() < self.eps
            rstd = 1 / squares.where(~is_short, 1).sqrt().where(~is_short, self.eps)
        if "coefficients" in given:
            counts = self.count if np.ndim(self.count) == 0 else count.reshape(kept).double()
            stats = SimpleNamespace(count=counts, mean=mean.reshape(kept), var=var.reshape(kept))
            center, rstd = (
                (torch.zeros(kept).double() + each).reshape(spread)
                for each in given["coefficients"](stats)
            )
            deviation = deviation + by_row(mean - center)
        x_hat = deviation * by_row(rstd)
        self.mean, self.var = (values(t).reshape(kept) for t in (mean, var))
        ratio, self._rstd, self._typical = (
            by_row(t).detach().expand(view).reshape(shape)
            for t in ((mean * rstd).abs(), rstd, average(x_hat * x_hat).sqrt())
        )
        # Float64's promise is weaker by this factor.
        self.ratio = values(ratio.nan_to_num(1, 1).clamp(min=1))
        return x_hat.reshape(shape)

    def _activate(self, z):
        activation = self._given.get("activation")
        if activation == "leaky_relu":
            slope = self._operand("negative_slope", self._given.get("negative_slope", 0.01))
            return torch.where(z > 0, z, z * slope)
        return _activated(activation, z)

    def _operand(self, name, absent=None):
        if name not in self.leaves:
            return torch.full(self._shape, absent, dtype=torch.float64)
        self._terms[name] = self._placed(name, self.leaves[name]).expand(self._shape)
        return self._terms[name]

    def _is_per_segment(self, name, t):
        if self._sample is None or name not in ("weight", "bias", "negative_slope"):
            return False
        return t.ndim > np.size(self._given.get("normalized_shape", 1)) and len(t) == self._samples

    def _placed(self, name, t):
        """`t` in the shape in which it broadcasts against the input."""
        if name == "negative_slope" and t.numel() == 1:
            return t.reshape(())
        if self._is_per_segment(name, t):
            t = t[self._sample]
            if self._norm not in _HAVE_CHANNELS:
                return t.reshape(len(t), *[1] * (len(self._shape) - t.ndim), *t.shape[1:])
        if name not in ("weight", "bias", "negative_slope") or self._norm not in _HAVE_CHANNELS:
            return t
        shape = [1] * len(self._shape)
        shape[0] = t.shape[0] if t.ndim == 2 else 1
        shape[self._channel] = t.shape[-1]
        return t.reshape(shape)


def _activated(activation, z):
    if callable(activation):
        return activation(z, _MATH)
    return ACTIVATIONS[activation](z) if activation else z


_HAVE_CHANNELS = ("batch_norm", "instance_norm", "group_norm")


def _reduction(norm, given, shape, channel):
    """A shape to view the input in, and the axes of it that one statistic spans."""
    if norm == "group_norm":
        groups = given["num_groups"]
        shape = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    everything = range(len(shape))
    if norm in _HAVE_CHANNELS:
        kept = (channel,) if norm == "batch_norm" else (0, channel)
        return shape, tuple(axis for axis in everything if axis not in kept)
    if norm in ("standardize", "normalize"):
        axes = given.get("dim", 1) if norm == "normalize" else given.get("axes", everything)
        return shape, tuple(int(a) % len(shape) for a in np.ravel(axes))
    return shape, tuple(everything[-np.size(given["normalized_shape"]) :])


def _tensor(array):
    return torch.from_numpy(values(array).copy(order="C"))
