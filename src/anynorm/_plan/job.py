"""One forward or backward computation, with no trace of which norm it came from.

    s = x + pre_add                                     rounded to `sum_dtype`; stored as `sum`
    x_hat = (s - mean) / sqrt(var + eps)
    y = activation(x_hat * (weight + offset) + bias + residual, slope)

Backward reads `mean`, `var`, `dy` and `dsum` (the gradient of `sum`), and writes the gradient of
each operand under its name with a `d` in front. Any operand but `x` may be absent.

Where `mask` is false, values count for nothing, even NaN: `y` and `dresidual` are 0, and `dx` and
`dpre_add` are `dsum`. `sum` ignores the mask. With a mask, `count` is written whenever `mean` and
`var` are, which are 0 where it is; a backward that takes its own means divides by it.

    g = dy * activation'(z) * (weight + offset)
    dx = (g - mean_g - x_hat * mean_gx) / sqrt(var + eps) + dsum

Where a statistic spans more than these arrays, backward runs in two halves, both with constant
statistics. The first writes `sum_g` and `sum_gx`, the sums of g and g * x_hat, with the parameter
gradients. The second reads `mean_g` and `mean_gx`, and writes the other gradients. Without centring
there is no `sum_g` or `mean_g`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .activations import Activation
from .operands import RUNNING, STATISTICS, Pass
from .spec import Shape, TensorSpec


class Scalars(NamedTuple):
    eps: float = 0.0
    slope: float = 0.0  # Stands in where there is no operand of that name.
    offset: float = 0.0


class Formula(NamedTuple):
    """What is computed, whatever the shapes and layouts."""

    step: Pass  # "moments" writes `mean`, `var` and any `count`, and nothing else.
    center: bool  # If false, the mean is 0 and `var` is the mean square.
    constant: bool  # The statistics are given, and have no gradient.
    activation: Activation | None
    has_offset: bool
    sum_dtype: str
    compute: str  # float32 or float64. In float32, eps keeps rstd * weight from overflowing.


@dataclass(frozen=True)
class Job:
    """The input of the planner: a formula, the axes that it reduces, and a view of each array."""

    formula: Formula
    scalars: Scalars
    shape: Shape
    axes: Shape
    # Each operand over the axes of `shape`, with size 1 where it broadcasts.
    views: dict[str, TensorSpec]
    outputs: tuple[str, ...]
    # The arrays behind those outputs that the caller does not bring, in their own shapes.
    fresh: dict[str, TensorSpec] = field(default_factory=dict)
    channel_axes: Shape = ()  # Where this kind of norm has its weights, given or not.
    # The job that this one is a part of, such as the forward of these moments. The loops are
    # chosen for that job, so that both sum in the same order.
    whole: "Job | None" = None


class Running(NamedTuple):
    """An update of running statistics from contiguous float64 `mean` and `var`.

    Both are averaged over the instances, and `var` is multiplied by `correction`. Then
    `running = (1 - momentum) * running + momentum * new`, in float64 and rounded once.

    If `counted`, there is a `count` like them, and each instance is corrected by its own in place
    of `correction`. The mean's average leaves out instances with no value, and the variance's
    those with fewer than two. A channel with no instance left keeps its value.
    """

    instances: int
    channels: int
    values: int  # How many are behind each statistic, unless `counted`.
    mean: TensorSpec
    var: TensorSpec
    counted: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        if self.counted:
            return (*STATISTICS, *RUNNING, "count")
        return (*STATISTICS, *RUNNING)

    @property
    def correction(self) -> float:
        """Bessel's correction, from the biased variance to the unbiased one."""
        return 1.0 if self.counted else self.values / (self.values - 1)
