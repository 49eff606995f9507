"""Results do not depend on the thread count, the batch, or how a result is asked for."""

import numpy as np
import pytest
import torch

import anynorm
from anynorm import backward
from tests.support import (
    SWEEPS,
    Backend,
    assert_same_bits,
    broadcast_case,
    evaluate,
    noise,
    on_kernels,
    sweep_case,
)

SIZES = [(19, 3), (521, 389), (100_003, 2), (3, 100_003)]
CPU = Backend("cpu")
PER_SAMPLE = [sweep for sweep in SWEEPS if not sweep.startswith("batch")]


def gradient_for(x):
    dy = np.empty_like(x)
    dy[...] = noise(x.shape, seed=9)
    return dy


def assert_same_results(actual, expected):
    for name, array in expected.arrays().items():
        assert_same_bits(actual.arrays()[name], array, name)


@pytest.mark.parametrize("pool", ["set_threads", "native_pool"])
def test_flushing_subnormals_holds_on_all_threads_of_a_call_and_no_longer(request, pool):
    request.getfixturevalue(pool)
    x, weight = noise((512, 256)), np.full(256, 1e-40, np.float32)

    def on_threads(count):
        anynorm.set_num_threads(count)
        return anynorm.rms_norm(x, 256, weight)

    gradual = on_threads(3)  # A thread inherits the mode that it is started in.
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        flushed = [on_threads(count) for count in (1, 3)]
    finally:
        torch.set_flush_denormal(False)

    assert gradual.any() and not flushed[0].any()
    assert_same_bits(flushed[1], flushed[0])
    assert_same_bits(on_threads(3), gradual)
    assert (torch.full((1 << 18,), 1e-40) * 2).all()  # PyTorch's threads have their own mode back.


@on_kernels
@pytest.mark.parametrize(("lane", "run"), SIZES[1:])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_thread_count_changes_no_bit(backend, set_threads, sweep, lane, run):
    fn, given = sweep_case(sweep, lane, run, mean=3)
    if fn is anynorm.batch_norm:
        given |= {"running_mean": given["bias"], "running_var": given["weight"]}
    dy = gradient_for(given["input"])

    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(evaluate(backend, fn, **given, dy=dy))

    for result in results[1:]:
        assert_same_results(result, results[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_pool_and_the_cache_sizes_change_no_bit(request, fresh_calls, sweep, dtype):
    cases = [sweep_case(sweep, *sizes, dtype, mean=3) for sizes in [*SIZES, (64, 4096)]]
    cases = [(fn, given | {"dy": gradient_for(given["input"])}) for fn, given in cases]
    expected = [evaluate(CPU, fn, **given) for fn, given in cases]

    for change in ("native_pool", "small_machine"):
        request.getfixturevalue(change)
        fresh_calls()
        for (fn, given), before in zip(cases, expected, strict=True):
            assert_same_results(evaluate(CPU, fn, **given), before)


@pytest.mark.parametrize(("sweep", "sizes"), [("group", (40_003, 2)), ("group-last", (19, 3001))])
def test_the_machine_changes_no_bit_of_a_time_embeddings_gradient(request, sweep, sizes):
    fn, given = broadcast_case(sweep, *sizes)
    given["dy"] = gradient_for(given["input"])
    expected = evaluate(CPU, fn, **given)

    request.getfixturevalue("small_machine")

    assert_same_results(evaluate(CPU, fn, **given), expected)


@on_kernels
def test_the_thread_count_changes_no_bit_of_a_gradient_summed_over_broadcasts(backend, set_threads):
    fn, given = sweep_case("layer", 521, 3001)
    given |= {"pre_add": noise(521, seed=3), "dy": gradient_for(given["input"])}

    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(evaluate(backend, fn, **given))

    assert_same_results(*results)


@on_kernels
@pytest.mark.parametrize(("lane", "run"), [(19, 3), (67, 389), (20_003, 2), (3, 20_003)])
@pytest.mark.parametrize("sweep", PER_SAMPLE)
def test_a_sample_does_not_depend_on_the_batch_around_it(backend, sweep, lane, run):
    fn, given = sweep_case(sweep, lane, run)
    x = np.empty_like(given["input"], shape=(21, *given["input"].shape[1:]))
    x[...] = noise(x.shape, mean=3)
    x[1] *= 1e20  # A neighbour whose sums must be redone.
    dy = gradient_for(x)
    whole = evaluate(backend, fn, **given | {"input": x}, dy=dy).arrays()

    for part in (np.s_[:1], np.s_[4:7], np.s_[20:]):
        alone = evaluate(backend, fn, **given | {"input": x[part]}, dy=dy[part]).arrays()

        for name in ("y", "dinput", "mean", "var"):
            assert_same_bits(alone[name], whole[name][part], name)


@on_kernels
@pytest.mark.parametrize("sweep", SWEEPS)
def test_saved_and_recomputed_statistics_give_the_same_gradients(backend, sweep):
    for lane, run in SIZES:
        fn, given = sweep_case(sweep, lane, run, mean=3)
        dy = gradient_for(given["input"])

        saved = evaluate(backend, fn, **given, dy=dy).grads
        recomputed = backend.run(backward, fn, dy, **given)

        for name, gradient in saved.items():
            assert_same_bits(getattr(recomputed, name), gradient, name)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_arrays_and_tensors_give_the_same_bits_with_or_without_gradients(sweep):
    fn, given = sweep_case(sweep, 521, 389, mean=3)
    dy = gradient_for(given["input"])

    arrays, tensors = (evaluate(Backend("cpu", k), fn, **given, dy=dy) for k in ("numpy", "torch"))

    assert_same_results(arrays, tensors)
    assert_same_bits(fn(**given), arrays.y)


def test_the_thread_count_can_be_set_and_read(set_threads):
    set_threads(3)

    for wrong, error in ((0, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match=f"set_num_threads: n={wrong}"):
            set_threads(wrong)
    assert anynorm.get_num_threads() == 3


def test_a_residual_shared_by_the_batch_does_not_change_how_a_sample_is_summed(backend):
    # Copying the residual costs the same as copying the input only when there is one sample.
    x, residual = noise((3, 6, 20, 4)), noise((1, 20, 4, 6), seed=1).transpose(0, 3, 1, 2)

    def first(batch):
        return backend.run(anynorm.group_norm, x[:batch], 3, residual=residual)[:1]

    assert_same_bits(first(3), first(1))


def test_a_weight_for_each_sample_does_not_change_how_a_sample_is_summed():
    x, dy = noise((3, 130, 11))[:, :, 1::2].transpose(0, 2, 1), noise((3, 5, 130), seed=1)
    weight = noise((3, 130), seed=2)

    def first(n):
        return backward(anynorm.group_norm, dy[:n], x[:n], 26, weight[:n], channel_axis=-1).input[
            :1
        ]

    assert_same_bits(first(3), first(1))
