"""The functions of the C library: their names and their parameters."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import product
from typing import Literal, NamedTuple

from .._plan.problem import SMALLEST_FLOAT32_EPS

NORMS = ("batch", "instance", "group", "layer", "rms")
LAYOUTS = ("ANYNORM_CHANNELS_FIRST", "ANYNORM_CHANNELS_LAST")

Mode = Literal["forward", "backward", "eval", "train"]
# Instance norm needs no "eval": with running statistics, it is batch norm's.
_MODES: dict[str, tuple[Mode, ...]] = {
    "batch": ("forward", "backward", "eval", "train"),
    "instance": ("forward", "backward", "train"),
}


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
    ERROR_MOMENTUM = 9


class Array(NamedTuple):
    """A pointer parameter of a C function. It may be null unless it is `required`."""

    name: str
    extent: Literal["input", "channels", "statistics"]
    dtype: str
    written: bool
    required: bool


class Function(NamedTuple):
    """One C function.

    Two modes are forwards with running statistics: "eval" reads them, and "train" moves them.
    """

    norm: str
    mode: Mode
    dtype: str
    activation: str | None
    residual: bool = False

    @property
    def name(self) -> str:
        mode = None if self.mode == "forward" else self.mode
        fused = "residual" if self.residual else None, self.activation
        words = "anynorm", self.norm, "norm", *fused, mode, DTYPES[self.dtype].suffix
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
        inputs, outputs = {
            "forward": ("x residual weight bias", "y mean rstd"),
            "backward": ("dy x residual weight bias mean rstd", "dx dresidual dweight dbias"),
            "eval": ("x residual weight bias running_mean running_var", "y"),
            "train": ("x residual weight bias", "running_mean running_var y mean rstd"),
        }[self.mode]
        absent = set() if self.center else {"bias", "mean", "dbias"}
        if not self.residual:
            absent |= {"residual", "dresidual"}
        if self.mode == "backward" and not self.activation:
            absent |= {"bias", "residual"}  # They only serve to recompute the activation's input.
        return [
            self._array(name, written=name in outputs.split())
            for name in f"{inputs} {outputs}".split()
            if name not in absent
        ]

    @property
    def scalars(self) -> dict[str, str]:
        """The other parameters, with their C types."""
        types = dict.fromkeys(("batch", "channels", "size"), "int64_t")
        if self.norm == "group":
            types["groups"] = "int64_t"
        types |= {"layout": "anynorm_layout", "eps": "double"}
        if self.mode == "train":
            types["momentum"] = "double"
        if self.activation == "leaky_relu":
            types["negative_slope"] = "double"
        return types

    def _array(self, name: str, written: bool) -> Array:
        if name in ("x", "residual", "y", "dy"):
            return Array(name, "input", self.dtype, written, required=True)
        if name in ("dx", "dresidual"):
            return Array(name, "input", self.dtype, written, required=False)
        if name in ("mean", "rstd"):
            return Array(name, "statistics", "float64", written, required=False)
        return Array(name, "channels", self.dtype, written, required=name.startswith("running"))


def functions(
    norms: Iterable[str],
    dtypes: Iterable[str],
    activations: Iterable[str | None],
    residual: bool = False,
) -> list[Function]:
    """The functions for every combination of these norms, dtypes and activations.

    With `residual`, each comes both without and with one.
    """
    return [
        Function(norm, mode, dtype, activation, has_residual)
        for dtype, activation, norm in dict.fromkeys(product(dtypes, activations, norms))
        for has_residual in ((False, True) if residual else (False,))
        for mode in _MODES.get(norm, ("forward", "backward"))
    ]
