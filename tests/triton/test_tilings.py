"""What the tilings promise for every size. Nothing is compiled or run."""

from itertools import cycle
from math import prod

import pytest

from anynorm._backends.triton.sequence import sequence
from anynorm._plan import planner
from anynorm._plan.problem import Problem
from anynorm._plan.request import Request
from anynorm._plan.spec import dense

# Those of real models, and the worst for each number of tiles.
WIDTHS = [576, 768, 1152, 2560, 3584, 5120, 7168, 11008, 14336, 18432, 28672]
WIDTHS += [1024 * tiles + 8 for tiles in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20)]


def layer_norm_kernels(rows, width, dtype):
    x, weight = dense((rows, width), dtype), dense((width,), dtype)
    specs = {"x": x, "weight": weight, "bias": weight}
    problem = Problem(Request("layer_norm", normalized_shape=(width,)), specs)
    saved = problem.statistics_specs(problem.statistics)
    jobs = problem.forward(keep_stats=True), problem.backward(specs | saved | {"dy": x}, specs)
    return [each for job in jobs for each in sequence(planner.plan(job), 132, False).kernels]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_width_is_computed_as_a_much_larger_one(dtype):
    for width in WIDTHS:
        for kernel in layer_norm_kernels(65536, width, dtype):
            if "x" in kernel.arrays:
                assert kernel.tiling.padding <= 1.15, (width, kernel.code.name)


@pytest.mark.parametrize(("width", "dtype"), [(12288, "float32"), (16384, "bfloat16")])
def test_backward_reads_a_long_row_from_memory_once(width, dtype):
    names = [kernel.code.name for kernel in layer_norm_kernels(4096, width, dtype)]

    assert names == ["anynorm_forward", "anynorm_backward", "anynorm_merge_sums"]


def image_kernels(function, shape, dtype, order):
    x, weight = dense(shape, dtype, order), dense(shape[1:2], dtype)
    specs = {"x": x, "weight": weight, "bias": weight}
    problem = Problem(Request(function, num_groups=32), specs)
    saved = problem.statistics_specs(problem.statistics)
    jobs = problem.forward(keep_stats=True), problem.backward(specs | saved | {"dy": x}, specs)
    return [each for job in jobs for each in sequence(planner.plan(job), 132, False).kernels]


@pytest.mark.parametrize("order", [None, (0, 2, 1)], ids=["contiguous", "last"])
@pytest.mark.parametrize("function", ["batch_norm", "instance_norm", "group_norm"])
def test_no_batch_or_spatial_size_is_computed_as_a_much_larger_one(function, order):
    # Just past the ends of size classes and of tiles.
    lengths = [43, 49, 65, 72, 129, 136, 257, 264, 513, 1025, 2056, 4097, 8200, 16385]
    for length, batch in zip(lengths, cycle([1, 3, 5, 17]), strict=False):
        for kernel in image_kernels(function, (batch, 320, length), "bfloat16", order):
            if "x" in kernel.arrays:
                tiling, where = kernel.tiling, (batch, length, kernel.code.name)
                fixed = [axis for axis in tiling.axes if not (axis.variable or axis.batched)]
                assert tiling.variable_padding <= 1.5, where
                assert prod(axis.padded / axis.size for axis in fixed) <= 1.15, where
