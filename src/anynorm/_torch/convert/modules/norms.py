"""Subclasses of PyTorch's norm modules. They add no state, so a class can be swapped in place."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .... import functional
from ... import compat
from ...classes import unconverted
from ...compat import parameter
from ...masks.lookup import refuse_mask
from ..premises.reach import premises_of_code
from . import shortcuts
from .base import Converted
from .call import run_module_norm
from .routing import premises_hold, takes_kernels


def batch_norm(module: Any, x: Tensor, **options: Any) -> Tensor:
    """The forward of any module with the attributes of PyTorch's batch norm."""
    training, momentum = module.training, module.momentum
    mean = var = counter = None
    if not training or module.track_running_stats:
        mean, var = parameter(module, "running_mean"), parameter(module, "running_var")
    if not training:
        training = mean is None and var is None
    elif (
        module.track_running_stats
        and (counter := parameter(module, "num_batches_tracked")) is not None
    ):
        # Count before the call, because checkpointing may stop a recomputation inside the norm.
        counter.add_(1)
        shortcuts.note_counted(counter)
        if momentum is None:
            shortcuts.forbid()
            # Reading the counter would break a graph, and on the meta device it has no value.
            unreadable = torch.compiler.is_compiling() or counter.is_meta
            momentum = 1 / (counter.double() if unreadable else float(counter))
    if momentum is None:
        momentum = 0.0
    weight, bias = parameter(module, "weight"), parameter(module, "bias")
    arguments = x, mean, var, weight, bias, training, momentum, module.eps
    try:
        return run_module_norm(module, functional.batch_norm, *arguments, **options)
    except (RuntimeError, TypeError, ValueError):
        if counter is not None:
            # The input was refused or a rank was lost, so the running statistics are unchanged.
            counter.sub_(1)
        raise


class _BatchNorm(Converted):
    """The methods that all batch norm classes share."""

    _fuses, _takes_mask = "channels", True

    def forward(self, input: Tensor) -> Tensor:
        """Normalize `input`, shaped (N, C, ...), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.BatchNorm1d(4)(torch.randn(8, 4)).shape
            torch.Size([8, 4])
        """
        return self._normalize(input)

    def _normalize(self: Any, x: Tensor, **options: Any) -> Tensor:
        compat.check_batch_norm_input(self, x)
        return batch_norm(self, x, **options)


class _InstanceNorm(Converted):
    """The methods that all instance norm classes share."""

    _fuses, _takes_mask = "channels", True
    _RANK = 0  # The number of axes of a batched input.

    def forward(self: Any, input: Tensor) -> Tensor:
        """Normalize `input`, shaped (N, C, ...) or (C, ...), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.InstanceNorm1d(4)(torch.randn(2, 4, 8)).shape
            torch.Size([2, 4, 8])
        """
        if self._can_fuse(input):
            return self._normalize(input)
        if input.dim() == self._RANK - 1 and input.shape[0] == self.num_features:
            return self._normalize(input.unsqueeze(0)).squeeze(0)
        refuse_mask(self, "its input has another number of axes or channels")
        return self._stock.forward(self, input)  # It raises, or warns of the number of channels.

    def _normalize(self: Any, x: Tensor, **options: Any) -> Tensor:
        return run_module_norm(
            self,
            functional.instance_norm,
            x,
            parameter(self, "running_mean"),
            parameter(self, "running_var"),
            parameter(self, "weight"),
            parameter(self, "bias"),
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
            **options,
        )

    def _can_fuse(self: Any, x: Tensor) -> bool:
        return x.dim() == self._RANK and x.shape[1] == self.num_features


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d, stock=torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of an input shaped (N, C) or (N, C, L) over all other axes.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.BatchNorm1d(2, momentum=0.5)
        >>> y = norm(torch.full((8, 2), 6.0))
        >>> norm.running_mean
        tensor([3., 3.])
    """


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d, stock=torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of an input shaped (N, C, H, W) over all other axes.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.BatchNorm2d(2, momentum=0.5)
        >>> y = norm(torch.full((8, 2, 3, 3), 6.0))
        >>> norm.running_mean
        tensor([3., 3.])
    """


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d, stock=torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of an input shaped (N, C, D, H, W) over all other axes.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.BatchNorm3d(2, momentum=0.5)
        >>> y = norm(torch.full((8, 2, 3, 3, 3), 6.0))
        >>> norm.running_mean
        tensor([3., 3.])
    """


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d, stock=torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of each sample of an input shaped (N, C, L) or (C, L).

    Example:
        >>> import anynorm, torch
        >>> anynorm.nn.InstanceNorm1d(1)(torch.tensor([[[10.0, 30.0]]])).round().tolist()
        [[[-1.0, 1.0]]]
    """

    _RANK = 3


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d, stock=torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of each sample of an input shaped (N, C, H, W) or (C, H, W). Unlike
    PyTorch's, it gives a channels-last result for a channels-last input.

    Example:
        >>> import anynorm, torch
        >>> x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
        >>> anynorm.nn.InstanceNorm2d(4)(x).stride() == x.stride()
        True
    """

    _RANK = 4


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d, stock=torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on anynorm's kernels, with the same arguments and state.

    It normalizes each channel of each sample of an input shaped (N, C, D, H, W) or (C, D, H, W).
    Unlike PyTorch's, it gives a channels-last result for a channels-last input.

    Example:
        >>> import anynorm, torch
        >>> x = torch.randn(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d)
        >>> anynorm.nn.InstanceNorm3d(4)(x).stride() == x.stride()
        True
    """

    _RANK = 5


class GroupNorm(Converted, torch.nn.GroupNorm, stock=torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on anynorm's kernels, with the same arguments and state.

    It normalizes each group of channels of each sample.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.GroupNorm(num_groups=2, num_channels=4)
        >>> norm(torch.tensor([[1.0, 3.0, 30.0, 10.0]])).round().tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    _fuses, _takes_mask = "channels", True

    def forward(self, input: Tensor) -> Tensor:
        """Normalize `input`, shaped (N, C, ...), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.GroupNorm(2, 4)(torch.randn(2, 4, 8)).shape
            torch.Size([2, 4, 8])
        """
        return self._normalize(input)

    def _normalize(self, x: Tensor, **options: Any) -> Tensor:
        arguments = x, self.num_groups, parameter(self, "weight"), parameter(self, "bias"), self.eps
        return run_module_norm(self, functional.group_norm, *arguments, **options)


class LayerNorm(Converted, torch.nn.LayerNorm, stock=torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on anynorm's kernels, with the same arguments and state.

    It normalizes over the last axes, whose sizes are `normalized_shape`.

    Example:
        >>> import anynorm, torch
        >>> anynorm.nn.LayerNorm(2)(torch.tensor([[1.0, 3.0]])).round().tolist()
        [[-1.0, 1.0]]
    """

    _fuses = "rows"

    def forward(self, input: Tensor) -> Tensor:
        """Normalize `input`, shaped (..., *normalized_shape), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.LayerNorm(8)(torch.randn(2, 8)).shape
            torch.Size([2, 8])
        """
        return self._normalize(input)

    def _normalize(self, x: Tensor, **options: Any) -> Tensor:
        weight, bias = parameter(self, "weight"), parameter(self, "bias")
        arguments = x, self.normalized_shape, weight, bias, self.eps
        return run_module_norm(self, functional.layer_norm, *arguments, **options)


class RMSNorm(Converted, torch.nn.RMSNorm, stock=torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on anynorm's kernels, with the same arguments and state.

    It divides by the root mean square over the last axes, whose sizes are `normalized_shape`.

    Example:
        >>> import anynorm, torch
        >>> anynorm.nn.RMSNorm(2)(torch.tensor([[3.0, -3.0]])).round().tolist()
        [[1.0, -1.0]]
    """

    _fuses = "rows"

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, shaped (..., *normalized_shape), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.RMSNorm(8)(torch.randn(2, 8)).shape
            torch.Size([2, 8])
        """
        return self._normalize(x)

    def _normalize(self, x: Tensor, **options: Any) -> Tensor:
        shape, weight = self.normalized_shape, parameter(self, "weight")
        if _is_channels_last(x) and x.shape[-len(shape) :] == shape:
            if weight is None:
                shortcuts.forbid()  # Nothing else would check the input's sizes.
            # PyTorch's module keeps this order, and so does `standardize`.
            arguments = x, tuple(range(-len(shape), 0)), weight, None, self.eps
            options["center"] = False
            return run_module_norm(self, functional.standardize, *arguments, **options)
        return run_module_norm(self, functional.rms_norm, x, shape, weight, self.eps, **options)


def _is_channels_last(x: Tensor) -> bool:
    if x.dim() not in (4, 5) or x.is_contiguous():
        return False
    order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.is_contiguous(memory_format=order)


class LayerNorm2d(torch.nn.LayerNorm):
    """Layer norm over the channels of an (N, C, H, W) input, whose memory order it keeps.

    It takes the arguments of `torch.nn.LayerNorm`, with C as `normalized_shape`.

    Example:
        >>> import anynorm, torch
        >>> pixel = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
        >>> anynorm.nn.LayerNorm2d(2)(pixel).flatten().round().tolist()
        [-1.0, 1.0]
    """

    _premises = premises_of_code(torch.nn.LayerNorm)

    def forward(self, input: Tensor) -> Tensor:
        """Normalize `input`, shaped (N, C, H, W), into a tensor of the same shape.

        Example:
            >>> import anynorm, torch
            >>> anynorm.nn.LayerNorm2d(4)(torch.randn(2, 4, 3, 3)).shape
            torch.Size([2, 4, 3, 3])
        """
        # TorchScript leaves out a branch only if this is its whole condition.
        if not torch.jit.is_scripting():  # noqa: SIM102
            if premises_hold(self) and takes_kernels(self, input):
                return self._normalize(input)
        channels_last = input.permute(0, 2, 3, 1)
        y = F.layer_norm(channels_last, self.normalized_shape, self.weight, self.bias, self.eps)
        # `empty_like` keeps the input's memory order, without a test that FX could not trace.
        return torch.empty_like(input, dtype=y.dtype).copy_(y.permute(0, 3, 1, 2))

    def _normalize(self, x: Tensor) -> Tensor:
        if x.dim() != 4 or x.shape[1:2] != self.normalized_shape:
            raise ValueError(
                f"LayerNorm2d: input has shape {tuple(x.shape)}, but must have shape "
                f"(N, C, H, W), with normalized_shape={self.normalized_shape} as (C,)"
            )
        weight, bias = as_nchw_parameter(self.weight), as_nchw_parameter(self.bias)
        return run_module_norm(self, functional.standardize, x, 1, weight, bias, self.eps)


def as_nchw_parameter(vector: Tensor | None) -> Tensor | None:
    """View a parameter of shape (C,) so that it broadcasts against (N, C, H, W)."""
    return None if vector is None else vector.view(-1, 1, 1)


_CLASSES = (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d),
    *(GroupNorm, LayerNorm, RMSNorm),
)
REPLACEMENTS: dict[type, type] = {unconverted(cls): cls for cls in _CLASSES}
