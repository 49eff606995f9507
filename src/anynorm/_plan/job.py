"""One forward or backward computation, with no trace of which norm it came from.

    s = x + pre_add                                     rounded to `sum_dtype`; stored as `sum`
    x_hat = (s - mean) / sqrt(var + eps)
    y = activation(x_hat * (weight + offset) + bias + residual, slope)

Backward reads `mean`, `var`, `dy` and `dsum` (the gradient of `sum`), and writes the gradient of
each operand under its name with a `d` in front. Any operand but `x` may be absent.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .activations import Activation
from .spec import Shape, Spec

# Operands that are, or may be, as large as the input.
STREAMS = ("x", "pre_add", "residual", "dy", "dsum", "y", "sum", "dx", "dpre_add", "dresidual")
PARAMETERS = ("weight", "bias", "slope")
PARAMETER_GRADIENTS = ("dweight", "dbias", "dslope")
STATISTICS = ("mean", "var")

Step = Literal["forward", "moments", "backward"]


class Scalars(NamedTuple):
    eps: float = 0.0
    slope: float = 0.0  # Stands in where there is no operand of that name.
    offset: float = 0.0


class Formula(NamedTuple):
    """What is computed, whatever the shapes and layouts."""

    step: Step  # "moments" writes `mean` and `var` and nothing else.
    center: bool  # If false, the mean is 0 and `var` is the mean square.
    constant: bool  # The statistics are given, and have no gradient.
    activation: Activation | None
    has_offset: bool
    sum_dtype: str
    compute: str  # float32 or float64. In float32, eps keeps rstd * weight from overflowing.


@dataclass(frozen=True)
class Job:
    formula: Formula
    scalars: Scalars
    shape: Shape
    axes: Shape
    views: dict[
        str, Spec
    ]  # Each operand over the axes of `shape`, with size 1 where it broadcasts.
    outputs: tuple[str, ...]
    # The arrays behind those outputs that the caller does not bring, in their own shapes.
    fresh: dict[str, Spec] = field(default_factory=dict)
    channel_axes: Shape = ()  # Where this kind of norm has its weights, given or not.


class Running(NamedTuple):
    """An update of running statistics from contiguous float64 `mean` and `var`.

    Both are averaged over the instances, and `var` is multiplied by `correction`. Then
    `running = (1 - momentum) * running + momentum * new`, in float64 and rounded once.
    """

    instances: int
    channels: int
    correction: float
    mean: Spec
    var: Spec
