"""What the functions return besides arrays."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ._frameworks import Array, find_framework, framework_of
from ._merge import merged, stacked


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of a norm, in float64 and shaped like the axes that it keeps.

    `var` is the biased variance of `count` values. `count` is an integer, an array like `mean`
    where a mask makes it one, or None where it is not known. If `centered` is false, `mean` is 0
    and `var` is the mean square.

    `a + b` and `sum(parts)` give the statistics of all the parts' values together.
    """

    __module__ = "anynorm"  # Pickles name the public place.

    count: int | Array | None
    mean: Array
    var: Array
    centered: bool = True

    def rstd(self, eps: float) -> Array:
        """The reciprocal standard deviation, `1 / sqrt(var + eps)`."""
        # A root and a square round alike everywhere, in C too; the powers -0.5 and -2 do not.
        return _array(1 / (self.var + eps) ** 0.5, self.var)

    @classmethod
    def from_rstd(cls, mean: Array | None, rstd: Array, eps: float) -> "Stats":
        """Statistics from the form that other libraries save. `mean=None` is for RMS norm."""
        framework = framework_of(rstd, "Stats.from_rstd: rstd")
        var = _array((1 / framework.widen(rstd) ** 2 - eps).clip(0, None), rstd)
        if mean is None:
            zero = framework.widen(rstd)
            zero[...] = 0
            return cls(None, zero, var, centered=False)
        if framework_of(mean, "Stats.from_rstd: mean") is not framework or mean.shape != rstd.shape:
            raise ValueError(
                f"Stats.from_rstd: mean has shape {tuple(mean.shape)}, but must be a "
                f"{framework.NAME} of shape {tuple(rstd.shape)}, as rstd is"
            )
        return cls(None, framework.widen(mean), var)

    def __add__(self, other: "Stats | int") -> "Stats":
        if not isinstance(other, Stats):
            return self if type(other) is int and other == 0 else NotImplemented  # `sum` starts so.
        _check_mergeable(self, other)
        framework, shape = framework_of(self.mean, "mean"), tuple(self.mean.shape)
        fields: list[Any] = [self.count, self.mean, self.var, other.count, other.mean, other.var]
        fields = [
            framework.widen(field) if find_framework(field) else float(field) for field in fields
        ]
        parts = stacked(framework, _device(self.mean), shape, fields).reshape(2, 3, *shape)
        for part in parts:
            part[:, part[0] == 0] = 0  # The mean of nothing may be anything, even NaN.
        count, mean, var = merged(parts)
        if isinstance(self.count, Integral) and isinstance(other.count, Integral):
            count = int(self.count) + int(other.count)
        return Stats(count, mean, var, self.centered)

    __radd__ = __add__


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


def _check_mergeable(first: Stats, second: Stats) -> None:
    if first.centered != second.centered:
        raise ValueError(
            f"Stats: centered={first.centered} cannot be merged with centered={second.centered}"
        )
    framework = framework_of(first.mean, "Stats: mean")
    for side, part in {"left": first, "right": second}.items():
        arrays = {"mean": part.mean, "var": part.var}
        if part.count is None:
            raise ValueError(
                f"Stats: the {side} one has count=None, as running statistics and from_rstd give, "
                "but merging needs each count"
            )
        if not isinstance(part.count, Integral):
            arrays["count"] = part.count
        elif int(part.count) < 0:
            raise ValueError(f"Stats: the {side} one's count={part.count} must not be negative")
        for name, array in arrays.items():
            field = f"Stats: the {side} one's {name}"
            if find_framework(array) is not framework:
                wanted = f"{'an integer or ' * (name == 'count')}a {framework.NAME}"
                raise TypeError(
                    f"{field} is a {type(array).__name__}, but must be {wanted}, as the left "
                    "one's mean is"
                )
            if _place(array) != _place(first.mean):
                raise ValueError(
                    f"{field} has {_place(array)}, but must have {_place(first.mean)}, as the left "
                    "one's mean has"
                )


def _place(array: Array) -> str:
    return f"shape {tuple(array.shape)} on {_device(array)}"


def _device(array: Array) -> Any:
    return getattr(array, "device", "cpu")  # NumPy has it from version 2.


def _array(result: Array, like: Array) -> Array:
    """NumPy's arithmetic turns an array without axes into a scalar."""
    return result if like.ndim else framework_of(like, "statistics").widen(result)
