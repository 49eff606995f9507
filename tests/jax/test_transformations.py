"""JAX's transformations see through a norm, and leave its work to the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

import anynorm
from anynorm.testing import assert_close
from tests.support import assert_same_bits, noise
from tests.support.coefficients import graph_norm

from .common import (
    BIAS,
    DY,
    OPTIONS,
    SHAPE,
    WEIGHT,
    X,
    assert_transforms_alike,
    custom_calls,
    gradients,
    operands,
    ours,
)

pytestmark = pytest.mark.filterwarnings("error")


def numpy_gradients(x=X, weight=WEIGHT, dy=DY):
    grads = anynorm.backward(anynorm.group_norm, dy, x, 2, weight, BIAS, **OPTIONS)
    return grads.input, grads.weight, grads.bias


def assert_all_same_bits(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
def test_results_and_gradients_have_numpys_bits(wrap):
    y = wrap(ours)(*operands())

    assert isinstance(y, jax.Array)
    assert_same_bits(y, ours(X, WEIGHT, BIAS))
    assert_all_same_bits(gradients(wrap(ours))(*operands()), numpy_gradients())


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_all_same_bits(gradients(ours)(*operands()), numpy_gradients())


def test_a_compiled_step_is_two_kernels_and_no_python():
    assert custom_calls(ours, *operands()) == {"forward": 1}
    assert custom_calls(gradients(ours), *operands()) == {"forward": 1, "backward": 1}


def kept_like_input(function, *arguments):
    _, pull_back = jax.vjp(function, *arguments)
    return [leaf for leaf in jax.tree.leaves(pull_back) if leaf.size >= X.size]


def test_backward_keeps_one_large_array_of_a_transformer_block():
    def block(x, skip, residual):
        return anynorm.rms_norm(x, 6, pre_add=skip, residual=residual, return_sum=True)

    arrays = [jnp.asarray(noise(SHAPE, seed=seed)) for seed in range(3)]

    (kept,) = kept_like_input(block, *arrays)

    assert_same_bits(kept.reshape(SHAPE), arrays[0] + arrays[1])


def test_vmap_is_one_kernel_that_gives_each_call_its_own_bits():
    xs, weights = np.stack([X, X + DY], 1), np.stack([WEIGHT, BIAS])
    mapped = jax.vmap(lambda x, weight: ours(x, weight, BIAS), (1, 0))

    found = mapped(xs, weights)

    assert_all_same_bits(found, [ours(X, WEIGHT, BIAS), ours(X + DY, BIAS, BIAS)])
    assert custom_calls(mapped, xs, weights) == {"forward": 1}


def test_vmap_leaves_batch_norm_the_statistics_of_each_call():
    def norm(x):
        return anynorm.batch_norm(x, None, None, training=True, channel_axis=-1, return_stats=True)

    y, stats = jax.vmap(norm)(X)

    assert stats.count == 35
    assert_all_same_bits(y, [norm(each)[0] for each in X])
    assert_same_bits(stats.var, np.float32([norm(each)[1].var for each in X]))


def per_sample_gradients(norm):
    def loss(x, weight, bias, dy):
        return (norm(x[None], weight, bias) * dy).sum()

    return lambda *each: jax.vmap(jax.grad(loss, (0, 1, 2)), (0, None, None, 0))(*each, DY)


def gradients_of_an_ensemble(norm):
    def members(x, weight, bias):
        return jax.vmap(lambda weight: norm(x, weight, bias))(jnp.stack([weight, weight**2]))

    return gradients(members)


def nested_vmap(norm):
    def grid(x, weight, bias):
        inner = jax.vmap(lambda x, bias: norm(x[None], weight, bias)[0], (0, None))
        return jax.vmap(inner, (None, 0))(x, jnp.stack([bias, -bias]))

    return gradients(grid)


def scanned(norm):
    def layers(x, weight, bias):
        layer = jax.checkpoint(lambda x, weight: (norm(x, weight, bias), None))
        return jax.lax.scan(layer, x, jnp.stack([weight, weight + 1]))[0]

    return gradients(layers)


def branched(norm):
    return gradients(lambda *each: jax.lax.cond(each[1][0] > -9, norm, lambda x, *_: x, *each))


def forward_mode(norm):
    def tangent(*each):
        return jax.jvp(norm, each, (jnp.asarray(DY, each[0].dtype), each[2], each[1]))

    return tangent


def jacobians(norm):
    return lambda *each: (jax.jacfwd(norm, 1)(*each), jax.jacrev(norm, 1)(each[0][:1], *each[1:]))


def hessian(norm):
    return jax.hessian(lambda *each: (norm(*each) ** 2 * DY).sum(), 1)


def gradient_penalty(norm):
    return jax.grad(lambda *each: (gradients(norm)(*each)[0] ** 2).sum(), (0, 1, 2))


def reverse_over_forward(norm):
    return gradients(lambda *each: forward_mode(norm)(*each)[1])


def transposed_twice(norm):
    def tangent(*each):
        y, pull_back = jax.vjp(norm, *each)
        return jax.linear_transpose(pull_back, y)((DY.astype(y.dtype), each[2], each[1]))

    return tangent


def third_derivative(norm):
    def along(x, weight, bias):
        first = jax.grad(lambda t: (norm(x - 1000 + t * DY, weight, bias) * DY).sum())
        return jax.grad(jax.grad(first))(jnp.zeros((), x.dtype))

    return along


QUICK = [per_sample_gradients, scanned, forward_mode, gradient_penalty]
SLOW = [gradients_of_an_ensemble, nested_vmap, branched, jacobians, hessian]
SLOW += [reverse_over_forward, transposed_twice, third_derivative]


@pytest.mark.parametrize(
    "transform", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_a_transformation_gives_what_it_gives_for_the_plain_formula(transform):
    assert_transforms_alike(transform)


@pytest.mark.slow
def test_second_derivatives_are_right_with_every_fusion_and_a_mask():
    mask = noise((4, 1, 7, 1), seed=8) > -0.5

    def fused(x, weight, bias, slope, skip, residual, gate, pre_gate):
        options = {"activation": "leaky_relu", "negative_slope": slope, "residual": residual}
        options |= {"pre_add": skip, "gate": gate, "pre_gate": pre_gate, "return_sum": True}
        return anynorm.group_norm(x, 2, weight, bias, channel_axis=-1, mask=mask, **options)

    def block(x, skip, weight):
        return anynorm.layer_norm(x, 6, weight, pre_add=skip, return_sum=True, residual=skip)

    shapes = SHAPE, 6, 6, 6, (4, 1, 1, 6), SHAPE, SHAPE, 6
    with jax.enable_x64(True):
        arrays = [jnp.asarray(noise(s, "float64", seed=n)) for n, s in enumerate(shapes)]
        check_grads(jax.jit(fused), arrays, order=2, eps=1e-6)
        check_grads(jax.jit(block), (arrays[0], arrays[5], arrays[1]), order=2, eps=1e-6)


@pytest.mark.parametrize("keyword", ["out_scale", "negative_slope"])
def test_vmap_gives_each_call_its_own_single_value(keyword):
    x, values = jnp.float32([[1, -1, -1, 1]] * 3), jnp.float32([0.25, 0.125])
    options = {"out_dtype": "int8"} if keyword == "out_scale" else {"activation": "leaky_relu"}

    def norm(value):
        return anynorm.rms_norm(x, (4,), eps=1e-12, **options, **{keyword: value})

    for y, value in zip(jax.vmap(norm)(values), values, strict=True):
        expected = x / value if keyword == "out_scale" else np.where(x > 0, x, x * value)
        assert_close(np.float32(y), np.float64(expected))


@pytest.mark.slow
def test_vmap_takes_segments_and_coefficients():
    x, dy = noise((2, 9, 6), mean=3), noise((9, 6), seed=9)
    offsets, alpha = np.array([[0, 4, 4, 9], [0, 2, 6, 9]]), np.float32(0.75)

    def loss(x, weight, alpha, offsets):
        own = partial(graph_norm, alpha=alpha)
        return (
            anynorm.instance_norm(x, weight=weight, segments=offsets, coefficients=own) * dy
        ).sum()

    step = jax.value_and_grad(loss, (0, 1, 2))
    found = jax.jit(jax.vmap(step, (0, None, None, 0)))(x, WEIGHT, alpha, offsets)

    for index in range(2):
        expected = jax.jit(step)(x[index], WEIGHT, alpha, offsets[index])
        for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert_close(actual[index], wanted, gradient=True, scale=10)


@pytest.mark.slow
def test_coefficients_have_second_derivatives_also_for_what_they_close_over():
    def norm(x, alpha, scale):
        own = partial(graph_norm, alpha=alpha)
        y = anynorm.instance_norm(x, segments=np.array([0, 4, 4, 9]), coefficients=own)
        return jax.vmap(lambda y: anynorm.layer_norm(y, 6, coefficients=lambda _: (0, scale)))(y)

    with jax.enable_x64(True):
        arrays = [jnp.asarray(noise(shape, "float64", mean=1)) for shape in ((9, 6), 6, ())]
        check_grads(jax.jit(norm), arrays, order=2, eps=1e-6)


@pytest.mark.slow
def test_stats_are_carried_through_scan_and_cond_under_grad():
    def loss(tiles):
        def add(total, tile):
            part = anynorm.moments(anynorm.standardize, tile, None, mask=tile > 0)
            return jax.lax.cond(tile.sum() > 0, lambda: total + part, lambda: total), None

        first = anynorm.moments(anynorm.standardize, tiles[0], None, mask=tiles[0] > 0)
        stats, _ = jax.lax.scan(add, first, tiles[1:])
        y = anynorm.standardize(tiles, None, stats=stats)
        return (y * DY).sum(), y

    dx, y = jax.jit(jax.grad(loss, has_aux=True))(X)

    deviation = np.sqrt(np.float64(X).var() + 1e-5)
    assert_close(y, (X - np.float64(X).mean()) / deviation)
    assert_close(dx, DY / deviation, gradient=True)


def mesh_of(kind):
    return jax.make_mesh((4,), ("batch",), (kind,))


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_shard_map_runs_the_kernels_on_each_device(check_vma):
    mesh, specs = mesh_of(AxisType.Auto), (P("batch"), P(), P())
    sharded = jax.shard_map(
        ours, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma
    )

    dx, *rest = jax.jit(gradients(sharded))(*operands())

    assert_same_bits(sharded(*operands()), ours(X, WEIGHT, BIAS))
    assert_same_bits(dx, numpy_gradients()[0])
    for found, expected in zip(rest, numpy_gradients()[1:], strict=True):
        assert_close(found, expected, gradient=True)
    assert custom_calls(gradients(sharded), *operands()) == {"forward": 1, "backward": 1}


@pytest.mark.slow
@pytest.mark.parametrize("transform", [forward_mode, gradient_penalty])
def test_the_formulas_derivatives_are_right_under_shard_map(transform):
    mesh, specs = mesh_of(AxisType.Auto), (P("batch"), P(), P())

    assert_transforms_alike(
        lambda norm: transform(jax.shard_map(norm, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    )


@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_jit_reduces_across_the_devices_of_a_sharded_input_without_gathering_it(kind):
    def norm(x, weight, bias):
        return anynorm.batch_norm(x, None, None, weight, bias, True, **OPTIONS, return_stats=True)

    def step(*each):
        return norm(*each), gradients(lambda *each: norm(*each)[0])(*each)

    with jax.set_mesh(mesh := mesh_of(kind)):
        x = jax.device_put(X, NamedSharding(mesh, P("batch")))
        compiled = jax.jit(step).lower(x, WEIGHT, BIAS).compile()
        (y, stats), found = compiled(x, WEIGHT, BIAS)

    assert "all-gather" not in compiled.as_text()
    assert y.sharding.is_equivalent_to(x.sharding, 4)
    expected, expected_stats = norm(X, WEIGHT, BIAS)
    assert_close(y, expected)
    assert_close(stats.var, expected_stats.var)
    grads = anynorm.backward(anynorm.batch_norm, DY, X, None, None, WEIGHT, BIAS, True, **OPTIONS)
    for actual, wanted in zip(found, (grads.input, grads.weight, grads.bias), strict=True):
        assert_close(actual, wanted, gradient=True)


@pytest.mark.slow
def test_packed_rows_may_be_sharded_over_an_explicit_axis():
    x, dy, segments = X.reshape(-1, 6), DY.reshape(-1, 6), np.array([0, 9, 9, 100, 140])

    def norm(x, weight, bias):
        return anynorm.instance_norm(x, weight=weight, bias=bias, segments=segments)

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        operands = jax.device_put(x, NamedSharding(mesh, P("batch"))), WEIGHT, BIAS
        y, found = jax.jit(lambda *each: (norm(*each), gradients(norm, dy)(*each)))(*operands)

    assert_close(y, norm(x, WEIGHT, BIAS), scale=4)
    grads = anynorm.backward(
        anynorm.instance_norm, dy, x, weight=WEIGHT, bias=BIAS, segments=segments
    )
    for actual, wanted in zip(found, (grads.input, grads.weight, grads.bias), strict=True):
        assert_close(actual, wanted, gradient=True)
