"""A kernel keeps a costly s or dz between its passes where it can. No result depends on where."""

import functools
import inspect

import numpy as np
import pytest

from anynorm import backward, instance_norm
from tests.support import Backend, assert_same_bits, check, evaluate, every_other, noise, sweep_case

CPU = Backend("cpu")

CASES = [
    # A tile that fits the stash, and one that does not.
    ("group", "float32", [(37, 3), (40_003, 2)]),
    # Joined lines with some left over, a partial vector, and several chunks.
    ("group-last", "float32", [(3, 1237), (19, 3), (67, 601)]),
    # Also tiles that fit the stash only once they are narrowed, and ones that never do.
    ("group-last", "bfloat16", [(3, 1237), (19, 3), (67, 601), (70, 1031), (35, 2500)]),
    ("instance-last", "bfloat16", [(19, 3), (200, 1031)]),
]


@pytest.mark.parametrize(("sweep", "dtype", "sizes"), CASES)
def test_a_kept_value_gives_the_bits_of_one_that_is_computed_again(
    monkeypatch, set_threads, fresh_calls, sweep, dtype, sizes
):
    from anynorm._backends.cpu.store import compiled
    from anynorm._backends.cpu.tiling.schedule import Schedule

    set_threads(1)
    cases = [sweep_case(sweep, *each, dtype) for each in sizes]
    for _, given in cases:
        given |= {"activation": "silu", "dy": np.empty_like(given["input"])}
        given["dy"][...] = noise(given["input"].shape, seed=1)
        if sweep == "instance-last":  # Its forward keeps the rounded sum. Outliers force retries.
            given["pre_add"] = given["dy"].copy("K")
            given["pre_add"][:, ::7, -1] = 1e25
    kept = [check(CPU, fn, **given).arrays() for fn, given in cases]

    words = Schedule.words
    nowhere = {"stash_values": 0, "dz_in_dx": 0}
    monkeypatch.setattr(Schedule, "words", lambda *args: words(*args) | nowhere)
    # A launcher has the schedule compiled in, so these calls need their own, and store none.
    monkeypatch.setenv("ANYNORM_CACHE_DIR", "")
    monkeypatch.setattr(compiled, "launcher", functools.cache(inspect.unwrap(compiled.launcher)))
    fresh_calls()

    for (fn, given), expected in zip(cases, kept, strict=True):
        for name, array in evaluate(CPU, fn, **given).arrays().items():
            assert_same_bits(array, expected[name], name)


@pytest.mark.parametrize(("sweep", "dtype", "sizes"), CASES)
def test_threads_that_share_a_tile_keep_dz_with_the_same_bits(set_threads, sweep, dtype, sizes):
    fn, given = sweep_case(sweep, *sizes[-1], dtype)
    found = []
    for threads in (1, 3):
        set_threads(threads)
        found.append(backward(fn, given["input"], **given, activation="silu"))

    for name in ("input", "weight", "bias"):
        assert_same_bits(getattr(found[1], name), getattr(found[0], name), name)


@pytest.mark.parametrize("copied", ["pre_add", "residual", "gate", "dy"])
def test_dz_is_not_kept_in_dx_if_that_holds_the_copy_of_an_operand(copied):
    x = noise((2, 30, 5, 12))
    operands = {
        name: noise(x.shape, seed=3 + n)
        for n, name in enumerate(["pre_add", "residual", "gate", "dy"])
    }
    operands[copied] = every_other(operands[copied])

    check(CPU, instance_norm, x, channel_axis=-1, activation="silu", **operands)
