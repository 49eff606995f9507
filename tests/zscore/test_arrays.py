"""Arrays in memory."""

import itertools
import pickle
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import anynorm
from anynorm import zscore
from anynorm._zscore import blocks
from tests.support import cropped, every_other, flipped, fortran, unaligned

from .common import assert_near, assert_scipys, scipys, values

pytestmark = pytest.mark.filterwarnings("error")
slow = pytest.mark.slow
NAN, INF = np.nan, np.inf


@pytest.fixture(params=["whole", "pieces"])
def cut(request, monkeypatch):
    """Small arrays are taken in one piece, and also in many, as large ones are."""
    if request.param == "pieces":
        for name, limit in {"BLOCK_VALUES": 40, "MOST_SLICES": 9, "LEAST_SIDE_BY_SIDE": 4}.items():
            monkeypatch.setattr(blocks, name, limit)
        monkeypatch.setattr(blocks, "NAN_SAMPLES", 1)


def check(a, *args, **kwargs):
    assert_scipys(zscore(a, *args, **kwargs), a, *args, **kwargs)


@pytest.mark.parametrize("axis", [0, -1, None, (0, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_any_axes_with_and_without_nans(cut, axis, policy):
    for missing in (0, 0.01):
        check(values((11, 9, 13), missing=missing), axis, nan_policy=policy)


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_every_choice_of_axes_of_five(cut, dtype, policy):
    x = values((5, 1, 6, 7, 5), dtype, missing=0.003)
    for count in range(1, 6):
        for axes in itertools.combinations(range(5), count):
            check(x, axes, 1, policy)


@pytest.mark.parametrize("ddof", [1, 0.5, -1, 10, 11, 12])
def test_ddof_counts_only_what_is_there(cut, ddof):
    check(values((11, 20)), 0, ddof)
    check(values((11, 20), missing=0.05), 0, ddof, "omit")


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "uint8", "int16", "int64", "float64", ">f4", ">i2", "complex64", "longdouble"),
        *(pytest.param(name, marks=slow) for name in ("float16", ">c16", "clongdouble")),
    ],
)
def test_dtypes_are_scipys(cut, dtype):
    check(values((12, 30), dtype, mean=9) if dtype != "bool" else values((12, 30)) > 3)


@slow
def test_bfloat16_which_scipy_refuses_stays_bfloat16():
    x = values((12, 30), ml_dtypes.bfloat16)
    z = zscore(x)
    assert z.dtype == x.dtype
    np.testing.assert_allclose(z.astype(float), scipys(x.astype(float)), rtol=2**-8, atol=1e-12)


@pytest.mark.parametrize("dtype", ["complex128", "longdouble"])
def test_nans_are_omitted_from_other_kinds_of_number(cut, dtype):
    x = values((12, 30), dtype, missing=0.05)
    if x.dtype.kind == "c":
        x[0, 0] = complex(1, NAN)
    check(x, nan_policy="omit")
    assert np.array_equal(np.isnan(zscore(x, nan_policy="omit").real), np.isnan(x))


def test_long_double_keeps_its_digits():
    x = 1 + np.array([-64, 0, 64]) * np.finfo(np.longdouble).eps
    assert_near(zscore(x), np.array([-1, 0, 1]) * 1.5**0.5)


@pytest.mark.parametrize("layout", [fortran, cropped, every_other, flipped, unaligned])
def test_any_layout(cut, layout):
    check(layout(values((12, 9, 5), missing=0.01)), nan_policy="omit")
    check(layout(values((12, 9, 5))))


def test_the_result_has_the_inputs_memory_order_and_memory_of_its_own():
    x = np.asfortranarray(values((12, 30)))
    before, first = x.copy(), zscore(x)
    assert first.flags.f_contiguous and first.flags.writeable
    assert np.array_equal(x, before) and not np.shares_memory(first, zscore(x))


def test_a_read_only_file_and_a_broadcast_array(tmp_path):
    np.save(tmp_path / "x.npy", values((12, 30)))
    check(np.load(tmp_path / "x.npy", mmap_mode="r"))
    check(np.broadcast_to(values((12, 1)), (12, 30)))


@pytest.mark.parametrize(
    "a",
    [
        [1, 2, 4],
        ((1.0, 5), (2, 3), (7, 4)),
        range(5),
        pd.Series([1, 2, 4]),
        pd.DataFrame({"a": [1, 2, 4], "b": [1.0, 5.0, 2.0]}),
        xr.DataArray([[1.0, 5], [2, 3], [7, 4]], dims=("time", "place")),
    ],
    ids=lambda a: type(a).__name__,
)
def test_what_numpy_makes_an_array_of(a):
    check(a)


def test_a_table_with_columns_of_several_kinds_and_missing_values():
    table = pd.DataFrame({"a": [1, None, 4, 6], "b": [True, False, True, True]}).convert_dtypes()
    expected = scipys(table.to_numpy(float, na_value=NAN), nan_policy="omit")
    assert_near(zscore(table, nan_policy="omit"), expected)
    assert table["a"][1] is pd.NA


@pytest.mark.parametrize("missing", [None, NAN, pd.NA, "n/a"], ids=str)
def test_masked_objects_stay_masked_whatever_they_are(missing):
    column = np.ma.array([1, missing, 3], object, mask=[False, True, False])
    assert zscore(column).tolist() == [-1, None, 1]


def test_a_missing_time_is_a_nan():
    times = np.array([1, "NaT", 3], "timedelta64[s]")
    np.testing.assert_array_equal(zscore(times, nan_policy="omit"), [-1, NAN, 1])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (1,), (1, 3)], ids=str)
@pytest.mark.parametrize("axis", [0, None])
def test_empty_input_and_single_values(shape, axis):
    check(values(shape), axis)


def test_a_scalar():
    check(3.0, None)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_a_slice_without_a_z_score_is_nan_and_spoils_no_other(cut, dtype, axis, policy):
    count, one = 70, np.ones((), dtype)
    spoilt = [np.full(count, each, dtype) for each in (0, 0.1, -1e30, NAN, INF)]
    spoilt.append(np.where(np.arange(count) % 2, one, np.nextafter(one, 2 * one)))
    for place, value in itertools.product((0, 33, -1), (INF, -INF)):
        spoilt.append(values(count, dtype))
        spoilt[-1][place] = value
    for each in spoilt:
        x = values((5, count), dtype)
        expected = scipys(x.astype(float), 1)
        x[2], expected[2] = each, NAN
        x, expected = (x, expected) if axis else (x.T.copy(), expected.T)
        assert_near(zscore(x, axis, nan_policy=policy), expected)


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        ("float32", [-140, -100, -40, 0, 70, 120]),
        ("float64", [-1065, -700, -530, -300, 0, 300, 505, 1015]),
        ("complex128", [-700, 0, 700]),
    ],
)
@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=slow)])
def test_the_unit_does_not_matter(cut, dtype, exponents, axis):
    """Even where SciPy's squares overflow or underflow. Each slice has a unit of its own."""
    whole = np.round(8 * values((len(exponents), 90), dtype, mean=0))
    whole[:, :45] = 0  # Some pieces have only zeros.
    units = np.ldexp(1.0, exponents)[:, None]
    for policy, value in (("propagate", 1), ("omit", NAN)):
        whole[:, 50] = value
        x = (whole * units).astype(dtype)
        z = zscore(x if axis else x.T.copy(), axis, nan_policy=policy)
        exact = scipys(whole.astype(units.dtype if dtype == "float32" else dtype), 1, 0, policy)
        assert_near(z if axis else z.T, exact)


def test_a_large_mean_costs_no_accuracy(cut):
    check(values((300, 20), mean=1e5))


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("ddof", [0, 1])
def test_masked_values_do_not_count_and_stay_masked(cut, dtype, ddof):
    mask = values((14, 20)) > 3.8
    x = np.ma.array(np.where(mask, 9999, 9 * values((14, 20), mean=1)[::-1]), dtype, mask=mask)
    z, theirs = zscore(x, ddof=ddof), scipys(x, ddof=ddof)

    assert (type(z), z.dtype) == (type(theirs), theirs.dtype)
    assert np.array_equal(z.mask, theirs.mask) and not np.shares_memory(z.mask, x.mask)
    # On the masked array itself, SciPy 1.17 takes ddof from a count that has the masked values too.
    assert_near(z.filled(NAN), scipys(x.astype(float).filled(NAN), 0, ddof, "omit"))


def test_a_nan_counts_in_a_masked_array_only_where_it_is_not_masked():
    x = np.ma.array([[1, 1], [NAN, NAN], [3, 3]], mask=[[0, 0], [1, 0], [0, 0]], fill_value=-9)
    np.testing.assert_array_equal(zscore(x).filled(), [[-1, NAN], [-9, NAN], [1, NAN]])
    z = zscore(x, nan_policy="omit")
    np.testing.assert_array_equal(z.filled(), [[-1, -1], [-9, NAN], [1, 1]])
    assert zscore(x[:, 0], nan_policy="raise").tolist() == [-1, None, 1]
    assert zscore(list(x))[:, 0].tolist() == [-1, None, 1]


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_raise_refuses_what_scipy_refuses(cut, value, dtype):
    x = values((12, 30), dtype)
    check(x, nan_policy="raise")
    x[7, 22] = value
    for function in (zscore, scipys):
        with pytest.raises(ValueError, match="input contains nan values"):
            function(x, nan_policy="raise")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, np.exceptions.AxisError, "axis 2 is out of bounds"),
        ({"axis": (0, -2)}, ValueError, "must not name an axis twice"),
        ({"axis": "time"}, TypeError, "axis='time' must be an integer"),
        ({"ddof": "1"}, TypeError, "ddof='1' must be a number"),
        ({"nan_policy": "skip"}, ValueError, "nan_policy='skip' must be"),
        ({"a": ["one", "two"]}, TypeError, "a has dtype <U3, but must hold numbers"),
        ({"a": pd.DataFrame({"a": [1, 2], "name": ["x", "y"]})}, TypeError, "numbers only.*'x'"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=f"zscore: .*{message}"):
        zscore(**{"a": np.ones((2, 2))} | arguments)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "missing"),
    [
        ((3, 4_000_000), 0, "float32", 0),
        ((3000, 4000), 0, "float32", 0.01),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((4_000_000, 3), 1, "float32", 0.01),
                ((3000, 4000), None, ">f4", 0.01),
                ((60, 50, 40, 100), (0, 2), "float32", 0),
                ((3000, 4000), 0, "float64", 0.01),
                ((6000, 4000), 1, "float16", 0.01),
            ]
        ),
    ],
)
def test_temporary_arrays_are_small(shape, axis, dtype, missing):
    x = np.resize(values(10007, dtype, missing=missing), shape).astype(dtype, copy=False)
    anynorm.empty_cache()
    tracemalloc.start()
    z = zscore(x, axis, nan_policy="omit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert z.nbytes <= peak < 1.25 * z.nbytes


def test_it_pickles_by_its_public_name():
    assert b"_zscore" not in pickle.dumps(zscore)
    assert pickle.loads(pickle.dumps(zscore)) is zscore


def test_it_imports_none_of_the_libraries_that_it_serves():
    program = """
import sys, anynorm
anynorm.zscore([])
assert not {"scipy", "pandas", "xarray", "dask", "distributed"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
