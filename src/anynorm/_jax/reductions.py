"""The formula's averages, over whole axes or over the segments of a packed input."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from .._arrays.protocol import Array
from .._plan.spec import Shape
from .arrays import with_sharding


class Reduction:
    """Averages over some axes, which stay with size 1, of the values where any mask is true."""

    def __init__(self, shape: Shape, axes: Shape, mask: Array | None) -> None:
        self.axes, self.mask = axes, mask
        self.count: Any = math.prod(shape[axis] for axis in axes)
        if mask is not None:
            # In integers: a sum of float32 ones stops at 2^24.
            full = jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, shape))
            self.count = full.sum(axes, jnp.int32, keepdims=True)

    def masked(self, values: Array) -> Array:
        """Unlike a product, this stops a NaN, and its gradient's too."""
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def mean(self, values: Array) -> Array:
        return self.plain_mean(values)

    def plain_mean(self, values: Array) -> Array:
        """One that is linear as it is written, so that JAX can transpose it."""
        count = max(self.count, 1) if isinstance(self.count, int) else jnp.maximum(self.count, 1)
        return self._total(values) / jnp.asarray(count, values.dtype)

    def magnitude(self, values: Array) -> Array:
        """About the largest one."""
        return jnp.abs(self.masked(values)).max(self.axes, keepdims=True, initial=0)

    def spread(self, statistic: Array) -> Array:
        """`statistic` in a shape that broadcasts against the values."""
        return statistic

    def _total(self, values: Array) -> Array:
        return self.masked(values).sum(self.axes, keepdims=True)


class Segments:
    """The cuts of axis 0. Whatever the offsets are, no index leaves its array."""

    def __init__(self, offsets: Array, rows: int) -> None:
        self.size = len(offsets) - 1
        starts = jnp.zeros(rows, jnp.int32).at[offsets.ravel()[1:-1]].add(1, mode="drop")
        self._of_row = starts.cumsum()

    def spread(self, array: Array) -> Array:
        """From an entry for each segment, or one for all, to what broadcasts against the rows."""
        return jnp.take(array, self._of_row, 0, mode="clip") if len(array) > 1 else array

    def sum(self, rows: Array) -> Array:
        return jax.ops.segment_sum(
            _gathered(rows), self._of_row, self.size, indices_are_sorted=True
        )

    def max(self, rows: Array) -> Array:
        return jax.ops.segment_max(
            _gathered(rows), self._of_row, self.size, indices_are_sorted=True
        )


class SegmentReduction(Reduction):
    """Averages over the rows of each segment, and over the `axes` within a row."""

    def __init__(self, shape: Shape, axes: Shape, mask: Array | None, segments: Segments) -> None:
        super().__init__(shape, axes, mask)
        in_row = [1 if axis - len(shape) in axes else size for axis, size in enumerate(shape)]
        self.count, self._segments = segments.sum(jnp.broadcast_to(self.count, in_row)), segments

    def mean(self, values: Array) -> Array:
        """XLA adds a segment's rows one by one. A second sum, of small terms, mends the error."""
        rough = jax.lax.stop_gradient(self.plain_mean(values))
        return rough + self.plain_mean(values - self.spread(rough))

    def magnitude(self, values: Array) -> Array:
        return self._segments.max(super().magnitude(values))

    def spread(self, statistic: Array) -> Array:
        return self._segments.spread(statistic)

    def _total(self, values: Array) -> Array:
        return self._segments.sum(super()._total(values))


def _gathered(rows: Array) -> Array:
    """JAX's reductions over segments take no array that is sharded over an explicit axis."""
    return with_sharding(rows, jax.P(*[None] * rows.ndim))
