"""Our functions and modules inside `torch.compile(fullgraph=True)`."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm.testing import assert_close
from tests.support import noise
from tests.torch.cases import (
    NAMES,
    Tagged,
    assert_same_step,
    check_through,
    differentiable,
    every_case,
    exact_step,
    images,
    network,
    opcheck,
    step,
)

pytestmark = pytest.mark.sampled


def compiled(function, compiler="aot_eager", **options):
    return torch.compile(function, backend=compiler, fullgraph=True, **options)


@every_case
@pytest.mark.slow
def test_every_keyword_compiles_with_dynamic_shapes(name):
    check_through(lambda fn: compiled(fn, dynamic=True), name)


@every_case
def test_every_keyword_passes_through_our_own_back_end(name):
    check_through(lambda fn: compiled(fn, "anynorm"), name)


def test_mixed_dtypes_compile():
    changes = {"weight": noise((7,)), "pre_add": noise((3, 1), "bfloat16"), "out_dtype": "float32"}
    check_through(compiled, "layer", "bfloat16", **changes | {"bias": None})


# Between them, these have every operand, result and source of statistics.
@pytest.mark.parametrize("name", ["batch-eval", "group-given", "rms", "masked"])
@pytest.mark.slow
def test_the_operators_pass_opcheck(name):
    opcheck(*differentiable(name))


def test_eager_calls_use_no_custom_operator():
    with torch.profiler.profile() as profile:
        step(network(), images())

    assert not [event.name for event in profile.events() if "anynorm::" in event.name]


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
def test_one_graph_trains_the_modules_at_every_size(compiler):
    model, exact = network(), network(torch.nn).double()
    run = compiled(model, compiler, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (images(2, 6, 3, 5), images(7, 6, 4, 5), images(3, 6, 9, 5)):
            assert_same_step(step(model, x, run=run), step(exact, x.double()))


def test_inductor_trains_the_modules():
    # In eval mode and with nothing between the norms, so that there is little C++ to compile.
    model, exact = (network(nn)[1:4:2].eval() for nn in (anynorm.nn, torch.nn))
    x = images(2, 4, 3, 5).to(memory_format=torch.channels_last)
    found = step(model, x, run=compiled(model, "inductor", dynamic=True))

    assert_same_step(found, step(exact.double(), x.double()))


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
def test_a_cumulative_average_compiles_once(compiler):
    module, counter = anynorm.nn.BatchNorm2d(6, momentum=None), CompileCounterWithBackend(compiler)
    batches = [images(seed=seed) for seed in range(3)]
    for x in batches:
        compiled(module, counter)(x)

    assert counter.frame_count == 1 and module.num_batches_tracked == 3
    assert_close(module.running_mean, torch.cat(batches).double().mean((0, 2, 3)))


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
def test_an_activation_follows_the_value_that_it_closes_over(compiler):
    def function(x, gain):
        return anynorm.layer_norm(x, x.shape[-1], activation=lambda z, m: abs(z) ** 2 * gain)

    run = compiled(function, compiler)
    for gain in (2.0, 3.0, 0.5):
        assert_close(run(images(), gain), function(images().double(), gain), scale=10)


def test_the_normalized_size_may_vary():
    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(lambda x: anynorm.rms_norm(x, x.shape[1:], eps=1e-6), counter, dynamic=True)
    for x in (images(2, 3, 5), images(4, 7, 9)):
        assert_close(run(x), anynorm.rms_norm(x.double(), x.shape[1:], eps=1e-6))

    assert counter.frame_count == 1


def test_a_fixed_normalized_shape_is_still_checked_when_sizes_vary():
    run = torch.compile(lambda x: anynorm.layer_norm(x, 5), backend="aot_eager")
    x = images(3, 5)
    torch._dynamo.maybe_mark_dynamic(x, 1)
    run(x)

    with pytest.raises(Exception, match=r"layer_norm: normalized_shape=\(5,\) must be the last"):
        run(images(3, 7))


def test_a_size_may_depend_on_the_data():
    def function(x):
        return anynorm.layer_norm(x[x[:, 0] > 0], 5)

    x = images(9, 5)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(function)(x), function(x.double()))


def test_statistics_pass_from_one_call_to_the_next_and_into_out():
    def function(x, tile):
        _, stats = anynorm.group_norm(x, 2, return_stats=True)
        return anynorm.group_norm(tile, 2, stats=stats, out=tile)

    tile = images(seed=1)
    compiled(function)(images(), tile)

    assert_close(tile, function(images().double(), images(seed=1).double()))


@pytest.mark.parametrize("backend_name", ["eager", "anynorm"])
def test_a_channels_last_tensor_may_be_normalized_in_place(backend_name):
    def function(x):
        h = x * 2
        anynorm.group_norm(h, 2, out=h)
        return h + 1

    x = images().to(memory_format=torch.channels_last)
    expected = torch.nn.functional.group_norm(x.double() * 2, 2) + 1

    found = torch.compile(function, backend=backend_name)(x)

    torch.testing.assert_close(found, expected.float())


def test_a_prepared_call_compiles():
    prepared = anynorm.prepare(anynorm.layer_norm, images(), 5, images(5))

    assert torch.equal(compiled(lambda x: prepared(x))(images()), prepared(images()))
    for call in (lambda x, w: prepared(x, w), lambda x, w: prepared(x, weight=w)):
        assert torch.equal(compiled(call)(images(), -images(5)), prepared(images(), -images(5)))


traces_subclasses = pytest.mark.skipif(torch.__version__ < "2.8", reason="its Dynamo traces none")


@traces_subclasses
def test_transforms_and_subclasses_compile():
    def function(x):
        return anynorm.layer_norm(x, 5).sin()

    per_sample, x = torch.vmap(torch.func.grad(lambda x: function(x).sum())), images()

    assert_close(compiled(per_sample)(x), per_sample(x.double()), gradient=True)
    assert_close(compiled(function)(TwoTensor(x + 1, x)).b, function(x.double()))
    assert type(compiled(function, "anynorm")(x.as_subclass(Tagged))) is Tagged


@traces_subclasses
def test_a_subclass_survives_a_graph_that_has_already_asked_it_something():
    def function(x):
        return anynorm.instance_norm(x) if x.dim() == 4 else x

    y = compiled(function, "anynorm")(images().as_subclass(Tagged))

    assert type(y) is Tagged and y.tag == "instance_norm"
    assert_close(y.as_subclass(torch.Tensor), function(images().double()))


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
def test_a_checkpointed_region_compiles(compiler):
    model, exact = network().eval(), network(torch.nn).eval().double()
    run = compiled(lambda x: checkpoint(model, x, use_reentrant=False), compiler)

    assert_same_step(step(model, images(), run=run), step(exact, images().double()))


def test_a_compiled_step_may_call_backward():
    model = network()
    found = torch.compile(lambda x: step(model, x), backend="anynorm")(images())

    assert_same_step(found, exact_step(images()))


def test_numpy_arrays_and_backward_run_outside_the_graph():
    def function(x, array):
        dx = anynorm.backward(anynorm.layer_norm, x.sin(), x, 5).input
        return dx, anynorm.layer_norm(array, 5)

    inputs = images(), noise((3, 5))
    found = torch.compile(function, backend="aot_eager")(*copy.deepcopy(inputs))

    for each, expected in zip(found, function(*inputs), strict=True):
        assert (each == expected).all()


def with_compiled_autograd(loss, leaves):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        return torch.autograd.grad(loss, leaves)


# The others differ only in the kernel.
QUICK = ("batch-eval", "group-given", "rms", "masked")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_compiled_autograd_captures_an_eager_call_in_one_graph(name):
    function, leaves = differentiable(name)
    for scale in (1, 2):  # The graph is reused, with other statistics.
        scaled = [leaf * scale for leaf in leaves]
        found = with_compiled_autograd(function(*scaled).sin().sum(), scaled)
        expected = torch.autograd.grad(function(*scaled).sin().sum(), scaled)

        assert_same_step(dict(enumerate(found)), dict(enumerate(expected)), 1e-12)


def test_compiled_autograd_captures_a_frozen_norm_that_has_kept_no_input():
    norm = anynorm.nn.BatchNorm2d(6).eval().requires_grad_(False)
    norm.running_var.fill_(4 - norm.eps)
    x = images().requires_grad_()
    (found,) = with_compiled_autograd(norm(x).sum(), [x])

    assert_close(found, torch.full_like(x, 0.5, dtype=torch.float64), gradient=True)


@pytest.mark.parametrize("groups", [np.int64, np.int32, torch.tensor])
@pytest.mark.slow
def test_a_number_of_groups_that_dynamo_takes_for_a_tensor_is_read_on_every_call(groups):
    run = torch.compile(lambda x, count: anynorm.group_norm(x, count), backend="aot_eager")
    for count in (2, 3):
        expected = torch.nn.functional.group_norm(images().double(), count)
        assert_close(run(images(), groups(count)), expected)


def test_numpy_scalars_that_leave_a_stock_graph_whole_leave_ours_whole():
    run = compiled(lambda x, size, eps: anynorm.layer_norm(x, (size,), eps=eps))
    for eps in (0.5, 0.25):
        expected = torch.nn.functional.layer_norm(images().double(), (5,), eps=eps)
        assert_close(run(images(), np.int64(5), np.float64(eps)), expected)

    with pytest.raises(RuntimeError, match="normalized_shape must be the last"):
        run(images(), np.int64(3), np.float64(0.25))
