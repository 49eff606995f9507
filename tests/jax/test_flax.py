"""`anynorm.flax` against Flax's own modules, which run in float64."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anynorm.flax
from anynorm.testing import assert_close
from examples import flax_unet
from tests.support import assert_same_bits, noise

from .common import DY, SHAPE, X, custom_calls

MASK = noise(SHAPE, seed=4) > -1


def pair(name, features=6, **settings):
    """Ours and Flax's, with the same random state."""
    if name == "GroupNorm":
        settings = {"num_groups": 2} | settings
    ours, stock = (
        getattr(library, name)(features, rngs=nnx.Rngs(0), **settings)
        for library in (anynorm.flax, nnx)
    )
    leaves, tree = jax.tree.flatten(nnx.state(stock))
    drawn = [noise(a.shape, a.dtype.name, seed=n, mean=2, spread=0.4) for n, a in enumerate(leaves)]
    for module in (ours, stock):
        nnx.update(module, jax.tree.unflatten(tree, map(jnp.asarray, drawn)))
    return ours, stock


def step(module, x, call):
    """The output, the new state, and the gradients of the parameters and the input."""

    def loss(module, x):
        y = call(module, x)
        return (y * DY).sum(), y

    grads, y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(module, x)
    return y, nnx.state(module), grads


def assert_alike(ours, stock, call=lambda module, x: module(x), stock_call=None):
    y, state, grads = step(ours, X, call)
    with jax.enable_x64(True):
        nnx.update(stock, jax.tree.map(lambda a: a.astype(float), nnx.state(stock)))
        stock.use_fast_variance = False
        exact_y, exact_state, exact_grads = step(stock, X.astype(float), stock_call or call)

    assert y.dtype == "float32"
    assert_close(y, exact_y, scale=4)
    jax.tree.map(assert_close, state, exact_state)
    jax.tree.map(lambda a, b: assert_close(a, b, gradient=True), grads, exact_grads)


@pytest.mark.parametrize("name", anynorm.flax.__all__)
def test_a_module_is_flaxs_own_at_a_mean_that_flax_gets_wrong(name):
    ours, stock = pair(name)

    assert isinstance(ours, type(stock))
    assert inspect.signature(type(ours).__init__) == inspect.signature(type(stock).__init__)
    assert_alike(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("name", anynorm.flax.__all__)
def test_a_module_runs_the_kernels(name):
    graph, state = nnx.split(pair(name)[0])

    def loss(state, x):
        return (nnx.merge(graph, state, copy=True)(x, activation="relu") * DY).sum()

    assert custom_calls(jax.grad(loss, 1), state, X) == {"forward": 1, "backward": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LayerNorm", {"reduction_axes": (1, 2, 3), "use_bias": False}),
        ("LayerNorm", {"features": 35, "reduction_axes": (1, 2), "feature_axes": (1, 2)}),
        ("LayerNorm", {"features": 5, "feature_axes": 1, "use_scale": False, "epsilon": 0.5}),
        ("RMSNorm", {"reduction_axes": (-2, -1), "use_scale": False}),
        ("GroupNorm", {"num_groups": None, "group_size": 2, "use_scale": False, "use_bias": False}),
        ("GroupNorm", {"reduction_axes": (1, 2, 3)}),
        ("InstanceNorm", {"features": 5, "feature_axes": 1}),
        ("BatchNorm", {"features": 5, "axis": 1, "momentum": 0.5}),
    ],
    ids=str,
)
def test_the_settings_mean_what_they_mean_in_flax(name, settings):
    assert_alike(*pair(name, **settings))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "BatchNorm")) for n in anynorm.flax.__all__],
)
def test_masked_values_are_left_uncounted_but_still_normalized(name):
    assert_alike(*pair(name), lambda module, x: module(x, mask=MASK))


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "GroupNorm"},
        pytest.param({"name": "BatchNorm", "use_running_average": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_activation_is_that_of_jax(settings):
    assert_alike(
        *pair(**settings),
        lambda module, x: module(x, activation="silu"),
        lambda module, x: jax.nn.silu(module(x)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("across", ["vmap", "shard_map"])
def test_batch_norm_averages_over_a_named_axis(across):
    def call(module, x):
        if across == "vmap":
            return nnx.vmap(lambda module, x: module(x), in_axes=(None, 0), axis_name="batch")(
                module, x
            )
        mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": (jax.P(), jax.P("batch")), "out_specs": jax.P("batch")}
        return nnx.shard_map(lambda module, x: module(x), mesh=mesh, **specs)(module, x)

    assert_alike(*pair("BatchNorm", axis_name="batch"), call)


def test_what_has_no_values_changes_no_statistic():
    """A padded last batch may leave a device, or a channel, with none."""
    ours, alone = pair("BatchNorm", axis_name="batch")[0], pair("BatchNorm")[0]
    before = ours.mean[0], ours.var[0]
    mask = np.zeros(SHAPE, bool)
    mask[1, ..., 1:] = True
    call = nnx.vmap(lambda norm, x, m: norm(x, mask=m), in_axes=(None, 0, 0), axis_name="batch")

    y = nnx.jit(call)(ours, X, mask)

    assert_close(y[1, ..., 1:], nnx.jit(lambda norm: norm(X[1]))(alone)[..., 1:], scale=4)
    assert_close(ours.mean[1:], alone.mean[1:])
    assert_close(ours.var[1:], alone.var[1:])
    assert (ours.mean[0], ours.var[0]) == before


def test_a_sample_with_no_values_gives_the_bias():
    ours = pair("InstanceNorm")[0]
    mask = np.arange(len(X)).reshape(-1, 1, 1, 1) > 0

    y = nnx.jit(lambda norm: norm(X, mask=mask))(ours)

    np.testing.assert_array_equal(y[0], np.broadcast_to(ours.bias[...], y[0].shape))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm"])
def test_a_module_that_was_made_outside_a_mesh_takes_sharded_channels(name):
    ours, unsharded = pair(name)[0], pair(name)[0]
    y, state, grads = step(unsharded, X, lambda module, x: module(x))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])):
        x = jax.device_put(X, jax.P(None, None, None, "model"))
        found_y, found_state, found_grads = step(ours, x, lambda module, x: module(x))

    assert_close(found_y, y, scale=4)
    jax.tree.map(assert_close, found_state, state)
    jax.tree.map(lambda a, b: assert_close(a, b, gradient=True), found_grads, grads)


def test_an_empty_batch_moves_no_running_average():
    ours, untouched = pair("BatchNorm")

    nnx.jit(lambda norm: norm(X[:0]))(ours)

    jax.tree.map(assert_same_bits, nnx.state(ours), nnx.state(untouched))


def test_eval_mode_uses_the_running_averages_and_keeps_them():
    ours, stock = pair("BatchNorm")
    ours.eval(), stock.eval()

    assert_same_bits(ours(X), stock(X))
    jax.tree.map(assert_same_bits, nnx.state(ours), nnx.state(stock))


@pytest.mark.parametrize("name", anynorm.flax.__all__)
@pytest.mark.parametrize(
    "given",
    ["bfloat16", *(pytest.param(n, marks=pytest.mark.slow) for n in ("int32", "complex64"))],
)
@pytest.mark.parametrize("settings", [{}, {"dtype": jnp.bfloat16}, {"param_dtype": jnp.float16}])
def test_results_have_flaxs_dtypes(name, given, settings):
    if given == "complex64" and "dtype" in settings:
        settings = {"dtype": jnp.complex64}

    def types(module):
        return jax.tree.leaves(nnx.eval_shape(lambda m, x: (m(x), nnx.state(m)), module, x))

    x = np.ones(SHAPE, jnp.dtype(given))
    ours, stock = pair(name, **settings)

    assert types(ours) == types(stock)


@pytest.mark.slow
def test_a_half_input_with_float32_parameters_gives_flaxs_values():
    ours, stock = pair("LayerNorm", use_fast_variance=False)
    x = jnp.asarray(DY, jnp.bfloat16)

    assert_close(ours(x), stock(x), scale=4)


def test_a_module_pickles_under_its_public_name():
    stored = pickle.dumps(type(pair("RMSNorm")[0]))

    assert b"anynorm._" not in stored and pickle.loads(stored) is anynorm.flax.RMSNorm


@pytest.mark.slow
def test_the_unet_learns_as_it_does_with_flaxs_norms():
    ours, stock = (flax_unet.train(fused, steps=40, size=16) for fused in (True, False))

    np.testing.assert_allclose(ours.losses[:5], stock.losses[:5], rtol=1e-3)
    assert ours.losses[-1] < ours.losses[0] / 2
