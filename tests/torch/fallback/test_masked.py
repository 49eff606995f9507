"""Masks in stock operators: nothing under them reaches a derivative, and they may be inputs."""

import pytest
import torch
from torch.export import Dim, export
from torch.func import jvp, vmap

import anynorm
from anynorm.testing import assert_close
from tests.support import assert_same_bits
from tests.torch.cases import images


def padding(*lengths, size=5):
    return torch.arange(size) < torch.tensor(lengths)[:, None, None]


@pytest.mark.parametrize("activation", [None, "leaky_relu", lambda z, m: z / m.exp(z) + 1 / z])
def test_no_derivative_of_any_order_sees_what_is_masked(activation):
    mask = padding(5, 0, 3)

    def derivatives(filler):
        x, residual, dy, tangent = (
            images(3, 4, 5, seed=seed).where(mask, filler) for seed in range(4)
        )
        operands = {"input": x, "residual": residual, "weight": images(4), "bias": images(4)}
        if activation == "leaky_relu":
            operands["negative_slope"] = images(4, seed=5)
        # With eps=0, the empty sample's rstd is infinite.
        options = {"num_groups": 2, "eps": 0.0, "mask": mask, "activation": activation}

        def norm(x):
            return anynorm.group_norm(**operands | {"input": x}, **options)

        forward = jvp(norm, (x,), (tangent,))
        leaves = [each.requires_grad_() for each in (*operands.values(), dy)]
        first = torch.autograd.grad(norm(x), leaves[:-1], dy, create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        return *forward, *first, *torch.autograd.grad(penalty, leaves, materialize_grads=True)

    for found, expected in zip(derivatives(torch.nan), derivatives(1.0), strict=True):
        assert expected.isfinite().all()
        assert_same_bits(found, expected)


def test_vmap_may_run_over_masks_alone():
    x, masks = images(2, 4, 5), torch.stack([padding(5, 2), padding(0, 4), padding(3, 3)])

    def norm(mask, **options):
        return anynorm.group_norm(x, 2, mask=mask, **options)

    assert_close(vmap(norm)(masks), torch.stack([norm(m, backend="reference") for m in masks]))


class Padded(torch.nn.Module):
    def __init__(self, backend=None):
        super().__init__()
        self.backend = backend
        self.mean, self.var = torch.nn.Buffer(torch.zeros(4)), torch.nn.Buffer(torch.ones(4))

    def forward(self, x, mask):
        options = {"mask": mask, "activation": "sigmoid", "backend": self.backend}
        return anynorm.instance_norm(x, self.mean, self.var, **options)


def test_an_exported_model_takes_other_masks_and_sizes():
    sizes = {0: Dim("batch", min=2, max=99), 2: Dim("time", min=2, max=99)}
    program = export(Padded(), (images(2, 4, 5), padding(5, 2)), dynamic_shapes=(sizes, sizes))
    exported, exact = program.module(), Padded("reference")
    mask = padding(7, 0, 1, 4, size=7)
    x = images(4, 4, 7).where(mask, torch.nan)

    assert_close(exported(x, mask), exact(x, mask))
    assert_close(exported.mean, exact.mean)
    assert_close(exported.var, exact.var)
