"""The dtypes that an operand can have, one row each.

They go by the names that NumPy (with `ml_dtypes`) and PyTorch have in common.
"""

from typing import NamedTuple


class Dtype(NamedTuple):
    itemsize: int
    is_float: bool  # Whether kernels can compute from it. The 8-bit floats are only ever stored.
    triton: str  # Its name in a Triton signature.


DTYPES = {
    "float64": Dtype(8, is_float=True, triton="fp64"),
    "float32": Dtype(4, is_float=True, triton="fp32"),
    "bfloat16": Dtype(2, is_float=True, triton="bf16"),
    "float16": Dtype(2, is_float=True, triton="fp16"),
    "bool": Dtype(1, is_float=False, triton="i8"),  # Only for a mask. Any byte but 0 is true.
    # Kernels make the bits of these themselves, so every GPU can store them.
    "float8_e4m3fn": Dtype(1, is_float=False, triton="i8"),
    "float8_e5m2": Dtype(1, is_float=False, triton="i8"),
    "float8_e4m3fnuz": Dtype(1, is_float=False, triton="i8"),  # These two are an MI300's.
    "float8_e5m2fnuz": Dtype(1, is_float=False, triton="i8"),
    "int8": Dtype(1, is_float=False, triton="i8"),
    # The other integers are only for the offsets of segments.
    "int16": Dtype(2, is_float=False, triton="i16"),
    "int32": Dtype(4, is_float=False, triton="i32"),
    "int64": Dtype(8, is_float=False, triton="i64"),
    "uint8": Dtype(1, is_float=False, triton="u8"),
    "uint16": Dtype(2, is_float=False, triton="u16"),
    "uint32": Dtype(4, is_float=False, triton="u32"),
    "uint64": Dtype(8, is_float=False, triton="u64"),
}


class Format(NamedTuple):
    bits: int
    mantissa: int
    bias: int


WIDE_FORMATS = {"float32": Format(32, 23, 127), "float64": Format(64, 52, 1023)}


class Quantized(NamedTuple):
    """The values that an 8-bit output can hold.

    Kernels round to them by adding a power of two so large that the sum's last place is one step
    of the dtype. The sum's last bits then count the steps. In a float, a normal number has so
    counted its leading 1 as well, which stands for the first step of its exponent.
    """

    least: float
    most: float
    mantissa: int | None = None  # The bits after the point, in a float.
    least_exponent: int = 0  # That of its smallest normal number.
    signed_zero: bool = True  # If not, the bits of -0 are the only NaN.

    @property
    def nan(self) -> int:
        return 0x7F if self.signed_zero else 0x80


QUANTIZED = {
    "float8_e4m3fn": Quantized(-448.0, 448.0, mantissa=3, least_exponent=-6),
    "float8_e5m2": Quantized(-57344.0, 57344.0, mantissa=2, least_exponent=-14),
    "float8_e4m3fnuz": Quantized(-240.0, 240.0, 3, least_exponent=-7, signed_zero=False),
    "float8_e5m2fnuz": Quantized(-57344.0, 57344.0, 2, least_exponent=-15, signed_zero=False),
    "int8": Quantized(-128.0, 127.0),
}
# Kernels multiply by a scale's reciprocal. From this on up to its reciprocal, both are normal.
SMALLEST_SCALE = 2.0**-126

FLOATS = tuple(name for name, dtype in DTYPES.items() if dtype.is_float)
HALVES = tuple(name for name in FLOATS if DTYPES[name].itemsize == 2)
INTEGERS = tuple(name for name in DTYPES if "int" in name)
OUTPUT_DTYPES = (*FLOATS, *QUANTIZED)
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}


def promote(first: str, second: str) -> str:
    """The dtype of a sum of two floats. Two different half types meet in float32."""
    if first == second:
        return first
    return "float64" if "float64" in (first, second) else "float32"
