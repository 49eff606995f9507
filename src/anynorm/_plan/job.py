"""One forward, backward or moments computation, in a form that is the same for every norm.

    s = x * gate_activation(pre_gate) + pre_add         stored as `sum`
    x_hat = (s - mean) * rstd
    z = x_hat * (weight + offset) + bias + residual
    y = activation(z, slope) * gate_activation(gate)

With a `pre_add`, s is rounded to `sum_dtype`. `rstd` is 1 / sqrt(var + eps) or, in an L2 norm,
1 / max(sqrt(var * count), eps), where `count` is an operand unless the shape tells it.

An 8-bit `y` is divided by a scale, rounded to nearest even and saturated. The scale is the operand
`out_scale`, or the output `row_scale`, or else a scalar. A row's scale is its largest magnitude
over the dtype's, but at least `SMALLEST_SCALE`; it is 1 for a row of zeros.

Backward reads `mean`, `var`, `dy` and `dsum` (the gradient of `sum`), and writes the gradient of
each operand under its name with a `d` in front. Any operand but `x` may be absent.

With `mean_g` and `mean_gx` as the means of g and g * x_hat over the values behind each statistic:

    g = dy * gate_activation(gate) * activation'(z) * (weight + offset)
    ds = (g - mean_g - x_hat * mean_gx) * rstd + dsum

An L2 norm multiplies `mean_gx` by `count`, or by 0 where `eps` has taken the norm's place.

The output of ReLU, leaky or not, has the sign of its argument. So a backward job that has the
operand `output`, which is the forward's `y`, takes that for z. With constant statistics, no
`dweight` and no z to compute, the values of `x` do not matter, and any array may stand in for it.

Where `mask` is false, values are ignored, even NaN. There `y`, `dresidual` and `dgate` are 0, and
ds equals `dsum`. The mask has no effect on `sum`. A masked job that writes `mean` and `var`
also writes `count`, the number of values behind each, and both are 0 where `count` is 0. A masked
backward that computes `mean_g` and `mean_gx` itself divides by `count`.

With the operand `segments`, axis 0 is cut at those offsets, and each part is computed as a job of
its own would be. `segments.py` tells what the views then mean.

If a statistic also covers values on other ranks, backward runs as two jobs, both with constant
statistics. The first writes the parameter gradients, and `sum_g` and `sum_gx`, the local sums of g
and g * x_hat. The second reads `mean_g` and `mean_gx`, and writes the other gradients. Without
centring there is no `sum_g` or `mean_g`.

With the operand `scale`, x_hat = (s - center) * scale. The formula is then constant, and is centred
if there is a `center`. Backward is two jobs again. The first writes the parameter gradients, and

    dcenter = -scale * sum(g)        dscale = sum(g * (s - center))

The second writes the others. If the coefficients depend on the input, it reads the statistics'
gradient `dvar`, `mean` and `dmean` if they are centred, and `count` unless the shape tells it:

    ds = g * scale + (dmean + 2 * dvar * (s - mean)) / count + dsum
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .activations import Activation
from .counting import Counting
from .operands import PARAMETER_GRADIENTS, PARAMETERS, PER_STATISTIC, RUNNING, STATISTICS, Pass
from .spec import Shape, TensorSpec


class Scalars(NamedTuple):
    """The numbers of the formula. Kernels get them at run time, so none is compiled in."""

    eps: float = 0.0
    slope: float = 0.0  # Leaky ReLU's slope, unless there is an operand of that name.
    offset: float = 0.0  # Added to the weight.
    out_scale: float = 1.0  # That of an 8-bit output, unless there is an operand for it.


class Formula(NamedTuple):
    """What is computed, whatever the shapes and layouts."""

    step: Pass  # "moments" writes `mean`, `var` and any `count`, and nothing else.
    center: bool  # If false, the mean is 0 and `var` is the mean square.
    constant: bool  # The statistics are given, and have no gradient.
    activation: Activation | None
    has_offset: bool
    sum_dtype: str
    # The dtype of the arithmetic, float32 or float64. It is float32 only if eps is large enough to
    # keep rstd * weight from overflowing.
    compute: str
    gate_activation: Activation | None = None  # None if there is no gate, or it is a plain factor.
    is_l2: bool = False

    @property
    def constant_names(self) -> list[str]:
        """Those of both activations' constants, which have no values here."""
        activations = filter(None, (self.activation, self.gate_activation))
        return [name for each in activations for name in each.value.constant_names]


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
    # The outputs that must be allocated, in the shapes that the caller gets them in.
    fresh: dict[str, TensorSpec] = field(default_factory=dict)
    channel_axes: Shape = ()  # The axes that a weight of this norm spans, even if none is given.
    # The job that this one is a part of; for a moments job, the forward one. The loops are chosen
    # for that job, so that both sum in the same order.
    whole: "Job | None" = None
    # The value for each of `Formula.constant_names`, which may be a symbol of the routine.
    constants: dict[str, Any] = field(default_factory=dict)
    variable_axes: Shape = ()  # The batch and the spatial axes, whose sizes differ between calls.

    def is_per_segment(self, name: str) -> bool:
        """In a job with segments, whether axis 0 of an operand's view counts those, or rows."""
        if name in PER_STATISTIC:
            return 0 in self.axes
        return name in ("segments", *PARAMETERS, *PARAMETER_GRADIENTS)


class Running(NamedTuple):
    """An update of running statistics from contiguous float64 `mean` and `var`.

    Both are averaged over the instances (the samples of an instance norm; batch norm has one), and
    `var` is multiplied by `correction`. Then `running = (1 - momentum) * running + momentum * new`,
    in float64 and rounded once.

    If the count is an array, as under a mask, it gives each statistic its own Bessel's correction
    in place of `correction`. The average of the means then leaves out instances with no value, and
    that of the variances leaves out those with fewer than two. A channel with no instance left
    keeps its value.
    """

    instances: int
    channels: int
    values: int  # How many are behind each statistic, unless the count is an array.
    mean: TensorSpec
    var: TensorSpec
    counting: Counting

    @property
    def operands(self) -> tuple[str, ...]:
        if self.counting.is_array:
            return (*STATISTICS, *RUNNING, "count")
        return (*STATISTICS, *RUNNING)

    @property
    def correction(self) -> float:
        """Bessel's correction, from the biased variance to the unbiased one."""
        return 1.0 if self.counting.is_array else self.values / (self.values - 1)
