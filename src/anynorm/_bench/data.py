"""A case's inputs. Every process makes the same ones, so that none has to be sent."""

from functools import cache
from math import prod

import ml_dtypes
import numpy as np

from .cases import Case, Shape

Arrays = dict[str, np.ndarray]

# Large arrays repeat their noise, which is much quicker than drawing it. The period is prime, so
# that it matches no row or channel.
_PERIOD = 1_000_003
_CACHE_LINE = 64


def dtype_of(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def empty(shape: Shape, dtype: str, order: Shape | None = None) -> np.ndarray:
    """An array aligned to 64 bytes, as PyTorch's are. `order` lists its axes, outermost first."""
    order = order or tuple(range(len(shape)))
    memory = np.empty(prod(shape) * dtype_of(dtype).itemsize + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    stored = np.ndarray([shape[axis] for axis in order], dtype_of(dtype), memory, start)
    return logical(stored, order)


def logical(stored: np.ndarray, order: Shape) -> np.ndarray:
    """The inverse of `array.transpose(order)`."""
    return stored.transpose(np.argsort(order))


def inputs(case: Case) -> Arrays:
    arrays = {}
    for index, (name, shape) in enumerate(case.operands.items()):
        arrays[name] = empty(shape, case.dtype, case.order(name))
        flat = arrays[name].transpose(case.order(name)).reshape(-1)
        values = _noise()[index * 65_537 :][: min(flat.size, _PERIOD)]
        if name in ("weight", "bias", "slope", "mean", "var"):
            near_one = name == "var" or (name == "weight" and "modulation" not in case.fused)
            values = near_one + (abs(values) if name in ("slope", "var") else values) / 4
        values = values.astype(flat.dtype)
        for start in range(0, flat.size, _PERIOD):
            flat[start : start + _PERIOD] = values[: flat.size - start]
    return arrays


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * _PERIOD, np.float32)
