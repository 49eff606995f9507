"""Subclasses of PyTorch's norm modules. They add no state, so a class can be swapped in place."""

from typing import Any

import torch
from torch import Tensor

from .. import functional


def batch_norm(self: Any, x: Tensor, **options: Any) -> Tensor:
    mean, var, momentum = self.running_mean, self.running_var, self.momentum
    training = self.training
    if not training:
        training = mean is None and var is None
    elif not self.track_running_stats:
        mean = var = None
    elif (counter := self.num_batches_tracked) is not None:
        if momentum is None:
            # A tensor while compiling: reading the counter's value would break the graph.
            batches = counter.double() if torch.compiler.is_compiling() else int(counter)
            momentum = 1 / (batches + 1)
        y = functional.batch_norm(
            x, mean, var, self.weight, self.bias, True, momentum, self.eps, **options
        )
        counter.add_(1)
        return y
    return functional.batch_norm(
        x, mean, var, self.weight, self.bias, training, momentum or 0.0, self.eps, **options
    )


class _BatchNorm:
    def forward(self: Any, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        return batch_norm(self, input)


class _InstanceNorm:
    # PyTorch's forward checks the input and handles an unbatched one, then calls this.
    def _apply_instance_norm(self: Any, input: Tensor) -> Tensor:
        return functional.instance_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        )


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on anynorm's kernels."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on anynorm's kernels."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on anynorm's kernels."""


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on anynorm's kernels."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on anynorm's kernels. It keeps channels-last."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on anynorm's kernels. It keeps channels-last."""


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on anynorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on anynorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on anynorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm2d(torch.nn.LayerNorm):
    """Layer norm over the channels of (N, C, H, W), in the input's own memory order."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = (p if p is None else p.view(-1, 1, 1) for p in (self.weight, self.bias))
        return functional.standardize(input, 1, weight, bias, self.eps)
