"""Swapping the classes of a model's norms, in place."""

from typing import TypeVar

import torch

from . import _modules

M = TypeVar("M", bound=torch.nn.Module)

_OURS = {
    getattr(torch.nn, name): cls
    for name, cls in vars(_modules).items()
    if isinstance(cls, type) and hasattr(torch.nn, name)
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def convert(model: M) -> M:
    """Make the norms of `model` run anynorm's kernels, in place, and return it."""
    for module in model.modules():
        module.__class__ = _OURS.get(type(module), type(module))
    return model


def revert(model: M) -> M:
    """Undo `convert`, in place, and return the model."""
    for module in model.modules():
        module.__class__ = _STOCK.get(type(module), type(module))
    return model
