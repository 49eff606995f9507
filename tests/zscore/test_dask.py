"""Dask arrays."""

import subprocess
import sys
import threading
import time
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

from anynorm import zscore
from tests.support.checkout import ROOT

from .common import assert_near, assert_scipys, scipys, values

CHUNKS = (2, 0, 3, 2, 2, 2, 2), (5, 4), (13,)
X = values((13, 9, 13), missing=0.01)

# Ways in which an array comes about. They give different kinds of graph.
PIPELINES = {
    "stored": lambda x: x,
    "elementwise": lambda x: 2 * x + 1,
    "sliced": lambda x: (x + 1)[1:, ::2],
    "partly stored": lambda x: da.concatenate([x, x + 1]),
    "rechunked": lambda x: (x + 1).rechunk((4, 3, 13)),
    "reduced": lambda x: x - da.nanmean(x, axis=1, keepdims=True),
    "delayed": lambda x: da.stack(
        [da.from_delayed(dask.delayed(np.negative)(each), each.shape, each.dtype) for each in X]
    ),
    "random": lambda x: da.random.default_rng(0).standard_normal(x.shape, chunks=4),
    "persisted": lambda x: (x + 1).persist(),
    "persisted below": lambda x: (x + 1).persist()[1:] * 2,
}


@pytest.fixture(params=["held", "computed twice"])
def size(request):
    with dask.config.set({"array.chunk-size": "128MiB" if request.param == "held" else "1B"}):
        yield


def check(lazy, *args, **kwargs):
    z = zscore(lazy, *args, **kwargs)
    assert isinstance(z, da.Array) and z.chunks == lazy.chunks
    z.dask.validate()
    found = z.compute()
    assert found.dtype == z.dtype
    assert_scipys(found, lazy.compute(), *args, **kwargs)


@pytest.mark.parametrize("axis", [0, 2, None, (0, 2)], ids=str)
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_statistics_are_merged_over_the_chunks(size, axis, policy):
    check(da.from_array(X, CHUNKS) + 1, axis, 1, policy)


@pytest.mark.parametrize("name", PIPELINES)
def test_an_array_may_come_about_in_any_way(size, name):
    check(PIPELINES[name](da.from_array(X, (3, 5, 13))), nan_policy="omit")


@pytest.mark.parametrize("dtype", ["uint8", ">f4", "complex128"])
def test_dtypes_are_scipys(size, dtype):
    check(da.from_array(values((13, 20), dtype, mean=9), 5).map_blocks(np.copy))


def test_chunks_in_very_different_units_merge():
    x = values((12, 20), "float64") * np.repeat([0, 1e-250, 1e-252, 1e-290], 3)[:, None]
    for unit in (1, 2.0**900):
        z = zscore(da.from_array(x * unit * unit, (3, 20))).compute()
        assert_near(z, scipys(x * 2.0**830))


def test_masked_chunks_give_masked_chunks(size):
    z = zscore(da.ma.masked_invalid(da.from_array(X, CHUNKS))).compute()
    assert np.array_equal(z.mask, np.isnan(X))
    assert_near(z.filled(np.nan), scipys(X.astype(float), nan_policy="omit"))


def test_the_sizes_of_the_chunks_need_not_be_known():
    x = da.from_array(X.ravel(), 200)
    assert_scipys(zscore(x[x > 3]).compute(), X[X > 3])


def test_nothing_is_computed_or_refused_before_it_is_asked_for():
    z = zscore(da.from_array(X, CHUNKS), nan_policy="raise")
    with pytest.raises(ValueError, match="contains nan values"):
        z.compute()


def test_it_is_computed_together_with_its_input_and_with_another_z_score(size):
    x = da.from_array(X, CHUNKS) + 1
    plain, first, second = dask.compute(x, zscore(x), zscore(zscore(x, 1), ddof=1))
    assert_scipys(first, plain)
    assert_scipys(second, zscore(x, 1).compute(), ddof=1)


def test_xarray_keeps_its_labels_and_stays_lazy():
    array = xr.DataArray(X, dims=("time", "y", "x")).chunk(time=4)
    z = array.copy(data=zscore(array.data, array.get_axis_num("time")))
    assert z.chunks == array.chunks
    assert_scipys(z.values, X)


def test_an_array_that_does_not_repeat_itself_is_refused_if_it_is_computed_twice():
    generator = np.random.default_rng(0)
    x = da.map_blocks(lambda: 1e3 + generator.random(50), chunks=((50,) * 4,), dtype=float)
    assert zscore(x).std().compute() == pytest.approx(1)
    with dask.config.set({"array.chunk-size": "1B"}), pytest.raises(RuntimeError, match="persist"):
        zscore(x).compute()


@pytest.mark.parametrize("columns", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_few_chunks_are_in_memory_at_once_even_while_one_is_slow(scheduler, columns):
    alive, reads, most, lock = weakref.WeakValueDictionary(), Counter(), [0], threading.Lock()

    def read(block_id):
        if block_id == (20, 0) and not reads[block_id]:
            time.sleep(0.2)
        with lock:
            reads[block_id] += 1
            alive[block_id, reads[block_id]] = chunk = values((5, 20), mean=block_id[0])
            most[0] = max(most[0], len(alive))
        return chunk

    x = da.map_blocks(read, chunks=((5,) * 40, (20,) * columns), meta=np.empty((0, 0), "f4"))
    with dask.config.set({"array.chunk-size": "1kB"}, scheduler=scheduler, num_workers=2):
        assert zscore(x[1:]).std().compute() == pytest.approx(1)
    assert set(reads.values()) == {2} and most[0] <= 8


@pytest.mark.slow
def test_other_processes(size):
    with dask.config.set(scheduler="processes", num_workers=2):
        check(da.from_array(X, CHUNKS) + 1, nan_policy="omit")


@pytest.mark.slow
def test_a_local_cluster():
    from dask.distributed import Client

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=2, **addresses):
        x = da.from_array(X, (3, 5, 13))
        arrays = [pipeline(x) for pipeline in PIPELINES.values()]
        arrays.append((x + 1).rechunk((4, 3, 5), method="p2p"))
        with dask.config.set({"array.chunk-size": "1B"}):
            for array in arrays:
                check(array, nan_policy="omit")


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_the_example_takes_a_fraction_of_its_arrays_size(scheduler):
    # On Linux a process's peak starts at its parent's size, so a small parent goes between.
    parent = [sys.executable, "-c", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"]
    command = [*parent, sys.executable, ROOT / "examples/large_zscore.py", "--gigabytes=3"]
    lines = subprocess.check_output([*command, "--scheduler", scheduler], text=True).splitlines()
    assert float(lines[-2].split()[-1]) < 1e-6
    assert float(lines[-1].split()[2]) < 700
