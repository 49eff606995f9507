"""Generated code stays inside its arrays, writes all of its outputs, and needs little else."""

import ctypes
import itertools
import math
import mmap
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from anynorm import Stats, backward, batch_norm, empty_cache, layer_norm, moments
from anynorm._arrays import numpy as numpy_kind
from anynorm._torch import compat
from tests.support import SWEEPS, broadcast_case, contiguous, fortran, sweep_case
from tests.support.coefficients import graph_norm
from tests.support.masks import MASKS, random_mask
from tests.support.segments import PACKED, packed_case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")

PAGE = mmap.PAGESIZE


class Guard:
    """Puts every array of a call, anynorm's own included, right against an inaccessible page."""

    def __init__(self):
        self.side, self._libc = None, ctypes.CDLL(None)

    def empty(self, shape, strides, dtype):
        """A dense array of NaNs, which show any element that is left unwritten."""
        nbytes = math.prod(shape) * dtype.itemsize
        usable = -(-nbytes // PAGE) * PAGE
        memory = np.frombuffer(mmap.mmap(-1, usable + PAGE), np.uint8)
        page, start = (0, PAGE) if self.side == "before" else (usable, usable - nbytes)
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert self._libc.mprotect(address, ctypes.c_size_t(PAGE), 0) == 0
        memory[start : start + nbytes] = 0xFF
        return np.ndarray(shape, dtype, memory, start, strides)

    def copy(self, value):
        if isinstance(value, Stats):
            return Stats(**self.copy(vars(value)))
        if isinstance(value, dict):
            return {name: self.copy(each) for name, each in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        array = self.empty(value.shape, value.strides, value.dtype)
        array[...] = value
        return array

    def run(self, fn, given, dy=None):
        """Forward and backward, with the page on either side."""
        dy = np.ones_like(given["input"]) if dy is None else dy
        for self.side in ("before", "after"):
            placed = self.copy(given)
            y, *sums, stats = fn(**placed, return_stats=True)
            assert isinstance(y.base.base.obj, mmap.mmap), "the output is not guarded"
            extra = {"grad_sum": self.copy(dy)} if sums else {}
            extra |= {} if "stats" in given else {"saved": stats}
            grads = backward(fn, self.copy(dy), **placed, **extra)
            for array in (y, *sums, *vars(stats).values(), *vars(grads).values()):
                assert not isinstance(array, np.ndarray) or np.isfinite(array).all()


@pytest.fixture
def guard(monkeypatch, scratch_from):
    guard = Guard()
    monkeypatch.setattr(numpy_kind, "_empty", lambda *layout: guard.empty(*layout[:3]))
    scratch_from(lambda nbytes: guard.empty((nbytes,), None, np.dtype(np.uint8)))
    return guard


# A step takes at most two vectors of 16 values.
TAILS = [
    *((n, 3) for n in range(1, 35)),
    *((19, n) for n in range(2, 35)),
    (20_003, 2),
    (3, 20_003),
]


@pytest.mark.parametrize(
    ("sweep", "dtype"),
    [
        *((sweep, dtype) for sweep in SWEEPS for dtype in ("float32", "bfloat16")),
        *((sweep, dtype) for sweep in ("layer", "group-last") for dtype in ("float64", "float16")),
    ],
)
def test_no_tail_reaches_past_its_array_or_is_left_unwritten(guard, sweep, dtype):
    for lane, run in TAILS:
        guard.run(*sweep_case(sweep, lane, run, dtype))


@pytest.mark.parametrize("sweep", SWEEPS)
def test_sums_that_are_redone_stay_inside_the_array(guard, sweep):
    for lane, run in TAILS[::3]:
        guard.run(*sweep_case(sweep, lane, run, spread=1e25))


@pytest.mark.parametrize("sweep", SWEEPS)
def test_fused_operands_stay_inside_their_arrays(guard, sweep):
    for lane, run in TAILS[1::3]:
        fn, given = sweep_case(sweep, lane, run)
        given |= {"pre_add": given["input"], "residual": given["input"], "weight_offset": 0.5}
        given |= {"activation": "leaky_relu", "negative_slope": given["bias"], "return_sum": True}
        guard.run(fn, given)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_gates_and_8_bit_outputs_stay_inside_their_arrays(guard, sweep):
    for lane, run in TAILS[1::3]:
        fn, given = sweep_case(sweep, lane, run)
        guard.run(fn, given | {"gate": given["input"], "pre_gate": given["input"]})
        for guard.side in ("before", "after"):
            scale = "row" if sweep == "layer" else 0.1
            fn(**guard.copy(given), out_dtype=np.int8, out_scale=scale)


@pytest.mark.parametrize("sweep", ["layer", "group", "group-last", "channels-first"])
def test_the_sums_of_broadcast_gradients_stay_inside_their_arrays(small_machine, guard, sweep):
    for lane, run in [*TAILS[1::3], (67, 301), (20_003, 2)]:
        guard.run(*broadcast_case(sweep, lane, run))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair != ("full", "float32")))
        for pair in itertools.product(MASKS, ["float32", "bfloat16"])
    ],
)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_no_tail_of_a_mask_reaches_past_its_array(guard, sweep, kind, dtype):
    for lane, run in TAILS:
        fn, given = sweep_case(sweep, lane, run, dtype)
        guard.run(fn, given | {"mask": random_mask(given["input"], kind)})


@pytest.mark.parametrize(("sweep", "layout"), [("layer", fortran), ("group-last", contiguous)])
def test_a_gradient_in_another_layout_stays_inside_its_array(guard, sweep, layout):
    for lane, run in TAILS[2::3]:
        fn, given = sweep_case(sweep, lane, run)
        guard.run(fn, given, dy=layout(given["input"]))


@pytest.mark.parametrize("sweep", ["layer", "group-last"])
def test_moments_and_given_statistics_stay_inside_their_arrays(guard, sweep):
    for lane, run in TAILS[::3]:
        fn, given = sweep_case(sweep, lane, run)
        for guard.side in ("before", "after"):
            stats = moments(fn, **guard.copy(given))
        guard.run(fn, given | {"stats": stats})


@pytest.mark.parametrize("sweep", SWEEPS)
def test_threads_stay_inside_their_scratch_memory(small_machine, guard, sweep):
    for lane, run in [*TAILS[::7], (3, 1024), (67, 301), (1031, 40), (20_003, 2)]:
        guard.run(*sweep_case(sweep, lane, run))


@pytest.mark.parametrize(
    ("sweep", "dtype"),
    [("group", "float32"), ("group-last", "float32"), ("group-last", "bfloat16")],
)
def test_a_kept_dz_stays_inside_dx_or_the_stash(guard, set_threads, sweep, dtype):
    set_threads(1)
    for lane, run in [*TAILS[::3], (40_003, 2), (3, 1237), (70, 1031)]:
        fn, given = sweep_case(sweep, lane, run, dtype)
        guard.run(fn, given | {"activation": "silu"})


@pytest.mark.parametrize("own", [False, True], ids=["shared", "own"])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "instance")) for k in PACKED]
)
def test_segments_stay_inside_their_arrays(set_threads, guard, kind, own):
    set_threads(3)
    for channels in range(2, 35):
        guard.run(*packed_case(kind, (0, 3, 1, 0, 18, 0), channels, own=own))
    guard.run(*packed_case(kind, (2, 0) * 40 + (9000, 3), 19, own=own))


def test_wrong_offsets_reach_no_kernel(guard):
    fn, given = packed_case("instance", (3, 4))
    for guard.side, wrong in itertools.product(("before", "after"), ([0, 8, 7], [0, -1, 7])):
        with pytest.raises(ValueError, match="segments falls"):
            fn(**guard.copy(given | {"segments": np.array(wrong)}))


@pytest.mark.parametrize(
    "sweep", [pytest.param(s, marks=[pytest.mark.slow] * (s != "group-last")) for s in SWEEPS]
)
def test_coefficients_stay_inside_their_arrays(guard, monkeypatch, sweep):
    """Only tensors have a backward pass here, so those get guarded memory too."""

    def empty(shape, strides, dtype):
        dtype = np.dtype(str(dtype).removeprefix("torch."))
        array = guard.empty(shape, [stride * dtype.itemsize for stride in strides], dtype)
        return torch.from_numpy(array)

    def guarded(array):
        return torch.from_numpy(guard.copy(array))

    def coefficients(stats):
        return [empty(t.shape, t.stride(), t.dtype).copy_(t) for t in graph_norm(stats)]

    monkeypatch.setattr(compat, "empty_strided_cpu", empty)
    for guard.side, (lane, run) in itertools.product(("before", "after"), TAILS[1::3]):
        fn, given = sweep_case(sweep, lane, run)
        leaves = {n: guarded(given[n]).requires_grad_() for n in ("input", "weight", "bias")}
        y = fn(**given | leaves, coefficients=coefficients)
        gradients = torch.autograd.grad(y, list(leaves.values()), guarded(given["input"]))
        assert all(each.isfinite().all() for each in (y, *gradients))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("sweep", ["batch", "batch-last"])
def test_running_statistics_stay_inside_their_arrays(guard, sweep, training):
    for lane in range(1, 35):
        _, given = sweep_case(sweep, lane, 3)
        given |= {"running_mean": given["bias"], "running_var": np.abs(given["weight"])}
        guard.run(batch_norm, given | {"training": training})


@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_gaps_between_the_rows_of_out_are_not_written(sweep):
    for lane in range(2, 35):
        fn, given = sweep_case(sweep, lane, 3)
        x = given["input"]
        inner = int(
            np.argmin([s if n > 1 else np.inf for n, s in zip(x.shape, x.strides, strict=True)])
        )
        memory = np.full_like(x, 7, shape=np.add(x.shape, np.arange(x.ndim) == inner))
        out, gaps = np.split(memory, [x.shape[inner]], inner)

        fn(**given, out=out)

        assert (gaps == 7).all()


@pytest.mark.parametrize(
    ("case", "sweep"),
    [*((sweep_case, s) for s in SWEEPS), (broadcast_case, "group"), (broadcast_case, "group-last")],
)
def test_scratch_memory_is_under_five_percent_of_a_large_input(
    monkeypatch, set_threads, scratch_from, case, sweep
):
    monkeypatch.setenv("ANYNORM_POOL_MB", "0")  # So that every result is a new allocation.
    empty_cache()
    set_threads(3)
    scratch_from(lambda nbytes: np.empty(nbytes + 64, np.uint8))
    fn, given = case(sweep, 512, 4096)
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


def test_a_tensor_whose_storage_was_shrunk_is_refused(fresh_calls):
    x = torch.ones(5, 8)[1:]
    x.untyped_storage().resize_(159)

    with pytest.raises(ValueError, match=r"needs 160 bytes of storage, but .* resized to 159"):
        layer_norm(x, 8)
