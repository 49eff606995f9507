"""What the functions return besides arrays."""

from dataclasses import dataclass

from ._arrays import Array, kind_of


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of a norm, in float64 and shaped like the axes that it keeps.

    `var` is the biased variance of `count` values; `count` is None where it is not known. If
    `centered` is false, `mean` is 0 and `var` is the mean square.
    """

    __module__ = "anynorm"  # Pickles name the public place.

    count: int | None
    mean: Array
    var: Array
    centered: bool = True

    def rstd(self, eps: float) -> Array:
        """The reciprocal standard deviation, `1 / sqrt(var + eps)`."""
        return _array((self.var + eps) ** -0.5, self.var)

    @classmethod
    def from_rstd(cls, mean: Array | None, rstd: Array, eps: float) -> "Stats":
        """Statistics from the form that other libraries save. `mean=None` is for RMS norm."""
        kind = kind_of(rstd, "Stats.from_rstd: rstd")
        var = _array((kind.widen(rstd) ** -2 - eps).clip(0, None), rstd)
        if mean is None:
            zero = kind.widen(rstd)
            zero[...] = 0
            return cls(None, zero, var, centered=False)
        if kind_of(mean, "Stats.from_rstd: mean") is not kind or mean.shape != rstd.shape:
            raise ValueError(
                f"Stats.from_rstd: mean has shape {tuple(mean.shape)}, but must be a {kind.NAME} "
                f"of shape {tuple(rstd.shape)}, as rstd is"
            )
        return cls(None, kind.widen(mean), var)


@dataclass(frozen=True, eq=False)
class Grads:
    """Gradients, each in the shape and dtype of its operand, or None if not asked for."""

    __module__ = "anynorm"

    input: Array | None = None
    weight: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    pre_add: Array | None = None
    negative_slope: Array | None = None


def _array(result: Array, like: Array) -> Array:
    """NumPy's arithmetic turns an array without axes into a scalar."""
    return result if like.ndim else kind_of(like, "statistics").widen(result)
