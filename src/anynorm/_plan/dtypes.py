"""The dtypes that an operand can have, one row each.

They go by the names that NumPy (with `ml_dtypes`) and PyTorch have in common.
"""

from typing import NamedTuple


class Dtype(NamedTuple):
    itemsize: int
    is_float: bool
    triton: str  # Its name in a Triton signature.


DTYPES = {
    "float64": Dtype(8, is_float=True, triton="fp64"),
    "float32": Dtype(4, is_float=True, triton="fp32"),
    "bfloat16": Dtype(2, is_float=True, triton="bf16"),
    "float16": Dtype(2, is_float=True, triton="fp16"),
    "bool": Dtype(1, is_float=False, triton="i8"),  # Only for a mask. Any byte but 0 is true.
}

FLOATS = tuple(name for name, dtype in DTYPES.items() if dtype.is_float)
HALVES = tuple(name for name in FLOATS if DTYPES[name].itemsize == 2)
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}


def promote(first: str, second: str) -> str:
    """The dtype of a sum of two floats. Two different half types meet in float32."""
    if first == second:
        return first
    return "float64" if "float64" in (first, second) else "float32"
