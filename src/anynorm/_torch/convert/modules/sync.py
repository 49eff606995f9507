"""Batch norm over the batches of all ranks."""

from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...._backends import missing_backend
from ... import compat
from .base import Converted
from .norms import _BatchNorm
from .routing import takes_kernels


def normalize(module: Any, x: Tensor, **options: Any) -> Tensor:
    """The forward of any module with the attributes of PyTorch's synchronized batch norm."""
    if (group := _group(module)) is not None:
        options["process_group"] = group
    return _BatchNorm._normalize(module, x, **options)


def _group(module: Any) -> Any:
    """The process group that `module` has to communicate with on this call, if any."""
    if not (module.training and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if module.process_group is None else module.process_group
    return None if dist.get_world_size(group) == 1 else group


class Synchronized(Converted):
    """The first base of converted subclasses of `torch.nn.SyncBatchNorm`, which refuses the CPU."""

    _has_shortcuts = False  # Its call depends on the state of `torch.distributed`.

    def _takes_kernels(self: Any, x: Any) -> bool:
        if takes_kernels(self, x):
            return True
        # Where a kernel cannot be called directly, its custom operator may still be.
        if not isinstance(x, Tensor) or _group(self) is None:
            return False
        return x.is_meta or missing_backend(x.device, None) is None

    @wraps(torch.nn.Module.named_modules)
    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        modules = super().named_modules(*args, **kwargs)  # type: ignore[misc]
        # `DistributedDataParallel` looks for PyTorch's class only to refuse it on the CPU.
        if not torch.compiler.is_dynamo_compiling() and compat.is_ddp_refusing_sync_norms():
            return ((name, module) for name, module in modules if module is not self)
        return modules


class SyncBatchNorm(Synchronized, _BatchNorm, torch.nn.SyncBatchNorm, stock=torch.nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` on anynorm's kernels, with the same arguments and state.

    In training it takes statistics over the batches of all ranks, on the CPU too. In eval mode, or
    without `torch.distributed`, it is a plain batch norm.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.nn.SyncBatchNorm(1)
        >>> norm(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    _normalize = normalize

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
