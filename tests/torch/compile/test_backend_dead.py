"""In inference, `backend="anynorm"` writes a result over an operand that nothing needs any more."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm._dispatch.request import DEAD
from anynorm._torch.compile.fusion import dead
from tests.torch.cases import IMAGE, assert_same_step, images
from tests.torch.compile.test_backend import Rewritten, gn, ln


def overwritten(graph):
    return [node.kwargs[DEAD] for node in graph.nodes if DEAD in node.kwargs]


def inferred(function, run=None, dtype=torch.float32):
    """The results, and the inputs as they are afterwards."""
    inputs = [images(seed=seed).to(dtype) for seed in range(2)]
    with torch.no_grad():
        results = (run or function)(*inputs)
    return dict(enumerate([*(results if isinstance(results, tuple) else [results]), *inputs]))


def then(use):
    """A function that makes a tensor, and passes it on with the second input."""
    return lambda x, r: use(x * 2, r)


def normalized(use):
    return lambda x, r: use(ln(x))


def in_inference_mode(x, r):
    with torch.inference_mode():
        h = x * 2
    return gn(h)


def sum_used_twice(x, r):
    s = x * 2 + r
    return gn(ln(s)), gn(s)


def aliased_by(alias):
    def function(x, r):
        h = x * 2
        other = alias(h, r)
        return gn(h), other.sin()

    return function


# fmt: off
CASES = {
    "a convolution's result": (lambda x, r: gn(F.conv2d(x, r.new_ones(6, 6, 1, 1))).relu(), ["x"]),
    "another norm's result": (lambda x, r: gn(ln(x)), ["x"]),
    "a view": (lambda x, r: ln((x * 2).view(-1, 5)), ["x"]),
    "a tensor changed in place": (lambda x, r: gn((x * 2).relu_()), ["x"]),
    "a tensor that was read before": (then(lambda h, r: (h * r, gn(h))), ["x"]),
    "a residual": (lambda x, r: (gn(x) + r * 2).relu(), ["residual"]),
    "a term, and then the sum": (sum_used_twice, ["x", "x", "x"]),
    "an input": (lambda x, r: gn(x), []),
    "a view of an input": (lambda x, r: ln(x.view(-1, 5)), []),
    "an input that may have been copied": (lambda x, r: gn(x.contiguous()), []),
    "an input changed in place": (lambda x, r: gn(x.mul_(2)), []),
    "an input given as out": (lambda x, r: gn(torch.mul(x, 2, out=r)), []),
    "an input after idle dropout": (lambda x, r: gn(F.dropout(x, training=False)), []),
    "an output": (then(lambda h, r: (gn(h), h)), []),
    "a tensor that is read later": (then(lambda h, r: (gn(h), h * r)), []),
    "a view of an output": (then(lambda h, r: (ln(h.view(-1, 5)), h)), []),
    "a tensor with a live view": (aliased_by(lambda h, r: h[0]), []),
    "an index into a norm's output": (normalized(lambda h: (ln(h[0]), h)), []),
    "a norm's result with a live index": (normalized(lambda h: (h[:, 0], gn(h))), []),
    "a tensor with a detached alias": (aliased_by(lambda h, r: h.detach()), []),
    "a tensor that dropout passed on": (aliased_by(lambda h, r: F.dropout(h, 0.5, False)), []),
    "a tensor that is two operands": (then(lambda h, r: gn(h) * h.sigmoid()), []),
    "a tensor of inference mode": (in_inference_mode, []),
    "another layout": (lambda x, r: ln((x * 2).transpose(1, 2)), []),
    "another dtype": (lambda x, r: gn(x * 2).double(), []),
    "a smaller residual": (lambda x, r: (gn(x) + r[:1] * 2).relu(), []),
    "a region": (lambda x, r: checkpoint(lambda x: gn(x * 2), x, use_reentrant=False), []),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_only_an_operand_that_is_surely_dead_is_overwritten(name):
    function, expected = CASES[name]
    graph = Rewritten(function)
    found = inferred(function, graph.run)

    assert graph.norms
    assert overwritten(graph) == expected
    assert_same_step(found, inferred(function, dtype=torch.float64))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_overwriting_saves_a_tensor_and_changes_no_bit_at_any_size(monkeypatch, layout, dtype):
    def function(x):
        return F.silu(gn(x * 2))

    def results():
        torch.compiler.reset()
        run = Rewritten(function, dynamic=True).run
        for shape in (IMAGE, (3, 6, 65, 47)):
            x = images(*shape).to(dtype, memory_format=layout)
            with torch.no_grad():
                run(x)
                with torch.profiler.profile(profile_memory=True) as profile:
                    y = run(x)
            events = profile.profiler.kineto_results.events()
            yield y, sum(each.nbytes() == x.nbytes for each in events)

    found = list(results())
    monkeypatch.setattr(dead, "mark_dead_operands", lambda graph: None)

    for (y, tensors), (expected, tensors_without) in zip(found, results(), strict=True):
        assert torch.equal(y, expected)
        assert y.stride() == expected.stride()
        assert (tensors, tensors_without) == (1, 2)


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, h):
        ctx.h = h
        return w * h

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.h, None


def saved_by_its_maker(x, w):
    h = (x * w).sigmoid()
    return h.sum() + gn(h.detach())


TRAINED = {
    "the norm": lambda x, w: gn(x * 2, w[0, :, 0, 0]),
    "a product": then(lambda h, w: (h * w).sin() * gn(h).sin()),
    "a custom function": then(lambda h, w: Keeps.apply(w, h).sin() * gn(h).sin()),
    "its maker": saved_by_its_maker,
}


@pytest.mark.parametrize("keeper", TRAINED)
def test_a_tensor_that_is_kept_for_backward_is_not_overwritten(keeper):
    def gradient(run, dtype):
        w = images(seed=1).to(dtype).requires_grad_()
        return {"dw": torch.autograd.grad(run(images().to(dtype), w).sin().sum(), w)[0]}

    graph = Rewritten(TRAINED[keeper])

    assert_same_step(gradient(graph.run, torch.float32), gradient(TRAINED[keeper], torch.float64))
    assert graph.norms
    assert overwritten(graph) == []


@pytest.mark.parametrize("case", ["layout", "dtype", "gradient"])
def test_a_call_keeps_a_dead_operand_that_turns_out_not_to_fit(case):
    x = images().transpose(1, 2) if case == "layout" else images()
    weight = images(5).requires_grad_(case == "gradient")
    options = {"weight": weight, "out_dtype": torch.float64 if case == "dtype" else None}
    before, expected = x.clone(), anynorm.layer_norm(x, 5, **options)
    y = anynorm.layer_norm(x, 5, **options, **{DEAD: "x"})

    assert torch.equal(x, before)
    assert torch.equal(y, expected)
    assert y.stride() == expected.stride()
