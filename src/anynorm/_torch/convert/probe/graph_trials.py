"""Checking that the installed PyTorch Geometric computes what `modules/graphs.py` does."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from ...classes import Forward
from ..modules import graphs
from ..modules.graphs import GraphNormKind
from .isolation import isolated
from .search import agree
from .stand_ins import EPS, noise

_WIDTH = 3
_GRAPHS = (0, 0, 0, 2, 3, 3, 3, 3)  # One is empty, and one has a single node.
# The constructor's arguments for each of a forward's branches.
_SETTINGS: dict[GraphNormKind, list[dict[str, Any]]] = {
    graphs.GRAPH_NORM: [{"in_channels": _WIDTH}],
    graphs.INSTANCE_NORM: [
        {"in_channels": _WIDTH, "affine": each, "track_running_stats": each}
        for each in (False, True)
    ],
    graphs.LAYER_NORM: [{"in_channels": _WIDTH, "mode": each} for each in ("graph", "node")],
    graphs.PAIR_NORM: [{"scale": 2.0, "scale_individually": each} for each in (False, True)],
}


def agrees_with(cls: Any, kind: GraphNormKind) -> bool:
    """Whether `kind` gives the outputs, gradients and buffers of `cls` on examples."""
    if list(inspect.signature(cls.forward).parameters)[1:] != ["x", "batch", "batch_size"]:
        return False
    ours = kind.forward(cls.forward, backend="reference")
    with isolated():
        batch = torch.tensor(_GRAPHS)
        calls = [(), (batch,), (batch, max(_GRAPHS) + 2)]
        for case in itertools.product(_SETTINGS[kind], (True, False), calls):
            try:
                if not agree(_results(cls, ours, *case), _results(cls, cls.forward, *case)):
                    return False
            except (AttributeError, RuntimeError, TypeError):  # Another version has other names.
                return False
    return True


def _results(
    cls: Any, forward: Forward, settings: dict[str, Any], training: bool, further: tuple[Any, ...]
) -> list[Tensor]:
    module = cls(**settings, eps=EPS).float().train(training)
    for seed, tensor in enumerate(module.state_dict().values(), start=2):
        if tensor.is_floating_point():
            tensor.copy_(noise(tensor.shape, seed).abs())
    x = (noise((len(_GRAPHS), _WIDTH), seed=0) + 0.5).requires_grad_()
    y = forward(module, x, *further)
    gradients = torch.autograd.grad(y, [x, *module.parameters()], noise(y.shape, seed=1))
    return [each.detach() for each in (y, *gradients, *module.buffers())]
