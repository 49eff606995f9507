"""`segments` and `coefficients` under autograd, PyTorch's transforms, `recompute` and compiling."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import anynorm
from anynorm._backends.executor import Executor
from tests.support import assert_same_bits
from tests.support.coefficients import graph_norm

pytestmark = pytest.mark.sampled

slow = pytest.mark.slow
LENGTHS = (4, 0, 1, 7)


def operands(lengths=LENGTHS, channels=3, dtype=torch.float64):
    """The offsets, and then x, alpha, weight, bias and a residual."""
    shapes = [(sum(lengths), channels), channels, channels, (len(lengths), channels)]
    leaves = [
        (torch.randn(shape, dtype=dtype) + 1).requires_grad_() for shape in [*shapes, shapes[0]]
    ]
    return torch.tensor([0, *lengths]).cumsum(0), *leaves


def own_norm(segments, x, alpha, weight, bias, residual, **options):
    options = {"coefficients": partial(graph_norm, alpha=alpha), "activation": "silu"} | options
    return anynorm.instance_norm(
        x, weight=weight, bias=bias, residual=residual, segments=segments, **options
    )


def packed_norm(segments, x, alpha, weight, bias, residual):
    y = anynorm.group_norm(x * alpha, 1, weight, segments=segments, pre_add=residual)
    return anynorm.layer_norm(y, x.shape[1], bias=bias, segments=segments, activation="silu")


def response_norm(segments, x, alpha, weight, bias, residual):
    """Neither its statistics nor its coefficients have a center."""

    def coefficients(stats):
        length = (stats.var * stats.count).sqrt()
        return 0, 1 + weight * length / (length.mean() + 1e-6)

    options = {"residual": residual * alpha, "center": False, "coefficients": coefficients}
    return anynorm.standardize(x, 0, bias=bias[0], **options)


def written_out(segments, x, alpha, weight, bias, residual):
    parts = []
    for part, shift in zip(x.split(segments.diff().tolist()), bias, strict=True):
        if len(part):
            part = part - alpha * part.mean(0)
            parts.append(part / (part.square().mean(0) + 1e-5).sqrt() * weight + shift)
    return torch.nn.functional.silu(torch.cat(parts) + residual)


def results(function, given):
    y = function(*given)
    return y, *torch.autograd.grad(y, given[1:], torch.linspace(-1, 2, y.numel()).view_as(y).to(y))


NORMS = pytest.mark.parametrize("norm", [own_norm, packed_norm, response_norm])


def test_gradients_reach_what_the_function_closes_over():
    given = operands()
    assert_close(results(own_norm, given), results(written_out, given))


@NORMS
def test_first_and_second_derivatives(norm):
    segments, *leaves = operands((3, 0, 2), channels=2)

    assert gradcheck(
        partial(norm, segments), leaves, check_batched_grad=True, check_forward_ad=True
    )
    assert gradgradcheck(partial(norm, segments), leaves, fast_mode=True)


@pytest.mark.parametrize("place", range(1, 6))
def test_any_one_operand_may_need_a_gradient(place):
    given = operands()
    expected = results(written_out, given)[place]
    alone = [each if index == place else each.detach() for index, each in enumerate(given)]

    y = own_norm(*alone)
    y.backward(torch.linspace(-1, 2, y.numel()).view_as(y).to(y))

    assert_close(given[place].grad, expected)


def test_a_loss_may_use_the_statistics_with_the_output_or_without_it():
    x, seen = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True), []

    def keeps(stats):
        seen.append(stats)
        return stats.mean, 1

    y = anynorm.instance_norm(x, coefficients=keeps)
    ours = seen[0].var.sum(), y.square().sum()
    stock = x.var(2, correction=0).sum(), (x - x.mean(2, True)).square().sum()

    for terms in (slice(1, 2), slice(1), slice(2)):
        found, expected = (
            torch.autograd.grad(sum(each[terms]), x, retain_graph=True) for each in (ours, stock)
        )
        assert_close(found, expected)


def test_the_sum_may_be_used_alone_and_returned_statistics_have_no_gradient():
    segments, x, *rest = operands()

    _, total, stats = own_norm(
        segments, x, *rest, pre_add=rest[-1], return_sum=True, return_stats=True
    )

    assert_close(torch.autograd.grad(total.square().sum(), x)[0], 2 * total)
    assert not stats.mean.requires_grad and not stats.var.requires_grad


def test_it_passes_over_the_input_twice_in_each_direction(monkeypatch, fresh_calls):
    jobs, run = [], Executor.run
    monkeypatch.setattr(
        Executor, "run", lambda self, job, *a: jobs.append(job) or run(self, job, *a)
    )
    segments, x, alpha, weight, _, residual = operands()

    own_norm(segments, x, alpha, weight, weight, residual).sum().backward()

    assert [set(job.outputs) for job in jobs] == [
        {"mean", "var", "count"},
        {"y"},
        {"dweight", "dbias", "dcenter", "dscale"},
        {"dx", "dresidual"},
    ]


def test_the_output_may_be_written_to_but_not_the_input():
    segments, x, *rest = operands()
    h = x.clone()
    y = own_norm(segments, h, *rest).relu_()
    y.sum().backward(retain_graph=True)

    h += 1
    with pytest.raises(RuntimeError, match=r"anynorm\.instance_norm kept that tensor"):
        y.sum().backward()


@NORMS
def test_stock_operators_give_the_same(norm):
    given = operands()
    expected = results(norm, given)

    with FlopCounterMode(display=False):
        assert_close(results(norm, given), expected)
    batched = torch.func.vmap(lambda x: norm(given[0], x, *given[2:]))(given[1][None])
    assert_close(batched[0], expected[0])
    on_meta = norm(*(each.to("meta") for each in given))
    assert on_meta.shape == expected[0].shape


def test_stock_operators_refuse_wrong_offsets():
    segments, *leaves = operands()
    refused = partial(pytest.raises, RuntimeError, match="segments must run from 0")
    with FlopCounterMode(display=False), refused():
        own_norm(segments + 1, *leaves)
    with refused():
        torch.func.vmap(lambda x: own_norm(segments + 1, x, *leaves[1:]))(leaves[0][None])


@NORMS
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_keeps_the_bits(norm, use_reentrant):
    given = operands()
    norm(*given).sum().backward()
    expected = [each.grad for each in given[1:]]
    again = [given[0], *(each.detach().requires_grad_() for each in given[1:])]

    checkpoint(norm, *again, use_reentrant=use_reentrant).sum().backward()

    for leaf, gradient in zip(again[1:], expected, strict=True):
        assert_same_bits(leaf.grad, gradient)


def with_linear(segments, x, alpha, weight, bias, matrix, coefficients):
    f = partial(graph_norm, alpha=alpha) if coefficients else None
    y = anynorm.instance_norm(
        x * alpha, None, None, weight, bias, segments=segments, coefficients=f, activation="silu"
    )
    return y @ matrix[: x.shape[1]]


@pytest.mark.parametrize("coefficients", [False, True])
@pytest.mark.parametrize(
    "route", [None, *(pytest.param(b, marks=slow) for b in ("anynorm", "aot_eager"))]
)
def test_recompute_drops_the_output_and_keeps_the_bits(route, coefficients):
    given, found = operands((300, 0, 500), dtype=torch.float32), []
    for block in (nullcontext, anynorm.recompute):

        def step(*given, block=block):
            with block():
                return with_linear(*given, coefficients)

        step = torch.compile(step, backend=route, fullgraph=True) if route else step
        results(step, given)
        with torch.profiler.profile() as profile:
            found.append(results(step, given))

    assert any(event.name == "anynorm.instance_norm_recompute" for event in profile.events())
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)


ROUTES = [
    "anynorm",
    "aot_eager",
    *(pytest.param(each, marks=slow) for each in ("eager", "inductor")),
]


@pytest.mark.parametrize(
    "norm", [own_norm, *(pytest.param(each, marks=slow) for each in (packed_norm, response_norm))]
)
@pytest.mark.parametrize("route", ROUTES)
def test_one_graph_serves_batches_of_any_sizes(norm, route):
    compiled = torch.compile(norm, backend=route, fullgraph=True, dynamic=True)
    results(compiled, operands((4, 0, 1, 7, 2)))

    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in [(9, 30), (2, 0, 5, 5, 1, 1, 8)]:
            given = operands(lengths)
            assert_close(results(compiled, given), results(norm, given))
    if norm is not response_norm:
        with pytest.raises(ValueError, match="segments runs from 1"):
            compiled(given[0] + 1, *given[1:])


@slow
@pytest.mark.parametrize("route", ROUTES)
def test_the_graph_may_break_inside_the_function(route):
    def norm(segments, x, alpha, *rest):
        def breaks(stats):
            torch._dynamo.graph_break()
            return graph_norm(stats, alpha)

        return own_norm(segments, x, alpha, *rest, coefficients=breaks).relu_()

    given = operands()
    assert_close(results(torch.compile(norm, backend=route), given), results(norm, given))


@slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("route", ROUTES)
def test_a_compiled_call_has_every_result_and_moves_running_statistics(route, training):
    def step(x, pre_add, alpha, running):
        y, total, stats = anynorm.batch_norm(
            *(x, *running, None, None, training),
            **{"pre_add": pre_add, "residual": pre_add, "return_sum": True, "return_stats": True},
            coefficients=lambda stats: (
                0.5,
                (stats.var * alpha.exp() + (stats.count or 1)) ** -0.5,
            ),
        )
        return y.relu_() * total, stats.var

    _, x, alpha, _, _, pre_add = operands()
    found = []
    for function in (step, torch.compile(step, backend=route, fullgraph=True)):
        running = torch.zeros(3), torch.ones(3)
        y, var = function(x, pre_add, alpha, running)
        found.append((y, var, running, torch.autograd.grad(y.sum(), (x, pre_add, alpha))))
        with torch.no_grad():
            found[-1] += function(x, pre_add, alpha, running)

    assert_close(*found)


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=slow)])
def test_the_back_end_fuses_an_activation_into_both_halves(inductor):
    def norm(segments, x, alpha, weight, bias, residual):
        y = own_norm(segments, x + residual, alpha, weight, bias, None, activation=None)
        return torch.nn.functional.leaky_relu_(y, 0.3)

    given = operands()
    compiled = torch.compile(
        norm, backend="anynorm", fullgraph=True, options={"inductor": inductor}
    )

    assert_close(results(compiled, given), results(norm, given))
    assert "with segments, coefficients, leaky_relu" in anynorm.report(compiled)
    with torch.no_grad():
        assert_close(compiled(*given), norm(*given))


@slow
@pytest.mark.parametrize("route", ["anynorm", "aot_eager"])
def test_a_compiled_call_may_be_checkpointed_selectively(route):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    norm = partial(checkpoint, own_norm, use_reentrant=False, context_fn=contexts)

    given = operands()
    assert_close(results(torch.compile(norm, backend=route), given), results(own_norm, given))


def test_the_back_end_makes_no_weight_of_a_factor_for_each_row():
    def scaled(x, segments, factor):
        return anynorm.layer_norm(x, 4, segments=segments) * factor

    given = torch.randn(3, 5, 4), torch.tensor([0, 2, 2, 3]), torch.randn(3, 1, 4)
    assert_close(torch.compile(scaled, backend="anynorm", fullgraph=True)(*given), scaled(*given))


@slow
@NORMS
def test_compiled_autograd(norm):
    given = operands()
    expected = torch.autograd.grad(norm(*given).square().sum(), given[1:])

    loss = norm(*given).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()

    assert_close(tuple(each.grad for each in given[1:]), expected)


@slow
@NORMS
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_offsets(norm, strict):
    class Model(torch.nn.Module):
        def forward(self, *given):
            return norm(*given)

    program = torch.export.export(Model(), operands(), strict=strict).module()

    given = operands(LENGTHS[::-1])
    assert_close(program(*given), norm(*given))


@pytest.mark.slow
def test_a_compiled_function_may_read_a_count_that_changes_and_is_returned():
    def unbiased(stats):
        return stats.mean, (stats.var * stats.count / (stats.count - 1) + 1).rsqrt()

    def norm(x):
        y, stats = anynorm.standardize(x, 0, coefficients=unbiased, return_stats=True)
        return y, stats.var

    compiled = torch.compile(norm, dynamic=True, fullgraph=True, backend="aot_eager")
    for rows in (5, 9):
        x = torch.linspace(-1, 2, rows * 8).view(rows, 8).clone().requires_grad_()
        torch.testing.assert_close(compiled(x), norm(x))
