"""What a released version pickled still loads, and works with today's code."""

import pickle
from pathlib import Path

import pytest
import torch

import anynorm
from anynorm.testing import assert_close


@pytest.fixture(params=["0.1.0"])
def stored(request):
    return pickle.loads(Path(__file__).with_name(f"{request.param}.pickle").read_bytes())


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_stats_apply_and_merge(stored, kind):
    stats, x = stored[f"{kind} stats"], stored["x"]
    x = x.numpy() if kind == "numpy" else x

    both = stats + anynorm.moments(anynorm.group_norm, x, 2, backend="reference")

    assert (stats.count, both.count) == (30, 60)
    assert_close(
        anynorm.group_norm(x, 2, stats=both), anynorm.group_norm(x, 2, backend="reference")
    )


def test_a_model_gives_the_same_output_and_reverts(stored):
    model = stored["model"]

    assert type(model[3]) is anynorm.nn.GroupNorm
    torch.testing.assert_close(model(stored["x"]), stored["y"])
    torch.testing.assert_close(anynorm.revert(model)(stored["x"]), stored["y"])


def test_the_rest_keeps_its_fields(stored):
    stats = stored["uncounted stats"]

    assert (stats.count, stats.centered, stats.var.shape) == (None, False, (3, 5))
    assert stored["grads"].input.shape == stored["x"].shape
    assert stored["functions"] == (anynorm.convert, anynorm.layer_norm)
