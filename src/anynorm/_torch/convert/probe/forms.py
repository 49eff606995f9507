"""The formulas that other libraries' norm classes compute."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import functional
from ...classes import Forward
from ...masks.lookup import mask_option
from ..modules.call import run_module_norm
from ..modules.norms import batch_norm
from ..modules.shortcuts import viewed

LAST, CHANNELS = -1, 1  # The axes that a weight may lie along.


def _along(axis: int, x: Tensor, operand: Tensor | None) -> Tensor | None:
    """A weight or bias that broadcasts against `x`. One with several axes does so as it is."""
    if operand is None or operand.dim() != 1 or axis == LAST:
        return operand
    return viewed(operand, "view", -1, *[1] * (x.dim() - 2))


def _in_rows(x: Tensor, operand: Tensor | None) -> Tensor | None:
    """Layer and RMS norm take a weight for each head if it has as many axes as the input."""
    if operand is None or operand.dim() == 1:
        return operand
    return operand[(None,) * (x.dim() - operand.dim())]


def _layer(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    if weight is not None and weight.dim() > 1:
        weight, bias = _in_rows(x, weight), _in_rows(x, bias)
    return run_module_norm(
        module, functional.layer_norm, x, x.shape[-1], weight, bias, eps, **options
    )


def _rms(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    weight = _in_rows(x, weight)
    return run_module_norm(module, functional.rms_norm, x, x.shape[-1], weight, eps, **options)


def _permuted(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    """Layer norm over the channels, by permuting them to the last axis and back."""
    y = _layer(module, viewed(x, "movedim", 1, -1), *operands, **options)
    return viewed(y, "movedim", -1, 1)


def _written_out(axis: int, center: bool, over_pixels: bool = False) -> Forward:
    """The form of a norm over `axis`, or all after it, that is written in elementwise operators.

    Such operators keep the input's memory order, and so does `standardize`.
    """

    def run(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
        weight, bias = _along(axis, x, weight), _along(axis, x, bias)
        axes = tuple(range(2, x.dim())) if over_pixels else axis
        return run_module_norm(
            module, functional.standardize, x, axes, weight, bias, eps, center=center, **options
        )

    return run


def _grouped_rms(setting: str) -> Forward:
    """The form of an RMS norm over each part of a row. `setting` has their size or number."""

    def run(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
        number = getattr(module, setting)
        parts = (-1, number) if setting == "group_size" else (number, -1)
        for name in ("gate", "pre_gate"):
            if name in options:
                options[name] = options[name].unflatten(-1, parts)
        weight, bias = (None if t is None else t.unflatten(-1, parts) for t in (weight, bias))
        arguments = x.unflatten(-1, parts), -1, weight, bias, eps
        y = run_module_norm(module, functional.standardize, *arguments, center=False, **options)
        return y.flatten(-2)

    return run


def _l2(axis: int, is_scaled: bool) -> Forward:
    """The form of `F.normalize`. If `is_scaled`, the module's number `scale` multiplies it."""

    def run(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
        if is_scaled and weight is None:
            weight = _constant(module.scale, x)
        elif is_scaled:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) * module.scale
        options["weight"], options["bias"] = _along(axis, x, weight), _along(axis, x, bias)
        return run_module_norm(module, functional.normalize, x, 2, axis, eps, **options)

    return run


def _constant(number: float, x: Tensor) -> Tensor:
    """A weight of one value, which loses nothing that a norm of `x` computes."""
    return x.new_full((1,), number, dtype=torch.promote_types(x.dtype, torch.float32))


def _root_of_sum(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Any:
    """x / sqrt(sum(x * x) + eps), which is a scaled RMS norm."""
    width = x.shape[-1]
    arguments = x, -1, _constant(width**-0.5, x), None, eps / width
    return run_module_norm(module, functional.standardize, *arguments, center=False, **options)


def _group(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    return run_module_norm(
        module, functional.group_norm, x, module.num_groups, *operands, **options
    )


def _by_frame(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    """Group norm of each frame of a video, shaped (N, C, T, H, W)."""
    groups = (module.num_groups, -1)
    weight, bias = (None if t is None else t.view(*groups, 1, 1, 1) for t in (weight, bias))
    mask = mask_option(module, x).get("mask")
    options["mask"] = None if mask is None else mask.unsqueeze(1)
    arguments = x.unflatten(1, groups), (2, 4, 5), weight, bias, eps
    y = run_module_norm(module, functional.standardize, *arguments, **options)
    return y.flatten(1, 2).contiguous()


def _batch(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    return batch_norm(module, x, **options)


def _frozen(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    """Batch norm that always uses its running statistics, even in training."""
    mean, var = module.running_mean, module.running_var
    return run_module_norm(
        module, functional.batch_norm, x, mean, var, weight, bias, False, 0.0, eps, **options
    )


def _channels_last(run: Forward, method: str) -> Forward:
    """The form that is `run` between two views, which bring the last axis to axis 1 and back."""

    def moved(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
        y = run(module, viewed(x, method, -1, 1), *operands, **options)
        return viewed(y, method, 1, -1)

    return moved


class Form(NamedTuple):
    """One kind of norm that a class may turn out to compute."""

    name: str
    run: Forward  # Called as `run(module, x, weight, bias, eps, **options)`.
    axis: int
    needs: str | None = None  # An attribute of the module that this form reads, and others do not.
    is_l2: bool = False  # Its eps is compared with a norm, not added to a variance.
    spans_pixels: bool = False  # Its statistics do, so that padding would change them.
    # Only a form that a survey has measured has these.
    spans_samples: bool = False
    examples: tuple[tuple[int, ...], ...] = ()  # The shape of an input for each of its ranks.
    fits: Callable[[Tensor], bool] | None = None  # Whether it is right for an input of this shape.

    @property
    def has_channels(self) -> bool:
        """Whether it is a call of batch or group norm, which lay a PReLU's slopes on axis 1."""
        return self.run in (_group, _batch, _frozen)

    @property
    def takes_gate(self) -> bool:
        return self.axis == LAST and not self.spans_pixels

    @property
    def is_frozen(self) -> bool:
        return self.run is _frozen


# The probe takes the first that matches. Forms of one name differ in the result's memory order.
FORMS = (
    Form("RMS norm", _written_out(LAST, center=False), LAST),
    Form("RMS norm", _rms, LAST),
    Form("layer norm", _layer, LAST),
    Form("layer norm", _written_out(LAST, center=True), LAST),
    Form("layer norm over channels", _permuted, CHANNELS),
    Form("layer norm over channels", _written_out(CHANNELS, center=True), CHANNELS),
    Form("RMS norm over channels", _written_out(CHANNELS, center=False), CHANNELS),
    *(
        Form(name, _written_out(CHANNELS, center, over_pixels=True), CHANNELS, spans_pixels=True)
        for name, center in (("RMS norm over pixels", False), ("instance norm", True))
    ),
    Form("L2 norm", _l2(LAST, is_scaled=False), LAST, is_l2=True),
    Form("L2 norm over channels", _l2(CHANNELS, is_scaled=False), CHANNELS, is_l2=True),
    Form("L2 norm with eps under the root", _root_of_sum, LAST),
    Form("scaled L2 norm", _l2(LAST, is_scaled=True), LAST, "scale", is_l2=True),
    Form("scaled L2 norm over channels", _l2(CHANNELS, True), CHANNELS, "scale", is_l2=True),
    *(
        Form("grouped RMS norm", _grouped_rms(setting), LAST, setting)
        for setting in ("group_size", "n_groups", "num_groups")
    ),
    Form("group norm", _group, CHANNELS, "num_groups", spans_pixels=True),
    Form("group norm of each frame", _by_frame, CHANNELS, "num_groups", spans_pixels=True),
    Form("batch norm", _batch, CHANNELS, "momentum", spans_pixels=True),
    Form("frozen batch norm", _frozen, CHANNELS, "running_mean", spans_pixels=True),
    *(
        Form(f"{name}, channels last", _channels_last(run, method), LAST, needs, spans_pixels=True)
        for name, run, needs in (
            ("group norm", _group, "num_groups"),
            ("batch norm", _batch, "momentum"),
        )
        for method in ("transpose", "movedim")
    ),
)
