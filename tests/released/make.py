"""Pickle what users may store, with the anynorm that is importable: `python make.py FILE`.

Each file here was written so by the release that it is named after, and is never written again.
"""

import pickle
import sys
from pathlib import Path

import torch

import anynorm
from anynorm import nn

torch.manual_seed(0)
x = torch.randn(2, 4, 3, 5)
# A registered class is pickled as those of other libraries are.
nn.register(torch.nn.Softmax, lambda module, x: x.softmax(module.dim))
model = torch.nn.Sequential(
    nn.BatchNorm2d(4),
    nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    torch.nn.SyncBatchNorm(4),
    torch.nn.GroupNorm(2, 4),
    nn.LayerNorm2d(4),
    nn.LayerNorm(5),
    nn.RMSNorm(5),
    torch.nn.Softmax(1),
)
anynorm.convert(model)(x)
stored = {
    "x": x,
    "model": model.eval(),
    "y": model(x).detach(),
    "torch stats": anynorm.group_norm(x, 2, return_stats=True)[1],
    "numpy stats": anynorm.group_norm(x.numpy(), 2, return_stats=True)[1],
    "uncounted stats": anynorm.Stats.from_rstd(None, x[0, 0].abs().numpy(), 0.0),
    "grads": anynorm.backward(anynorm.layer_norm, x.sin(), x, 5),
    "functions": (anynorm.convert, anynorm.layer_norm),
}
Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
