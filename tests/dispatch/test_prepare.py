"""A prepared call is the plain call, checked and compiled beforehand."""

import pytest
import torch

from anynorm import batch_norm, group_norm, layer_norm, prepare
from anynorm._backends.cpu.store import compiled as cpu_compile
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    evaluate,
    noise,
    sweep_case,
)

SHAPE = (2, 6, 5, 7)


def compilations():
    return cpu_compile.kernel.cache_info().misses


def test_a_prepared_call_takes_new_arrays_and_keeps_the_rest(backend):
    x, other, weight, bias = backend.place((noise(SHAPE), noise(SHAPE, seed=3), noise(6), noise(6)))

    call = backend(prepare, group_norm, x, 2, weight, bias)

    assert_same_bits(call(other), backend(group_norm, other, 2, weight, bias))
    assert_same_bits(call(other, 2, weight, -bias), backend(group_norm, other, 2, weight, -bias))
    assert_same_bits(call(other, bias=-bias), backend(group_norm, other, 2, weight, -bias))


def test_the_call_updates_running_statistics_and_preparing_does_not(backend):
    given = arguments(batch_norm, noise(SHAPE), running_mean=noise(6), running_var=noise(6, mean=9))
    placed = backend.place(given)

    call = backend(prepare, batch_norm, **placed)
    assert_same_bits(placed["running_var"], given["running_var"])
    call(placed["input"])

    expected = evaluate(backend, batch_norm, **given).arguments
    assert_same_bits(placed["running_var"], expected["running_var"])


@pytest.mark.parametrize(
    "other",
    [noise((3, 6, 5, 7)), channels_last(noise(SHAPE)), noise(SHAPE, "float16")],
    ids=["shape", "strides", "dtype"],
)
def test_a_prepared_call_refuses_other_arrays(backend, other):
    call = backend.run(prepare, group_norm, **arguments(group_norm, noise(SHAPE)))

    with pytest.raises(ValueError, match=r"group_norm: input is .* but the call was prepared for"):
        call(backend.array(other))


def test_a_prepared_call_still_checks_for_overlap(backend):
    memory = backend.array(noise((9, 8)))
    call = backend(prepare, layer_norm, memory[:4], 8, out=memory[4:8])

    with pytest.raises(ValueError, match="out overlaps input"):
        call(memory[3:7])


@pytest.mark.only("torch")
def test_a_prepared_call_records_gradients(backend):
    given, dy = arguments(group_norm, noise(SHAPE)), noise(SHAPE, seed=9)
    placed = backend.place(given)
    x = placed["input"].requires_grad_()

    (dx,) = torch.autograd.grad(backend(prepare, group_norm, **placed)(x), x, backend.array(dy))

    expected = evaluate(backend, group_norm, **given, dy=dy).grads["input"]
    assert_close(dx, expected, gradient=True)


@pytest.mark.only("cpu")
def test_preparing_compiles_so_that_the_call_need_not(backend):
    x, before = backend.array(noise(SHAPE)), compilations()
    power = 7 if backend.is_torch else 9  # No other test has these kernels.

    call = backend(prepare, layer_norm, x, 7, activation=lambda z, m: z**power)
    prepared = compilations()
    call(x)

    assert before < prepared == compilations()


@pytest.mark.only("cpu")
@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_new_shape_or_eps_compiles_nothing(backend, sweep):
    def run(lane, run, eps):
        fn, given = sweep_case(sweep, lane, run)
        evaluate(backend, fn, **given, eps=eps, dy=given["input"])

    run(19, 3, 1e-5)
    run(3, 19, 1e-5)  # Batch norm on few pixels has kernels of its own.
    before = compilations()

    for sizes in ((2, 2), (64, 64), (23, 501), (3, 70_001), (70_001, 3)):
        run(*sizes, 1e-3)

    assert compilations() == before


@pytest.mark.only("cpu")
def test_a_lambda_written_in_a_loop_compiles_once(backend):
    counts = []
    for _ in range(2):
        backend.run(layer_norm, noise(SHAPE), 7, activation=lambda z, m: z * m.sigmoid(1.702 * z))
        counts.append(compilations())

    assert counts[0] == counts[1]


def test_a_prepared_call_takes_a_new_mask(backend):
    x, first, second = backend.place([noise(SHAPE), noise(7) > 0, noise(7, seed=1) > 0])

    call = backend(prepare, group_norm, x, 2, mask=first)

    for y in (call(x, second), call(x, mask=second)):
        assert_same_bits(y, backend(group_norm, x, 2, mask=second))
    with pytest.raises(ValueError, match="mask is None, but the call was prepared for bool"):
        call(x, mask=None)
