"""What a call on JAX's arrays takes, returns and refuses."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import anynorm
from anynorm import Stats, batch_norm, group_norm, layer_norm, moments, standardize
from anynorm.testing import assert_close
from tests.support import assert_same_bits, noise, oracle

from .common import BIAS, DY, OPTIONS, WEIGHT, X, gradients, operands, ours

pytestmark = pytest.mark.filterwarnings("error")


def test_numpy_arrays_may_stand_beside_a_jax_input():
    found = ours(jnp.asarray(X), WEIGHT.astype(">f4"), BIAS.astype(np.float64))

    assert_same_bits(found, ours(X, WEIGHT, BIAS))


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"out": X}, ValueError, "out cannot be given, since JAX arrays cannot be written to"),
        ({"running_mean": BIAS, "running_var": WEIGHT}, ValueError, "running_mean .*return_stats"),
        ({"weight": torch.ones(6)}, TypeError, "weight is a Tensor, but must be a JAX array"),
        ({"weight": np.ma.ones(6)}, TypeError, "weight is a masked array"),
        ({"backend": "triton"}, ValueError, "backend='triton' must be None, 'cpu' or 'reference'"),
        ({"process_group": "world"}, ValueError, "process_group is PyTorch's"),
        ({"out_dtype": "float64"}, ValueError, "out_dtype=float64 needs .*jax_enable_x64"),
        ({"out_dtype": "int8", "out_scale": np.zeros(1)}, ValueError, "out_scale has the value 0"),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else "",
)
def test_what_jax_cannot_do_is_refused_by_name(wrong, error, message):
    given = {"running_mean": None, "running_var": None, "training": True, **OPTIONS} | wrong

    with pytest.raises(error, match=f"^batch_norm: {message}"):
        batch_norm(jnp.asarray(X), **given)


def test_an_8_bit_output_has_no_gradient():
    with pytest.raises(ValueError, match="group_norm: out_dtype=int8 has no gradient"):
        gradients(lambda *each: ours(*each, out_dtype="int8", out_scale=0.1))(*operands())


def test_prepare_points_to_jit_and_explain_tells_the_plan():
    x = jnp.asarray(X)

    with pytest.raises(TypeError, match=r"^layer_norm: .*jax\.jit"):
        anynorm.prepare(layer_norm, x, 6)
    assert "outer 4, run 35, lane 2, fold 3" in anynorm.explain(group_norm, x, 2, **OPTIONS)


def test_stats_cross_jit_in_float32_and_keep_their_integer_count():
    _, expected = ours(X, WEIGHT, BIAS, return_stats=True)

    _, stats = jax.jit(lambda *each: ours(*each, return_stats=True))(*operands())
    stats = jax.jit(lambda stats: stats)(stats)

    assert type(stats) is Stats and type(stats.count) is int and stats.count == 105
    assert_same_bits(stats.mean, np.float32(expected.mean))
    assert_same_bits(stats.var, np.float32(expected.var))


def test_saved_stats_change_no_bit_of_an_explicit_backward():
    x, weight, bias = operands()
    _, stats = ours(x, weight, bias, return_stats=True)

    @jax.jit
    def run(saved):
        return anynorm.backward(group_norm, DY, x, 2, weight, bias, saved=saved, **OPTIONS)

    expected = anynorm.backward(group_norm, DY, X, 2, WEIGHT, BIAS, **OPTIONS)
    assert_same_bits(run(stats).input, expected.input)


@pytest.mark.slow
def test_scan_merges_tiles_once_their_count_is_an_array():
    x, zeros = jnp.asarray(noise((3, 4, 40), mean=1e6)), jnp.zeros(4)

    def add(total, tile):
        return total + moments(standardize, tile, 1), None

    first, _ = add(Stats(zeros, zeros, zeros), x[0])
    stats, _ = jax.lax.scan(add, first, x[1:])

    expected = oracle.Truth("standardize", input=np.asarray(x), axes=(0, 2)).y.value
    assert_close(standardize(x, (0, 2), stats=stats), expected)


@pytest.mark.parametrize(
    ("mean", "spread"), [(1e6, 1), pytest.param(0, 1e25, marks=pytest.mark.slow)]
)
def test_tiles_keep_the_accuracy_that_float32_statistics_would_lose(mean, spread):
    x = noise((3, 4, 40), mean=mean, spread=spread)

    parts = jax.vmap(lambda tile: moments(standardize, tile, 1))(x)
    stats = sum(jax.tree.map(lambda field, n=n: field[n], parts) for n in range(3))
    stats = pickle.loads(pickle.dumps(stats))
    y = jax.jit(lambda x, stats: standardize(x, (0, 2), stats=stats))(x, stats)

    assert stats.count == 120
    assert_close(y, oracle.Truth("standardize", input=x, axes=(0, 2)).y.value)


def test_a_changed_field_of_stats_is_the_one_that_counts():
    x = jnp.asarray(DY)
    stats = moments(standardize, x, 0)

    doubled = jax.tree.map(lambda leaf: 2 * leaf, stats)

    expected = (DY - 2 * np.asarray(stats.mean)) / np.sqrt(2 * np.asarray(stats.var) + 1e-5)
    assert_close(standardize(x, 0, stats=doubled), expected)


def test_numpys_stats_are_applied_with_all_their_precision():
    stats = moments(group_norm, X, 2, channel_axis=-1)

    assert_same_bits(ours(*operands(), stats=stats), ours(X, WEIGHT, BIAS))


def test_statistics_are_constants_under_grad():
    def loss(x):
        return (
            moments(layer_norm, x, 6).var.sum()
            + ours(x, None, None, return_stats=True)[1].mean.sum()
        )

    assert not jax.grad(loss)(jnp.asarray(X)).any()


def test_importing_anynorm_imports_neither_library():
    program = "import sys, anynorm; dir(anynorm); assert not {'jax', 'flax'} & set(sys.modules)"

    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_stats_cross_jit_before_any_norm_has_run_and_without_pytorch():
    program = """if True:
        import sys, anynorm, jax, jax.numpy as jnp
        stats = jax.jit(lambda s: s + s)(anynorm.Stats(2, jnp.zeros(3), jnp.ones(3)))
        assert stats.count == 4 and not {"torch", "flax"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
