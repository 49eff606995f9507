"""The z-score of an array in memory, a piece at a time.

That bounds every temporary array: the statistics, a mask of NaNs, a converted copy. A *slab* is
some whole slices. If it needs a mask or a copy, it is cut along the reduced axes into *blocks*.
"""

from collections.abc import Sequence
from itertools import groupby, product
from math import prod

import numpy as np

from .._arrays import numpy as ndarrays
from .._plan.dtypes import FLOATS
from .._plan.spec import Shape, ceil_div, dense
from .summary import Options, apply, finish, is_masked, merge, summarize, try_in_one_call

BLOCK_VALUES = 1 << 20
# In a slab. With fewer, their statistics would miss the pool of recycled memory and fault on every
# page, and the threads would have to be woken for too little work.
MOST_SLICES = 1 << 18
MOST_SLICES_IN_A_BLOCK = 1 << 16  # Merging and finishing take several arrays of that size.
# Where slices lie side by side, fewer than this would leave too short a stretch of memory to read.
LEAST_SIDE_BY_SIDE = 1 << 12
NAN_SAMPLES = 1000  # They find NaNs that are common, which spares a call in vain.

Index = tuple[slice, ...]


def zscore_in_blocks(array: np.ndarray, options: Options) -> np.ndarray:
    """The result has the memory order of `array`, and a copy of any mask."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    source = array.transpose(order) if array.ndim else array.reshape(1)
    result = empty(source.shape, options.dtype)
    if array.size:
        axes = tuple(sorted(map(order.index, options.axes)))
        _fill(result, source, options._replace(axes=axes))
    result = result.transpose(np.argsort(order)) if array.ndim else result.reshape(())
    return with_mask_of(array, result)


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Recycled memory, as the norms' results have. The pool knows no complex dtypes."""
    memory = ndarrays.empty(dense((prod(shape) * dtype.itemsize,), "int8"), "cpu")
    return memory.view(dtype).reshape(shape)


def sample(array: np.ndarray, most: int) -> np.ndarray:
    """Values from all over `array`."""
    return array.flat[:: array.size // most + 1]


def with_mask_of(array: np.ndarray, result: np.ndarray) -> np.ndarray:
    if not is_masked(array):
        return result
    masked = np.ma.MaskedArray(result, np.ma.getmaskarray(array).copy(order="K"))
    if array.dtype.kind in "fc":
        masked.fill_value = array.fill_value  # type: ignore[attr-defined]
    return masked


def _fill(result: np.ndarray, source: np.ndarray, options: Options) -> None:
    """The axes of `source` are in the order of memory."""
    kept = [axis for axis in range(source.ndim) if axis not in options.axes]
    in_one_call = _suits_one_call(source, options)
    for slab in _cuts(source.shape, kept, MOST_SLICES):
        # What has spoilt one slab is likely to be in the next too.
        in_one_call = in_one_call and try_in_one_call(source[slab], options, result[slab])
        if not in_one_call:
            _fill_by_blocks(result[slab], source[slab], options, kept)


def _suits_one_call(source: np.ndarray, options: Options) -> bool:
    """Whether the kernels can read `source` with no copy, and all its values seem to count."""
    dtype, is_dense = options.dtype, source.flags.c_contiguous and source.flags.aligned
    if is_masked(source) or not is_dense or source.dtype != dtype or dtype.name not in FLOATS:
        return False
    # A plan has two reduced loops, but only if one of them is the innermost.
    is_reduced = [axis in options.axes for axis, size in enumerate(source.shape) if size > 1]
    loops = [reduced for reduced, _ in groupby(is_reduced)]
    if sum(loops[:-1]) > 1:
        return False
    return options.nan_policy != "omit" or not np.isnan(sample(source, NAN_SAMPLES)).any()


def _fill_by_blocks(
    result: np.ndarray, source: np.ndarray, options: Options, kept: Sequence[int]
) -> None:
    """Slabs are as small as a block, if they can be, so that the second pass reads the cache."""
    reduced = options.axes
    count = prod(source.shape[axis] for axis in reduced)
    side_by_side = prod(source.shape[axis] for axis in kept if reduced and axis > reduced[0])
    slices = min(BLOCK_VALUES // count, MOST_SLICES_IN_A_BLOCK)
    slices = max(slices, min(side_by_side, LEAST_SIDE_BY_SIDE))
    for slab in _cuts(source.shape, kept, slices):
        values, out = source[slab], result[slab]
        blocks = _cuts(values.shape, reduced, BLOCK_VALUES // slices)
        summary = merge([summarize(values[block], options) for block in blocks])
        finished = finish(summary, options)
        for block in reversed(blocks):  # The last is the likeliest to be in the cache still.
            apply(values[block], finished, options, out[block])


def _cuts(shape: Shape, axes: Sequence[int], most: int) -> list[Index]:
    """Even pieces that each span at most `most` positions of `axes`. Outer axes are cut first."""
    ranges = [[slice(None)] for _ in shape]
    for axis in reversed(axes):
        size = shape[axis]
        step = ceil_div(size, ceil_div(size, most))
        ranges[axis] = [slice(start, start + step) for start in range(0, size, step)]
        most = max(most // size, 1)
    return list(product(*ranges))
