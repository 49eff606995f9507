"""Changing batch and spatial sizes: few kernels, no new trace, and the right results."""

import random
from itertools import product

import pytest
import torch

from anynorm import batch_norm, group_norm, instance_norm
from anynorm._backends.triton import launch
from anynorm._backends.triton.numbers import NumberTrace, minimum
from anynorm._backends.triton.tuning.classes import size_class
from anynorm._dispatch import cache
from benchmarks.gpu import shapes
from benchmarks.gpu.launches import intercepted
from tests.support import arguments, assert_same_bits, channels_last, check, evaluate, noise


def on_the_interpreter(test):
    for mark in (pytest.mark.interpreter, pytest.mark.only("triton")):
        test = mark(test)
    return pytest.mark.usefixtures("launched")(test)


def quick_or_slow(workload):
    is_quick = workload.dtype == torch.float16 and not workload.channels_last
    return workload if is_quick else pytest.param(workload, marks=pytest.mark.slow)


@pytest.mark.parametrize("workload", list(map(quick_or_slow, shapes.workloads())), ids=str)
def test_changing_shapes_compile_few_kernels(workload):
    assert 0 < shapes.count(workload).kernels <= workload.most_kernels


def test_a_new_shape_in_a_known_class_is_not_traced():
    sizes = product((14, 15, 16), (200, 216, 248))
    steps = [[shapes.Layer("batch", (batch, 32, length))] for batch, length in sizes]

    found = shapes.count(shapes.Workload("", steps, 0, trains=True, dtype=torch.float16))

    assert found.traces == 2  # Forward and backward.


@pytest.mark.parametrize(
    ("norm", "last"),
    [
        ("batch", False),
        ("instance", False),
        pytest.param("batch", True, marks=pytest.mark.slow),
        pytest.param("layer", False, marks=pytest.mark.slow),
    ],
)
def test_a_shape_is_launched_alike_whatever_came_before_it(monkeypatch, norm, last):
    """Arguments that an earlier trace gives for it must be those of a trace of its very sizes."""
    rng, launches = random.Random(0), []
    sizes = [(rng.randint(1, 40), rng.randint(2, 40), rng.randint(1, 60)) for _ in range(25)]
    layers = [
        shapes.Layer(norm, (n, h, w, 48) if norm == "layer" else (n, 48, h, w)) for n, h, w in sizes
    ]
    workload = shapes.Workload("", [], 0, norm != "instance", torch.float16, last)

    def load(sequence):
        kernels = [(each.code, each.programs, each.numbers) for each in sequence.kernels]
        return lambda *given: launches.append((kernels, sequence.scratch))

    def launches_of(layer):
        launches.clear()
        shapes.call_of(layer, workload)()
        return launches.copy()

    with intercepted(load):
        in_turn = [launches_of(layer) for layer in layers]
        monkeypatch.setattr(launch, "SYMBOLIC_SIZES", False)
        cache.clear()
        assert [launches_of(layer) for layer in layers] == in_turn
    assert all(in_turn)


def test_a_trace_holds_only_for_sizes_that_meet_its_conditions():
    trace = NumberTrace([10, 3])
    length, width = trace.sizes
    assert length > 8
    assert f"{width}" == "3"  # As when a size is written into a kernel.

    evaluate_at = trace.function((minimum(length // 4, 5) * width, 1 / length))

    assert [evaluate_at(16, 3), evaluate_at(40, 3)] == [(12, 1 / 16), (15, 1 / 40)]
    assert [evaluate_at(8, 3), evaluate_at(16, 4)] == [None, None]


def test_a_size_class_is_less_than_one_and_a_half_times_its_least():
    for size in range(2, 5000):
        least, most = size_class(size)
        assert least <= size <= most <= 1.5 * size


@on_the_interpreter
@pytest.mark.parametrize("lengths", [(65, 96), (97, 128), (776, 1024)], ids=str)
def test_one_kernel_is_right_at_both_ends_of_its_class(backend, lengths):
    for length in lengths:
        check(backend, instance_norm, **arguments(instance_norm, noise((1, 2, length), mean=1e3)))


@on_the_interpreter
@pytest.mark.parametrize("training", [pytest.param(True, marks=pytest.mark.slow), False])
def test_batch_norm_is_right_as_its_batch_and_pixels_change(backend, small_tiles, training):
    """Aligned and odd rows, one image, and more samples than pixels."""
    running = {"running_mean": noise(15), "running_var": noise(15) ** 2, "training": training}
    for batch, pixels in ((3, 28), (2, 44), (1, 44), (3, 19), (7, 3), (9, 5)):
        given = arguments(batch_norm, noise((batch, 15, pixels), mean=100), activation="silu")

        check(backend, batch_norm, **given | running)


@on_the_interpreter
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["contiguous", "last"])
def test_a_sample_keeps_its_bits_whatever_shapes_came_before(backend, layout):
    x = layout(noise((3, 4, 9, 9), mean=3))
    evaluate(backend, group_norm, layout(noise((2, 4, 9, 10))), 2)

    batch = evaluate(backend, group_norm, x, 2, dy=x).arrays()
    alone = evaluate(backend, group_norm, x[2:], 2, dy=x[2:]).arrays()

    for name in ("y", "dinput"):
        assert_same_bits(alone[name], batch[name][2:], name)
