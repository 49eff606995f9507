"""Large outputs get recycled memory, and nothing but their speed may tell."""

import itertools
import os
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import anynorm
from anynorm import layer_norm
from anynorm._arrays import recycling
from tests.support import assert_same_bits, noise, to_numpy

pytestmark = pytest.mark.only("cpu")

MB = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.delenv("ANYNORM_POOL_MB", raising=False)
    anynorm.empty_cache()
    yield
    anynorm.empty_cache()


def rows(megabytes=1, seed=0):
    return noise((1024 * megabytes, 256), seed=seed)


def tensor(megabytes=1, seed=0):
    return torch.from_numpy(rows(megabytes, seed))


def address(array):
    return array.data_ptr() if torch.is_tensor(array) else array.ctypes.data


def pooled_megabytes():
    return sum(buffer.nbytes for buffer in recycling._pool.buffers) // MB


def test_a_freed_output_is_used_again(backend):
    x = backend.array(rows())
    first = address(layer_norm(x, 256))
    others = [backend.array(rows()) for _ in range(3)]  # These would take it from `malloc`.

    assert [address(layer_norm(other, 256)) for other in others] == [first] * 3
    assert pooled_megabytes() == 1


@pytest.mark.parametrize("empties", [False, True])
@pytest.mark.parametrize("has_idle_buffer", [False, True])
def test_a_call_that_interrupts_the_pool_at_any_line_gets_memory_of_its_own(
    backend, has_idle_buffer, empties
):
    """A trace function stands for a signal handler or a finalizer, which may run anywhere."""
    x, other = backend.array(rows()), backend.array(rows(seed=1))
    expected = [to_numpy(layer_norm(each, 256)).copy() for each in (x, other)]

    def interrupted_at(step):
        steps, inner = itertools.count(), []

        def trace(frame, event, argument):
            if frame.f_code.co_filename == recycling.__file__ and next(steps) == step:
                inner.append(layer_norm(other, 256))
                if empties:
                    anynorm.empty_cache()
            return trace

        anynorm.empty_cache()
        if has_idle_buffer:
            layer_norm(x, 256)
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return [layer_norm(x, 256), *inner]
        finally:
            sys.settrace(before)

    for step in itertools.count():
        results = interrupted_at(step)
        if len(results) == 1:
            break
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(to_numpy(result), wanted)
    assert step > 10


HOLDERS = {
    "itself": (lambda y: y, lambda held: held),
    "a view": (lambda y: y[1:], lambda held: held),
}
NUMPY_HOLDERS = {
    "a memoryview": (memoryview, np.asarray),
    "its base": (lambda y: y.base, lambda held: held),
    "a tensor": (torch.from_numpy, lambda held: held),
}
TORCH_HOLDERS = {
    "its storage": (lambda y: y.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "a detached alias": (lambda y: y.data, lambda held: held),
    "a NumPy array": (lambda y: y.numpy(), lambda held: held),
    "DLPack": (np.from_dlpack, lambda held: held),
    "autograd": (
        lambda y: (y * torch.ones((), requires_grad=True)).grad_fn,
        lambda held: held._saved_self,
    ),
}


@pytest.mark.parametrize(
    ("make", "hold", "read"),
    [
        *(pytest.param(rows, *p, id=f"numpy-{n}") for n, p in (HOLDERS | NUMPY_HOLDERS).items()),
        *(pytest.param(tensor, *p, id=f"torch-{n}") for n, p in (HOLDERS | TORCH_HOLDERS).items()),
    ],
)
def test_memory_that_anything_can_reach_is_left_alone(make, hold, read):
    held = hold(layer_norm(make(), 256))
    before = to_numpy(read(held)).tobytes()

    for seed in (1, 2):
        layer_norm(make(seed=seed), 256)

    assert to_numpy(read(held)).tobytes() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.resize_(2048, 256),
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.share_memory_(),
        lambda y: y.numpy(),
    ],
    ids=["grown", "freed", "shared", "exported"],
)
def test_a_tensor_may_be_changed_as_any_other_and_the_next_shows_no_trace(change):
    x = tensor()
    expected = layer_norm(x, 256).clone()
    change(layer_norm(x, 256))

    y = layer_norm(x, 256)

    storage = y.untyped_storage()
    assert (storage.nbytes(), storage.resizable(), y.is_shared()) == (MB, True, False)
    assert (y._version, y._base, y.storage_offset()) == (0, None, 0)
    assert_same_bits(y, expected)


def test_changed_buffers_leave_the_pool():
    x = tensor()
    results = [layer_norm(x, 256).share_memory_() for _ in range(5)]
    results.append(layer_norm(x, 256).resize_(4096, 256))

    layer_norm(x, 256)

    assert pooled_megabytes() == 1


@pytest.mark.parametrize("moment", range(12))
def test_a_tensor_may_be_traded_for_its_storage_at_any_moment(moment):
    x, other = tensor(), tensor(seed=1)
    held, events = [layer_norm(x, 256)], []
    expected = held[0].clone()

    def trade(frame, event, argument):
        # As another thread could, at one of the pool's steps.
        if frame.f_code.co_filename.endswith(("recycling.py", "allocation.py")):
            events.append(event)
            if len(events) == moment + 1:
                held[0] = held[0].untyped_storage()

    sys.setprofile(trade)
    try:
        layer_norm(other, 256)
    finally:
        sys.setprofile(None)

    assert_same_bits(torch.empty(0).set_(held[0]).view_as(expected), expected)


def test_a_weak_reference_never_sees_another_result():
    reference = weakref.ref(layer_norm(tensor(), 256).untyped_storage())

    y = layer_norm(tensor(seed=1), 256)

    assert reference() is not y.untyped_storage()


def test_inference_mode_leaves_no_mark_on_a_buffer():
    x = tensor()
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            assert layer_norm(x, 256).is_inference() is mode


def test_the_pool_keeps_within_its_limit(backend, monkeypatch):
    monkeypatch.setenv("ANYNORM_POOL_MB", "4")
    x = backend.array(rows())

    results = [layer_norm(x, 256) for _ in range(8)]

    assert 0 < pooled_megabytes() <= 4
    assert len(set(map(address, results))) == 8


def test_ever_new_sizes_leave_no_more_than_was_in_use_at_once(backend):
    x = backend.array(rows(4))

    for length in range(4096, 1024, -128):
        layer_norm(x[:length], 256)

    assert pooled_megabytes() <= 4


def test_a_limit_of_zero_turns_recycling_off(backend, monkeypatch):
    monkeypatch.setenv("ANYNORM_POOL_MB", "0")

    layer_norm(backend.array(rows()), 256)

    assert pooled_megabytes() == 0


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("ANYNORM_POOL_MB", "-1")

    with pytest.raises(ValueError, match="ANYNORM_POOL_MB='-1' must be a whole number"):
        layer_norm(rows(), 256)


def test_emptying_the_cache_frees_what_is_idle_and_spares_the_rest():
    kept, freed = layer_norm(rows(), 256), weakref.ref(layer_norm(rows(seed=1), 256).base)
    expected = kept.copy()
    assert freed() is not None

    anynorm.empty_cache()

    assert freed() is None
    layer_norm(rows(seed=2), 256)
    assert_same_bits(kept, expected)


@pytest.mark.parametrize("route", ["convert", "compile"])
def test_a_model_recycles_nothing(route):
    model = torch.nn.LayerNorm(256)
    model = (
        anynorm.convert(model) if route == "convert" else torch.compile(model, backend="anynorm")
    )

    with torch.no_grad():
        model(tensor())
    assert pooled_megabytes() == 0
    model(tensor().requires_grad_()).backward(tensor())
    assert pooled_megabytes() == 0


def test_a_model_that_recomputes_recycles_the_outputs_that_it_drops():
    model = torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.Linear(256, 1))

    anynorm.convert(model, recompute=True)(tensor())

    assert pooled_megabytes() > 0


def test_threads_never_get_the_same_buffer(backend):
    inputs = [backend.array(rows(seed=seed)) for seed in range(4)]
    expected, wrong = [to_numpy(layer_norm(x, 256)).copy() for x in inputs], []

    def hammer(x, y):
        wrong.extend(i for i in range(30) if not (y == layer_norm(x, 256).__array__()).all())

    callers = [threading.Thread(target=hammer, args=p) for p in zip(inputs, expected, strict=True)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()

    assert not wrong


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_recycles_without_touching_its_parents_results():
    x, other = rows(), rows(seed=1)
    y = layer_norm(x, 256)
    expected = y.copy()

    if (child := os.fork()) == 0:
        freed = address(y)
        del y
        os._exit(address(layer_norm(other, 256)) != freed)

    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(y, expected)
