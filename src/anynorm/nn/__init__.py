"""PyTorch modules that run anynorm's kernels."""

from .._torch.convert.adapters import register
from .._torch.convert.conversion import _Unpickling as _Unpickling
from .._torch.convert.modules.blocks import Sequential as Sequential  # Only for pickles.
from .._torch.convert.modules.norms import (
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
from .._torch.convert.modules.sync import SyncBatchNorm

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
