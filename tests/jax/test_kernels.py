"""The way from XLA to the kernels: its FFI, its threads, and the copies that it makes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import anynorm
from anynorm._jax import ffi
from tests.contract.test_properties import cases, examples
from tests.support import Backend, arguments, assert_same_bits, evaluate, noise
from tests.support.segments import packed_case

HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


def assert_numpys_bits(fn, given, dtype=None):
    given = {n: v.copy(order="C") if isinstance(v, np.ndarray) else v for n, v in given.items()}
    given["dy"] = noise(given["input"].shape, dtype or "float32", seed=9)
    with jax.enable_x64(True):
        found = evaluate(Backend("cpu", "jax"), fn, **given).arrays()
    expected = evaluate(Backend("cpu", "numpy"), fn, **given).arrays()

    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_bits(found[name], array, name)


def test_copies_and_summed_gradients_have_numpys_bits():
    given = {"input": noise((3, 4, 5, 6)), "axes": (0, 2), "weight": noise((4, 5, 1), seed=1)}
    given |= {"bias": noise(6, seed=2), "residual": noise((3, 1, 5, 1), seed=3)}
    assert "into" in anynorm.explain(anynorm.standardize, **given)

    assert_numpys_bits(anynorm.standardize, given | {"mask": noise((4, 1, 6), seed=4) > -1})


def test_subnormals_are_kept_though_xla_flushes_them():
    x = noise((3, 40), spread=1e-40)

    y = anynorm.layer_norm(jnp.asarray(x), 40)

    assert np.asarray(y).any()
    assert_same_bits(y, anynorm.layer_norm(x, 40))
    assert not (jnp.asarray(x) * 2).any()  # Its own operators go on doing so.


@pytest.mark.slow
@examples(60)
@given(case=cases(fused=True))
def test_any_dtypes_and_options_give_numpys_bits(case):
    fn, given = case
    dtype = given.pop("out_dtype") or "float32"

    assert_numpys_bits(fn, given | {"out_dtype": Backend("cpu").dtype(dtype)}, dtype)


def test_calls_from_many_threads_share_xlas_pool():
    x, weight = noise((2, 96, 96, 32)), noise(32, seed=1)

    def norm(x):
        return anynorm.group_norm(x, 4, weight, weight, channel_axis=-1, activation="silu")

    compiled, expected = jax.jit(norm), norm(x)
    with ThreadPoolExecutor(6) as threads:
        for y in threads.map(lambda _: np.asarray(compiled(x)), range(100)):
            assert_same_bits(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [anynorm.batch_norm, anynorm.group_norm, anynorm.layer_norm])
def test_large_calls_have_numpys_bits(fn):
    assert_numpys_bits(fn, arguments(fn, noise((3, 6, 301, 211), mean=5), activation="gelu"))


@pytest.mark.slow
def test_long_and_short_segments_have_numpys_bits():
    assert_numpys_bits(*packed_case("group", (30_000, 0, *[7] * 900, 9000), own=True))


def test_wrong_offsets_in_a_compiled_call_raise():
    norm = jax.jit(lambda x, offsets: anynorm.instance_norm(x, segments=offsets))

    with pytest.raises(jax.errors.JaxRuntimeError, match="segments must run from 0"):
        norm(noise((9, 12)), np.array([0, 100, 9])).block_until_ready()


PROGRAM = """
import threading, sys, anynorm, jax, numpy as np
x = np.random.default_rng(0).standard_normal((1, 300, 300, 16), np.float32)
norm = lambda x: anynorm.instance_norm(x, channel_axis=-1)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
compiled = jax.jit(norm)
found = [compiled(x) for _ in range(50)]
assert all(np.array_equal(y, norm(x)) for y in found)
print(any(event.endswith("cache_hits") for event in hits))
compiled(x)  # The process ends while this may still run.
"""


@pytest.mark.slow
def test_a_program_from_jaxs_persistent_cache_runs_on_any_number_of_threads(tmp_path):
    def run(threads):
        settings = {
            "PJRT_NPROC": str(threads),
            "JAX_NUM_CPU_DEVICES": "1",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.check_output(command, env=os.environ | settings, text=True).strip()

    assert [run(1), run(7)] == ["False", "True"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("API_MINOR 3", "API_MINOR 9", None),
        ("API_MINOR 3", "API_MINOR 1", "XLA's FFI has version 0.1, and not 0.3"),
        ("API_MAJOR 0", "API_MAJOR 1", "XLA's FFI has version 1.3, and not 0.3"),
        (
            "_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_State_Get);",
            "",
            "XLA's FFI has moved its function ThreadPool_Schedule",
        ),
    ],
)
def test_another_version_of_the_ffi_is_taken_only_if_it_fits(old, new, reason):
    assert old in HEADER and ffi.mismatch(HEADER) is None

    assert ffi.mismatch(HEADER.replace(old, new)) == reason
