"""Packed inputs: every chunk, merge and search, on small tiles with each access checked."""

import numpy as np
import pytest
import torch

import anynorm
from anynorm._backends.executor import Executor
from benchmarks.gpu.launches import intercepted
from tests.support import assert_same_bits, check, evaluate, noise
from tests.support.segments import PACKED, offsets, packed_case

from . import emulator

# With small tiles a chunk has 16 or 32 rows. Some segments start or end where a window does.
LENGTHS = (0, 32, 3, 0, 29, 70, 1, 0)


def kinds(*quick):
    return [
        each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in PACKED
    ]


@pytest.mark.interpreter
@pytest.mark.only("triton")
@pytest.mark.parametrize(
    ("kind", "own", "merges"),
    [
        ("instance", False, {"merge_segments": 2, "merge_segment_sums": 2, "sum_blocks": 1}),
        ("group", True, {"merge_segments": 3, "merge_segment_sums": 5}),
        ("layer", True, {"merge_segment_sums": 2}),
    ],
)
def test_each_tier_of_lengths_is_merged(backend, small_tiles, launched, kind, own, merges):
    fn, given = packed_case(kind, LENGTHS, channels=6, own=own, mean=1e4)
    x = given["input"]
    x += np.linspace(0, 9, x.size, dtype=x.dtype).reshape(x.shape)  # Each chunk has another mean.

    check(backend, fn, **given)

    assert {name: launched.count(name) for name in merges} == merges


@pytest.mark.interpreter(slow=True)
@pytest.mark.only("triton")
@pytest.mark.parametrize("own", [False, True], ids=["shared", "own"])
@pytest.mark.parametrize("kind", ["layer", "instance"])
def test_segments_may_have_long_rows(backend, small_tiles, launched, kind, own):
    fn, given = packed_case(kind, (2, 0, 5), channels=300, own=own)

    check(backend, fn, **given, activation="silu")

    assert "backward_apply" in launched


@pytest.mark.interpreter
@pytest.mark.only("triton")
@pytest.mark.parametrize("kind", kinds("instance"))
def test_a_segment_of_many_chunks_keeps_its_bits_in_a_batch(backend, small_tiles, launched, kind):
    fn, given = packed_case(kind, (5, 75, 2), channels=6, own=True, mean=3)
    dy, rows = noise(given["input"].shape, seed=9), slice(5, 80)
    together = evaluate(backend, fn, dy=dy, **given).arrays()
    given |= {name: given[name][1:2] for name in ("weight", "bias") if name in given}
    given |= {"input": given["input"][rows], "segments": offsets([75])}

    for name, alone in evaluate(backend, fn, dy=dy[rows], **given).arrays().items():
        is_by_row = len(together[name]) == len(dy)
        assert_same_bits(alone, together[name][rows if is_by_row else slice(1, 2)], name)


@pytest.mark.interpreter
@pytest.mark.only("triton")
@pytest.mark.parametrize("launched", ["may race"], indirect=True)
@pytest.mark.parametrize(
    "wrong",
    [
        [70, -(2**63), 2**63 - 1, 33],
        pytest.param([2**32, 2**31, 69, 70], marks=pytest.mark.slow),
        pytest.param([-5, 71, 0, 200], marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", kinds("group", "layer"))
def test_wrong_offsets_stay_inside_the_arrays(
    backend, small_tiles, launched, monkeypatch, kind, wrong
):
    if backend.device == emulator.DEVICE:
        pytest.skip(
            "segments that overlap write the same rows, which the emulator takes for a fault"
        )
    monkeypatch.setattr(Executor, "reads_on_host", False)  # As on a GPU, where nothing checks them.
    fn, given = packed_case(kind, (30, 30, 10), channels=6, own=True)

    evaluate(backend, fn, dy=given["input"], **given | {"segments": np.array(wrong)})

    assert "merge_segment_sums" in launched


def train(lengths):
    x = torch.empty(sum(lengths), 128, requires_grad=True)
    weight, cuts = torch.ones(128, requires_grad=True), torch.from_numpy(offsets(lengths))
    y = anynorm.instance_norm(x, weight=weight, segments=cuts, backend="triton")
    torch.autograd.grad(y, (x, weight), y.detach())


BATCHES = {"huge": [300_000], "tiny": [3] * 100_000, "both": [1, 2] * 50_000 + [150_000]}


@pytest.mark.parametrize("batch", BATCHES)
def test_programs_and_scratch_grow_with_the_rows_and_the_segments(batch):
    lengths, loaded = BATCHES[batch], []

    with intercepted(lambda sequence: loaded.append(sequence) or (lambda *arguments: None)):
        train(lengths)

    chunks = len(lengths) + sum(lengths) // 128
    for sequence in loaded:
        assert {each.programs for each in sequence.kernels if "x" in each.arrays} == {chunks}
        assert max(each.programs for each in sequence.kernels) == chunks
        assert sequence.scratch_bytes <= 1.1 * (16 * chunks + 8 * len(lengths)) * 128
    assert len(loaded) == 2


def test_changing_batches_of_graphs_compile_few_kernels():
    rng, codes = np.random.default_rng(0), []

    def load(sequence):
        codes.extend(kernel.code for kernel in sequence.kernels)
        return lambda *arguments: None

    with intercepted(load):
        for graphs in rng.integers(8, 200, 20):
            train(rng.integers(25, 800, graphs))

    assert len(set(codes)) <= 10
