"""What the CPU back end chooses by size: tasks for many cores, non-temporal stores, and folds."""

from math import prod

import numpy as np
import pytest

from anynorm import backward, explain, group_norm, layer_norm, standardize
from anynorm._bench import cases
from tests.support import assert_same_bits, channels_last, check, evaluate, noise, sweep_case

pytestmark = pytest.mark.only("cpu", "numpy")


@pytest.fixture
def shares_on_64_cores(monkeypatch, fresh_calls):
    """From a workload to the number of threads that each of its kernels would keep busy."""
    from anynorm._backends.cpu import launch
    from anynorm._backends.cpu.tiling.geometry import Step
    from anynorm._bench import data, ours  # A GPU machine may lack llvmlite.

    shares = []

    def record(routine, plan, *rest):
        shares.append(launch.Schedule(launch.choose_tiling(plan), 64).shares[Step.MAIN])

    monkeypatch.setattr(launch, "launch", record)
    monkeypatch.setattr(launch, "SYMBOLIC_SIZES", False)
    monkeypatch.setattr(launch, "update", lambda *args: None)

    def count(case):
        shares.clear()
        fresh_calls()
        # Nothing runs, so these pages are never touched.
        arrays = {n: data.empty(s, case.dtype, case.order(n)) for n, s in case.operands.items()}
        ours.numpy_step(case, arrays).run()
        assert len(shares) == (2 if case.backward else 1)
        return shares

    return count


def test_every_memory_sized_workload_has_work_for_64_cores(backend, shares_on_64_cores):
    for case in cases.select(["memory"]):
        assert set(shares_on_64_cores(case)) == {64}, case


def test_every_cache_sized_workload_has_work_for_the_cores_that_it_repays(
    backend, shares_on_64_cores
):
    from anynorm._backends.cpu.tiling.schedule import SHARE_VALUES

    for case in cases.select(["cache"]):
        repaid = min(64, prod(case.shape) // SHARE_VALUES)
        first, *rest = shares_on_64_cores(case)
        assert first >= repaid * 2 / 3, case
        # Every task of a backward along rows has its own copy of the parameter gradients.
        least = repaid / 3 if case.by_row else repaid * 2 / 3
        assert all(shares >= least for shares in rest), case


@pytest.mark.parametrize(
    ("sweep", "dtype", "lane", "run"),
    [
        # An odd length starts each of 17 rows at another place in a vector.
        ("layer", "float32", 131, 17),
        ("batch", "float32", 1027, 17),
        *((sweep, "bfloat16", 4099, 17) for sweep in ("layer", "batch")),
        # Transposed into rows of whole cache lines, and into others.
        *(("layer-transposed", "float32", 208, run) for run in (96, 104)),
    ],
)
def test_outputs_at_any_alignment_may_bypass_the_caches(backend, request, sweep, dtype, lane, run):
    fn, given = sweep_case(sweep, lane, run, dtype)
    dy = noise(given["input"].shape, dtype, seed=1)
    expected = check(backend, fn, dy=dy, **given).arrays()

    request.getfixturevalue("small_machine")

    assert "stores past the cache" in explain(fn, **given)
    for name, array in evaluate(backend, fn, dy=dy, **given).arrays().items():
        assert_same_bits(array, expected[name], name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("channels", "groups"), [(32, 2), (96, 2), (2048, 1), (16, 1)])
def test_groups_of_whole_vectors_are_right(backend, channels, groups, dtype):
    # Each channel has a mean of its own, so that a lane left out of the fold would show.
    x = noise((2, channels, 16, 8)) + 3 * noise((channels, 1, 1), seed=1)
    weight, bias = (noise((channels,), dtype, seed=seed) for seed in (2, 3))

    check(backend, group_norm, channels_last(x.astype(weight.dtype)), groups, weight, bias)


def test_parameter_gradients_of_very_many_equal_rows_lose_nothing(backend):
    # Equal terms all round one way. With a weight for each of two rows, every row is an addition.
    x = np.broadcast_to(noise((2, 3)), (100_000, 2, 3)).copy()
    dy, weight = np.full_like(x, 0.3), noise((2, 3), seed=1)

    for fn, axes, parameter in ((layer_norm, 3, weight[0]), (standardize, -1, weight)):
        found = backward(fn, dy, x, axes, parameter, parameter).bias
        np.testing.assert_allclose(found, dy.sum(dtype=np.float64) / parameter.size, rtol=5e-6)


@pytest.mark.parametrize("shape", [(4080, 8, 256), (16320, 2, 256)], ids=str)
@pytest.mark.parametrize("own", [True, False], ids=["own weights", "shared weights"])
def test_small_gradients_after_a_large_one_are_not_lost(backend, shape, own):
    # Each is just under half a unit in the last place of the first. The gaps keep the loops apart.
    x = noise((shape[0], shape[1] + 1, shape[2]), "bfloat16")[:, 1:]
    dy, weight = np.full_like(x, 5.9e-8 if own else 2.9e-8), np.ones(shape[2 - own :], np.float32)
    dy[0] = 1 if own else 0.5

    found = backward(standardize, dy, x, 2, weight, weight).bias

    np.testing.assert_allclose(found, dy.sum(0 if own else (0, 1), np.float64), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sweep", ["batch-last", "group-last"])
def test_the_pixels_left_over_from_joined_lines_count_like_the_others(backend, sweep, dtype):
    # A prime count of pixels, of which the last are far out, so that a wrong weight would show.
    for channels in (2, 3, 16, 24):
        fn, given = sweep_case(sweep, channels, 1237, dtype)
        given["input"][:, :, -5:] += 30
        check(backend, fn, **given)


def test_a_misspelt_word_of_the_geometry_fails_at_once():
    pytest.importorskip("llvmlite")
    from anynorm._backends.cpu.tiling.geometry import Geometry

    geometry = Geometry({})
    geometry.loop("run").size = 3

    assert geometry.loop("run").size == 3
    for words in (geometry, geometry.loop("run"), geometry.gradients):
        with pytest.raises(AttributeError, match="sise"):
            words.sise = 3
        with pytest.raises(AttributeError, match="sise"):
            _ = words.sise
