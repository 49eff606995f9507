"""Giving a Python `autograd.Function` the very tensors that it has saved, inside `recompute`.

Under saved-tensor hooks, autograd wraps whatever is unpacked in a new tensor. A backward that sets
a saved parameter's `grad`, or reads one of its attributes, would then miss the parameter. So the
class of such a function's nodes gets a `saved_tensors` that puts the originals back. Outside
`recompute` it gives what autograd's own does.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import FunctionCall, never_compiled


class _Unpacking(threading.local):
    # While `saved_tensors` runs: for each tensor so far, the object that was saved, if it is kept.
    originals: list[Tensor | None] | None = None


_unpacking = _Unpacking()
_stock_saved_tensors: Any = torch.autograd.function.BackwardCFunction.saved_tensors


def return_originals_from(node_class: Any) -> None:
    if "saved_tensors" not in vars(node_class):
        node_class.saved_tensors = property(_saved_tensors)


def note_unpacked(original: Tensor | None) -> None:
    if _unpacking.originals is not None:
        _unpacking.originals.append(original)


def is_result(tensor: Tensor, call: FunctionCall) -> bool:
    """Whether `tensor` may be a result of the `call` that is saving it."""
    if isinstance(tensor.grad_fn, call.node_class):
        is_argument = any(tensor is each for each in call.arguments)
        return not is_argument or compat.version(tensor) > 0
    # A function that writes to a view is hidden inside this node.
    return type(compat.base(tensor).grad_fn).__name__ == "CopySlices"


@never_compiled
def _saved_tensors(node: Any) -> tuple[Tensor | None, ...]:
    outer, originals = _unpacking.originals, list[Tensor | None]()
    _unpacking.originals = originals
    try:
        tensors = list(_stock_saved_tensors.__get__(node))
    finally:
        _unpacking.originals = outer
    places = [index for index, tensor in enumerate(tensors) if tensor is not None]
    if len(places) == len(originals):  # Otherwise they were not saved inside `recompute`.
        for index, original in zip(places, originals, strict=True):
            # An input that has been given another node since is not what was saved.
            if original is not None and original.grad_fn is tensors[index].grad_fn:
                tensors[index] = original
    return tuple(tensors)
