"""Merging the statistics of parts: tiles, or ranks.

Only elementwise operators are used, which NumPy and PyTorch share and which round alike everywhere.
A library's own sum may order its additions by the thread count, which can differ between ranks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._frameworks import Array, Framework
from ._plan.spec import Shape, dense


def stacked(framework: Framework, device: Any, shape: Shape, values: Sequence[Any]) -> Array:
    """One float64 array with a row for each value: an array of `shape`, or a number."""
    rows = framework.allocator(dense((len(values), *shape), "float64"), device)()
    for index, value in enumerate(values):
        rows[index] = value
    return rows


def total(parts: Array) -> Array:
    """The sum along the first axis, which stays. Neighbours add in pairs, level by level."""
    while (size := len(parts)) > 1:
        paired = parts[: size - 1 : 2] + parts[1::2]
        if size % 2:
            paired[-1] += parts[-1]
        parts = paired
    return parts


def merged(parts: Array) -> tuple[Array, Array, Array]:
    """The count, mean and variance of the whole, from the parts', shaped (parts, 3, ...).

    A part without values must have a finite mean and variance.
    """
    counts, means, variances = parts[:, 0], parts[:, 1], parts[:, 2]
    count = total(counts)
    with np.errstate(all="ignore"):
        shares = counts / (count + (count == 0))
        # The shares do not add up to exactly 1. The second step mends that, so equal means stay
        # exact, and a large mean is rounded only once.
        mean = total(shares * means)
        mean = mean + total(shares * (means - mean))
        apart = means - mean
        var = total(shares * variances + shares * apart * apart)
    return count[0, ...], mean[0, ...], var[0, ...]
