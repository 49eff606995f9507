"""`report` on what `torch.compile` has returned."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import anynorm
from tests.torch.cases import images
from tests.torch.compile import test_backend as programs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(6)

    def forward(self, x):
        return (self.norm(x) + x).relu()


def model():
    return nn.Sequential(Block(), Block(), nn.LayerNorm(5))


FUSED = """fused: 3
  2 batch_norm (0.norm, ...): with residual, relu
  1 layer_norm (2): alone
left: 0"""


def test_it_lists_what_was_fused_once_however_often_that_is_compiled():
    fast = torch.compile(model(), backend="anynorm")
    assert "No norm of this model has been compiled" in anynorm.report(fast)
    for batch in (2, 3):
        fast(images(batch, 6, 3, 5))

    assert anynorm.report(fast) == FUSED


def test_a_model_that_is_compiled_in_place_and_reuses_a_graph_is_reported():
    first, second = model(), model()
    for each in (first, second):
        each.forward = torch.compile(each.forward, backend="anynorm")
        each(images())
    block = Block()
    block.compile(backend="anynorm")
    block(images())

    assert anynorm.report(first) == anynorm.report(second) == FUSED
    assert "1 batch_norm (norm): with residual, relu" in anynorm.report(block)


def test_each_back_end_has_a_report_of_its_own():
    converted = anynorm.convert(model())
    ours, other = (torch.compile(converted, backend=name) for name in ("anynorm", "aot_eager"))
    ours(images())
    other(images())

    assert anynorm.report(ours).startswith(FUSED + "\nconverted: 3")
    assert "2 batch_norm (0.norm, ...): alone" in anynorm.report(other)


def test_a_function_is_reported_by_line_across_a_graph_break():
    def function(x):
        y = F.silu(F.group_norm(x, 2))
        torch._dynamo.graph_break()
        return anynorm.rms_norm(y, 5, pre_add=x, return_sum=True)

    fast, line = torch.compile(function, backend="anynorm"), function.__code__.co_firstlineno
    fast(images())

    assert anynorm.report(fast).splitlines()[1:3] == [
        f"  1 group_norm (test_report.py:{line + 1}): with silu",
        f"  1 rms_norm (test_report.py:{line + 3}): with pre_add, as it was called",
    ]


def shares_its_root(x, r):
    root = (x.square().mean(-1, True) + 1e-6).rsqrt()
    return x * root, root


REASONS = {
    programs.used_twice: "relu stays separate, since something else uses",
    programs.residual_changed_later: "with residual; relu stays separate, since backward would",
    programs.adds_into_an_input: "add stays separate, since it works in place on an input",
    programs.grad_mode_changes: "relu stays separate, since grad mode or autocast",
    programs.reshaped_in_place: "its graph changes a tensor's shape in place",
    shares_its_root: "left: 1\n  1 written-out RMS norm",
}


@pytest.mark.parametrize("function", REASONS, ids=lambda function: function.__name__)
def test_it_tells_why_something_was_left(function):
    fast = torch.compile(function, backend="anynorm")
    fast(*(images().requires_grad_().clone() for _ in range(2)))

    assert REASONS[function] in anynorm.report(fast)


class BreakingBlock(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return self.norm(x)


@pytest.mark.parametrize("compiler", ["anynorm", "aot_eager"])
def test_it_says_that_norms_behind_a_graph_break_may_be_missing_from_its_counts(compiler):
    whole, broken = model(), nn.Sequential(*(BreakingBlock() for _ in range(3)))
    reports = []
    for each in (whole, broken):
        fast = torch.compile(anynorm.convert(each), backend=compiler)
        fast(images())
        reports.append(anynorm.report(fast))

    assert ["graph break" in text for text in reports] == [False, True]


def test_it_says_that_a_nested_compile_region_is_listed_once():
    region = torch.compiler.nested_compile_region(lambda x: programs.ln(x).tanh())
    fast = torch.compile(lambda x: region(region(x)), backend="anynorm")
    fast(images())
    text = anynorm.report(fast)

    assert text.startswith("fused: 2") or "listed once for all calls" in text


def test_it_does_not_ask_for_a_call_of_a_model_in_which_no_norm_was_found():
    fast = torch.compile(nn.Linear(5, 5), backend="anynorm")
    fast(images())

    assert anynorm.report(fast).startswith("The back end has found no norm")


def test_a_function_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match="report: model is a function"):
        anynorm.report(model)


def test_the_back_end_leaves_an_excluded_norm_alone_even_if_it_was_converted_before():
    network = anynorm.convert(anynorm.convert(model()), exclude="0")
    compiled = torch.compile(network, backend="anynorm")

    compiled(images())

    assert type(network[0].norm) is nn.BatchNorm2d
    assert "left: 1\n  1 batch_norm (0.norm): it is excluded" in anynorm.report(compiled)
