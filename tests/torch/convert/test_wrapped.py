"""Models that are offloaded or sharded, before or after `convert`."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import anynorm
from anynorm.testing import assert_close
from tests.torch.ranks.processes import on_ranks

from .common import classes, converted, noise, shaken

X = noise(4, 3, 5, 7)
LLAMA = "transformers.models.llama.modeling_llama"


@pytest.fixture
def stock(library):
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.InstanceNorm2d(6, affine=True)),
        *(library("timm.layers").GroupNormAct(6, 2), library(LLAMA).LlamaRMSNorm(7)),
    )
    return shaken(model).eval()


def ran_kernels(model):
    """Run the model, and count the calls of anynorm's functions."""
    with torch.profiler.profile() as profile:
        y = model(X)
    return y, sum(event.name.startswith("anynorm.") for event in profile.events())


@pytest.mark.parametrize("unhooks", [False, True])
@pytest.mark.parametrize("converts_first", [False, True])
def test_an_offloaded_model_converts_copies_verifies_and_reverts(
    library, stock, converts_first, unhooks
):
    accelerate, y = library("accelerate"), stock(X)
    model = converted(stock) if converts_first else copy.deepcopy(stock)
    accelerate.cpu_offload(model, torch.device("cpu"))
    if unhooks:
        accelerate.hooks.remove_hook_from_module(model, recurse=True)

    anynorm.convert(model)
    copies = [copy.deepcopy(model)]
    if unhooks:  # Accelerate's own hooks cannot be pickled.
        copies.append(pickle.loads(pickle.dumps(model)))

    assert "4 converted modules agree" in anynorm.verify(model, X)
    for each in (model, *copies):
        found, count = ran_kernels(each)
        torch.testing.assert_close(found, y)
        assert count == 4

        found, count = ran_kernels(anynorm.revert(each))
        assert torch.equal(found, y) and count == 0
        assert not unhooks or b"anynorm" not in pickle.dumps(each)


def test_a_wrapper_that_keeps_the_converted_forward_survives_revert(stock):
    model, y = converted(stock), stock(X)
    for norm in model[1:]:
        norm.forward = lambda x, inner=norm.forward: inner(x)
    assert ran_kernels(model)[1] == 4
    assert classes(copy.deepcopy(model)) == classes(model)

    found, count = ran_kernels(anynorm.revert(model))

    assert torch.equal(found, y) and count == 0


def test_a_model_that_is_loaded_with_offloading_converts(library, tmp_path):
    transformers = library("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    stock = shaken(transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes)))
    stock.save_pretrained(tmp_path)
    places = {"embed_tokens": "cpu", "layers": "disk", "norm": "cpu", "rotary_emb": "cpu"}
    model = transformers.LlamaModel.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    tokens = torch.arange(8).view(2, 4)

    y = anynorm.convert(model)(tokens).last_hidden_state

    torch.testing.assert_close(y, stock(tokens).last_hidden_state)
    assert "3 LlamaRMSNorm (layers.0.input_layernorm, ...): RMS norm; ran on cpu" in (
        anynorm.report(model)
    )
    assert "3 converted modules agree" in anynorm.verify(model, tokens, use_cache=False)


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_model_converts_while_its_weights_are_sharded(stock, kept):
    model = copy.deepcopy(stock)
    for parameter in model.parameters():
        parameter.data = parameter.data.flatten()[:kept]

    assert "converted: 4" in anynorm.report(anynorm.convert(model))

    for parameter, whole in zip(model.parameters(), stock.parameters(), strict=True):
        parameter.data = whole.data
    found, count = ran_kernels(model)
    torch.testing.assert_close(found, stock(X))
    assert count == 4


def test_verify_leaves_a_model_that_cannot_be_copied_as_it_was(stock):
    model = anynorm.convert(stock.train(), exclude=["1"])
    prune.l1_unstructured(model[0], "weight", 0.5)
    gradient = model[0].bias.grad = noise(6)
    before, state = classes(model), copy.deepcopy(model.state_dict())

    assert "3 converted modules agree" in anynorm.verify(model, X)

    assert classes(model) == before and model[0].bias.grad is gradient
    assert torch.equal(gradient, noise(6)) and model[1].weight.grad is None
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks for module in model[1:])


def shard_before_and_after_converting():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for norm, converts_first in [(nn.LayerNorm(7), False), (nn.GroupNorm(1, 3), True)]:
        torch.manual_seed(0)
        stock = shaken(nn.Sequential(nn.Linear(7, 7), norm, nn.RMSNorm(7, 0.1)))
        model = converted(stock) if converts_first else copy.deepcopy(stock)
        fully_shard(model[1], mesh=mesh), fully_shard(model, mesh=mesh)

        assert "2 converted modules agree" in anynorm.verify(anynorm.convert(model), X)

        for change, expected in [(anynorm.convert, 2), (anynorm.revert, 0)]:
            model.zero_grad(), stock.zero_grad()
            y, count = ran_kernels(change(model))
            exact = stock.double()(X.double())
            y.sin().sum().backward(), exact.sin().sum().backward()
            assert count == expected and isinstance(model[1], FSDPModule)
            assert_close(y.detach(), exact.detach(), scale=4)
            assert_close(model[1].weight.grad.full_tensor(), norm.weight.grad, gradient=True)


def flatten_before_and_after_converting():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for keeps_parameters, converts_first in itertools.product((False, True), repeat=2):
        torch.manual_seed(0)
        stock = shaken(nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7), nn.RMSNorm(7, 0.1)))
        model = FullyShardedDataParallel(
            converted(stock) if converts_first else copy.deepcopy(stock),
            device_id=torch.device("cpu"),
            use_orig_params=keeps_parameters,
        )

        assert "2 converted modules agree" in anynorm.verify(anynorm.convert(model), X)

        for change, expected in [(anynorm.convert, 2), (anynorm.revert, 0)]:
            y, count = ran_kernels(change(model))
            y.sum().backward()
            assert count == expected
            assert_close(y.detach(), stock.double()(X.double()).detach(), scale=4)


@pytest.mark.slow
def test_a_model_with_flattened_shards_converts_verifies_and_reverts():
    on_ranks(2, flatten_before_and_after_converting)


@pytest.mark.slow
def test_a_sharded_norm_converts_verifies_and_reverts():
    on_ranks(2, shard_before_and_after_converting)
