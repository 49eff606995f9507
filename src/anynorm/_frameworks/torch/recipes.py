"""Recognizing what can be made again: a norm's output, and what a cheap operator has made of that.

Such a tensor is known by its autograd node, which refers weakly to a `Recipe`. An address would not
do, since recycled memory has that of earlier outputs.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import compat
from .saved import Fetched, Handle, View

_KEY = "anynorm.recipe"  # In a node's metadata.

# An ingredient may itself have to be made again. The tensors of such a chain all exist at once, so
# a long one would bring the peak of memory back.
_LONGEST_CHAIN = 4


class Recipe:
    """How to make one tensor again, with the same bits. The handles that need it keep it alive."""

    def __init__(
        self,
        tensor: Tensor,
        make: Callable[..., Tensor],
        ingredients: Sequence[Handle],
        hooks: Any,
    ) -> None:
        """`make` takes the ingredients, which were saved under the user's `hooks`, if any."""
        self.make, self.hooks = make, hooks
        self.ingredients = [(handle.source, handle.view) for handle in ingredients]
        self.depth = 1 + max(handle.source.depth for handle in ingredients)
        self.address, self.version = tensor.data_ptr(), compat.version(tensor)
        self.device, self._watcher = tensor.device, compat.version_watcher(tensor)
        self._source: Fetched | None = None

    @property
    def writes(self) -> int:
        """How often the tensor has been written to since, even if it no longer exists."""
        return compat.version(self._watcher) - self.version

    @property
    def source(self) -> Fetched:
        # It is made late, so that an output which nobody saves makes no claim on its ingredients.
        if self._source is None:
            handles = [Handle(*ingredient) for ingredient in self.ingredients]
            self._source = Fetched(partial(_made, self.make, handles), self.depth)
        return self._source


def _made(make: Callable[..., Tensor], handles: Sequence[Handle]) -> Tensor:
    return make(*[handle.read() for handle in handles])


def add_recipe(
    tensor: Tensor, make: Callable[..., Tensor], ingredients: Sequence[Handle], hooks: Any
) -> Recipe | None:
    """Give the tensor's node a recipe, unless the chain is too long. The caller must hold it."""
    recipe = Recipe(tensor, make, ingredients, hooks)
    if recipe.depth > _LONGEST_CHAIN:
        return None
    node: Any = tensor.grad_fn
    node.metadata[_KEY] = weakref.ref(recipe)
    return recipe


def handle_for(tensor: Tensor, hooks: Any) -> Handle | None:
    """A handle that makes `tensor` again, or None if it must be kept.

    Only what was saved under the same `hooks` counts. Checkpointing, for one, needs a region to
    save the same tensors in both of its runs, whatever has happened outside.
    """
    base = compat.base(tensor)
    if (node := base.grad_fn) is None or compat.output_index(base) != 0:
        return None
    recipe = _recipe_of(node, hooks) or _follow(base, node, hooks)
    if recipe is None:
        return None
    is_unchanged = recipe.writes == 0 and base.data_ptr() == recipe.address
    is_plain_view = tensor.dtype == base.dtype and not tensor.is_neg()
    if not (is_unchanged and is_plain_view and _shares_storage(tensor, base)):
        return None
    handle = Handle(recipe.source, View.of(tensor))
    handle.owns += (recipe,)
    return handle


def _shares_storage(view: Tensor, base: Tensor) -> bool:
    """A view may have been given other `data`, or be a nested tensor."""
    if view is base:
        return True
    if view.is_nested or view.layout != torch.strided:
        return False
    return view.untyped_storage().data_ptr() == base.data_ptr()


def _recipe_of(node: Any, hooks: Any) -> Recipe | None:
    reference = node.metadata.get(_KEY)
    recipe = reference and reference()
    return recipe if recipe is not None and recipe.hooks == hooks else None


# The operators that are repeated, by their nodes' names. Each function takes the node, and gives
# the operator as a function of its input and of whether it may overwrite that.

Repeat = Callable[[Tensor, bool], Tensor]


def _leaky_relu(node: Any) -> Repeat:
    slope = compat.saved_argument(node, "negative_slope")
    return lambda x, inplace: F.leaky_relu(x, slope, inplace)


def _gelu(node: Any) -> Repeat:
    approximate = compat.saved_argument(node, "approximate")
    return lambda x, inplace: F.gelu(x, approximate=approximate)


def _relu6(node: Any) -> Repeat | None:
    # Binary networks write to the `data` of other clamps' results, which nothing could notice.
    bounds = compat.saved_argument(node, "min_val"), compat.saved_argument(node, "max_val")
    return F.relu6 if bounds == (0, 6) else None


_ACTIVATIONS: dict[str, Callable[[Any], Repeat | None]] = {
    "ReluBackward0": lambda node: F.relu,
    "SiluBackward0": lambda node: F.silu,
    "HardswishBackward0": lambda node: F.hardswish,
    "HardtanhBackward0": _relu6,
    "LeakyReluBackward0": _leaky_relu,
    "LeakyReluBackward1": _leaky_relu,
    "GeluBackward0": _gelu,
}
# Autocast makes the first of these, and activations that work in place save the second.
_COPIES = ("ToCopyBackward0", "CloneBackward0")


def _follow(tensor: Tensor, node: Any, hooks: Any) -> Recipe | None:
    """A new recipe for `tensor`, if `node` is a cheap operator whose input has one."""
    name = type(node).__name__
    if name not in _ACTIVATIONS and name not in _COPIES:
        return None
    parent_node, index = node.next_functions[0]
    parent = _recipe_of(parent_node, hooks) if parent_node is not None and index == 0 else None
    if parent is None or tensor.device != parent.device:
        return None
    # The operator itself must be all that has written to either tensor.
    if tensor.data_ptr() == parent.address and parent.writes == 1 and name in _ACTIVATIONS:
        is_unchanged = compat.version(tensor) == parent.version + 1
    else:
        is_unchanged = parent.writes == 0 and compat.version(tensor) == 0
    if not is_unchanged:
        return None
    if name in _COPIES:
        make = partial(_copy, View.of(tensor), tensor.dtype)
    elif repeat := _ACTIVATIONS[name](node):
        make = partial(_activate, repeat, parent.source)
    else:
        return None
    return add_recipe(tensor, make, [Handle(parent.source)], hooks)


def _copy(view: View, dtype: torch.dtype, x: Tensor) -> Tensor:
    if x.dtype == dtype and x.stride() == view.strides:
        return x
    return x.new_empty_strided(view.shape, view.strides, dtype=dtype).copy_(x)


def _activate(repeat: Repeat, source: Fetched, x: Tensor) -> Tensor:
    # The output of a norm is a new tensor, which is ours to overwrite if nobody else will read it.
    return repeat(x, source.depth == 1 and len(source.readers()) == 1)
