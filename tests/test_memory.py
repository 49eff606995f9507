"""Generated code stays inside its arrays, writes all of its outputs, and needs little else."""

import ctypes
import mmap
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from anynorm import backward, batch_norm
from anynorm._arrays import numpy as numpy_kind
from anynorm._cpu import launch
from support import DTYPES, SWEEPS, sweep_case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")

PAGE = mmap.PAGESIZE


def guarded(shape, strides, dtype, side):
    """A dense array of NaNs, with an inaccessible page right before or after it."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    usable = -(-nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * PAGE), np.uint8)
    memory[:] = 0xFF
    for page in (0, PAGE + usable):
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), 0) == 0
    return np.ndarray(shape, dtype, memory, PAGE + (usable - nbytes) * (side == "after"), strides)


@pytest.fixture(params=["before", "after"])
def guard(request, monkeypatch, fresh_calls):
    """Guard every array that anynorm allocates, and return a function that guards the others."""

    def allocator(spec, device):
        dtype = DTYPES[spec.dtype]
        strides = [stride * dtype.itemsize for stride in spec.strides]
        return lambda: guarded(spec.shape, strides, dtype, request.param)

    def copy(value):
        if isinstance(value, dict):
            return {name: copy(each) for name, each in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        array = guarded(value.shape, value.strides, value.dtype, request.param)
        array[...] = value
        return array

    monkeypatch.setattr(numpy_kind, "allocator", allocator)
    # Only Python's threads take their scratch memory from NumPy.
    scratch = SimpleNamespace(
        uint8=np.uint8,
        empty=lambda size, dtype: guarded(size, None, np.dtype(dtype), request.param),
    )
    monkeypatch.setattr(launch, "np", scratch)
    return copy


def assert_all_written(*arrays):
    for array in arrays:
        assert array is None or np.isfinite(array.astype(np.float32)).all()


def run_guarded(guard, fn, given):
    given = guard(given)
    y, *sums, stats = fn(**given, return_stats=True)
    assert isinstance(y.base.base.obj, mmap.mmap), "the output is not guarded"
    dy = np.ones_like(given["input"])
    grads = backward(fn, guard(dy), **given, saved=stats, grad_sum=guard(dy) if sums else None)
    assert_all_written(y, *sums, stats.mean, stats.var, *vars(grads).values())


TAILS = [
    *((n, 3) for n in range(1, 41)),
    *((19, n) for n in range(2, 41)),
    (20_003, 2),
    (3, 20_003),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_no_tail_reaches_past_its_array_or_is_left_unwritten(guard, sweep, dtype):
    for lane, run in TAILS:
        run_guarded(guard, *sweep_case(sweep, lane, run, dtype))


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("sweep", ["layer", "group-last"])
def test_no_tail_of_the_other_dtypes_reaches_past_its_array(guard, sweep, dtype):
    for lane, run in TAILS:
        run_guarded(guard, *sweep_case(sweep, lane, run, dtype))


@pytest.mark.parametrize("sweep", SWEEPS)
def test_sums_that_are_redone_stay_inside_the_array(guard, sweep):
    for lane, run in TAILS[::3]:
        fn, given = sweep_case(sweep, lane, run, spread=1e25)
        y, _ = fn(**guard(given), return_stats=True)
        assert_all_written(y)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_fused_operands_stay_inside_their_arrays(guard, sweep):
    for lane, run in TAILS[1::3]:
        fn, given = sweep_case(sweep, lane, run)
        given |= {"pre_add": given["input"], "residual": given["input"], "weight_offset": 0.5}
        given |= {"activation": "leaky_relu", "negative_slope": given["bias"], "return_sum": True}
        run_guarded(guard, fn, given)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_threads_stay_inside_their_scratch_memory(guard, python_threads, small_machine, sweep):
    for lane, run in [*TAILS[::7], (3, 1024), (67, 301), (1031, 40), (20_003, 2)]:
        run_guarded(guard, *sweep_case(sweep, lane, run))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("sweep", ["batch", "batch-last"])
def test_running_statistics_stay_inside_their_arrays(guard, sweep, training):
    for lane in range(1, 41):
        _, given = sweep_case(sweep, lane, 3)
        given |= {"running_mean": given["bias"], "running_var": np.abs(given["weight"])}
        run_guarded(guard, batch_norm, given | {"training": training})


@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_gaps_between_the_rows_of_out_are_not_written(sweep):
    for lane in range(2, 41):
        fn, given = sweep_case(sweep, lane, 3)
        x = given["input"]
        inner = int(
            np.argmin([s if n > 1 else np.inf for n, s in zip(x.shape, x.strides, strict=True)])
        )
        memory = np.full_like(x, 7, shape=np.add(x.shape, np.arange(x.ndim) == inner))
        out, gaps = np.split(memory, [x.shape[inner]], inner)

        fn(**given, out=out)

        assert (gaps == 7).all()


@pytest.mark.parametrize("sweep", SWEEPS)
def test_scratch_memory_is_under_five_percent_of_a_large_input(python_threads, sweep):
    fn, given = sweep_case(sweep, 512, 4096)
    x = given["input"]

    def scratch(call):
        call()  # Compiling takes memory too.
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - x.nbytes, result

    forward, (y, stats) = scratch(lambda: fn(**given, return_stats=True))
    gradient, _ = scratch(lambda: backward(fn, y, **given, saved=stats))

    assert 0 < forward < 0.05 * x.nbytes
    assert 0 < gradient < 0.05 * x.nbytes
