"""The float32 formula that runs where the kernels cannot, held to their accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anynorm import Stats, group_norm, layer_norm, normalize, standardize
from anynorm._jax import primitive
from anynorm.testing import assert_close
from tests.support import NORMS, Backend, arguments, evaluate, noise, oracle

from .common import BIAS, WEIGHT, X, custom_calls, gradients, operands, ours

SHAPE = (2, 8, 24, 24)


@pytest.fixture
def other_device(monkeypatch):
    """The kernels' back end, with programs lowered as they are for a GPU."""
    monkeypatch.setattr(primitive, "_takes_kernels", lambda *_: False)
    jax.clear_caches()
    yield Backend("cpu", "jax")
    jax.clear_caches()


def check(backend, fn, **given):
    dy, truth = noise(given["input"].shape, seed=9), oracle.Truth(fn.__name__, **given)
    with jax.enable_x64(any(isinstance(each, Stats) for each in given.values())):
        result = evaluate(backend, fn, dy=dy, **given)

    assert_close(result.y, truth.y.value, scale=truth.y.scale)
    for name, expected in truth.gradients(dy).items():
        assert_close(result.grads[name], expected.value, scale=expected.scale, gradient=True)


def test_hard_rows_are_right_side_by_side(other_device):
    z = noise(4000, "float64")
    rows = [z * 1e-25, z * 1e30, 500 + 0.05 * z, 1e7 + z, np.r_[1e8, z[1:]], np.full_like(z, -1e30)]
    given = arguments(layer_norm, np.float32(rows), activation="silu")

    check(other_device, layer_norm, **given)


@pytest.mark.slow
@pytest.mark.parametrize("fn", NORMS)
def test_every_norm_is_right_at_a_large_mean_with_nan_behind_a_mask(other_device, fn):
    mask = noise((2, 1, 24, 24), seed=4) > -1
    mask[0, :, 0] = False
    x, skip = np.where(mask, noise(SHAPE, mean=1e6), np.nan), noise(SHAPE, seed=5)

    check(other_device, fn, **arguments(fn, x, mask=mask, pre_add=skip, gate=skip))


@pytest.mark.slow
def test_an_l2_norm_and_given_statistics_are_right(other_device):
    x = np.float32([noise(50) * size for size in (0, 1e-20, 1, 1e25)])
    check(other_device, normalize, input=x)

    stats = Stats(None, noise((2, 2), "float64", mean=1e6), np.ones((2, 2)))
    check(other_device, group_norm, **arguments(group_norm, noise(SHAPE, mean=1e6), stats=stats))
    check(other_device, standardize, input=noise((1, 1 << 22), mean=0.5), axes=1)


def test_a_program_for_an_accelerator_has_no_custom_call():
    exported = jax.export.export(jax.jit(gradients(ours)), platforms=["cuda", "tpu"])(*operands())

    assert "stablehlo.custom_call" not in exported.mlir_module()


def test_an_exported_program_needs_no_handler_of_this_process():
    norm = jax.jit(ours)
    assert custom_calls(norm, *operands())
    exported = jax.export.export(norm)(*operands())

    assert "stablehlo.custom_call" not in exported.mlir_module()
    assert_close(exported.call(*operands()), np.asarray(norm(*operands()), np.float64), scale=1)


def test_an_unknown_ffi_gives_the_formula_and_a_warning(monkeypatch):
    monkeypatch.setattr(primitive.ffi, "unsupported_reason", lambda: "it is too new")
    x = jnp.asarray(X[:3])  # No other test has this shape, so nothing is cached for it.

    with pytest.warns(UserWarning, match="no kernels, since it is too new"):
        assert not custom_calls(ours, x, WEIGHT, BIAS)
    with pytest.raises(ValueError, match="backend='cpu' cannot run, since it is too new"):
        ours(x, WEIGHT, BIAS, backend="cpu")
