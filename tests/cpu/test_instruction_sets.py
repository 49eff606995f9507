"""Every instruction set that this machine can run gives the same bits, inside the same memory."""

import ctypes
import inspect
import itertools
from functools import cache

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("llvmlite.binding")

import anynorm
from anynorm._backends.cpu.jit.compile import host, load_function, once
from anynorm._backends.cpu.jit.instruction_sets import PORTABLE
from anynorm._backends.cpu.jit.processor import runnable_instruction_sets
from anynorm._backends.cpu.jit.spans import spans
from anynorm._backends.cpu.jit.trace import ADDRESS, INDEX, Code
from anynorm._backends.cpu.jit.vector import Memory
from anynorm._backends.cpu.store import compiled
from tests.contract.test_checksum import assert_right_checksums
from tests.support import (
    Backend,
    assert_same_bits,
    broadcast_case,
    check,
    evaluate,
    noise,
    sweep_case,
)
from tests.support.masks import random_mask

from .test_memory import guard  # noqa: F401 (fixture)

pytestmark = pytest.mark.sampled

CPU = Backend("cpu")
# NEON's loads and stores are the portable ones, so they run here whatever the machine.
SETS = [*runnable_instruction_sets(), PORTABLE]
every_set = pytest.mark.parametrize("instruction_set", SETS, ids=lambda each: type(each).__name__)
LENGTHS = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 67, 80, 530]

_host_kernel = compiled.kernel


@cache
def kernels_of(instruction_set):
    """A cache of its own for each set's kernels."""
    if instruction_set is host().instruction_set:
        return _host_kernel
    return once(inspect.unwrap(_host_kernel))


@pytest.fixture
def use(monkeypatch, fresh_calls):
    def switch(instruction_set):
        processor = host()._replace(instruction_set=instruction_set)
        monkeypatch.setattr(compiled, "host", lambda: processor)
        monkeypatch.setattr(compiled, "kernel", kernels_of(instruction_set))
        # A launcher lays out the geometry of one kernel, and each set asks for it in its own order.
        monkeypatch.setattr(compiled, "launcher", once(inspect.unwrap(compiled.launcher)))
        fresh_calls()

    return switch


@once
def compile_copy(instruction_set, source_dtype, target_dtype, width, paired):
    code = Code("copy", [ADDRESS, ADDRESS, INDEX])
    source, target, length = code.arguments
    for span in spans(code, 0, length, width, paired):
        value = Memory(source, source_dtype, instruction_set).load(span)
        Memory(target, target_dtype, instruction_set).store(span, value)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return prototype(load_function(code.finish(), "copy"))


def copies(instruction_set, source_dtype, target_dtype):
    """A function that converts arrays, for each kind of span that the set's kernels use."""
    for vectors, paired in itertools.product({1, instruction_set.vectors_per_store}, (False, True)):
        yield compile_copy(instruction_set, source_dtype, target_dtype, 16 * vectors, paired)


@every_set
def test_every_float32_near_a_tie_rounds_to_the_nearest_even_bfloat16(instruction_set):
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).ravel()
    # Shuffled, most vectors with a subnormal or a NaN have just one, in any lane.
    values = np.random.default_rng(0).permutation(bits).view(np.float32)
    is_nan = np.isnan(values)
    values.view(np.uint32)[is_nan] |= 0x400000  # Arithmetic gives only quiet NaNs.
    with np.errstate(all="ignore"):
        expected = values.astype(ml_dtypes.bfloat16)

    for copy in copies(instruction_set, "float32", "bfloat16"):
        actual = np.zeros_like(expected)
        copy(values.ctypes.data, actual.ctypes.data, values.size)

        assert_same_bits(actual[~is_nan], expected[~is_nan])
        assert np.isnan(actual[is_nan].astype(np.float32)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@every_set
def test_a_partial_span_of_any_length_stays_inside_its_array(guard, instruction_set, dtype):  # noqa: F811
    name = np.dtype(dtype).name
    for copy in copies(instruction_set, name, name):
        for guard.side, length in itertools.product(("before", "after"), range(1, 66)):
            source = guard.copy(noise(length, name))
            target = guard.empty(source.shape, None, source.dtype)

            copy(source.ctypes.data, target.ctypes.data, length)

            assert_same_bits(target, source)


def fused_case(sweep, lane, dtype, fusion):
    if fusion == "broadcast":
        return broadcast_case(sweep, lane, 5, dtype)
    fn, given = sweep_case(sweep, lane, 9 if lane < 1000 else 5, dtype)
    x = given["input"]
    if fusion == "mask":
        return fn, given | {"mask": random_mask(x, "full")}
    return fn, given | {"pre_add": np.flip(x).copy("K"), "return_sum": True, "activation": fusion}


FUSED = [
    ("layer", "bfloat16", "silu"),
    ("group", "bfloat16", "broadcast"),
    ("batch", "float16", "mask"),
    ("group-last", "bfloat16", "mask"),
    pytest.param("group", "float16", "tanh", marks=pytest.mark.slow),
    pytest.param("channels-first", "bfloat16", "broadcast", marks=pytest.mark.slow),
    pytest.param("layer-transposed", "bfloat16", "relu", marks=pytest.mark.slow),
    pytest.param("batch", "bfloat16", "mask", marks=pytest.mark.slow),
    pytest.param("group", "float32", "gelu", marks=pytest.mark.slow),
    pytest.param("layer", "float64", "mask", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("sweep", "dtype", "fusion"), FUSED)
def test_every_set_gives_the_same_bits(use, request, sweep, dtype, fusion):
    cases = [fused_case(sweep, lane, dtype, fusion) for lane in (*LENGTHS, 4111, 20_003)]
    for _, given in cases:
        given["dy"] = np.empty_like(given["input"])
        given["dy"][...] = noise(given["input"].shape, seed=9)
    expected = [evaluate(CPU, fn, **given).arrays() for fn, given in cases]
    request.getfixturevalue("small_machine")  # For the loops that stream, and split schedules.

    for instruction_set in SETS:
        use(instruction_set)
        for (fn, given), arrays in zip(cases, expected, strict=True):
            for name, array in evaluate(CPU, fn, **given).arrays().items():
                assert_same_bits(array, arrays[name], f"{name} with {instruction_set.name}")


@every_set
def test_a_sets_own_tile_size_changes_no_bit(use, instruction_set):
    # The call is large enough for its tiles to grow past their smallest size.
    x = noise((1000, 768))
    given = {"input": x, "normalized_shape": 768, "weight": noise(768), "dy": np.flip(x).copy()}
    expected = evaluate(CPU, anynorm.layer_norm, **given).arrays()
    use(instruction_set)

    for name, array in evaluate(CPU, anynorm.layer_norm, **given).arrays().items():
        assert_same_bits(array, expected[name], name)


@pytest.mark.parametrize(("sweep", "dtype", "fusion"), [*FUSED[:2], ("layer", "float16", "mask")])
@every_set
@pytest.mark.slow
def test_summing_the_next_tile_early_changes_no_bit_and_stays_inside_the_arrays(
    use,
    guard,  # noqa: F811
    instruction_set,
    sweep,
    dtype,
    fusion,
):
    for rows, lane in [(203, 83), (64, 1100)]:
        fn, given = fused_case(sweep, lane, dtype, fusion)
        given = {name: _with_rows(value, rows, given["input"]) for name, value in given.items()}
        given["input"][::3] += 40  # These rows are summed a second time.
        use(PORTABLE)
        expected = evaluate(CPU, fn, **given, return_stats=True).arrays()
        use(instruction_set)

        for name, array in evaluate(CPU, fn, **given, return_stats=True).arrays().items():
            assert_same_bits(array, expected[name], name)
        guard.run(fn, given)


def _with_rows(value, rows, x):
    """An argument of the same kind, for an input whose first axis has the size `rows`."""
    if getattr(value, "ndim", 0) != x.ndim:
        return value
    shape = (rows, *value.shape[1:])
    return noise(shape) > 0 if value.dtype == bool else noise(shape, value.dtype.name, seed=5)


@every_set
def test_a_tile_is_summed_before_it_is_overwritten(use, instruction_set):
    x = noise((300, 100), "bfloat16")
    use(instruction_set)
    expected = anynorm.layer_norm(x, 100)

    assert_same_bits(anynorm.layer_norm(x, 100, out=x), expected)


@pytest.mark.parametrize(("sweep", "dtype", "fusion"), FUSED)
@every_set
def test_no_set_reaches_past_an_array(use, guard, instruction_set, sweep, dtype, fusion):  # noqa: F811
    use(instruction_set)

    for lane in LENGTHS:
        guard.run(*fused_case(sweep, lane, dtype, fusion))


def test_the_lanes_past_a_rows_end_add_nothing_to_the_weights_gradient():
    # They hold 0, which standardizes to infinity here. The row's last chunk ends 3 into a vector.
    x = np.full((2, 20_003), 1e30, np.float32)

    check(CPU, anynorm.layer_norm, x, x.shape[1], noise(x.shape[1]), eps=1e-18)


@every_set
def test_an_activations_long_spans_take_operands_of_any_dtype(use, instruction_set):
    x, residual, weight = (
        noise((9, 211)),
        noise((9, 211), "bfloat16", seed=1),
        noise(211, "float16"),
    )
    use(instruction_set)

    check(
        CPU,
        anynorm.layer_norm,
        x,
        211,
        weight,
        residual=residual,
        activation="silu",
        out_dtype="bfloat16",
        mask=random_mask(x, "full"),
        gradients=False,
    )


@every_set
def test_widened_parameters_follow_the_sample(use, instruction_set):
    x, weight, bias = (
        noise(shape, "bfloat16", seed=seed)
        for seed, shape in enumerate([(3, 40, 83), (3, 1, 83), (83,)])
    )
    use(instruction_set)

    check(CPU, anynorm.layer_norm, x, 83, weight, bias, gradients=False)


@pytest.mark.parametrize("sweep", ["layer", "batch-last"])
@pytest.mark.parametrize("instruction_set", SETS[-2:], ids=lambda each: type(each).__name__)
def test_the_narrower_sets_take_the_same_checksum(use, instruction_set, sweep):
    use(instruction_set)
    for lane in (3, 47, 530):
        fn, given = sweep_case(sweep, lane, 5, "bfloat16", mean=1)
        assert_right_checksums(CPU, fn, given | {"activation": "silu"})
