"""Subclasses of PyTorch's norm modules. They add no state, so a class can be swapped in place."""

from typing import Any

import torch
from torch import Tensor

from .. import functional
from .._frameworks.torch import compat
from ._runs import normalize, note_words

NESTED = "its stock forward: the input is a nested tensor"


def batch_norm(module: Any, x: Tensor, **options: Any) -> Tensor:
    """The forward of any module with the attributes of PyTorch's batch norm."""
    mean, var, momentum = module.running_mean, module.running_var, module.momentum
    training, counter = module.training, None
    if not training:
        training = mean is None and var is None
    elif not module.track_running_stats:
        mean = var = None
    elif (counter := module.num_batches_tracked) is not None:
        counter.add_(1)  # First: checkpointing may end a recomputation inside the norm.
        if momentum is None:
            # Reading the counter would break a graph, and on the meta device it has no value.
            unreadable = torch.compiler.is_compiling() or counter.is_meta
            momentum = 1 / (counter.double() if unreadable else int(counter))
    if momentum is None:
        momentum = 0.0
    arguments = x, mean, var, module.weight, module.bias, training, momentum, module.eps
    try:
        return normalize(module, functional.batch_norm, *arguments, **options)
    except (RuntimeError, TypeError, ValueError):
        if counter is not None:
            counter.sub_(1)  # A refused input or a lost rank has moved no statistic.
        raise


class _BatchNorm:
    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input)

    def _normalize(self: Any, x: Tensor, **options: Any) -> Tensor:
        compat.check_batch_norm_input(self, x)
        return batch_norm(self, x, **options)

    def _fuses(self, x: Tensor) -> bool:
        return True


class _InstanceNorm(compat.InstanceNormHook):
    _RANK: int  # Of an input with a batch axis.

    def _normalize(self: Any, x: Tensor, **options: Any) -> Tensor:
        return normalize(
            self,
            functional.instance_norm,
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
            **options,
        )

    def _fuses(self: Any, x: Tensor) -> bool:
        return x.dim() == self._RANK and x.shape[1] == self.num_features


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on anynorm's kernels."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on anynorm's kernels."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on anynorm's kernels."""


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on anynorm's kernels."""

    _RANK = 3


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on anynorm's kernels. It keeps channels-last."""

    _RANK = 4


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on anynorm's kernels. It keeps channels-last."""

    _RANK = 5


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on anynorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input)

    def _normalize(self, x: Tensor, **options: Any) -> Tensor:
        arguments = x, self.num_groups, self.weight, self.bias, self.eps
        return normalize(self, functional.group_norm, *arguments, **options)

    def _fuses(self, x: Tensor) -> bool:
        return True


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on anynorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        # `TransformerEncoder` makes nested tensors of a padded batch, unasked.
        if getattr(input, "is_nested", False):
            note_words(self, NESTED)
            return super().forward(input)
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        return normalize(self, functional.layer_norm, input, shape, weight, bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on anynorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if getattr(x, "is_nested", False):
            note_words(self, NESTED)
            return super().forward(x)
        return normalize(self, functional.rms_norm, x, self.normalized_shape, self.weight, self.eps)


class LayerNorm2d(torch.nn.LayerNorm):
    """Layer norm over the channels of an (N, C, H, W) input, whose memory order it keeps.

    It takes the arguments of `torch.nn.LayerNorm`, with C as `normalized_shape`.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4 or input.shape[1:2] != self.normalized_shape:
            raise ValueError(
                f"LayerNorm2d: input has shape {tuple(input.shape)}, but must have shape "
                f"(N, C, H, W), with normalized_shape={self.normalized_shape} as (C,)"
            )
        weight, bias = over_pixels(self.weight), over_pixels(self.bias)
        return normalize(self, functional.standardize, input, 1, weight, bias, self.eps)


def over_pixels(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.view(-1, 1, 1)


# The norms over channels: `_normalize` takes an activation wherever `_fuses` says so.
FUSING = (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
    *(InstanceNorm1d, InstanceNorm2d, InstanceNorm3d),
    GroupNorm,
)
REPLACEMENTS: dict[type, type] = {
    getattr(torch.nn, cls.__name__): cls for cls in (*FUSING, LayerNorm, RMSNorm)
}
