"""`convert`, `revert`, `register`, `report` and `verify` on PyTorch's own classes."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import anynorm
from anynorm.testing import assert_close

from .common import assert_like_float64, classes, converted, noise, shaken


def network():
    return shaken(
        nn.Sequential(
            *(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Dropout(0.2)),
            *(nn.InstanceNorm2d(6), nn.GroupNorm(2, 6), nn.LayerNorm(7), nn.RMSNorm(7)),
        )
    )


X = noise(4, 3, 5, 7)


class Scale(nn.Module):
    """An RMS norm that no library has."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(noise(7))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * self.gain


def scale_forward(module, x):
    return anynorm.rms_norm(x, 7, module.gain, 0.1)


def test_convert_changes_classes_and_nothing_else_and_revert_is_exact():
    model = network().eval()
    before, state, y = classes(model), model.state_dict(keep_vars=True), model(X)
    pickled = pickle.dumps(copy.deepcopy(model[4]))

    assert anynorm.convert(anynorm.convert(model)) is model
    assert [cls.__module__ for cls, _ in classes(model)].count("anynorm.nn") == 6
    assert [cls.__name__ for cls, _ in classes(model)] == [cls.__name__ for cls, _ in before]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[key] is state[key] for key in state)
    model(X)

    assert anynorm.revert(model) is model
    assert classes(model) == before and torch.equal(model(X), y)
    assert pickle.dumps(copy.deepcopy(model[4])) == pickled


def test_hooks_stay():
    model, seen = network(), []
    model[1].register_forward_hook(lambda module, args, y: seen.append(type(module)))

    anynorm.convert(model)(X)

    assert len(seen) == 1 and seen[0] is anynorm.nn.BatchNorm2d


def test_a_subclass_is_left_alone_and_reported():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.LayerNorm(3)
    patched.forward = torch.neg
    model = nn.ModuleDict({"a": Doubled(3), "b": patched, "c": nn.LazyBatchNorm2d()})
    before = classes(model)

    assert classes(anynorm.convert(model)) == before
    report = anynorm.report(model)
    assert "converted: 0\nskipped: 3" in report
    assert "Doubled (a): its class is unknown" in report
    assert "LayerNorm (b): its forward was replaced" in report
    assert "LazyBatchNorm2d (c): it is lazy" in report


@pytest.mark.parametrize("function", ["convert", "revert", "report", "verify"])
def test_what_is_no_module_is_a_type_error(function):
    with pytest.raises(TypeError, match=f"{function}: model is a list"):
        getattr(anynorm, function)([])


def test_a_registered_class_is_converted_but_not_its_subclass():
    class Child(Scale):
        pass

    anynorm.nn.register(Scale, scale_forward)
    ours = converted(Scale())

    assert_like_float64(ours, Scale(), X)
    assert "registered; ran on cpu" in anynorm.report(ours)
    assert type(anynorm.revert(ours)) is Scale
    assert type(converted(Child())) is Child


@pytest.mark.parametrize("args", [(Scale(), scale_forward), (int, scale_forward), (Scale, 3)])
def test_register_refuses_wrong_arguments(args):
    with pytest.raises(TypeError, match="register: "):
        anynorm.nn.register(*args)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_and_uses_its_own_weights(duplicate):
    anynorm.nn.register(Scale, lambda module, x: scale_forward(module, x))
    model = anynorm.convert(nn.Sequential(network(), Scale())).eval()
    twin, y = duplicate(model), model(X)

    for parameter in model.parameters():
        parameter.data.zero_()

    assert classes(twin) == classes(model)
    assert torch.equal(twin(X), y)


def test_a_pickle_loads_as_the_stock_class_where_it_is_not_registered(monkeypatch):
    anynorm.nn.register(Scale, scale_forward)
    pickled = pickle.dumps(converted(Scale()))
    monkeypatch.setattr(anynorm._torch.convert.adapters, "_REGISTERED", {})

    assert type(pickle.loads(pickled)) is Scale
    assert b"anynorm.nn._" not in pickled


def test_convert_imports_no_model_library():
    code = """if True:
        import sys, torch, anynorm
        anynorm.report(anynorm.convert(torch.nn.Sequential(torch.nn.LayerNorm(3))))
        loaded = {"timm", "transformers", "diffusers", "monai", "torchvision", "torch._dynamo"}
        assert not {*loaded, "ml_dtypes"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_report_tells_what_really_ran():
    model = nn.Sequential(nn.LayerNorm(7), nn.LayerNorm(7))
    assert "2 LayerNorm (0, ...): convert has not been called" in anynorm.report(model)
    assert "2 LayerNorm (0, ...): has not run" in anynorm.report(anynorm.convert(model))

    model[0](X)
    model[1].to("meta")(X.to("meta"))

    assert "(0): ran on cpu\n" in anynorm.report(model)
    assert "(1): ran on composite: device meta has no back end" in anynorm.report(model)
    torch.vmap(model[0])(X)
    assert "(0): ran on composite: a torch.func transform is active and on cpu" in anynorm.report(
        model
    )


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return shaken(nn.TransformerEncoder(layer, 1)).eval()


@torch.no_grad()
def test_report_says_that_the_encoder_fast_path_calls_no_norm():
    model = converted(encoder())

    model(noise(2, 5, 8))

    assert "has not run; in inference its layer's fast path" in anynorm.report(model)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_the_nested_tensors_that_an_encoder_makes_still_work():
    stock = encoder()
    stock.layers[0].register_forward_hook(lambda *args: None)  # Turns the layer's fast path off.
    ours, x, padding = converted(stock), noise(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]])

    assert torch.equal(*(model(x, src_key_padding_mask=padding) for model in (ours, stock)))
    assert "nested tensor" in anynorm.report(ours)


@pytest.mark.parametrize("name", ["convert", "revert", "report", "verify"])
def test_a_pickled_function_names_its_public_place(name):
    pickled = pickle.dumps(getattr(anynorm, name))

    assert b"._" not in pickled and pickle.loads(pickled) is getattr(anynorm, name)


def test_a_converted_model_exports_as_stock_operators():
    model = converted(network()).eval()

    program = torch.export.export(model, (X,))

    assert not [node for node in program.graph.nodes if "anynorm" in str(node.target)]
    torch.testing.assert_close(program.module()(X), model(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_verify_passes_and_leaves_everything_as_it_was(dtype):
    def snapshot():
        torch.save((model.state_dict(), x, torch.get_rng_state()), file := io.BytesIO())
        return file.getvalue(), classes(model), anynorm.report(model)

    model = anynorm.convert(network()).to(dtype, memory_format=torch.channels_last)
    x = X.to(dtype, memory_format=torch.channels_last)
    before = snapshot()

    summary = anynorm.verify(model, x)

    assert all(words in summary for words in ("5 converted", "outputs", "gradients", "buffers"))
    assert snapshot() == before
    assert not x.requires_grad and all(p.grad is None for p in model.parameters())


def test_verify_allows_for_autocast():
    with torch.autocast("cpu"):
        assert "agree" in anynorm.verify(network(), X)


def wrong_eps(module, x):
    return anynorm.batch_norm(x, None, None, module.weight, module.bias, True, eps=1e-3)


def wrong_gradient(module, x):
    y = nn.BatchNorm2d.forward(module, x)
    return y + 0.01 * (y - y.detach())


def wrong_momentum(module, x):
    module.momentum = 0.11
    return nn.BatchNorm2d.forward(module, x)


@pytest.mark.parametrize(
    ("forward", "blamed"),
    [
        (wrong_eps, "output 0"),
        (wrong_gradient, "gradient of"),
        (wrong_momentum, "buffer 1.running_mean"),
        (lambda module, x: nn.BatchNorm2d.forward(module, x).double(), "float64"),
        (lambda module, x: nn.BatchNorm2d.forward(module, x) * torch.nan, "output 0"),
    ],
)
def test_verify_finds_a_small_fault(forward, blamed):
    anynorm.nn.register(nn.BatchNorm2d, forward)

    with pytest.raises(AssertionError, match=blamed):
        anynorm.verify(network()[:2], X)


def test_training_on_digits_ends_at_stock_accuracy():
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    images, labels = pixels[order].float().view(-1, 1, 8, 8), labels[order]
    stock = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Flatten(), nn.LayerNorm(256), nn.Linear(256, 10)),
    )

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for batch in torch.arange(1280).split(64) * 6:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        return (model.eval()(images[1280:]).argmax(1) == labels[1280:]).float().mean().item()

    ours, theirs = train(converted(stock)), train(stock)

    print(f"accuracy: {ours:.4f} converted, {theirs:.4f} stock")
    assert theirs > 0.96 and ours > theirs - 0.005


def test_a_parametrized_weight_is_followed():
    stock = shaken(nn.LayerNorm(7))
    ours = converted(stock)
    for norm in (stock, ours):
        nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())

    assert_close(ours(X), stock.double()(X.double()))


def test_report_says_that_it_records_no_compiled_call():
    model = anynorm.convert(nn.Sequential(nn.LayerNorm(3)))

    torch.compile(model, backend="eager", fullgraph=True)(torch.randn(2, 3))

    assert "calls under torch.compile are not recorded" in anynorm.report(model)


def test_a_new_module_inherits_no_record_from_a_dead_one():
    for _ in range(20):  # Python soon gives a module the address of the last.
        norm = anynorm.nn.LayerNorm(3)
        assert "has not run" in anynorm.report(norm)
        norm(torch.randn(2, 3))
        del norm


def test_the_compile_back_end_says_why_it_takes_no_mode():
    with pytest.raises(Exception, match="modes are Inductor's; pass options="):
        torch.compile(nn.LayerNorm(3), backend="anynorm", mode="max-autotune")(torch.randn(2, 3))


def test_a_module_follows_every_change_made_between_repeated_calls():
    stock, ours = nn.BatchNorm1d(3), anynorm.nn.BatchNorm1d(3)
    changes = [
        lambda norm: None,
        lambda norm: setattr(norm, "eps", 0.5),
        lambda norm: setattr(norm, "momentum", 0.7),
        lambda norm: setattr(norm, "weight", nn.Parameter(torch.tensor([2.0, 3.0, 4.0]))),
        lambda norm: setattr(norm, "bias", None),
        nn.Module.eval,
        lambda norm: norm.running_var.mul_(2),
    ]

    for change in changes:
        change(stock), change(ours)
        for x in torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(0)):
            torch.testing.assert_close(ours(x), stock(x))
            torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_the_counter_moves_exactly_when_the_running_statistics_do():
    stock, ours = (cls(3, momentum=None) for cls in (nn.BatchNorm1d, anynorm.nn.BatchNorm1d))
    inputs = torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)

    with pytest.raises(ValueError, match="weight has shape"):
        ours(torch.randn(8, 4))
    for norm in (stock, ours):
        for x in inputs:
            torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False).sum().backward()

    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def converted_names(model):
    layers = [each for each in model.named_modules() if not isinstance(each[1], nn.Sequential)]
    return [name for name, layer in layers if type(layer).__module__ == "anynorm.nn"]


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        (lambda model: [], ["a.1", "a.4", "a.5", "a.6", "a.7", "b"]),
        (lambda model: [nn.LayerNorm, anynorm.nn.GroupNorm], ["a.1", "a.4", "a.7"]),
        (lambda model: nn.modules.batchnorm._NormBase, ["a.5", "a.6", "a.7", "b"]),
        (lambda model: model["a"], ["b"]),
        (lambda model: iter([model["b"], "a.[4-6]"]), ["a.1", "a.7"]),
        (lambda model: "*.7", ["a.1", "a.4", "a.5", "a.6", "b"]),
        (lambda model: ["a"], ["b"]),
        (lambda model: ["second name"], ["a.1", "a.4", "a.5", "a.6", "a.7"]),
    ],
)
def test_exclude_takes_classes_modules_and_patterns(exclude, expected):
    model = nn.ModuleDict({"a": network(), "b": nn.LayerNorm(7)})
    model["second name"] = model["b"]

    anynorm.convert(model, exclude=exclude(model))

    assert converted_names(model) == expected
    assert f"skipped: {6 - len(expected)}" in anynorm.report(model)
    assert ("it is excluded" in anynorm.report(model)) == (len(expected) < 6)


def test_a_wrong_exclusion_is_refused_before_anything_is_converted():
    model = network()
    with pytest.raises(TypeError, match="takes module classes, modules and name patterns"):
        anynorm.convert(model, exclude=["1", 4])
    with pytest.raises(ValueError, match="LayerNorm that is not a part of the model"):
        anynorm.convert(model, exclude=[nn.LayerNorm(7)])
    assert not converted_names(model)

    with pytest.warns(UserWarning, match="'norm', which matches no whole name"):
        anynorm.convert(model, exclude=["norm"])
