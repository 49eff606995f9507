"""The arithmetic that forward and backward share, from the input to the activation."""

from ...._plan.plan import Plan
from ..codegen.arithmetic import convert, evaluate, high_and_low, narrow_rsqrt
from ..codegen.source import Value
from ..codegen.tiles import Context, Sweep, Tile
from ..tuning.streams import reads
from ..tuning.tiling import Tiling
from .moments import Moments, reciprocal


class KernelBuilder:
    """Emits the parts of a plan's formula into one kernel. `job.py` defines x_hat and z."""

    def __init__(self, name: str, plan: Plan, tiling: Tiling, context: Context) -> None:
        self.plan, self.names, self.formula = plan, plan.key.names, plan.key.formula
        self.sweep = Sweep(name, tiling, context)
        self.is_masked = "mask" in self.names
        self.reads = reads(plan)
        if self.is_masked:
            self.reads.append("mask")

    def scalar(self, name: str, dtype: str | None = None) -> Value:
        value = getattr(self.plan.scalars, name)
        return self.sweep.source.real(name, value, dtype or self.formula.compute)

    def per_count(self, at: Tile) -> Value:
        """1 over the number of values. If that varies, the forward pass has stored it."""
        if self.is_masked or self.plan.key.reduces_segments:
            return reciprocal(at["count"])
        return self.sweep.source.real("per_count", 1 / self.plan.count, self.formula.compute)

    def is_valid(self, at: Tile) -> Value:
        """True at the positions that are in bounds and where the mask is true."""
        return at.false_outside(at.load("mask").differs(0))

    def masked(self, at: Tile, value: Value) -> Value:
        """Zero where the mask is false. Multiplying by the mask would let NaN through."""
        return value.where(self.is_valid(at), 0) if self.is_masked else value

    def valid_only(self, at: Tile, value: Value) -> Value:
        """Zero where the mask is false and out of bounds, so that the tile can be summed."""
        return self.masked(at, value) if self.is_masked else at.zero_outside(value)

    def input(self, at: Tile) -> Value:
        """The values to normalize, s."""
        if "pre_add" not in self.names:
            return self.gated(at, "pre_gate", at["x"])
        if "pre_gate" in self.names:
            s = at["x"].call("fma", self._gate(at, "pre_gate"), at["pre_add"])
        else:
            s = at["x"] + at["pre_add"]
        return convert(convert(s, self.formula.sum_dtype), self.formula.compute)

    def gated(self, at: Tile, name: str, value: Value) -> Value:
        """`value`, multiplied by the activation of the gate `name` if there is one."""
        return value * self._gate(at, name) if name in self.names else value

    def _gate(self, at: Tile, name: str) -> Value:
        if (activation := self.formula.gate_activation) is None:
            return at[name]
        return evaluate(activation.value, at[name], slope=self.scalar("slope"))[0]

    def stored_moments(self, at: Tile) -> Moments:
        """Coefficients stand in for them: the center as the mean, and the scale as `var`."""
        if "scale" in self.names:
            center = at.load_as("center", "float64") if self.formula.center else at["scale"].like(0)
            return Moments(center, at["scale"])
        var = at.load_as("var", "float64")
        mean = at.load_as("mean", "float64") if self.formula.center else var.like(0)
        return Moments(mean, var)

    def count(self, at: Tile) -> Value:
        """The number of values behind a statistic, here and in any other tiles or ranks."""
        if "count" in self.names:
            return at.load_as("count", "float64")
        return self.sweep.source.real("values", self.plan.count)

    def rstd(self, at: Tile, moments: Moments, count: Value | None = None) -> Value:
        """An L2 norm needs the `count`, which by default is the stored one."""
        if "scale" in self.names:
            return moments.var
        is_narrow = self.formula.compute == "float32"
        if not self.formula.is_l2:
            var_plus_eps = moments.var + self.scalar("eps", "float64")
            return narrow_rsqrt(var_plus_eps) if is_narrow else var_plus_eps.call("rsqrt")
        length, least = self.l2_length(at, moments, count)
        length = least.where(length < least, length)
        return narrow_rsqrt(length) if is_narrow else 1 / length

    def l2_length(
        self, at: Tile, moments: Moments, count: Value | None = None
    ) -> tuple[Value, Value]:
        """The L2 norm and eps. In a float32 call both are squared, which spares float64 roots."""
        count = count.to("float64") if count else self.count(at)
        eps = self.scalar("eps", "float64")
        if self.formula.compute == "float32":
            return moments.var * count, eps * eps
        return moments.var.call("sqrt") * count.call("sqrt"), eps

    def x_hat(self, at: Tile, moments: Moments, count: Value | None = None) -> Value:
        """Every kernel starts from the float64 moments, so saved ones give the same bits."""
        centered = self.centered(at, moments)
        return centered * self.rstd(at, moments, count).named("rstd")

    def centered(self, at: Tile, moments: Moments) -> Value:
        return self.deviation(at, moments.mean) if self.formula.center else self.input(at)

    def deviation(self, at: Tile, mean: Value) -> Value:
        """s - mean, where `mean` is a float64."""
        s = self.input(at)
        if self.formula.compute == "float64":
            return s - mean
        high, low = high_and_low(mean)
        return s - high.named("mean_high") - low.named("mean_low")

    def weight(self, at: Tile) -> Value | None:
        if "weight" not in self.names:
            return None
        if not self.formula.has_offset:
            return at["weight"]
        return at["weight"] + self.scalar("offset")

    def slope(self, at: Tile) -> Value:
        if "slope" in self.names:
            return at["slope"]
        return self.scalar("slope")

    def z(self, at: Tile, x_hat: Value) -> Value:
        weight = self.weight(at)
        if "bias" in self.names:
            z = x_hat.call("fma", weight, at["bias"]) if weight else x_hat + at["bias"]
        else:
            z = x_hat * weight if weight else x_hat
        return z + at["residual"] if "residual" in self.names else z

    def activated(self, at: Tile, z: Value) -> Value:
        if (activation := self.formula.activation) is None:
            return z
        return evaluate(activation.value, z, slope=self.slope(at))[0]

    def before_stores(self) -> None:
        """Make all threads finish their loads, if a copy of an input borrows an output's memory.

        That output need not be computed from the input, and Triton may give one position's load
        and store to different threads, so nothing else orders the two.
        """
        if any(copy.home for copy in self.plan.copies):
            self.sweep.barrier()
