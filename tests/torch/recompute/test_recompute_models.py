"""`convert(recompute=True)`."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import anynorm
from anynorm._torch import compat
from anynorm._torch.recompute import switch
from tests.support.saved import counted_recomputations, kept_bytes
from tests.torch.convert.common import classes, converted, noise, shaken, step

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


def test_the_model_keeps_its_class_and_other_tools_take_it():
    ours, plain = pair()
    x = noise(*IMAGE)

    assert type(ours) is Network
    assert repr(ours) == repr(plain)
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


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_model_with_a_scripted_part_recomputes():
    def model(recompute):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        stock = nn.Sequential(*layers, torch.jit.script(nn.Tanh()))
        return anynorm.convert(stock, recompute=recompute)

    assert recomputations(model(True), model(False), noise(*IMAGE)) == 1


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

    assert compat.saved_tensors_hooks() is None and not switch.is_on()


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
            assert len(output.hidden_states) == 3
            loss, output = output.loss, None  # An output that is still held is not made again.
            loss.backward()

    assert len(made) == (5 if checkpointing is None else 1)
    for found, expected in zip(*(each.parameters() for each in models), strict=True):
        assert torch.equal(found.grad, expected.grad)


def test_recompute_must_be_a_flag():
    with pytest.raises(TypeError, match="convert: recompute='yes' must be True or False"):
        anynorm.convert(Network(), recompute="yes")


class Twice(nn.Sequential):
    def forward(self, x):
        return 2 * super(type(self), self).forward(x)


def test_a_model_may_call_super_with_its_own_type():
    model = shaken(Twice(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)))
    ours = anynorm.convert(copy.deepcopy(model), recompute=True)

    assert recomputations(ours, converted(model), noise(6, 8)) == 1


@pytest.mark.parametrize(
    "norm",
    [
        partial(nn.LayerNorm, 8),
        partial(nn.RMSNorm, 8),
        partial(nn.GroupNorm, 2, 4),
        partial(nn.BatchNorm1d, 4),
        partial(nn.SyncBatchNorm, 4),
        partial(nn.InstanceNorm1d, 4),
    ],
    ids=lambda norm: norm.func.__name__,
)
def test_a_load_with_weights_only_needs_only_the_modules_classes(norm):
    model = shaken(Twice(nn.Linear(8, 8), norm(), nn.Linear(8, 4)))
    ours = anynorm.convert(copy.deepcopy(model), recompute=True)
    torch.save(ours, file := io.BytesIO())
    with torch.serialization.safe_globals([*map(type, ours.modules()), set]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    assert recomputations(loaded, converted(model), noise(6, 4, 8)) == 1


def test_a_released_pickle_recomputes_and_reverts():
    path = Path(__file__).parents[2] / "released" / "0.1.0-recompute.pickle"
    stored = pickle.loads(path.read_bytes())
    model = stored["model"]

    with counted_recomputations() as made:
        found = torch.autograd.grad(model(stored["x"]).square().sum(), list(model.parameters()))

    torch.testing.assert_close(found, stored["gradients"], rtol=1e-4, atol=1e-4)
    assert len(made) == 3
    assert type(model[1]) is nn.TransformerEncoderLayer and type(model[2]) is nn.RMSNorm
    assert b"anynorm" not in pickle.dumps(anynorm.revert(model))


class Scaled(Network):
    scale = 1

    def forward(self, x):
        return self.scale * super().forward(x)


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_forward(duplicate):
    model, x = anynorm.convert(Scaled(), recompute=True), noise(*IMAGE)
    other = duplicate(model)
    other.scale = 2

    assert torch.equal(other(x), 2 * model(x))


def test_a_model_is_freed_without_the_garbage_collector():
    model = anynorm.convert(Network(), recompute=True)
    model(noise(*IMAGE))
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model

        assert reference() is None
    finally:
        gc.enable()


def test_a_transform_inside_the_block_gets_advice():
    with pytest.raises(RuntimeError) as caught, anynorm.recompute():
        torch.func.grad(torch.sum)(torch.ones(2))

    assert "anynorm's recompute" in caught.value.__notes__[0]
