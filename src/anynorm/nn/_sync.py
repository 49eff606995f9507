"""Batch norm over the batches of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import default_backend
from .._frameworks.torch import compat
from ._modules import _BatchNorm
from ._runs import note_words


def normalize(module: Any, x: Tensor, **options: Any) -> Tensor:
    """The forward of any module with the attributes of PyTorch's synchronized batch norm."""
    if module.training and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD if module.process_group is None else module.process_group
        if dist.get_world_size(group) != 1:
            if not options and _lacks_kernels(x):
                note_words(module, f"its stock forward: device {x.device.type} has no back end")
                return torch.nn.SyncBatchNorm.forward(module, x)
            options["process_group"] = group
    return _BatchNorm._normalize(module, x, **options)


def _lacks_kernels(x: Tensor) -> bool:
    """Whether no back end serves this device, so that PyTorch's own module must synchronize.

    The fallback to stock operators cannot combine statistics across ranks.
    """
    return not x.is_meta and default_backend(x.device) is None


class SyncBatchNorm(_BatchNorm, compat.SyncBatchNormChecks, compat.BatchNormBase):
    """`torch.nn.SyncBatchNorm` on anynorm's kernels, on the CPU too.

    In training it takes statistics over the batches of all ranks. In eval mode, or without
    `torch.distributed`, it is a plain batch norm. It has the state of PyTorch's class but is not a
    subclass of it, because `DistributedDataParallel` refuses those on the CPU.

    Args:
        num_features: The number of channels C of an input shaped (N, C, ...).
        eps: Added to the variance.
        momentum: The share of a batch's statistics in the new running ones. None gives a
            cumulative average.
        affine: Whether there are a weight and a bias to learn.
        track_running_stats: Whether to keep running statistics, and use them in eval mode.
        process_group: The ranks that share statistics; by default, all.
        device: The device of the parameters and buffers.
        dtype: Their dtype.
        **options: `bias`, in the versions of PyTorch whose batch norm takes it.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.SyncBatchNorm(1)
        >>> norm(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    _normalize = normalize

    def _can_fuse(self, x: Tensor) -> bool:
        return not _lacks_kernels(x)

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """Replace every batch norm in a model by this class, as PyTorch's method does by its own.

        Args:
            module: A model, or a single batch norm.
            process_group: The ranks that share statistics; by default, all.

        Returns:
            The model; or the replacement, if `module` is itself a batch norm.

        Example:
            >>> import anynorm, torch
            >>> model = torch.nn.Sequential(torch.nn.BatchNorm2d(4))
            >>> type(anynorm.nn.SyncBatchNorm.convert_sync_batchnorm(model)[0])
            <class 'anynorm.nn.SyncBatchNorm'>
        """
        module = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for each in module.modules():
            if type(each) is torch.nn.SyncBatchNorm:
                each.__class__ = cls
        return module
