"""The array libraries: NumPy and PyTorch. `protocol` says what each must provide."""

import sys
from typing import Any, cast

import numpy as np

from . import numpy as ndarrays
from .protocol import Framework

_BY_TYPE: dict[type, Framework] = {}


def find_framework(value: Any) -> Framework | None:
    """The framework of an array, and None for anything else. This never imports PyTorch."""
    if type(value) not in _BY_TYPE:
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray):
            _BY_TYPE[type(value)] = cast(Framework, ndarrays)
        elif torch is not None and isinstance(value, torch.Tensor):
            from .._torch import tensors

            _BY_TYPE[type(value)] = cast(Framework, tensors)
    return _BY_TYPE.get(type(value))


def framework_of(value: Any, name: str) -> Framework:
    """The framework of the argument `name`, which must be an array."""
    framework = find_framework(value)
    if framework is None:
        raise TypeError(
            f"{name} is a {type(value).__name__}, but must be a NumPy array or a PyTorch tensor"
        )
    return framework
