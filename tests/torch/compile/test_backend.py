"""What `backend="anynorm"` fuses, and what it must leave alone."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm._torch.compile.backend import compile_graph
from anynorm._torch.compile.fusion.graph import operation
from tests.torch.cases import IMAGE, assert_same_step, images, network, step

pytestmark = pytest.mark.sampled

FUSED = ("weight", "bias", "weight_offset", "pre_add", "return_sum", "residual", "negative_slope")
FUSED += ("pre_gate", "gate")


class Rewritten:
    """The back end, which keeps the graph that it made."""

    def __init__(self, function, **options):
        self.run = torch.compile(function, backend=self.backend, fullgraph=True, **options)

    def backend(self, module, inputs):
        compiled = compile_graph(module, inputs)
        graphs = [each.graph for each in module.modules() if hasattr(each, "graph")]
        self.nodes = [node for graph in graphs for node in graph.nodes]
        return compiled

    @property
    def norms(self):
        """For each of our calls, what it has taken in."""
        return [
            " ".join(
                [name for name in FUSED if node.kwargs.get(name) is not None]
                + [node.kwargs.get("activation") or ""]
            ).strip()
            for node in self.nodes
            if getattr(node.target, "__module__", None) == "anynorm.functional"
        ]

    @property
    def operations(self):
        return [name for name in map(operation, self.nodes) if name not in (None, "getitem")]


def outcome(function, inputs, dtype=None):
    """Results, inputs as they are afterwards, and gradients."""
    leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
    arguments = [leaf.clone() for leaf in leaves]
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    sum((index + 1) * result.sin().sum() for index, result in enumerate(results)).backward()
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return dict(enumerate(each.detach() for each in (*results, *arguments, *gradients)))


def rewritten(function, *shapes, layout=torch.contiguous_format, dtype=None, **options):
    """Compile `function`, and hold all that it does to float64."""
    inputs = [images(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]
    inputs = [each.to(memory_format=layout) if each.shape == IMAGE else each for each in inputs]
    graph = Rewritten(function, **options)
    found, stock = outcome(graph.run, inputs), outcome(function, inputs)

    assert [t.dtype for t in found.values()] == [t.dtype for t in stock.values()]
    assert found[0].stride() == stock[0].stride()
    assert_same_step(found, outcome(function, inputs, torch.float64), 0.1 if dtype else 1e-4)
    return graph


def gn(x, *parameters):
    return F.group_norm(x, 2, *parameters)


def ln(x, *parameters):
    return F.layer_norm(x, (5,), *parameters)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def llama(x, w):
    return w * rms(wide(x)).to(x.dtype)


def gemma(x, w):
    return (rms(wide(x)) * (1.0 + wide(w))).type_as(x)


def t5(x, w):
    return w * (x * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 1e-6)).to(w.dtype)


def bottleneck(x, r):
    y = F.batch_norm(x, None, None, training=True)
    y += r
    y.relu_()
    return y


def shortcut_takes_the_sum(x, r):
    shortcut = r.clone()
    shortcut += gn(x)
    return shortcut


def block(x, r):
    s = x + r
    return ln(s), s.clone()


def block_in_place(x, r):
    s = x.clone()
    s += r
    return ln(s), s.clone()


X, C, W, NC = IMAGE, (6,), (5,), (2, 6, 1, 1)

# fmt: off
FUSIONS = {
    "relu6": (lambda x: F.hardtanh(gn(x), 0.0, 6.0, inplace=True), [X], "relu6"),
    "silu": (lambda x: F.silu(gn(x), True), [X], "silu"),
    "gelu": (lambda x: F.gelu(ln(x)), [X], "gelu"),
    "gelu_tanh": (lambda x: F.gelu(ln(x), approximate="tanh"), [X], "gelu_tanh"),
    "hardswish": (lambda x: F.hardswish(F.instance_norm(x)), [X], "hardswish"),
    "sigmoid": (lambda x: F.rms_norm(x, (5,), eps=1e-6).sigmoid(), [X], "sigmoid"),
    "tanh": (lambda x: torch.tanh(torch.layer_norm(x, (5,), None, None, 1e-3, True)), [X], "tanh"),
    "leaky": (lambda x: F.leaky_relu(gn(x), 0.2), [X], "negative_slope leaky_relu"),
    "prelu": (lambda x, a: F.prelu(F.dropout(gn(x), 0.5, False), a), [X, C],
              "negative_slope leaky_relu"),
    "residual": (bottleneck, [X, X], "residual relu"),
    "into the residual": (shortcut_takes_the_sum, [X, X], "residual"),
    "time embedding": (lambda x, t: F.silu(gn(x + t)), [X, NC], "pre_add silu"),
    "pre-add": (lambda x, r: ln(r + x), [X, X], "pre_add return_sum"),
    "sum": (block, [X, X], "pre_add return_sum"),
    "sum in place": (block_in_place, [X, X], "pre_add return_sum"),
    "one plus weight": (lambda x, w: ln(x, 1 + w), [X, W], "weight weight_offset"),
    "adaln": (lambda x, a, b: ln(x) * (1 + a) + b, [X, (2, 1, 1, 5), (2, 1, 1, 5)],
              "weight bias weight_offset"),
    "adagn": (lambda x, a, b: gn(x) * (a + 1) + b, [X, NC, NC], "weight bias weight_offset"),
    "llama": (llama, [X, W], "weight"),
    "gemma": (gemma, [X, W], "weight weight_offset"),
    "t5": (t5, [X, W], "weight"),
    "divided": (lambda x: x / (1e-6 + (x * x).mean((1, 2), True)).sqrt(), [X], ""),
    "ours": (lambda x, r: (anynorm.group_norm(x, 2) + r).relu(), [X, X], "residual relu"),
}
# fmt: on


@pytest.mark.parametrize("name", FUSIONS)
def test_a_neighbour_is_fused(name):
    function, shapes, fused = FUSIONS[name]
    graph = rewritten(function, *shapes, layout=torch.channels_last, dynamic=True)

    assert graph.norms == [fused]
    assert set(graph.operations) <= {"clone", "flatten", "item"}


@pytest.mark.parametrize("function", [llama, gemma, t5])
def test_the_casts_of_a_half_precision_rms_norm_are_fused(function):
    graph = rewritten(lambda x, r, w: function(x + r, w), X, X, W, dtype=torch.bfloat16)

    assert "pre_add" in graph.norms[0]
    assert graph.operations == (["clone"] if function is gemma else [])  # It saves 1 + w, not w.


def test_modulation_folds_into_a_norms_own_parameters():
    graph = rewritten(lambda x, w, b, s, t: F.silu(gn(x, w, b) * (1 + s) + t), X, C, C, NC, NC)

    assert graph.norms == ["weight bias silu"]


def used_twice(x, r):
    y = gn(x)
    return y.relu(), y


def input_changed_meanwhile(x, r):
    s = x * 2
    y = F.batch_norm(s.detach(), None, None, training=True)
    s[0].mul_(3)
    return y + r, s


def residual_changed_later(x, r):
    y = (gn(x) + r).relu()
    r.mul_(2)
    return y


def adds_into_an_input(x, r):
    r += gn(x)
    return r


def adds_into_a_viewed_tensor(x, r):
    s = r.clone()
    view = s[0]
    s += x
    return ln(s), view


def sum_is_needed_earlier(x, r):
    s = x + r
    gate = s.sin()
    return ln(s) + gate


def grad_mode_changes(x, r):
    y = gn(x)
    with torch.no_grad():
        y = y.relu()
    return y * r


def statistics_are_read_meanwhile(x, r):
    mean = x.new_zeros(6)
    y = F.batch_norm(x, mean, x.new_ones(6), training=True)
    return y + r * mean.sum()


def adds_without_a_gradient(x, r):
    s = r * 2
    with torch.no_grad():
        s += ln(x)
    return s * x


def sums_without_a_gradient(x, r):
    s = r * 2
    with torch.no_grad():
        s += x
        y = ln(s)
    return s * y


def reshaped_in_place(x, r):
    y = gn(x) + r
    return y.transpose_(2, 3)


# fmt: off
LEFT_ALONE = {
    used_twice: [""],
    input_changed_meanwhile: [""],
    residual_changed_later: ["residual"],
    adds_into_an_input: [""],
    adds_into_a_viewed_tensor: [""],
    sum_is_needed_earlier: ["residual"],
    grad_mode_changes: [""],
    statistics_are_read_meanwhile: [""],
    adds_without_a_gradient: [""],
    sums_without_a_gradient: [""],
    reshaped_in_place: [],
    lambda x, r: torch.add(gn(x), r, alpha=2): [""],
    lambda x, r: (y := gn(x)) + y: [""],
    lambda x, r: ln(s := x + r) + s: ["residual"],
    lambda x, r: ln(x[0]) + r: [""],
    lambda x, r: gn(x).relu() + r: ["relu"],
    lambda x, r: ln(x) * r: ["gate"],  # Not the weight, since it differs from row to row.
    lambda x, r: F.hardtanh(gn(x)): [""],
    lambda x, r: gn(x[:, :4, :, :4]) * r[0, 0, 0, :4]: ["gate"],  # Not along the channels.
    lambda x, r: F.prelu(ln(x[:, :5]), r[0, 0, 0]): [""],
    lambda x, r: x * torch.rsqrt(r.pow(2).mean(-1, keepdim=True) + 1e-6): [],
    lambda x, r: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6): [],
    lambda x, r: (x * (root := (x.square().mean(-1, True) + 1e-6).rsqrt()), root): [],
}
# fmt: on


@pytest.mark.parametrize("function", LEFT_ALONE, ids=lambda function: function.__name__)
def test_what_could_be_noticed_is_not_fused(function):
    assert rewritten(function, X, X).norms == LEFT_ALONE[function]


@pytest.mark.parametrize(
    "leave", [lambda s: s, lambda s: s.contiguous(), lambda s: torch.broadcast_tensors(s, s)[0]]
)
def test_a_hidden_state_that_leaves_the_graph_has_its_whole_gradient(leave):
    def function(x, r):
        s = x + r
        return ln(s), leave(s)

    def gradient(run, x):
        y, s = run(x.requires_grad_(), x.detach().cos())
        return {"s": torch.autograd.grad(y.sin().sum() + s.sum(), s)[0]}

    found = gradient(Rewritten(function).run, images())
    assert_same_step(found, gradient(function, images().double()))


@pytest.mark.parametrize("compiler", ["anynorm", "aot_eager"])
def test_the_sum_of_constants_needs_no_gradient(compiler):
    def function(x, w):
        return anynorm.layer_norm(x, 5, w, pre_add=x.cos(), return_sum=True)

    weight, exact = images(5).requires_grad_(), images(5).double().requires_grad_()
    y, s = torch.compile(function, backend=compiler)(images(), weight)
    y.sin().sum().backward()
    ln(images().double() + images().double().cos(), exact).sin().sum().backward()

    assert not s.requires_grad
    assert_same_step({"weight": weight.grad}, {"weight": exact.grad})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_folding_half_precision_parameters_neither_rounds_nor_overflows(dtype):
    def function(x, a, b):
        return ln(x) * a * b + a + b

    graph, (a, b) = Rewritten(function), (400 * images(2, 5)).to(dtype)
    y = graph.run(images(), a, b)

    assert graph.norms == ["weight bias"]
    assert_same_step({"y": y}, {"y": function(images().double(), a, b)})


def test_an_embedding_that_renormalizes_its_table_counts_as_a_write():
    def function(table):
        return ln(table) + F.embedding(torch.arange(4), table, max_norm=0.01)

    found = Rewritten(function).run(images(4, 5))
    assert_same_step({"y": found}, {"y": function(images(4, 5).double())})


@pytest.mark.parametrize(
    "rounded",
    [lambda x: ln(x).bfloat16(), lambda x: anynorm.layer_norm(x, 5, out_dtype="bfloat16")],
)
def test_a_cast_that_is_there_to_round_stays(rounded):
    graph = Rewritten(lambda x: rounded(x).float())
    y = graph.run(images())

    assert torch.equal(y, y.bfloat16().float()) and graph.norms == [""]


def test_inputs_that_come_to_share_memory_are_still_read_in_order():
    def function(x, other):
        y = ln(x)
        other.mul_(other)
        return y.relu()

    graph, x = Rewritten(function), images()
    graph.run(images(), images())

    assert_same_step({"y": graph.run(x, x[:])}, {"y": ln(images().double()).relu()})


def test_a_result_keeps_the_strides_that_a_view_relies_on():
    rewritten(lambda x: F.instance_norm(x).view(2, -1), X, layout=torch.channels_last)


def test_instance_norm_stays_channels_last_on_its_way_to_a_convolution():
    convolution = torch.nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect")
    model = torch.nn.Sequential(torch.nn.InstanceNorm2d(6), torch.nn.ReLU(), convolution)
    graph, _ = compare(model.to(memory_format=torch.channels_last), channels_last(images()))

    assert [node.name for node in graph.nodes if "arrange" in node.name] == []


def test_a_checkpointed_region_is_fused():
    graph = rewritten(lambda x: checkpoint(lambda x: gn(x).relu(), x, use_reentrant=False), X)

    assert graph.norms == ["relu"]


def test_a_gradient_penalty_passes_through_the_rewritten_graph():
    def penalized(function):
        return lambda x: torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)[0]

    def function(x):
        return F.silu(gn(x))

    found = outcome(penalized(Rewritten(function).run), [images()])
    assert_same_step(found, outcome(penalized(function), [images()], torch.float64))


def test_autocast_keeps_its_dtypes():
    graph = Rewritten(lambda x, a: F.prelu(gn(x), a))
    with torch.autocast("cpu"):
        assert graph.run(images(), images(6)).dtype == F.prelu(gn(images()), images(6)).dtype


def test_a_device_without_a_back_end_keeps_its_stock_operators():
    graph = Rewritten(lambda x: gn(x).relu())
    graph.run(images().to("meta"))

    assert graph.operations == ["group_norm", "relu"]


def test_inductor_takes_the_rest():
    model, exact = (network(torch.nn)[1:6] for _ in range(2))
    options, x = {"inductor": True}, channels_last(images(2, 4, 3, 5))
    run = torch.compile(model, backend="anynorm", options=options, fullgraph=True, dynamic=True)
    assert_same_step(step(model, x, run=run), step(exact.double(), x.double()))
    with torch.profiler.profile() as profile:
        run(x)

    names = [event.name for event in profile.events()]
    assert names.count("anynorm::forward") == 3 and "aten::tanh" not in names


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="takes only 'inductor'"):
        torch.compile(ln, backend="anynorm", options={"inducter": True})(images())


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


def compare(model, x, pick=lambda y: y):
    """One rewritten training step, held to the stock model's in float64."""
    exact, graph = copy.deepcopy(model).double(), Rewritten(lambda x: pick(model(x)))
    wide_x = x.double() if x.is_floating_point() else x
    found = step(model, x, run=graph.run)
    assert_same_step(found, step(exact, wide_x, run=lambda x: pick(exact(x))), 1e-3)
    return graph, [m for m in model.modules() if "Norm" in type(m).__name__]


def hidden_state(output):
    return output.last_hidden_state


@pytest.mark.parametrize("training", [False, True])
def test_every_norm_add_and_relu_of_a_resnet_is_fused(library, training):
    torch.manual_seed(0)
    transformers = library("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    model = transformers.ResNetModel(config).train(training)
    graph, norms = compare(model, images(2, 3, 32, 32), hidden_state)

    assert len(graph.norms) == len(norms)
    assert graph.norms.count("weight bias residual relu") == 3
    assert not {"batch_norm", "relu"} & set(graph.operations)


@pytest.mark.slow
def test_every_norm_add_and_relu6_of_a_mobilenet_is_fused(library):
    torch.manual_seed(0)
    transformers = library("transformers")
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, finegrained_output=False)
    # In float64, since 52 layers of batch statistics magnify float32's rounding past any check.
    model = transformers.MobileNetV2Model(config).to(
        torch.float64, memory_format=torch.channels_last
    )
    graph, norms = compare(model, channels_last(images(2, 3, 64, 64)).double(), hidden_state)

    assert len(graph.norms) == len(norms) == 52
    assert graph.norms.count("weight bias relu6") == 35
    assert graph.norms.count("weight bias residual") == 10
    assert not {"batch_norm", "hardtanh"} & set(graph.operations)


def test_every_norm_and_residual_add_of_a_llama_is_fused(library):
    transformers = library("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, use_cache=False, **sizes)
    graph, _ = compare(transformers.LlamaModel(config), torch.arange(8).view(2, 4), hidden_state)

    assert graph.norms == ["weight"] + ["weight pre_add return_sum"] * 4
    assert not {"rsqrt", "pow", "mean"} & set(graph.operations)


@pytest.mark.parametrize(
    ("after", "fused"),
    [
        (lambda y, other: F.silu(y), "silu"),
        (lambda y, other: y.sigmoid(), ""),
        (lambda y, other: (y + other).relu(), ""),
        (lambda y, other: y + other[0, 0, 0], ""),
    ],
    ids=["silu", "sigmoid", "residual", "bias"],
)
def test_a_masked_norm_takes_in_only_what_keeps_its_zeros(after, fused):
    mask = images(2, 1, 3, 1, seed=7) > 0

    graph = rewritten(lambda x, y: after(anynorm.layer_norm(x, 5, mask=mask), y), IMAGE, IMAGE)

    assert graph.norms == [fused]
