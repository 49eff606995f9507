"""Fast, accurate normalization for NumPy and PyTorch, in any memory layout and float dtype."""

import importlib as _importlib
from typing import Any as _Any

from . import testing
from ._api import backward, explain, moments, prepare
from ._backends.cpu.thread_count import get_num_threads, set_num_threads
from ._stats import Grads, Stats
from .functional import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize

__version__ = "0.1.0"

# `nn` and the names in `_NEED_PYTORCH` are public too, but left out so that `import *` works.
__all__ = [
    "Grads",
    "Stats",
    "backward",
    "batch_norm",
    "explain",
    "get_num_threads",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "moments",
    "prepare",
    "rms_norm",
    "set_num_threads",
    "standardize",
    "testing",
]


_NEED_PYTORCH = {
    "convert": ".nn._convert",
    "revert": ".nn._convert",
    "report": ".nn._report",
    "verify": ".nn._verify",
}


def __getattr__(name: str) -> _Any:
    if name == "nn":
        return _importlib.import_module(".nn", __name__)
    if name not in _NEED_PYTORCH:
        raise AttributeError(f"module 'anynorm' has no attribute {name!r}")
    function = getattr(_importlib.import_module(_NEED_PYTORCH[name], __name__), name)
    function.__module__ = __name__  # Pickles name the public place.
    return function
