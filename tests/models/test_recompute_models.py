"""`convert(recompute=True)`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import anynorm
from anynorm._frameworks.torch import compat
from support.saved import counted_recomputations, kept_bytes

from .common import classes, converted, noise, shaken, step

IMAGE = (4, 3, 12, 12)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)),
        )
        self.norm, self.head = nn.LayerNorm(12), nn.Linear(12, 2)

    def forward(self, x):
        return self.head(self.norm(self.stem(x)))

    def features(self, x):
        return self.stem(x)


def pair(**options):
    model = shaken(Network())
    return anynorm.convert(copy.deepcopy(model), recompute=True, **options), converted(model)


def recomputations(ours, plain, x):
    """Hold two steps to those without `recompute`. Tell how many outputs each made again."""
    with counted_recomputations() as made:
        for _ in range(2):
            torch.testing.assert_close(step(ours, x), step(plain, x), rtol=0, atol=0)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    return len(made) / 2


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_and_buffers_keep_their_bits(autocast):
    with torch.autocast("cpu", enabled=autocast):
        assert recomputations(*pair(), noise(*IMAGE)) == 3


@pytest.mark.skipif(torch.__version__ < "2.8", reason="PyTorch 2.7 hides hooks from inner ones")
def test_only_the_inputs_of_norms_are_kept():
    ours, _ = pair()
    x = noise(*IMAGE)
    each, ignored = x.nbytes * 8 // 3, [x, *ours.parameters()]

    assert kept_bytes(lambda: ours(x), ignored) == 3 * each
    assert kept_bytes(lambda: ours.features(x), ignored) == 2 * each


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded],
)
def test_copies_and_pickles_recompute_too(duplicate):
    ours, plain = pair()

    assert recomputations(duplicate(ours), plain, noise(*IMAGE)) == 3


def test_revert_leaves_nothing_behind():
    model = Network()
    before = classes(model), [set(vars(module)) for module in model.modules()]
    anynorm.revert(anynorm.convert(model, recompute=True))

    assert classes(model) == before[0]
    assert [set(vars(module)) for module in model.modules()] == before[1]


def test_the_model_still_passes_for_its_stock_class():
    ours, plain = pair()
    x = noise(*IMAGE)

    assert type(ours) == Network and str(type(ours)) == str(Network)  # noqa: E721
    assert repr(ours) == repr(plain)
    assert "Network (the model itself): recomputes" in anynorm.report(ours)
    assert anynorm.verify(ours, x).startswith("3 converted modules agree")
    for tool in (torch.jit.script, torch.fx.symbolic_trace):
        torch.testing.assert_close(tool(ours)(x), plain(x))
    torch.testing.assert_close(torch.export.export(ours, (x,)).module()(x), plain(x))


def test_an_excluded_norm_keeps_its_output():
    ours, _ = pair(exclude=[nn.LayerNorm])
    plain = anynorm.convert(anynorm.revert(copy.deepcopy(ours)), exclude=[nn.LayerNorm])

    assert recomputations(ours, plain, noise(*IMAGE)) == 2


def test_a_converted_model_can_be_told_to_recompute_later():
    _, plain = pair()
    ours = anynorm.convert(anynorm.convert(copy.deepcopy(plain), recompute=True))

    assert recomputations(ours, plain, noise(*IMAGE)) == 3


def test_a_lazy_norm_recomputes():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.LazyBatchNorm2d(), nn.Conv2d(8, 8, 1))
    anynorm.convert(model, recompute=True)(noise(*IMAGE))
    plain = anynorm.convert(anynorm.revert(copy.deepcopy(model)))

    assert recomputations(model, plain, noise(*IMAGE)) == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_no_hooks(error):
    def fail(*_):
        raise error

    ours, _ = pair()
    ours.stem[3].register_forward_hook(fail)
    with pytest.raises(error):
        ours(noise(*IMAGE))

    assert compat.saved_tensors_hooks() is None


def test_per_sample_gradients_work():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    ours, x = anynorm.convert(copy.deepcopy(model), recompute=True), noise(3, 4)
    found, expected = (
        torch.vmap(torch.func.grad(lambda x, m=m: m(x)[0]))(x) for m in (ours, model)
    )

    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_llama_recomputes_with_and_without_its_own_checkpointing(library, checkpointing):
    transformers = library("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=20, num_hidden_layers=2, use_cache=False)
    model, tokens = shaken(transformers.LlamaForCausalLM(config)), torch.arange(12).view(2, 6)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    models = anynorm.convert(copy.deepcopy(model), recompute=True), converted(model)

    with counted_recomputations() as made:
        for each in models:
            output = each(tokens, labels=tokens, output_hidden_states=True)
            output.loss.backward()
            assert len(output.hidden_states) == 3

    assert len(made) == (5 if checkpointing is None else 1)
    for found, expected in zip(*(each.parameters() for each in models), strict=True):
        assert torch.equal(found.grad, expected.grad)


def test_recompute_must_be_a_flag():
    with pytest.raises(TypeError, match="convert: recompute='yes' must be True or False"):
        anynorm.convert(Network(), recompute="yes")


class Registered(nn.Sequential):
    def __init_subclass__(cls, *, name):
        raise AssertionError("a converted class must not be registered")


def test_the_models_own_class_is_not_told_of_its_converted_twin_which_pickles_as_it():
    model = anynorm.convert(Registered(nn.LayerNorm(4), nn.Linear(4, 4)), recompute=True)

    assert type(model) is not Registered
    assert pickle.loads(pickle.dumps(type(model))) is Registered
    assert pickle.loads(pickle.dumps(type(model[0]))) is anynorm.nn.LayerNorm


def test_a_transform_inside_the_block_gets_advice():
    with pytest.raises(RuntimeError) as caught, anynorm.recompute():
        torch.func.grad(torch.sum)(torch.ones(2))

    assert "anynorm's recompute" in caught.value.__notes__[0]
