"""Each layout returns the values of a NumPy array in other memory. Gaps hold NaN."""

import numpy as np


def permuted(x, order):
    """Dense, with the axes in `order`, outermost first."""
    return x.transpose(order).copy().transpose(np.argsort(order))


def contiguous(x):
    return x.copy(order="C")


def channels_last(x):
    return permuted(x, (0, *range(2, x.ndim), 1))


def transposed(x):
    """The last two axes swapped in memory."""
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def fortran(x):
    return x.copy(order="F")


def every_other(x):
    """A stride of 2 along the last axis."""
    return _inside(x, (*x.shape[:-1], 2 * x.shape[-1]), np.s_[..., ::2])


def cropped(x):
    """A window of a larger array: no two axes are adjacent, and no row is aligned."""
    return _inside(x, tuple(size + 2 for size in x.shape), (np.s_[1:-1],) * x.ndim)


def flipped(x):
    """Negative strides. Tensors have none, so `Backend.array` gives them the positive ones."""
    return np.flip(np.flip(x).copy())


def expanded(x, axis=0):
    """A stride of 0. Unlike the layouts above, it changes values: all slices become the first."""
    return np.broadcast_to(x.take([0], axis), x.shape)


def overlapping(x):
    """Sliding windows, as a convolution's input has them. This too changes values."""
    bits = np.ascontiguousarray(x).view(f"u{x.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, x.shape, (x.itemsize,) * x.ndim).view(x.dtype)


def unaligned(x):
    """The same strides, from an address that is no multiple of the element's size."""
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + x.itemsize + 1, np.uint8)
    found = np.ndarray(x.shape, x.dtype, memory, 1 - sum(min(0, n) for n in reaches), x.strides)
    found[...] = x
    return found


def _inside(x, shape, index):
    window = np.full(shape, np.nan, x.dtype)[index]
    window[...] = x
    return window
