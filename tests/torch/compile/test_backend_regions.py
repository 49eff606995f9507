"""Checkpoints, custom functions and Dynamo's other regions, under `backend="anynorm"`."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch._higher_order_ops.wrap import wrap, wrap_with_autocast, wrap_with_set_grad_enabled
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anynorm
from anynorm._torch import compat
from anynorm._torch.compile import regions
from anynorm._torch.compile.backend import compile_graph
from tests.torch.cases import assert_same_step, images, step

from .test_backend import X, channels_last, gn, ln, outcome, rewritten

slow = partial(pytest.param, marks=pytest.mark.slow)


def compiled(model, **options):
    return torch.compile(model, backend="anynorm", fullgraph=True, options=options)


def plain(block, x, **options):
    return checkpoint(block, x, use_reentrant=False, **options)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def nested(block, x):
    return plain(lambda x: plain(block, x).sin(), x)


SAVING_CONVOLUTIONS = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default]
)


def selective(block, x):
    return plain(block, x, context_fn=SAVING_CONVOLUTIONS)


class Checkpointed(nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.stem = way, nn.Conv2d(6, 6, 1)
        self.block = nn.Sequential(
            *(nn.Conv2d(6, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Dropout(0.5)),
            *(nn.Conv2d(4, 6, 1), nn.GroupNorm(2, 6), nn.Tanh()),
        )

    def forward(self, x):
        return self.way(self.block, self.way(self.block, self.stem(x)))


def assert_trains_as_stock(model, *inputs, run, pick=lambda y: y, stock=None):
    exact = (stock or copy.deepcopy(model)).double()
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    torch.manual_seed(1)
    found = step(model, *inputs, run=lambda *x: pick(run(*x)))
    torch.manual_seed(1)
    assert_same_step(found, step(exact, *wide, run=lambda *x: pick(exact(*x))))


@pytest.mark.parametrize("way", [plain, reentrant, nested, selective])
@pytest.mark.parametrize("route", ["stock", slow("converted"), slow("recompute")])
def test_a_checkpoint_with_dropout_and_batch_norm_trains_as_the_stock_one(way, route):
    model = anynorm.convert(Checkpointed(way)) if route == "converted" else Checkpointed(way)
    run = compiled(model, recompute=route == "recompute")

    assert_trains_as_stock(model, images(), run=run, stock=Checkpointed(way))


def test_a_checkpoint_with_dropout_recomputes_its_norms_outputs_too():
    model = Checkpointed(plain)

    assert_trains_as_stock(model, images(), run=compiled(model, recompute=True))


@pytest.mark.parametrize("way", [plain, reentrant, selective])
def test_a_checkpointed_norm_runs_its_kernels_exactly_if_the_report_says_so(way):
    run = compiled(Checkpointed(way))
    run(images())
    with torch.profiler.profile() as profile:
        run(images()).sum().backward()

    kernels = sum(
        event.name.endswith("_norm_backward") and "anynorm" in event.name
        for event in profile.events()
    )
    assert kernels == (0 if way is selective else 4)
    assert ("fused: 0" if way is selective else "left: 0") in anynorm.report(run)


def test_a_checkpoint_that_is_told_not_to_preserve_its_random_numbers_draws_new_ones():
    run = compiled(lambda x: plain(lambda x: F.dropout(ln(x)), x, preserve_rng_state=False))
    y, state = run(images().requires_grad_()), torch.get_rng_state()
    y.sum().backward()

    assert not torch.equal(torch.get_rng_state(), state)


def test_a_write_to_a_checkpoints_argument_is_refused_as_by_the_stock_model():
    model, x = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)), images()
    y = compiled(lambda x: plain(model, x))(x)
    x.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def bert(transformers):
    config = transformers.BertConfig(vocab_size=9, hidden_dropout_prob=0.3, **SIZES)
    return transformers.BertModel(config), torch.arange(8).view(2, 4)


def vit_with_drop_path(transformers):
    config = transformers.Dinov2Config(image_size=8, patch_size=4, drop_path_rate=0.4, **SIZES)
    model = transformers.Dinov2Model(config)
    return model.double(), images(6, 3, 8, 8).double()  # Its random numbers depend on the dtype.


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("build", [bert, slow(vit_with_drop_path)])
@pytest.mark.parametrize("use_reentrant", [False, slow(True)])
def test_a_transformer_with_gradient_checkpointing_trains_as_the_stock_one(
    library, build, use_reentrant
):
    transformers, models = library("transformers"), []
    for _ in range(2):
        torch.manual_seed(0)
        model, x = build(transformers)
        model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        models.append(model)
    run = torch.compile(model, backend="anynorm")

    assert_trains_as_stock(model, x, run=run, pick=lambda y: y.last_hidden_state, stock=models[0])
    assert not anynorm.report(run).startswith("fused: 0")


@pytest.mark.parametrize("is_inside", [True, False])
def test_autocast_is_left_when_a_checkpoint_stops_its_recomputation(is_inside):
    linear = nn.Linear(5, 5)

    def block(x):
        with torch.autocast("cpu"):
            return linear(ln(x))

    run = compiled(lambda x: plain(block, x)) if is_inside else partial(plain, compiled(block))
    run(images().requires_grad_()).sum().backward()
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)

    assert not block(images()).any()


def test_vmap_is_left_when_a_checkpoint_stops_its_recomputation():
    def block(x):
        return torch.vmap(torch.sin)(ln(x))

    rewritten(lambda x: plain(block, x), X, dynamic=True)

    assert not torch._C._are_functorch_transforms_active()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


class Keeping(torch.autograd.Function):
    """It keeps its input where autograd does not watch it."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.sine = x, x.sin()
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.x + ctx.sine


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


class Normalizing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, sign = ln(x).tanh(), (x > 0).to(x.dtype)
        ctx.save_for_backward(y)
        ctx.mark_non_differentiable(sign)
        return y, sign

    @staticmethod
    def backward(ctx, dy, _):
        return ln(dy * ctx.saved_tensors[0]).relu()


def writes_what_a_function_keeps(x):
    s = x * 2
    kept = Keeping.apply(s)
    s += x.cos()
    return ln(s) + kept


def hooked(x):
    s = x + x.cos()
    if s.requires_grad:
        s.register_hook(lambda gradient: gradient * 3)
    return ln(s) * s


def norm(x):
    return gn(x).tanh()


def attention(x):
    with torch.no_grad():  # It has no backward pass on the CPU.
        y = ln(x)
        y = flex_attention(y, y, y, lambda score, b, h, q, k: score + (q - k))
    return y * x


def looped(x):
    with torch.no_grad():
        start = (torch.zeros((), dtype=torch.long), x.detach())
        _, y = torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, norm(y)), start)
    return y * x


def hinted(x):
    return hints_wrapper(norm, (x.detach(),), {}, hints={"part": 1}) * x


def mapped(x):
    return torch._higher_order_ops.map(lambda row: ln(row).tanh(), x)


def scanned(x):
    def combine(carry, row):
        return ln(carry + row), ln(row).tanh()

    return torch._higher_order_ops.scan(combine, torch.zeros_like(x[0]), x)[1]


def scanned_in_parallel(x):
    scan = torch._higher_order_ops.associative_scan
    return scan(lambda a, b: a + b, ln(x), 0, combine_mode="generic")


REGIONS = {
    "saving function": lambda x: Square.apply(norm(x)),
    "checkpointed function": lambda x: plain(lambda x: Square.apply(norm(x)), x),
    "norms in a function": lambda x: torch.mul(*Normalizing.apply(x)),
    "keeping function": writes_what_a_function_keeps,
    "writing function": lambda x: Doubling.apply(gn(x)).relu(),
    "hook": hooked,
    "hook in a reentrant checkpoint": lambda x: reentrant(hooked, x),
    "cond": lambda x: torch.cond(x.sum() > 0, norm, lambda x: ln(x).sigmoid(), (x,)),
    "wrap": lambda x: wrap(norm, x),
    "grad mode": lambda x: wrap_with_set_grad_enabled(False, norm, x) * x,
    "autocast": lambda x: wrap_with_autocast("cpu", torch.bfloat16, False, None, norm, x),
    "hints": hinted,
    "while_loop": looped,
    "map": mapped,
    "scan": scanned,
    "associative_scan": scanned_in_parallel,
    "flex_attention": attention,
}
_RARE = ("hints", "while_loop", "map", "scan", "associative_scan", "flex_attention")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", [slow(name) if name in _RARE else name for name in REGIONS])
def test_a_region_gives_the_stock_result_without_aot_autograd(name, monkeypatch):
    monkeypatch.delattr(compat, "compile_with_aot_autograd")
    # Older versions break the graph at some of them.
    found = outcome(torch.compile(REGIONS[name], backend="anynorm"), [images()])

    assert_same_step(found, outcome(REGIONS[name], [images()], torch.float64))


def test_a_nested_compile_region_with_dropout_trains_as_the_stock_one():
    @torch.compiler.nested_compile_region
    def region(x):
        return F.dropout(norm(x), 0.5)

    results, run = [], compiled(lambda x: region(region(x)))
    for function, dtype in ((run, None), (lambda x: region(region(x)), torch.float64)):
        torch.manual_seed(0)
        results.append(outcome(function, [images()], dtype))

    assert_same_step(*results)


def test_a_write_to_what_a_custom_function_has_saved_is_refused_as_by_the_stock_model():
    x = images().requires_grad_().clone()
    y = compiled(lambda x: ln(Square.apply(x)))(x)
    x.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_custom_function_lets_go_of_its_saved_tensors_after_backward():
    x = images().requires_grad_().clone()
    y, reference = compiled(lambda x: ln(Square.apply(x)))(x), weakref.ref(x)
    del x
    y.sum().backward()

    assert reference() is None


def test_a_graph_with_an_unknown_operator_goes_to_aot_autograd_and_keeps_its_kernels(monkeypatch):
    monkeypatch.setattr(regions, "_RIGHT_AS_THEY_ARE", set())

    def function(x):
        return wrap(norm, plain(lambda x: F.dropout(norm(x), 0.5), x))

    run = torch.compile(function, backend=compile_graph, fullgraph=True)
    run(images().requires_grad_().clone())
    torch.manual_seed(0)
    with torch.profiler.profile() as profile:
        found = outcome(run, [images()])
    torch.manual_seed(0)

    assert_same_step(found, outcome(function, [images()], torch.float64))
    assert "anynorm::forward" in {event.name for event in profile.events()}


class NormAndSiLU(nn.GroupNorm):
    def forward(self, x):
        return F.silu(super().forward(x))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_backward_hook_sees_the_gradients_of_the_stock_operator():
    model = nn.Sequential(NormAndSiLU(2, 6), NormAndSiLU(2, 6))
    model[1].register_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3, *inputs[1:]))

    assert_trains_as_stock(model, images(), run=torch.compile(model, backend="anynorm"))


def test_dropout_after_a_fused_norm_draws_the_stock_mask():
    def function(x):
        return F.conv2d(F.dropout(F.instance_norm(x).relu()), channels_last(x[..., :1, :2]))

    results = []
    for run, dtype in ((compiled(function), None), (function, torch.float64)):
        torch.manual_seed(0)
        results.append(outcome(run, [channels_last(images())], dtype))

    assert_same_step(*results)
