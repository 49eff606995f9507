"""The functions of the C library: their names and their parameters."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import product
from typing import Literal, NamedTuple

from .._plan.problem import SMALLEST_FLOAT32_EPS

NORMS = ("batch", "instance", "group", "layer", "rms")
LAYOUTS = ("ANYNORM_CHANNELS_FIRST", "ANYNORM_CHANNELS_LAST")


class CNames(NamedTuple):
    """What the C library calls a dtype."""

    suffix: str  # The end of a function's name.
    element: str  # The C type of an array's element.


DTYPES = {
    "float32": CNames("f32", "float"),
    "float64": CNames("f64", "double"),
    "bfloat16": CNames("bf16", "anynorm_bfloat16"),
    "float16": CNames("f16", "anynorm_float16"),
}

# More elements than any address space holds, but few enough that no count of bytes overflows.
MOST_ELEMENTS = 1 << 48


class Status(IntEnum):
    """The return codes. Users' compiled programs hold these numbers, so they never change."""

    SUCCESS = 0
    ERROR_NULL = 1
    ERROR_SIZE = 2
    ERROR_GROUPS = 3
    ERROR_LAYOUT = 4
    ERROR_EPS = 5
    ERROR_NEGATIVE_SLOPE = 6
    ERROR_OVERLAP = 7
    ERROR_MEMORY = 8


class Array(NamedTuple):
    """A pointer parameter of a C function. It may be null unless it is `required`."""

    name: str
    extent: Literal["input", "channels", "statistics"]
    dtype: str
    written: bool
    required: bool


class Function(NamedTuple):
    """One C function. The mode "eval" is batch norm's forward with running statistics."""

    norm: str
    mode: Literal["forward", "backward", "eval"]
    dtype: str
    activation: str | None

    @property
    def name(self) -> str:
        mode = None if self.mode == "forward" else self.mode
        words = "anynorm", self.norm, "norm", self.activation, mode, DTYPES[self.dtype].suffix
        return "_".join(filter(None, words))

    @property
    def center(self) -> bool:
        return self.norm != "rms"

    @property
    def least_eps(self) -> float:
        """The smallest eps that the function accepts.

        Below it the Python interface computes in float64, with kernels that the library lacks.
        """
        return 0 if self.dtype == "float64" else SMALLEST_FLOAT32_EPS

    @property
    def arrays(self) -> list[Array]:
        """The first parameters: inputs, and then outputs."""
        # Backward needs the bias only to recompute the activation's input.
        inputs, outputs = {
            "forward": ("x weight bias", "y mean rstd"),
            "backward": (
                f"dy x weight {'bias' if self.activation else ''} mean rstd",
                "dx dweight dbias",
            ),
            "eval": ("x weight bias running_mean running_var", "y"),
        }[self.mode]
        return [
            self._array(name, written=name in outputs.split())
            for name in f"{inputs} {outputs}".split()
            if self.center or name not in ("bias", "mean", "dbias")
        ]

    @property
    def scalars(self) -> dict[str, str]:
        """The other parameters, with their C types."""
        types = dict.fromkeys(("batch", "channels", "size"), "int64_t")
        if self.norm == "group":
            types["groups"] = "int64_t"
        types |= {"layout": "anynorm_layout", "eps": "double"}
        if self.activation == "leaky_relu":
            types["negative_slope"] = "double"
        return types

    def _array(self, name: str, written: bool) -> Array:
        if name in ("x", "y", "dy", "dx"):
            return Array(name, "input", self.dtype, written, required=name != "dx")
        if name in ("mean", "rstd"):
            return Array(name, "statistics", "float64", written, required=False)
        return Array(name, "channels", self.dtype, written, required=name.startswith("running"))


def functions(
    norms: Iterable[str], dtypes: Iterable[str], activations: Iterable[str | None]
) -> list[Function]:
    """The functions for every combination of these norms, dtypes and activations."""
    return [
        Function(norm, mode, dtype, activation)
        for dtype, activation, norm in dict.fromkeys(product(dtypes, activations, norms))
        for mode in ("forward", "backward", "eval")
        if mode != "eval" or norm == "batch"
    ]
