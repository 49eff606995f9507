"""The functions of the C library: their names and their parameters."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import product
from typing import Literal, NamedTuple

NORMS = ("batch", "instance", "group", "layer", "rms")
LAYOUTS = ("ANYNORM_CHANNELS_FIRST", "ANYNORM_CHANNELS_LAST")

# For each dtype, the end of a function's name and the type of an element.
DTYPES = {
    "float32": ("f32", "float"),
    "float64": ("f64", "double"),
    "bfloat16": ("bf16", "anynorm_bfloat16"),
    "float16": ("f16", "anynorm_float16"),
}

# More than any address space holds, and little enough that no count of bytes overflows.
MOST_ELEMENTS = 1 << 48


class Status(IntEnum):
    """Compiled programs hold these numbers, so they never change."""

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
    name: str
    extent: Literal["input", "channels", "statistics"]
    dtype: str
    written: bool
    required: bool


class Function(NamedTuple):
    norm: str
    mode: Literal["forward", "backward", "eval"]
    dtype: str
    activation: str | None

    @property
    def name(self) -> str:
        mode = None if self.mode == "forward" else self.mode
        words = "anynorm", self.norm, "norm", self.activation, mode, DTYPES[self.dtype][0]
        return "_".join(filter(None, words))

    @property
    def center(self) -> bool:
        return self.norm != "rms"

    @property
    def least_eps(self) -> float:
        """Below 1e-16 Python computes in float64, which would take a second set of kernels."""
        return 0 if self.dtype == "float64" else 1e-16

    @property
    def arrays(self) -> list[Array]:
        """The first parameters: inputs, and then outputs."""
        # Backward needs the bias only to find the activation's input again.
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
        sizes = "batch", "channels", "size", *["groups"] * (self.norm == "group")
        reals = "eps", *["negative_slope"] * (self.activation == "leaky_relu")
        return (
            dict.fromkeys(sizes, "int64_t")
            | {"layout": "anynorm_layout"}
            | dict.fromkeys(reals, "double")
        )

    def _array(self, name: str, written: bool) -> Array:
        if name in ("x", "y", "dy", "dx"):
            return Array(name, "input", self.dtype, written, required=name != "dx")
        if name in ("mean", "rstd"):
            return Array(name, "statistics", "float64", written, required=False)
        return Array(name, "channels", self.dtype, written, required=name.startswith("running"))


def functions(
    norms: Iterable[str], dtypes: Iterable[str], activations: Iterable[str | None]
) -> list[Function]:
    return [
        Function(norm, mode, dtype, activation)
        for dtype, activation, norm in dict.fromkeys(product(dtypes, activations, norms))
        for mode in ("forward", "backward", "eval")
        if mode != "eval" or norm == "batch"
    ]
