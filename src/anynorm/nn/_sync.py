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
    """Only kernels reach across ranks, but PyTorch's own module does on its other accelerators."""
    return not x.is_meta and default_backend(x.device) is None


class SyncBatchNorm(_BatchNorm, compat.SyncBatchNormChecks, compat.BatchNormBase):
    """`torch.nn.SyncBatchNorm` on anynorm's kernels, on the CPU too.

    It has that class's arguments and state, but is no subclass of it: `DistributedDataParallel`
    refuses those on the CPU.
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
        **options: Any,  # `bias`, where PyTorch's modules have it.
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    _normalize = normalize

    def _fuses(self, x: Tensor) -> bool:
        return not _lacks_kernels(x)

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """PyTorch's method of this name, but giving modules of this class."""
        module = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for each in module.modules():
            if type(each) is torch.nn.SyncBatchNorm:
                each.__class__ = cls
        return module
