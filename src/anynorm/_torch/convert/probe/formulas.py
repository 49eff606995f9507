"""The family of formulas that people write out by hand, and how a member of it is run.

`forms.py` lists the few norms that most libraries share. The ones here have too many variants to
list, so `survey.py` measures which of them a class computes.
"""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

import math
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .... import functional
from ...._stats import Stats
from ...masks.lookup import mask_option, masking
from ..modules import shortcuts
from ..modules.call import run_module_norm
from ..modules.coefficients import root
from ..modules.shortcuts import viewed
from .forms import CHANNELS, Form

Axes = tuple[int, ...]
Divisor = Literal["count", "count - 1", "one"]
EpsPlace = Literal["under the root", "outside the root", "as the least divisor", "as a floor"]


class Geometry(NamedTuple):
    """Where a class reduces an input of one rank, and where its weight lies."""

    example: tuple[int, ...]  # The shape of an input that the class takes.
    reduced: Axes
    fixed: Axes  # Those whose sizes the module fixes. Its weight and bias lie along them.
    order: Axes | None  # The result's axes in memory, the outermost first. None is the input's.

    @property
    def channel_axis(self) -> int | None:
        """Its place, if the statistics span other axes too, which padding would lengthen."""
        if len(self.fixed) == 1:
            return self.fixed[0] if self.reduced != self.fixed else None
        return CHANNELS if len(self.reduced) > 1 else None


class Formula(NamedTuple):
    """`(x - mean) * gain / deviation`, where the deviation is the root of a sum of squares."""

    subtracts_mean: bool = False
    squares_about_mean: bool = False
    divisor: Divisor = "count"  # Of the sum of squares.
    eps_place: EpsPlace = "under the root"
    gain: float = 1.0
    gains_root_of_count: bool = False
    is_gain_inside: bool = False  # It divides the root, before that meets eps.
    is_response: bool = False  # ConvNeXt V2's global response norm, which has none of the above.

    @property
    def name(self) -> str:
        if self.is_response:
            return "global response norm"
        if self.squares_about_mean:
            kind = "layer norm" if self.subtracts_mean else "variance norm"
        else:
            kind = "L2 norm" if self.divisor == "one" else "RMS norm"
        details = ["an unbiased variance"] if self.divisor == "count - 1" else []
        if self.eps_place != "under the root":
            details.append(f"eps {self.eps_place}")
        return f"{kind} with {' and '.join(details)}" if details else kind

    def gain_at(self, count: Any) -> Any:
        return self.gain * count**0.5 if self.gains_root_of_count else self.gain

    def scale(self, var: Tensor, count: Any, eps: float) -> Tensor:
        """The factor of `x - mean`. `var` is the mean of the `count` squares."""
        if isinstance(count, Tensor):  # A mask may leave too few values for any divisor.
            count = count.to(var.dtype).clamp_min(2 if self.divisor == "count - 1" else 1)
        if self.divisor != "count":
            var = var * (count if self.divisor == "one" else count / (count - 1))
        gain = self.gain_at(count)
        if self.is_gain_inside:
            var, gain = var / gain**2, 1.0
        if self.eps_place == "under the root":
            return gain * (var + eps).rsqrt()
        if self.eps_place == "as a floor":
            return gain * var.clamp_min(eps).rsqrt()
        if self.eps_place == "outside the root":
            return gain / (root(var) + eps)
        return gain / root(var).clamp_min(eps)


_STANDARD = (Formula(), Formula(subtracts_mean=True, squares_about_mean=True))


def response_scale(lengths: Tensor, weight: Tensor, axis: int, eps: float) -> Tensor:
    """Global response norm's factor of x, from the L2 norms of the channels along `axis`."""
    # The gradient of a quotient takes more operators on arrays of this size than a product's does.
    return 1 + weight * (lengths * (lengths.mean(axis, keepdim=True) + eps).reciprocal())


def default_eps(dtype: torch.dtype) -> float:
    """What PyTorch's RMS norm takes for an eps of None."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


@cache
def measured_form(formula: Formula, geometries: tuple[Geometry, ...]) -> Form:
    """The form that runs `formula`, for the ranks that have one of the `geometries`."""
    by_rank = {len(each.example): each for each in geometries}

    def fits(x: Tensor) -> bool:
        geometry = by_rank.get(x.dim())
        if geometry is None or any(x.shape[a] != geometry.example[a] for a in geometry.fixed):
            return False
        return _count(x, geometry) > (1 if formula.divisor == "count - 1" else 0)

    def run(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
        geometry = by_rank[x.dim()]
        if geometry.fixed and weight is None and bias is None:
            shortcuts.forbid()  # Nothing else would check the input's sizes.
        eps = default_eps(x.dtype) if eps is None else eps
        options["mask"] = _mask(module, x, geometry.channel_axis)
        if geometry.order is None:
            return _run(module, formula, geometry, x, weight, bias, eps, options)
        return _run_in_order(module, formula, geometry, x, weight, bias, eps, options)

    axes = ", ".join(map(str, geometries[0].reduced))
    place = f"axes {axes}" if len(geometries[0].reduced) > 1 else f"axis {axes}"
    return Form(
        f"{formula.name}, over {place} of {len(geometries[0].example)}",
        run,
        CHANNELS,
        is_l2=formula.is_response or formula.eps_place not in ("under the root", "as a floor"),
        spans_pixels=any(each.channel_axis is not None for each in geometries),
        spans_samples=any(0 in each.reduced for each in geometries),
        examples=tuple(each.example for each in geometries),
        fits=fits,
    )


def _count(x: Tensor, geometry: Geometry) -> int:
    return math.prod([x.shape[axis] for axis in geometry.reduced])


def _mask(module: Any, x: Tensor, channel_axis: int | None) -> Tensor | None:
    if channel_axis is None or masking(module) is None:
        return None
    mask = mask_option(module, x.movedim(channel_axis, CHANNELS))["mask"]
    return None if mask is None else mask.movedim(CHANNELS, channel_axis)


def _run(
    module: Any,
    formula: Formula,
    geometry: Geometry,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    options: dict[str, Any],
) -> Tensor:
    """The result has the memory order of `x`. Only what no function has takes `coefficients`."""
    reduced = geometry.reduced
    weight, bias = _laid_out(weight, geometry), _laid_out(bias, geometry)
    is_l2 = (formula.divisor, formula.eps_place) == ("one", "as the least divisor")
    if is_l2 and not formula.squares_about_mean and options.get("mask") is None:
        if (gain := formula.gain_at(_count(x, geometry))) != 1 or formula.gains_root_of_count:
            wide = torch.promote_types(x.dtype, torch.float32)
            weight = x.new_ones(1, dtype=wide) if weight is None else weight
            weight = weight.to(torch.promote_types(weight.dtype, wide))
            weight = (weight + options.pop("weight_offset", 0.0)) * gain
        arguments = x, 2, reduced, eps * gain if formula.is_gain_inside else eps
        options |= {"weight": weight, "bias": bias}
        return run_module_norm(module, functional.normalize, *arguments, **options)
    if formula.is_response:
        assert weight is not None
        options["coefficients"] = _response(weight, geometry, eps)
        weight = None
    elif formula not in _STANDARD:

        def coefficients(stats: Stats[Tensor]) -> tuple[Any, Tensor]:
            center = stats.mean if formula.subtracts_mean else 0.0
            return center, formula.scale(stats.var, stats.count, eps)

        options["coefficients"] = coefficients
    options["center"] = formula.squares_about_mean
    return run_module_norm(module, functional.standardize, x, reduced, weight, bias, eps, **options)


def _response(weight: Tensor, geometry: Geometry, eps: float) -> Any:
    (channels,) = geometry.fixed
    axis = channels - sum(each < channels for each in geometry.reduced)  # Among the kept ones.
    gains = weight.squeeze(geometry.reduced)

    def coefficients(stats: Stats[Tensor]) -> tuple[float, Tensor]:
        count: Any = stats.count
        if isinstance(count, Tensor):  # A mask gives each sample its own.
            return 0.0, response_scale(root(stats.var * count), gains, axis, eps)
        return 0.0, response_scale(root(stats.var), gains, axis, eps / count**0.5)

    return coefficients


def _run_in_order(
    module: Any,
    formula: Formula,
    geometry: Geometry,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    options: dict[str, Any],
) -> Tensor:
    """The same for a class whose result has one memory order, whatever the input's."""
    order = geometry.order
    assert order is not None
    back = [order.index(axis) for axis in range(len(order))]
    is_rowwise = geometry.reduced == order[-1:] and geometry.fixed in ((), geometry.reduced)
    is_layer_norm = formula in _STANDARD and formula.subtracts_mean and is_rowwise
    if is_layer_norm and all(t is None or t.shape == (x.shape[order[-1]],) for t in (weight, bias)):
        # Its kernel transposes on the way, which saves a copy.
        arguments = viewed(x, "permute", *order), x.shape[order[-1]], weight, bias, eps
        y = run_module_norm(module, functional.layer_norm, *arguments, **options)
        return viewed(y, "permute", *back)
    y = _run(module, formula, geometry, x, weight, bias, eps, options)
    in_order = y.permute(order)
    return y if in_order.is_contiguous() else in_order.contiguous().permute(back)


def _laid_out(operand: Tensor | None, geometry: Geometry) -> Tensor | None:
    """A weight or bias with as many axes as the input."""
    if operand is None:
        return None
    is_one_value = operand.numel() == 1
    shape = tuple(
        size if axis in geometry.fixed and not is_one_value else 1
        for axis, size in enumerate(geometry.example)
    )
    return operand if operand.shape == shape else viewed(operand, "view", *shape)
