"""The kernels that masks and ranks add, on tiles small enough to be split and looped over."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from anynorm import backward, group_norm, instance_norm, layer_norm, moments, rms_norm
from anynorm._torch.ranks import distributed
from anynorm.testing import assert_close
from tests.support import SWEEPS, arguments, assert_same_bits, check, noise, sweep_case, values
from tests.support.masks import random_mask, with_mask

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.only("triton"),
    pytest.mark.usefixtures("small_tiles", "launched"),
]


def every_sweep(*quick):
    sweeps = [s if s in quick else pytest.param(s, marks=pytest.mark.slow) for s in SWEEPS]
    return pytest.mark.parametrize("sweep", sweeps)


def long_case(sweep, dtype="float32", **noise_options):
    lane, run = (1100, 2) if sweep in ("layer", "batch", "group") else (3, 275)
    return sweep_case(sweep, lane, run, dtype, **noise_options)


def late_mask(x):
    """Whole chunks are empty, and the next ones start with tiles that are."""
    mask, axis = random_mask(x, "full"), int(np.argmax(x.shape))
    mask.swapaxes(0, axis)[: x.shape[axis] * 5 // 9] = False
    return mask


@pytest.fixture
def one_rank(backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    name = "gloo" if backend.device_type == "cpu" else "nccl"
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@every_sweep("layer")
def test_a_split_reduction_finds_a_pivot_among_the_values_that_count(backend, sweep):
    fn, given = long_case(sweep, mean=1e6)
    x = given["input"]
    x += np.linspace(0, 9, x.size, dtype=x.dtype).reshape(x.shape)

    check(backend, fn, **with_mask(given, late_mask(x)))


@every_sweep("batch-last")
def test_a_split_reduction_takes_a_shared_mask(backend, sweep):
    fn, given = long_case(sweep, "bfloat16", mean=3)

    check(backend, fn, **with_mask(given, "shared"))


@pytest.mark.parametrize(("dtype", "spread"), [("float64", 1e150), ("float32", 1e-30)])
@pytest.mark.parametrize("center", [True, False])
def test_a_split_reduction_may_count_nothing(backend, center, dtype, spread):
    fn = instance_norm if center else rms_norm
    x = noise((2, 1, 600), dtype, spread=spread)
    mask = late_mask(x)
    mask[0] = False

    given = with_mask(arguments(fn, x, eps=0.0), mask)
    stats = check(backend, fn, **given | {"dy": None}, gradients=False, return_stats=True).stats

    assert [values(each)[0, 0] for each in (stats.count, stats.mean, stats.var)] == [0, 0, 0]


def test_a_constant_is_zero_across_masked_chunks(backend):
    x = noise((1, 2, 1100), mean=200.3, spread=0)
    given = with_mask({"input": x}, late_mask(x))

    assert not backend.run(group_norm, given["input"], 1, mask=given["mask"]).any()


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.slow)])
@every_sweep("layer", "group-last")
def test_the_two_halves_of_a_backward_make_the_whole(backend, one_rank, launched, sweep, masked):
    fn, given = sweep_case(sweep, *((300, 2) if sweep in ("layer", "group") else (3, 75)), mean=3)
    given |= {"activation": "silu", "residual": given["input"] / 4}

    check(backend, fn, **(with_mask(given, "full") if masked else given), process_group=one_rank)

    # Only a weight that varies along the loop summed first needs a pass of its own.
    passes = 2 if sweep in ("layer", "layer-transposed", "channels-first") else 1
    assert launched.count("backward_apply") == passes


def test_one_launch_merges_uneven_and_empty_ranks(backend, one_rank, launched, monkeypatch):
    x = noise((3, 41), "float64", mean=1e6)
    parts = [backend.array(part) for part in np.split(x, [1, 1, 20, 22], axis=1)]
    sent = []

    def all_gather(ours, group):
        """Each call plays the next rank, and the last gets what all of them sent."""
        sent.append(ours.clone())
        return torch.stack(sent + [torch.zeros_like(ours)] * (len(parts) - len(sent)))

    monkeypatch.setattr(distributed, "all_gather", all_gather)
    monkeypatch.setattr(distributed, "group_size", lambda group: len(parts))
    for part in parts:
        stats = backend(moments, layer_norm, part, part.shape[1], process_group=one_rank)

    assert (torch.as_tensor(stats.count) == 41).all()
    assert_close(stats.mean, x.mean(1))
    assert_close(stats.var, x.var(1), scale=1e6)
    assert launched[-3:] == ["merge_ranks", "forward", "merge_ranks"]


def test_a_saved_count_of_all_ranks_may_have_any_layout(backend, one_rank):
    x, dy = backend.place((noise((3, 40)), noise((3, 40), seed=1)))
    stats = backend(moments, layer_norm, x, 40, process_group=one_rank)
    count = backend.array(np.float32([40, 0, 40, 0, 40]))[::2]

    def gradient(saved):
        return backend(backward, layer_norm, dy, x, 40, saved=saved, process_group=one_rank).input

    assert_same_bits(gradient(replace(stats, count=count)), gradient(stats))


def test_the_halves_need_not_center(backend, one_rank):
    given = with_mask(arguments(rms_norm, noise((3, 40))), "full")

    check(backend, rms_norm, **given, process_group=one_rank)


def test_a_counted_update_walks_over_many_instances(backend):
    x, lengths = noise((9, 2, 5), "float64", mean=2), np.array([5, 0, 1, 3, 0, 0, 2, 1, 4])
    mask = (np.arange(5) < lengths[:, None])[:, None]
    running = backend.place((np.zeros(2), np.zeros(2)))

    backend(instance_norm, backend.array(x), *running, momentum=1.0, mask=backend.array(mask))

    clips = [clip[:, :n] for clip, n in zip(values(x), lengths, strict=True)]
    mean = np.mean([clip.mean(1) for clip in clips if clip.shape[1] > 0], 0)
    var = np.mean([clip.var(1, ddof=1) for clip in clips if clip.shape[1] > 1], 0)
    assert_close(running[0], mean)
    assert_close(running[1], var)
