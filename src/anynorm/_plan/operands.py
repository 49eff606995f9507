"""Every array that a job can read or write, one row each. All lists of operands derive from it.

`job.py` has the formulas in which these names appear.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

# "moments" computes the statistics and nothing else.
Pass = Literal["moments", "forward", "backward"]


class Extent(Enum):
    """The shape that an operand must have."""

    INPUT = auto()  # That of the input.
    BROADCAST = auto()  # Any that broadcasts to the input's.
    PARAMETER = auto()  # That of the norm's weight, perhaps with a batch axis.
    CHANNEL = auto()  # One value for each channel.
    STATISTIC = auto()  # One value for each statistic.
    OFFSETS = auto()  # An integer for each segment, and one more.


class Saved(Enum):
    """When the forward pass must keep an operand for the backward pass."""

    NEVER = auto()
    ALWAYS = auto()
    WITH_ACTIVATION = auto()  # It only shifts z, which an activation or a gate needs.


class Role(NamedTuple):
    """What holds for an operand in every call."""

    keyword: str | None  # The argument that brings it, if a caller does.
    extent: Extent
    read_by: tuple[Pass, ...] = ()
    saved: Saved = Saved.NEVER
    has_gradient: bool = False  # The gradient is an output named with a "d" in front.
    is_boolean: bool = False
    may_be_out: bool = False  # Whether `out` may be this very array.


_EVERY_PASS: tuple[Pass, ...] = ("moments", "forward", "backward")
_AFTER_MOMENTS: tuple[Pass, ...] = ("forward", "backward")
_BACKWARD: tuple[Pass, ...] = ("backward",)

OPERANDS = {
    "x": Role("input", Extent.INPUT, _EVERY_PASS, Saved.ALWAYS, has_gradient=True, may_be_out=True),
    "weight": Role("weight", Extent.PARAMETER, _AFTER_MOMENTS, Saved.ALWAYS, has_gradient=True),
    "bias": Role(
        "bias", Extent.PARAMETER, _AFTER_MOMENTS, Saved.WITH_ACTIVATION, has_gradient=True
    ),
    "residual": Role(
        "residual",
        Extent.BROADCAST,
        _AFTER_MOMENTS,
        Saved.WITH_ACTIVATION,
        has_gradient=True,
        may_be_out=True,
    ),
    "pre_add": Role("pre_add", Extent.BROADCAST, _EVERY_PASS, Saved.ALWAYS, has_gradient=True),
    "gate": Role("gate", Extent.BROADCAST, _AFTER_MOMENTS, Saved.ALWAYS, has_gradient=True),
    "pre_gate": Role("pre_gate", Extent.BROADCAST, _EVERY_PASS, Saved.ALWAYS, has_gradient=True),
    "slope": Role(
        "negative_slope", Extent.PARAMETER, _AFTER_MOMENTS, Saved.ALWAYS, has_gradient=True
    ),
    "mask": Role("mask", Extent.BROADCAST, _EVERY_PASS, Saved.ALWAYS, is_boolean=True),
    "segments": Role("segments", Extent.OFFSETS, _EVERY_PASS, Saved.ALWAYS),
    "out_scale": Role("out_scale", Extent.PARAMETER, ("forward",)),  # It has one value.
    "y": Role("out", Extent.INPUT),
    "row_scale": Role(None, Extent.STATISTIC),  # An output, in float32.
    "sum": Role(None, Extent.INPUT),
    # The forward's `y`, where backward reads it: `saving.py` says when.
    "output": Role("output", Extent.INPUT, _BACKWARD),
    "dy": Role("grad_output", Extent.INPUT, _BACKWARD),
    "dsum": Role("grad_sum", Extent.INPUT, _BACKWARD),
    "running_mean": Role("running_mean", Extent.CHANNEL),
    "running_var": Role("running_var", Extent.CHANNEL),
    # From here on all are float64, except for a mean and variance that the caller gives.
    "mean": Role(None, Extent.STATISTIC, _AFTER_MOMENTS, Saved.ALWAYS),
    "var": Role(None, Extent.STATISTIC, _AFTER_MOMENTS, Saved.ALWAYS),
    "count": Role(None, Extent.STATISTIC, _AFTER_MOMENTS, Saved.ALWAYS),
    # Outputs: a given `mean` and `var`, for a backward pass that runs after those have changed.
    "mean_copy": Role(None, Extent.STATISTIC),
    "var_copy": Role(None, Extent.STATISTIC),
    "sum_g": Role(None, Extent.STATISTIC),
    "sum_gx": Role(None, Extent.STATISTIC),
    "mean_g": Role(None, Extent.STATISTIC, _BACKWARD),
    "mean_gx": Role(None, Extent.STATISTIC, _BACKWARD),
    # What the function `coefficients` has made of the statistics, and their gradients through it.
    "center": Role(None, Extent.STATISTIC, _AFTER_MOMENTS, Saved.ALWAYS, has_gradient=True),
    "scale": Role(None, Extent.STATISTIC, _AFTER_MOMENTS, Saved.ALWAYS, has_gradient=True),
    "dmean": Role(None, Extent.STATISTIC, _BACKWARD),
    "dvar": Role(None, Extent.STATISTIC, _BACKWARD),
}


def _with_extent(*extents: Extent) -> tuple[str, ...]:
    return tuple(name for name, role in OPERANDS.items() if role.extent in extents)


def _gradients_of(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple("d" + name for name in names if OPERANDS[name].has_gradient)


DIFFERENTIABLE = tuple(name for name, role in OPERANDS.items() if role.has_gradient)
PARAMETERS = _with_extent(Extent.PARAMETER)
PARAMETER_GRADIENTS = _gradients_of(PARAMETERS)
BROADCAST = _with_extent(Extent.BROADCAST)
BROADCAST_GRADIENTS = _gradients_of(BROADCAST)
RUNNING = _with_extent(Extent.CHANNEL)
COEFFICIENTS = ("center", "scale")
COEFFICIENT_GRADIENTS = _gradients_of(COEFFICIENTS)
PER_STATISTIC = (*_with_extent(Extent.STATISTIC), *COEFFICIENT_GRADIENTS)

# A stream is an operand that is, or may be, as large as the input.
_LARGE = _with_extent(Extent.INPUT, Extent.BROADCAST)
STREAMS = (*_LARGE, *_gradients_of(_LARGE))
INPUT_STREAMS = tuple(name for name in _LARGE if OPERANDS[name].read_by)

GATES = ("gate", "pre_gate")
IN_SUM = ("x", "pre_add", "pre_gate")  # What s is computed from.

# Pairs that always go together.
SUMMANDS = ("x", "pre_add")
STATISTICS = ("mean", "var")
COPIED_STATISTICS = ("mean_copy", "var_copy")
SUMS = ("sum_g", "sum_gx")
MEANS = ("mean_g", "mean_gx")
STATISTIC_GRADIENTS = ("dmean", "dvar")


def argument(operand: str) -> str:
    """What an error message calls `operand`."""
    if operand in COEFFICIENTS:
        return f"the {operand} that coefficients returned"
    return OPERANDS[operand].keyword or f"the statistics' {operand}"
