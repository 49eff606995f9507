"""Makes timm, torchvision, diffusers, MONAI and PyTorch Geometric importable. Import this first.

PyPI's torchvision is built for the CUDA build of PyTorch. Beside the CPU build its operators are
missing and importing it fails, which breaks transformers too. So `make` installs these libraries
into a folder that is on no path, and two operators that no test calls are declared here.
"""

import importlib.machinery
import sys
from pathlib import Path

import torch

FOLDER = Path(sys.prefix, "model-libraries")

if FOLDER.is_dir() and not importlib.machinery.PathFinder.find_spec("torchvision"):
    sys.path.append(str(FOLDER))
    if torch.version.cuda is None:
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)
