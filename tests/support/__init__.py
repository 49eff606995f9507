"""What the tests share.

A test states its case in NumPy arrays, made by `noise` and put into a layout. `check` then runs
the case on a `Backend`, forward and backward, and holds it to the float64 `oracle`:

    def test_a_large_mean_costs_no_accuracy(backend):
        check(backend, group_norm, channels_last(noise((2, 12, 5, 7), mean=1e6)), 4)
"""

from . import oracle
from .arrays import DTYPES, assert_same_bits, dtype_name, noise, strides, to_numpy, values
from .backends import Backend, on_kernels
from .checks import Result, check, evaluate
from .layouts import (
    channels_last,
    contiguous,
    cropped,
    every_other,
    expanded,
    flipped,
    fortran,
    overlapping,
    permuted,
    transposed,
    unaligned,
)
from .norms import NORMS, arguments
from .sweeps import SWEEPS, broadcast_case, sweep_case

__all__ = [
    "DTYPES",
    "NORMS",
    "SWEEPS",
    "Backend",
    "Result",
    "arguments",
    "assert_same_bits",
    "broadcast_case",
    "channels_last",
    "check",
    "contiguous",
    "cropped",
    "dtype_name",
    "evaluate",
    "every_other",
    "expanded",
    "flipped",
    "fortran",
    "noise",
    "on_kernels",
    "oracle",
    "overlapping",
    "permuted",
    "strides",
    "sweep_case",
    "to_numpy",
    "transposed",
    "unaligned",
    "values",
]
