"""What a caller asks for, apart from the arrays."""

import math
import sys
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from .programs import Program
from .spec import Shape


class Request(NamedTuple):
    """The arguments of one of the norm functions, as plain values that cannot change.

    Nothing is known yet about whether they fit each other or the arrays; `Problem` checks that.
    A function leaves the fields that it has no argument for at their defaults.
    """

    function: str  # Its name, such as "layer_norm".
    eps: float | None = 1e-5

    # Which axes are reduced.
    channel_axis: int = 1
    num_groups: int = 1
    normalized_shape: Shape = ()
    axes: Shape | None = None
    center: bool = True
    p: float = 2.0  # The exponent of `normalize`.

    # Where the statistics come from.
    training: bool | None = None  # None for a norm that cannot have running statistics.
    momentum: Any = 0.1  # It is checked where it is used, and may differ from call to call.
    stats_centered: bool | None = None  # `centered` of the `stats` argument, if there is one.
    process_group: str | None = None  # Its name, so that nothing keeps a destroyed group alive.
    is_tile: bool = False  # The input is a part of a larger one, as `moments` assumes.

    # A call with `coefficients` runs as two, with that function between them.
    half: Literal["moments", "apply"] | None = None

    activation: str | Program | None = None
    negative_slope: float = 0.01
    weight_offset: float = 0.0
    gate_activation: str | Program | None = "silu"

    out_dtype: str | None = None
    out_scale: float | str | None = None  # A number or "row". An array is an operand instead.
    return_sum: bool = False
    return_stats: bool = False
    backend: str | None = None

    # The activation replaces a stock one that keeps its output for backward, so nobody will write
    # to that. It matters for ReLU, and for leaky ReLU with a number of at least 0 as its slope.
    keeps_output: bool = False
    # For a call in a compiled graph: backward is to make the output again. Eager calls ignore it.
    recompute: bool = False
    # The call is a part of a model. Its outputs get no recycled memory: what the pool holds, the
    # other operators lack, so their page faults cost as much as it saves.
    in_model: bool = False
    # The operand, "x" or "residual", that nothing reads after this call, so `y` may take its place.
    dead: str | None = None


def finite(keyword: str, value: Any) -> float:
    """The argument `keyword` as a float. It must be a finite number."""
    if type(value) is float and math.isfinite(value):  # The usual case, on every training step.
        return value
    if not hasattr(value, "__float__"):
        raise TypeError(f"{keyword}={value!r} must be a number")
    if isinstance(value, int | Fraction) and abs(int(value)) > sys.float_info.max:
        raise ValueError(f"{keyword} must be finite, but is beyond {sys.float_info.max:.4g}")
    if not math.isfinite(value):
        raise ValueError(f"{keyword}={value!r} must be finite")
    return float(value)
