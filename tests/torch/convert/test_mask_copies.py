"""`masked` copies a mask to the model's device once. The meta device stands for a GPU."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import anynorm

MASK = torch.arange(5) < torch.tensor([[3], [5]])
X = torch.empty(2, 4, 5, device="meta")


class Copies(TorchDispatchMode):
    """Notes each tensor that leaves the CPU."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten._to_copy.default and args[0].device != result.device:
            self.sent.append(args[0].tolist())
        return result


def norms(affine=True):
    layers = [nn.GroupNorm(2, 4, affine=affine) for _ in range(3)]
    return anynorm.convert(nn.Sequential(*layers)).to("meta")


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("mask", [MASK, lambda module, x: MASK], ids=["array", "function"])
def test_the_norms_share_one_copy(mask, affine):
    model = norms(affine)

    with Copies() as copies, anynorm.masked(model, mask):
        model(model(X))

    assert copies.sent == [MASK.tolist()]


def test_a_function_that_changes_its_answer_gets_another_copy():
    model, mask = norms(), MASK.clone()

    with Copies() as copies, anynorm.masked(model, lambda module, x: mask):
        model(X)
        mask.copy_(MASK.flip(0))
        model(X)

    assert copies.sent == [MASK.tolist(), MASK.flip(0).tolist()]


def test_a_compiled_graph_gets_the_mask_on_its_device_and_serves_the_next_block():
    def backend(graph, inputs):
        devices.append({each.device.type for each in inputs})
        return graph

    devices, model = [], norms()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for mask in (MASK, MASK.flip(0)):
        with anynorm.masked(model, mask):
            compiled(X)

    assert devices == [{"meta"}]


def test_a_norm_on_another_device_than_the_first_gets_the_mask_itself():
    model = anynorm.convert(nn.Sequential(nn.Linear(5, 5, device="meta"), nn.GroupNorm(2, 4)))
    x = torch.randn(2, 4, 5)

    with anynorm.masked(model, MASK):
        y = model[1](x)

    assert torch.equal(y != 0, MASK[:, None].expand_as(y))
