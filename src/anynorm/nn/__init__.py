"""PyTorch modules that run anynorm's kernels."""

from ._adapters import register
from ._convert import _Unpickling as _Unpickling
from ._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from ._sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "SyncBatchNorm",
    "register",
]

# Pickles name a class by its module. Naming the public one keeps them valid if a private file
# moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
