"""What the tilings promise for every size. Nothing is compiled or run."""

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
