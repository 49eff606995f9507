"""A repeated call skips the checks through the cache. No other call may take its entry."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import anynorm
from anynorm import Stats, batch_norm, group_norm, layer_norm, standardize
from anynorm._dispatch import cache
from anynorm.testing import assert_close
from tests.support import noise

pytestmark = pytest.mark.only("cpu")


@pytest.fixture
def checks(monkeypatch, fresh_calls):
    """A list that grows with each call that misses the cache."""
    seen, add = [], cache.add
    monkeypatch.setattr(cache, "add", lambda *args: seen.append(None) or add(*args))
    return seen


def test_calls_of_every_form_are_checked_only_once(backend, checks):
    x, weight = backend.place(noise((4, 6))), backend.place(noise((6,)))
    mean, var = backend.place(np.zeros(6, np.float32)), backend.place(np.ones(6, np.float32))
    stats = anynorm.moments(layer_norm, x, 6)
    prepared = anynorm.prepare(layer_norm, x, 6, weight)
    checks.clear()
    calls = [
        lambda step: layer_norm(x, [6], weight, weight),
        lambda step: layer_norm(eps=0.1, normalized_shape=x.shape[1:], input=x),
        lambda step: layer_norm(x, 6, out=x),
        lambda step: layer_norm(x, 6, stats=stats),
        lambda step: layer_norm(x, 6, activation=lambda z, m: m.tanh(z)),
        lambda step: batch_norm(x, mean, var, None, None, True, 1 / step),
        lambda step: prepared(x),
    ]

    for step in (1, 2, 3):
        for call in calls:
            call(step)

    assert len(checks) == len(calls)


def test_many_values_of_eps_are_each_checked_only_once(backend, checks):
    x = backend.place(noise((4, 6)))

    for step in range(200):
        layer_norm(x, 6, eps=1 / (1 + step % 100))

    assert len(checks) == 100


def test_a_repeated_backward_is_checked_only_once(backend, checks):
    x, dy, weight = (backend.place(noise(s, seed=i)) for i, s in enumerate([(6, 6), (6, 6), (6,)]))
    stats = layer_norm(x, 6, return_stats=True)[1]
    variants = [(dy, {}), (dy.T, {}), (dy, {"saved": stats}), (dy, {"grad_sum": x})]

    variants.append((dy, {"wrt": "weight"}))
    checks.clear()

    for gradient, options in variants * 2:
        found, expected = (
            anynorm.backward(layer_norm, gradient, x, 6, weight, **options, backend=name)
            for name in ("cpu", "reference")
        )
        assert_close(found.weight, expected.weight, gradient=True)
        if "wrt" in options:
            assert found.input is None
        else:
            assert_close(found.input, expected.input, gradient=True)

    assert len(checks) == 2 * len(variants)  # One for each back end.


def test_a_repeated_backward_still_refuses_a_wrong_gradient(backend):
    x = backend.place(noise((4, 6)))
    stats = layer_norm(x, 6, return_stats=True)[1]
    anynorm.backward(layer_norm, x, x, 6, saved=stats)

    with pytest.raises(ValueError, match="layer_norm: grad_output has shape"):
        anynorm.backward(layer_norm, x[:2], x, 6, saved=stats)
    with pytest.raises(TypeError, match="layer_norm: grad_output is a list"):
        anynorm.backward(layer_norm, [1.0], x, 6, saved=stats)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (group_norm, {"num_groups": 2}, {"num_groups": 2.0}),
        (group_norm, {"num_groups": 2, "channel_axis": 1}, {"num_groups": 2, "channel_axis": 1.0}),
        (layer_norm, {"normalized_shape": (6,)}, {"normalized_shape": (6.0,)}),
        (standardize, {"axes": [1]}, {"axes": [1.0]}),
    ],
)
def test_a_float_is_refused_after_a_call_with_the_equal_integer(backend, fn, good, bad):
    x = backend.place(noise((4, 6)))
    fn(x, **good)

    with pytest.raises(TypeError, match=f"{fn.__name__}: .* takes integers only"):
        fn(x, **bad)
    with pytest.raises(TypeError, match="takes integers only"):
        anynorm.backward(fn, x, x, **bad)


def test_calls_that_differ_in_one_argument_each_get_their_own_result(backend):
    x, a, b = (backend.place(noise(shape, seed=i)) for i, shape in enumerate([(6, 6), (6,), (6,)]))
    axes, stats = [1], anynorm.moments(standardize, x, 1)
    calls = [
        lambda fn: fn(x, axes, a, a),
        lambda fn: fn(x, axes, a, b),
        lambda fn: fn(x, axes, None, b),
        lambda fn: fn(x, axes, a, b, 0.5),
        lambda fn: fn(x, axes, a, b, 0.25),
        lambda fn: fn(x, axes, weight=a, bias=b),
        lambda fn: fn(x, axes, bias=a, weight=b),
        lambda fn: fn(x.T, axes, a, b),
        lambda fn: fn(x, axes, stats=stats),
        lambda fn: fn(x, axes, stats=Stats(6, stats.mean + 1, stats.var)),
    ]

    def reference(*args, **kwargs):
        prepared = anynorm.prepare(standardize, *args, **kwargs, backend="reference")
        return prepared(*args, **kwargs)  # It shares no cache entry with any other call.

    for axes[0] in (1, 0):
        for call in calls * 2:
            assert_close(call(standardize), call(reference), scale=4.0)


def test_the_cache_keeps_no_array_alive(backend):
    arrays = [backend.place(noise(shape)) for shape in [(4, 6), (6,), (4, 6)]]
    stats = anynorm.moments(layer_norm, arrays[0], 6)
    references = list(map(weakref.ref, [*arrays, stats.mean]))
    for _ in range(2):
        layer_norm(arrays[0], 6, arrays[1], residual=arrays[2], stats=stats)

    del arrays, stats
    gc.collect()

    assert [reference() for reference in references] == [None] * 4


def test_a_change_of_grad_mode_is_noticed():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(noise((4, 6))).requires_grad_()

    for grad in (False, True, False, True):
        with torch.set_grad_enabled(grad):
            assert layer_norm(x, 6).requires_grad is grad


def test_a_launch_leaks_no_reference(backend):
    x = backend.place(noise((4, 6)))
    layer_norm(x, 6)
    before = sys.getrefcount(x), sys.getallocatedblocks()

    for _ in range(2000):
        layer_norm(x, 6)

    assert sys.getrefcount(x) == before[0] and sys.getallocatedblocks() < before[1] + 500


def test_callers_that_compete_for_the_pool_all_get_their_results(native_pool):
    inputs = [noise((256, 512), seed=seed) for seed in range(4)]
    expected, wrong = [layer_norm(x, 512) for x in inputs], []

    def hammer(x, y):
        wrong.extend(i for i in range(100) if not np.array_equal(layer_norm(x, 512), y))

    callers = [threading.Thread(target=hammer, args=p) for p in zip(inputs, expected, strict=True)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()

    assert not wrong


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_binding_pytorchs_threads_leaves_numpy_arrays_every_core():
    pytest.importorskip("torch")
    source = "import anynorm as a; n = a.get_num_threads(); import torch; "
    source += "assert a.get_num_threads() == n"

    environment = os.environ | {"OMP_PROC_BIND": "true"}
    assert subprocess.run([sys.executable, "-c", source], env=environment).returncode == 0


def test_numpy_calls_work_while_pytorch_is_blocked(monkeypatch):
    x = noise((4, 6))
    monkeypatch.setitem(sys.modules, "torch", None)

    for _ in range(2):
        assert_close(layer_norm(x, 6), layer_norm(x, 6, backend="reference"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_that_imports_anynorm_only_after_its_fork_does_not_hang():
    pytest.importorskip("torch")
    source = """
import os, signal, numpy as np, torch
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
if os.fork():
    os._exit(os.wait()[1] > 0)
signal.alarm(60)
torch.set_num_threads(1)
import anynorm
anynorm.set_num_threads(2)
assert not anynorm.layer_norm(np.ones((512, 512), np.float32), 512).any()
"""

    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_all_shares_run_when_openmp_sends_fewer_threads_than_were_asked_for():
    pytest.importorskip("torch")
    source = """
import anynorm, torch
torch.set_num_threads(2)
x, results = torch.randn(512, 512), []
for threads in (5, 1):
    anynorm.set_num_threads(threads)
    results.append(anynorm.layer_norm(x, 512, out=torch.zeros_like(x)))
assert torch.equal(*results)
"""

    environment = os.environ | {"OMP_THREAD_LIMIT": "2"}
    assert subprocess.run([sys.executable, "-c", source], env=environment).returncode == 0


def test_a_call_that_fails_while_it_runs_is_planned_only_once(monkeypatch):
    x, running = np.ones((4, 3), np.float32), np.ones((2, 3), np.float32)

    def call(momentum):
        return anynorm.batch_norm(x, *running, training=True, momentum=momentum, eps=0.375)

    with pytest.raises(ValueError, match="momentum"):
        call(np.nan)
    monkeypatch.setattr("anynorm._dispatch.entry.Binding", None)
    with pytest.raises(ValueError, match="momentum"):
        call(np.nan)

    assert not call(0.5).any()
