"""The parts of the backward kernel that `center` and `scale` have. `job.py` has their formulas."""

from ...._plan.operands import COEFFICIENT_GRADIENTS
from ..jit.trace import Value
from . import formula
from .places import Position, Total
from .sweep import Sweep


def sums(sweep: Sweep) -> dict[str, str]:
    """Which sums give those of g ("g") and of g times the `deviation` ("gd"), as far as needed.

    The sum of g * x_hat would not do, since a scale may be 0.
    """
    if not any(name in sweep.frame.operands for name in COEFFICIENT_GRADIENTS):
        return {}
    g, gd = ("g", "gd") if sweep.key.crosswise else ("dbias", "dz_d")
    return {"g": g, "gd": gd} if sweep.formula.center else {"gd": gd}


def deviation(sweep: Sweep, at: Position) -> Value:
    """s, less the center as the compute dtype holds it."""
    s = formula.summed_input(sweep, at)
    return s - at["high"] if sweep.formula.center else s


def publish_gradients(sweep: Sweep, names: dict[str, str]) -> None:
    """From the finished `sums` to `dcenter` and `dscale`."""
    tables = {"dscale": Total(names["gd"])}
    if sweep.formula.center:
        tables["dcenter"] = Total(names["g"])
        for entry in sweep.statistic_entries():
            g, gd, center = (
                entry[tables["dcenter"]],
                entry[tables["dscale"]],
                entry[Total("center")],
            )
            rounding = center.to(sweep.compute).to("float64") - center
            entry[tables["dscale"]] = sweep.code.fma(rounding, g, gd)
            entry[tables["dcenter"]] = -g * entry[Total("scale")]
    formula.publish(sweep, tables)


def derive_moments_gradient(sweep: Sweep) -> None:
    """Fill the tables that `with_moments_gradient` reads.

    The factor of s - mean is about the square of the scale, and so may be beyond float32 where the
    result is not. It is applied in two parts: a power of two near its root, and the rest.
    """
    code, operands = sweep.code, sweep.frame.operands
    for entry in sweep.statistic_entries():
        # A count of 0 gives NaN, but only to positions that are all set to 0 anyway.
        per_count = 1 / entry[Total("count")] if "count" in operands else sweep.geometry.per_count
        tilt = entry[Total("dvar")] * (2 * per_count)
        # Halving the biased exponent leaves half of the bias, which is added again.
        exponent = (((tilt.view("i64") >> 52) & 0x7FF) + 1023) >> 1
        entry["tilt_power"] = (exponent << 52).view("float64")
        entry["tilt_rest"] = tilt * ((2 * 1023 - exponent) << 52).view("float64")
        if "mean" in operands:
            mean, shift = entry[Total("mean")], entry[Total("dmean")] * per_count
            entry["mean_high"] = high = mean.to(sweep.compute)
            entry["shift"] = code.fma(high.to("float64") - mean, tilt, shift)


def with_moments_gradient(sweep: Sweep, at: Position, direct: Value) -> Value:
    """direct + (dmean + 2 * dvar * (s - mean)) / count."""
    s = formula.summed_input(sweep, at)
    if "mean" in at:
        s, direct = s - at["mean_high"], direct + at["shift"]
    return sweep.code.fma(s * at["tilt_power"], at["tilt_rest"], direct)
