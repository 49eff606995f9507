"""Pickle a model converted with `recompute` and `exclude`: `python make_recompute.py FILE`.

As with make.py, each file was written by the release that it is named after, and only once.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import anynorm

torch.manual_seed(0)
x = torch.randn(6, 5, 8)
layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
block = nn.Sequential(nn.GroupNorm(1, 5), nn.SiLU(), nn.Linear(8, 8))
model = nn.Sequential(block, layer, nn.RMSNorm(8), nn.Linear(8, 2))
anynorm.convert(model, recompute=True, exclude=[nn.RMSNorm])
gradients = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
Path(sys.argv[1]).write_bytes(pickle.dumps({"x": x, "model": model, "gradients": gradients}))
