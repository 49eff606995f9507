"""The parts of the backward kernel that `center` and `scale` have. `job.py` has their formulas."""

from ...._plan.operands import COEFFICIENT_GRADIENTS
from ..jit.trace import Value
from . import formula
from .places import Position, Total
from .sweep import Sweep


def sums(sweep: Sweep) -> dict[str, str]:
    """Which sums give those of g ("g") and of g * (s - high) ("gd"), if they are needed.

    The sum of g * x_hat would not do, since a scale may be 0.
    """
    if not any(name in sweep.frame.operands for name in COEFFICIENT_GRADIENTS):
        return {}
    return {"g": "g", "gd": "gd"} if sweep.key.crosswise else {"g": "dbias", "gd": "dz_d"}


def publish_gradients(sweep: Sweep, names: dict[str, str]) -> None:
    """From the finished `sums` to `dcenter` and `dscale`."""
    for entry in sweep.statistic_entries():
        g, gd, center = (entry[Total(name)] for name in (names["g"], names["gd"], "center"))
        rounding = center.to(sweep.compute).to("float64") - center
        entry[Total(names["gd"])] = sweep.code.fma(rounding, g, gd)
        entry[Total(names["g"])] = -g * entry[Total("scale")]
    formula.publish(sweep, {"dcenter": Total(names["g"]), "dscale": Total(names["gd"])})


def derive_moments_gradient(sweep: Sweep) -> None:
    """Fill the tables that `moments_gradient` reads.

    The factor of s - mean is about the square of the scale, and so may be beyond float32 where the
    result is not. It is applied as two roots.
    """
    code, has_count = sweep.code, "count" in sweep.frame.operands
    for entry in sweep.statistic_entries():
        # A count of 0 gives NaN, but only to positions that are all set to 0 anyway.
        per_count = 1 / entry[Total("count")] if has_count else sweep.geometry.per_count
        mean, tilt = entry[Total("mean")], entry[Total("dvar")] * (2 * per_count)
        entry["mean_high"] = high = mean.to(sweep.compute)
        entry["shift"] = code.fma(
            high.to("float64") - mean, tilt, entry[Total("dmean")] * per_count
        )
        entry["root"] = root = code.intrinsic("sqrt", abs(tilt))
        entry["signed_root"] = code.intrinsic("copysign", root, tilt)


def moments_gradient(sweep: Sweep, at: Position) -> Value:
    """(dmean + 2 * dvar * (s - mean)) / count."""
    deviation = formula.summed_input(sweep, at) - at["mean_high"]
    return sweep.code.fma(deviation * at["root"], at["signed_root"], at["shift"])
