"""Gates, L2 norms and written-out layer norms, as `backend="anynorm"` finds them."""

import re

import pytest
import torch
from torch.nn import functional as F

import anynorm
from tests.torch.cases import images

from .test_backend import ln, rewritten, rms, wide

X, ROW, SAMPLE = (2, 3, 5), (5,), (2, 1, 5)


def qwen3_next(x, w, gate):
    return (w * rms(wide(x)).to(x.dtype) * F.silu(wide(gate))).to(x.dtype)


def mamba2(x, w, gate):
    return w * rms(wide(x) * F.silu(wide(gate))).to(x.dtype)


def grouped(x, w, gate):
    groups = (wide(x) * F.silu(wide(gate))).view(*x.shape[:-1], 2, -1)
    return w * rms(groups).view(x.shape).to(x.dtype)


def dit(x, branch, gate):
    x = x + gate * branch
    return ln(x), x * 2


def cohere(x, w):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return w * ((x - mean) * torch.rsqrt(variance + 1e-5))


def textbook(x):
    variance = x.var(-1, unbiased=False, keepdim=True)
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 1e-5)


@pytest.mark.parametrize(
    ("function", "shapes", "fused", "left"),
    [
        (qwen3_next, (X, ROW, X), "weight gate", []),
        (mamba2, (X, ROW, X), "weight pre_gate", []),
        (grouped, ((2, 3, 6), (6,), (2, 3, 6)), "weight pre_gate", [*["unflatten"] * 3, "flatten"]),
        # The stock operators do not save x, so the caller may write to it.
        (dit, (X, X, SAMPLE), "pre_add return_sum pre_gate", ["clone", "mul"]),
        (cohere, (X, (3, 5)), "weight", ["clone"]),
        (textbook, (X,), "", []),
        (lambda x, w: F.normalize(x, dim=1) * w, (X, (3, 1)), "weight", []),
        (lambda x, g: ln(x).relu() * g, (X, X), "gate relu", []),
        # Nothing can follow a gate in the formula, and the two gates have one activation.
        (lambda x, g: (ln(x) * g).relu() + x, (X, X), "gate", ["relu", "add"]),
        (lambda x, g: ln(x * g.tanh()) * F.silu(g), (X, X), "gate", ["tanh", "mul"]),
        (lambda x, g: anynorm.layer_norm(x + g, 5, pre_gate=g), (X, X), "pre_gate", ["add"]),
    ],
)
def test_it_is_fused_and_gives_the_same_results(function, shapes, fused, left):
    graph = rewritten(function, *shapes)

    assert (graph.norms, graph.operations) == ([fused], left)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model", "name", "args", "gate"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", (8,), "gate"),
        ("mamba2", "Mamba2RMSNormGated", (8, 4), "pre_gate"),
        ("falcon_h1", "FalconH1RMSNormGated", (8, 1e-6, 2), "gate"),
    ],
)
def test_the_gates_of_transformers_own_classes_are_fused(library, model, name, args, gate, dtype):
    cls = getattr(library(f"transformers.models.{model}.modeling_{model}"), name)
    norm = cls(*args).to(dtype)
    norm.weight.data += images(8, seed=2).to(dtype) / 4
    inputs = [images(2, 3, 8, seed=seed).to(dtype).requires_grad_() for seed in (0, 1)]
    compiled = torch.compile(norm, backend="anynorm")

    def results(module):
        y = module(*inputs)
        return y, *torch.autograd.grad(y.square().sum(), [*inputs, norm.weight])

    tolerance = 16 * torch.finfo(dtype).eps  # The stock class rounds several times.
    for found, expected in zip(results(compiled), results(norm), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()
    assert re.search(rf"with.* {gate}\b", anynorm.report(compiled))


def test_a_leaky_gate_keeps_its_own_slope():
    def function(x, gate):
        y = anynorm.layer_norm(x, 5, pre_gate=gate, gate_activation="leaky_relu")
        return F.leaky_relu(y, 0.5)

    assert rewritten(function, X, X).operations == ["leaky_relu"]


def test_a_wider_factor_without_axes_does_not_change_the_default_eps():
    def function(x, factor):
        return F.rms_norm(x * factor, (5,))

    x, factor = images(*X) * 1e-4, torch.tensor(2.0, dtype=torch.float64)

    found = torch.compile(function, backend="anynorm")(x, factor)

    anynorm.testing.assert_close(found, function(x, factor))


def test_a_gate_in_a_half_type_is_read_as_it_is():
    graph = rewritten(qwen3_next, X, ROW, X, dtype=torch.bfloat16)

    # Both are inputs of the graph, of which the stock operators save wider copies.
    assert (graph.norms, graph.operations) == (["weight gate"], ["clone", "clone"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.normalize(x, p=1),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    ],
    ids=["L1 norm", "unbiased variance"],
)
def test_another_formula_is_left_alone(function):
    assert rewritten(function, X).norms == []


def test_a_gate_that_is_overwritten_before_backward_is_left_alone():
    def overwrites(x, gate):
        y = ln(x) * gate.sigmoid()
        gate.mul_(2)
        return y

    assert "sigmoid" in rewritten(overwrites, X, X).operations


@pytest.mark.parametrize("compiler", ["aot_eager", "anynorm"])
@pytest.mark.parametrize("scale", ["row", 0.02, torch.tensor(0.02)], ids=str)
@pytest.mark.slow
def test_an_8_bit_output_compiles_with_all_its_results(compiler, scale):
    def norm(x, skip):
        options = {"return_sum": True, "return_stats": True, "out_scale": scale}
        y, total, stats, *scales = anynorm.rms_norm(
            x, 5, pre_add=skip, out_dtype=torch.int8, **options
        )
        return y, total, stats.var, *scales

    x, skip = images(*X), images(*X, seed=1)

    found = torch.compile(norm, backend=compiler, fullgraph=True)(x, skip)

    assert len(found) == len(norm(x, skip)) and all(map(torch.equal, found, norm(x, skip)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_stock_operators_give_the_same_8_bit_output(dtype):
    def norm(x):
        return anynorm.layer_norm(x, 5, out_dtype=dtype, out_scale="row")

    (y, scales), (expected, expected_scales) = torch.vmap(norm)(images(*X)), norm(images(*X))

    assert y.dtype == dtype and torch.equal(y.float(), expected.float())
    anynorm.testing.assert_close(scales, expected_scales)
