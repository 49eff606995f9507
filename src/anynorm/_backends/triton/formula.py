"""What forward and backward share: the steps from the input to the activation's argument."""

from ..._plan.plan import Plan
from . import schedule
from .arithmetic import convert
from .moments import Moments, reciprocal
from .source import Value
from .tiles import Context, Sweep, Tile
from .tiling import Tiling


class Formula:
    """A plan's arithmetic inside one kernel."""

    def __init__(self, name: str, plan: Plan, tiling: Tiling, context: Context) -> None:
        self.plan, self.names, self.options = plan, plan.key.names, plan.key.formula
        self.sweep = Sweep(name, tiling, context)
        self.is_masked = "mask" in self.names
        self.reads = schedule.reads(plan) + ["mask"] * self.is_masked

    def scalar(self, name: str) -> Value:
        value = getattr(self.plan.scalars, name)
        return self.sweep.source.real("given_" + name, value)

    def per_count(self) -> Value:
        return self.sweep.source.real("per_count", 1 / self.plan.count)

    def per_stored_count(self, at: Tile) -> Value:
        return reciprocal(at.load("count")) if self.is_masked else self.per_count()

    def counts(self, at: Tile) -> Value:
        return at.within(at.load("mask").differs(0))

    def masked(self, at: Tile, value: Value) -> Value:
        """Zero where the mask is false. A product would let NaN through."""
        return value.where(self.counts(at), 0) if self.is_masked else value

    def counted(self, at: Tile, value: Value) -> Value:
        """Zero past the ends of the axes too."""
        return self.masked(at, value) if self.is_masked else at.inside(value)

    def input(self, at: Tile) -> Value:
        if "pre_add" not in self.names:
            return at["x"]
        rounded = convert(at["x"] + at["pre_add"], self.options.sum_dtype)
        return convert(rounded, self.options.compute)

    def stored_moments(self, at: Tile) -> Moments:
        var = convert(at.load("var"), "float64")
        mean = convert(at.load("mean"), "float64") if self.options.center else var.like(0)
        return Moments(mean, var)

    def rstd(self, moments: Moments) -> Value:
        return (moments.var + self.scalar("eps")).call("rsqrt").to(self.options.compute)

    def x_hat(self, at: Tile, moments: Moments) -> Value:
        centered = self.input(at)
        if self.options.center:
            high = moments.mean.to(self.options.compute)
            centered -= high
            if high.dtype == "float32":
                centered -= (moments.mean - high.to("float64")).to("float32")
        return centered * self.rstd(moments)

    def weight(self, at: Tile) -> Value | None:
        if "weight" not in self.names:
            return None
        if not self.options.has_offset:
            return at["weight"]
        return at["weight"] + self.scalar("offset").to(self.options.compute)

    def slope(self, at: Tile) -> Value:
        if "slope" in self.names:
            return at["slope"]
        return self.scalar("slope").to(self.options.compute)

    def z(self, at: Tile, x_hat: Value) -> Value:
        weight = self.weight(at)
        if "bias" in self.names:
            z = x_hat.call("fma", weight, at["bias"]) if weight else x_hat + at["bias"]
        else:
            z = x_hat * weight if weight else x_hat
        return z + at["residual"] if "residual" in self.names else z

    def before_stores(self) -> None:
        """An input may wait in an output that is not computed from it, and by other threads."""
        if any(copy.home for copy in self.plan.copies):
            self.sweep.barrier()
