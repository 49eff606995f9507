"""One cache entry serves every size of a layout, and gives what an entry of that size would."""

import itertools
import operator
import random

import numpy as np
import pytest
import torch

import anynorm
from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from anynorm._dispatch import cache
from anynorm._symbolic.routine import Routine
from anynorm._symbolic.sizes import substitute
from anynorm.testing import assert_close
from tests.support import (
    assert_same_bits,
    channels_last,
    contiguous,
    cropped,
    evaluate,
    expanded,
    flipped,
    noise,
    strides,
)

pytestmark = pytest.mark.only("cpu")


def entries():
    return sum(map(len, cache._ENTRIES.values()))


def case(fn, shape, layout):
    """The arguments of a call, with a residual that broadcasts."""
    channels = shape[-1] if fn in (layer_norm, rms_norm) else shape[1]
    given = {"input": layout(noise(shape)), "weight": noise(channels, seed=1)}
    if fn in (layer_norm, rms_norm):
        return given | {"normalized_shape": (channels,)}
    if fn is standardize:
        return given | {"axes": (1, 3), "weight": noise((channels, 1, 1), seed=1)}
    if fn is group_norm:
        groups = next(count for count in (3, 2, 1) if channels % count == 0)
        return given | {"num_groups": groups, "residual": noise((shape[0], channels, 1, 1), seed=2)}
    running = {"running_mean": noise(channels, seed=2), "running_var": noise(channels, mean=9)}
    return given | running | ({"training": True} if fn is batch_norm else {})


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [batch_norm, instance_norm, group_norm, layer_norm, rms_norm])
def test_new_sizes_add_no_entry(backend, fresh_calls, fn, layout):
    def run(*shape):
        evaluate(backend, fn, **case(fn, shape, layout), dy=layout(noise(shape)))

    run(2, 12, 5, 7)
    before = entries()

    for shape in [(3, 12, 5, 7), (9, 18, 4, 6), (2, 8, 61, 3), (5, 300, 11, 13)]:
        run(*shape)

    assert entries() == before


def test_new_sizes_add_no_entry_under_autograd_or_in_a_slice(fresh_calls):
    memory, counts = torch.randn(4, 50, 3 * 20), []
    for batch, length, width in [(2, 5, 7), (3, 9, 20), (4, 31, 11), (2, 49, 3)]:
        x, weight = memory[:batch, :length, 20 : 20 + width], torch.ones(width, requires_grad=True)
        rms_norm(x, width, weight).sum().backward()
        counts.append(entries())

    assert counts == [2] * 4


@pytest.mark.parametrize("layout", [contiguous, channels_last, cropped, expanded, flipped])
@pytest.mark.parametrize("fn", [batch_norm, group_norm, layer_norm, standardize])
@pytest.mark.only("numpy")
def test_no_earlier_call_changes_a_result(backend, fresh_calls, fn, layout):
    # Few sizes, so that axes are often equal by chance in the call that makes an entry.
    shapes = list(itertools.product((2, 4), (2, 4, 6), (2, 4), (2, 6)))
    random.Random(0).shuffle(shapes)
    shapes = [(2, 2, 2, 2), *shapes[:10], (1, 4, 2, 6)]
    if layout is not expanded:
        shapes.append((0, 4, 2, 6))

    def run(shape):
        return evaluate(backend, fn, **case(fn, shape, layout), dy=noise(shape, seed=3)).arrays()

    warm = [run(shape) for shape in shapes]

    for shape, found in zip(shapes, warm, strict=True):
        fresh_calls()
        for name, expected in run(shape).items():
            assert_same_bits(found[name], expected, f"{name} of {shape}")
            assert strides(found[name]) == strides(expected)


@pytest.mark.parametrize(
    ("fn", "good", "bad", "message"),
    [
        (layer_norm, [(4, 6), 6, (6,)], [(4, 6), 6, (4,)], r"weight has shape \(4,\)"),
        (layer_norm, [(6, 6), 6, (6,)], [(6, 4), 6, (6,)], r"normalized_shape=\(6,\)"),
        (group_norm, [(4, 4, 4), 2, (4,)], [(4, 6, 4), 2, (4,)], r"weight has shape \(4,\)"),
        (group_norm, [(2, 8, 3), 2, (8,)], [(2, 8, 3), 3, (8,)], "num_groups=3 must be"),
        (group_norm, [(2, 8, 3), 2, (8,)], [(2, 8, 3), 0, (8,)], "num_groups=0 must be"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_after_some_that_do(backend, fn, good, bad, message):
    def run(shape, second, weight):
        backend.run(fn, noise(shape), second, noise(weight))

    run(*good)

    with pytest.raises(ValueError, match=message):
        run(*bad)


@pytest.mark.parametrize("make", [torch.tensor, np.array], ids=["tensor", "array"])
@pytest.mark.parametrize(
    ("fn", "keyword", "first", "second", "others"),
    [
        (group_norm, "num_groups", 2, 4, {}),
        (group_norm, "channel_axis", 1, 2, {"num_groups": 2}),
        (standardize, "axes", 1, 2, {}),
        (standardize, "center", True, False, {"axes": 1}),
    ],
)
def test_an_argument_that_changes_in_place_is_read_again(make, fn, keyword, first, second, others):
    x, argument = noise((3, 4, 6), mean=1), make(first)

    for value in (first, first, second):
        argument[...] = value
        found = fn(x, **others, **{keyword: argument})
        assert_close(found, fn(x, **others, **{keyword: value}, backend="reference"))


def test_a_number_that_changes_in_place_is_read_again():
    class Scheduled:
        def __float__(self):
            return self.value

    x, eps = noise((4, 6)), Scheduled()
    for eps.value in (0.5, 0.5, 2.0):
        assert_close(layer_norm(x, 6, eps=eps), layer_norm(x, 6, eps=eps.value))


def test_a_slope_of_minus_zero_is_not_taken_for_zero():
    x = np.array([[-1.0, 1.0]], np.float32)

    for slope in (0.0, -0.0):
        y = layer_norm(x, 2, activation="leaky_relu", negative_slope=slope)
        assert np.signbit(y[0, 0]) != np.signbit(slope)


def test_an_activation_that_changes_on_every_trace_still_runs():
    traces = itertools.count()

    y = layer_norm(noise((4, 6)), 6, activation=lambda z, m: z if next(traces) % 2 else z * 1.0)

    assert_close(y, layer_norm(noise((4, 6)), 6))


def test_the_cache_is_bounded(monkeypatch, fresh_calls):
    monkeypatch.setattr(cache, "CAPACITY", 10)
    monkeypatch.setattr(cache, "ENTRIES_PER_KEY", 4)

    for size in range(2, 30):
        layer_norm(noise((size, 6)), 6, backend="reference")  # Each size has an entry here.
        layer_norm(noise((4, 6)), 6, eps=1 / size)
        assert entries() <= 10


def test_what_is_computed_from_symbolic_sizes_holds_wherever_the_guard_passes():
    generator = random.Random(0)
    arithmetic = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max]
    comparisons = [operator.eq, operator.lt, operator.le, operator.gt]

    def compute(sizes, seed):
        choose, values = random.Random(seed).choice, [*sizes, 1, 2, 3]
        for _ in range(4):
            values.append(abs(choose(arithmetic)(choose(values), choose(values))) + 1)
        return values[-1], choose(comparisons)(choose(values), choose(values))

    admitted = 0
    for seed in range(200):
        routine, example = Routine(static=False), [generator.randint(2, 6) for _ in range(3)]
        with routine.trace.active():
            sizes = [routine.trace.symbol(f"values[{i}]", n) for i, n in enumerate(example)]
            result = compute(sizes, seed)
        function = routine.function(result)
        assert function(example, {}) == substitute(result, routine.trace.examples)
        for others in itertools.product(range(1, 7), (2, 3, 6), (2, 5)):
            found = function(others, {})
            assert found in (None, compute(others, seed))
            admitted += found is not None

    assert admitted > 1000


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_profiler_shows_each_call_under_its_name(device):
    x = torch.randn(4, 6, 5, device=device, requires_grad=True)
    module = anynorm.nn.LayerNorm(5, device=device)

    def step():
        (group_norm(x, 2) + module(x)).sum().backward()

    step()
    with torch.profiler.profile() as profile:
        step()
        step()

    counts = {each.key: each.count for each in profile.key_averages() if "anynorm" in each.key}
    names = ["anynorm.group_norm"]
    if device == "cpu":  # Elsewhere the module's forward is the stock one, and so is all backward.
        names.append("anynorm.layer_norm")
        names += [f"{name}_backward" for name in names]
    assert counts == dict.fromkeys(names, 2)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("channels", [6, 1500], ids=["few statistics", "many"])
@pytest.mark.parametrize("training", [True, False])
def test_backward_uses_the_statistics_of_its_own_forward(training, channels, create_graph):
    x, dy = noise((4, channels)), noise((4, channels), seed=1)
    mean, var = noise(channels, seed=2), noise(channels, mean=9)
    exact = anynorm.backward(batch_norm, dy, x, mean, var, training=training, backend="reference")
    x, dy, mean, var = map(torch.tensor, (x, dy, mean, var))

    y = batch_norm(x.requires_grad_(), mean, var, training=training)
    batch_norm(x * 5 + 1, mean, var, training=True, momentum=0.9)

    (found,) = torch.autograd.grad(y, x, dy, create_graph=create_graph)
    assert_close(found, exact.input, gradient=True)


def test_few_statistics_may_need_a_copy_under_autograd():
    # The kept axes lie in another order than the statistics', and merge into one loop.
    x = torch.from_numpy(noise((3, 4, 5, 6))).permute(2, 1, 0, 3).requires_grad_()
    dy = torch.from_numpy(noise(x.shape, seed=1))

    (found,) = torch.autograd.grad(standardize(x, 3), x, dy)

    assert "mean, out of" in anynorm.explain(standardize, x, 3, return_stats=True)
    assert_same_bits(found, anynorm.backward(standardize, dy, x, 3).input)
