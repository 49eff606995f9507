"""Shape, strides and dtype of an array, without its data."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from .dtypes import ITEMSIZE

Shape = tuple[int, ...]


class TensorSpec(NamedTuple):
    """The layout and dtype of an array. Its sizes and strides may be symbolic; see `_symbolic`."""

    shape: Shape
    strides: Shape  # In elements.
    dtype: str

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    @property
    def steps(self) -> Shape:
        """The strides, but with 0 on axes of size 1, whose reported stride is arbitrary."""
        return tuple(s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> Shape:
        """The axes in memory order, outermost first. An expanded axis counts as outermost."""
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda a: (self.strides[a] != 0, -abs(self.strides[a]))))

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie without gaps or overlaps, in some order of the axes."""
        return self.steps == dense(self.shape, self.dtype, self.order).steps

    @property
    def may_overlap_itself(self) -> bool:
        """Whether two elements may have one address. Interleaved axes count as overlapping."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.size > 0
            reach += stride * (size - 1)
        return False

    def like(self, dtype: str) -> "TensorSpec":
        """A dense array in the same memory order."""
        if self.is_dense and min(self.strides, default=0) >= 0:
            return self._replace(dtype=dtype)
        return dense(self.shape, dtype, self.order)

    def placed(self, axes: Iterable[int], rank: int) -> "TensorSpec":
        """A view with `rank` axes: this array's at the positions `axes`, and size 1 elsewhere."""
        shape, strides = [1] * rank, [0] * rank
        for axis, size, stride in zip(axes, self.shape, self.steps, strict=True):
            shape[axis], strides[axis] = size, stride
        return TensorSpec(tuple(shape), tuple(strides), self.dtype)


def dense(shape: Shape, dtype: str, order: Sequence[int] | None = None) -> TensorSpec:
    """An array without gaps whose axes lie in `order`, outermost first; by default row-major."""
    strides, stride = [1] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return TensorSpec(shape, tuple(strides), dtype)


def broadcasts(shape: Shape, to: Shape) -> bool:
    """Whether `shape` broadcasts to exactly the shape `to`."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
