"""What the functions return besides arrays, and the merging of statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic

import numpy as np

from ._arrays import find_framework, find_staging, framework_of
from ._arrays.protocol import Array, ArrayT, Framework
from ._plan.spec import Shape, dense


@dataclass(frozen=True, eq=False)
class Stats(Generic[ArrayT]):
    """The statistics of a norm, as `return_stats=True` and `moments` give them.

    `a + b` and `sum(parts)` give the statistics of all the parts' values together.

    Attributes:
        count: The number of values behind each statistic: an integer, an array like `mean` under a
            mask, or None where it is not known.
        mean: In float64 (in JAX, if that is enabled), and shaped like the axes that the norm keeps.
        var: The biased variance, likewise.
        centered: If false, `mean` is 0 and `var` is the mean square, as in RMS norm.

    Example:
        >>> import anynorm, numpy as np
        >>> _, stats = anynorm.layer_norm(np.array([[1.0, 5.0]]), 2, return_stats=True)
        >>> stats.count, stats.mean.tolist(), stats.var.tolist()
        (2, [3.0], [4.0])
    """

    __module__ = "anynorm"  # Pickles name the public place.

    count: int | ArrayT | None
    mean: ArrayT
    var: ArrayT
    centered: bool = True

    def __post_init__(self) -> None:
        find_staging(self.mean)  # That loads our side of JAX, which lets this class cross `jit`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def rstd(self, eps: float) -> ArrayT:
        """Compute the reciprocal standard deviation, the form that other libraries save.

        Args:
            eps: Added to the variance.

        Returns:
            `1 / sqrt(var + eps)`.

        Example:
            >>> import anynorm, numpy as np
            >>> anynorm.Stats(2, np.zeros(1), np.array([4.0])).rstd(0.0).tolist()
            [0.5]
        """
        var: Array = self.var
        # A root and a square round alike everywhere, in C too; the powers -0.5 and -2 do not.
        return _array(1 / (var + eps) ** 0.5, var)

    @classmethod
    def from_rstd(cls, mean: ArrayT | None, rstd: ArrayT, eps: float) -> "Stats[ArrayT]":
        """Make statistics from the form that other libraries save.

        Args:
            mean: None for RMS norm.
            rstd: `1 / sqrt(var + eps)`, shaped like `mean`.
            eps: The one that went into `rstd`.

        Returns:
            A `Stats` with `count=None`.

        Example:
            >>> import anynorm, numpy as np
            >>> anynorm.Stats.from_rstd(np.zeros(1), np.array([0.5]), 0.0).var.tolist()
            [4.0]
        """
        framework = framework_of(rstd, "Stats.from_rstd: rstd")
        var = _array((1 / framework.widen(rstd) ** 2 - eps).clip(0, None), rstd)
        if mean is None:
            zero = framework.widen(var < var)  # Even at NaN.
            return cls(None, zero, var, centered=False)
        if framework_of(mean, "Stats.from_rstd: mean") is not framework or mean.shape != rstd.shape:
            raise ValueError(
                f"Stats.from_rstd: mean has shape {tuple(mean.shape)}, but must be a "
                f"{framework.NAME} of shape {tuple(rstd.shape)}, as rstd is"
            )
        return cls(None, framework.widen(mean), var)

    def __add__(self, other: "Stats[ArrayT] | int") -> "Stats[ArrayT]":
        if not isinstance(other, Stats):
            return self if type(other) is int and other == 0 else NotImplemented  # `sum` starts so.
        _check_mergeable(self, other)
        if staging := find_staging(self.mean):
            return staging.merge(self, other)
        framework, shape = framework_of(self.mean, "mean"), tuple(self.mean.shape)
        fields: list[Any] = [self.count, self.mean, self.var, other.count, other.mean, other.var]
        fields = [
            framework.widen(field) if find_framework(field) else float(field) for field in fields
        ]
        parts = stacked(framework, _device(self.mean), shape, fields).reshape(2, 3, *shape)
        # The mean of nothing may be anything, even NaN. A mask of the full shape keeps PyTorch
        # from reading it on the host.
        is_empty = parts[:, 0] == 0
        parts[:, 1][is_empty] = parts[:, 2][is_empty] = 0
        count, mean, var = merged(parts)
        if isinstance(self.count, Integral) and isinstance(other.count, Integral):
            count = int(self.count) + int(other.count)
        return Stats(count, mean, var, self.centered)

    __radd__ = __add__


@dataclass(frozen=True, eq=False)
class Grads(Generic[ArrayT]):
    """The gradients that `backward` returns.

    Attributes:
        input, weight, bias, residual, pre_add, negative_slope, gate, pre_gate: The gradient of the
            argument of that name, in its shape and dtype; or None if it was not asked for.

    Example:
        >>> import anynorm, numpy as np
        >>> x = np.array([[1.0, 5.0]])
        >>> grads = anynorm.backward(anynorm.layer_norm, x, x, 2, wrt="bias")
        >>> grads.input, grads.bias.tolist()
        (None, [1.0, 5.0])
    """

    __module__ = "anynorm"

    input: ArrayT | None = None
    weight: ArrayT | None = None
    bias: ArrayT | None = None
    residual: ArrayT | None = None
    pre_add: ArrayT | None = None
    negative_slope: ArrayT | None = None
    gate: ArrayT | None = None
    pre_gate: ArrayT | None = None


def stacked(framework: Framework, device: Any, shape: Shape, values: Sequence[Any]) -> Array:
    """One float64 array with a row for each value: an array of `shape`, or a number."""
    rows = framework.empty(dense((len(values), *shape), "float64"), device)
    for index, value in enumerate(values):
        _fill(rows[index, ...], value)
    return rows


def pairwise_sum(parts: Array) -> Array:
    """The sum along the first axis, which stays. Neighbours add in pairs, level by level."""
    while (size := len(parts)) > 1:
        paired = parts[: size - 1 : 2] + parts[1::2]
        if size % 2:
            paired[-1] += parts[-1]
        parts = paired
    return parts


def merged(parts: Array) -> tuple[Array, Array, Array]:
    """The count, mean and variance of the whole, from the parts', shaped (parts, 3, ...).

    Only elementwise operators are used, which round alike in NumPy and PyTorch and on every rank. A
    library's own sum may order its additions by the thread count.

    A part without values must have a finite mean and variance.
    """
    counts, means, variances = parts[:, 0], parts[:, 1], parts[:, 2]
    count = pairwise_sum(counts)
    with np.errstate(all="ignore"):
        shares = counts / (count + (count == 0))
        # The shares do not add up to exactly 1. The second step mends that, so equal means stay
        # exact, and a large mean is rounded only once.
        mean = pairwise_sum(shares * means)
        mean = mean + pairwise_sum(shares * (means - mean))
        apart = means - mean
        var = pairwise_sum(shares * variances + shares * apart * apart)
    return count[0, ...], mean[0, ...], var[0, ...]


def _fill(array: Array, value: Any) -> None:
    """Into a tensor without axes, PyTorch would copy a number from the host, and wait for that."""
    array[None] = value


def _check_mergeable(first: Stats[Any], second: Stats[Any]) -> None:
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
                wanted = f"a {framework.NAME}"
                if name == "count":
                    wanted = f"an integer or {wanted}"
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
    if find_staging(array):  # A tracer has no device yet.
        return f"shape {tuple(array.shape)}"
    return f"shape {tuple(array.shape)} on {_device(array)}"


def _device(array: Array) -> Any:
    return getattr(array, "device", "cpu")  # NumPy has it from version 2.


def _array(result: Array, like: Array) -> Array:
    """NumPy's arithmetic turns an array without axes into a scalar."""
    return result if like.ndim else framework_of(like, "statistics").widen(result)
