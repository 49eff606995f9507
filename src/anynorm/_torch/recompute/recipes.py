"""Recognizing what can be made again: a norm's output, and what a cheap operator has made of that.

Such a tensor is known by its autograd node, which refers weakly to a `Recipe`. An address would not
do, since recycled memory has that of earlier outputs.

Version counters miss the writes of outside kernels, collectives, NumPy and `data`. So a recipe has
the checksum of what it makes. The tensor is dropped only if it still has that checksum, and a
norm's output must have it again when it is made in backward.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import activations, compat
from .saved import Fetched, Handle, Original, PristineHandle, View

_KEY = "anynorm.recipe"  # In a node's metadata.

# An ingredient may itself have to be made again. The tensors of such a chain all exist at once, so
# a long one would bring the peak of memory back.
LONGEST_CHAIN = 4

# An integer for a tensor on the CPU, and otherwise a tensor on the same device.
Checksum = Any

_ADVICE = (
    "behind autograd's back, as by an outside kernel, a collective, NumPy or `.data`. Write to a "
    "clone instead, or leave that norm out of recompute, as with convert(model, exclude=...)"
)
CHANGED_INGREDIENT = (
    "anynorm's recompute cannot make a norm's output again: since the forward pass, the norm's "
    f"input, residual, gate, mask, weight or statistics were written to {_ADVICE}"
)
_CHANGED_OUTPUT = f"anynorm's recompute has dropped a norm's output that was written to {_ADVICE}"


def require(condition: bool | Tensor, message: str) -> None:
    """Raise unless `condition` holds. The host does not wait for one that is on a device."""
    if isinstance(condition, Tensor):
        compat.assert_in_graph(condition, message)
    elif not condition:
        raise RuntimeError(message)


class Recipe:
    """How to make one tensor again, with the same bits. The handles that need it keep it alive."""

    def __init__(
        self,
        original: Original,
        make: Callable[..., Tensor],
        ingredients: Sequence[Handle],
        make_now: Callable[[], Tensor],
        checksum: Checksum,
        checksum_of: Callable[[Tensor], Checksum],
        hooks: Any,
    ) -> None:
        """`make` takes the `ingredients`, which were saved under the user's `hooks`, if any.

        Those cannot be unpacked during the forward pass, so `make_now` has the tensors themselves.
        """
        self.original, self.make, self.hooks = original, make, hooks
        self.make_now: Callable[[], Tensor] | None = make_now
        self.checksum, self.checksum_of = checksum, checksum_of
        self.ingredients = [partial(type(h), h.source, h.view, h.original) for h in ingredients]
        self.depth = 1 + max(handle.source.depth for handle in ingredients)
        self.is_saved = False  # Whether autograd has a handle on the original.
        self.must_keep = False
        self._source: Fetched | None = None

    @property
    def source(self) -> Fetched:
        # It is made late, so that an output which nobody saves has no handles on its ingredients.
        if self._source is None:
            handles = [new_handle() for new_handle in self.ingredients]
            make = partial(_made, self.make, handles)
            self._source = Fetched(make, self.depth, can_repeat=self.hooks is None)
        return self._source

    def attach_to(self, node: Any) -> None:
        node.metadata[_KEY] = weakref.ref(self)

    def gives(self, tensor: Tensor) -> bool:
        """Whether this makes the bits of `tensor`. On a device, "no" is a later error."""
        is_same = self.checksum_of(tensor.detach()) == self.checksum
        if isinstance(is_same, Tensor):
            require(is_same, _CHANGED_OUTPUT)
            return True
        return is_same

    def can_settle(self) -> bool:
        """Whether no later write to the original could reach backward without an error."""
        original = self.original
        original.release_views(even_if_used=False)
        return self.hooks is not None or original.writes > 0 or not original.is_reachable()

    def settle(self) -> None:
        """Drop the original, unless backward needs it and this would not make its bits."""
        original, self.make_now = self.original, None
        assert original.memory is not None
        original.release_views(even_if_used=True)
        is_needed = self.is_saved and original.writes == 0
        if is_needed and (
            self.must_keep
            or original.has_other_data()
            or original.has_alias()
            or not self.gives(original.memory)
        ):
            original.keep()
        else:
            original.drop()


def _made(make: Callable[..., Tensor], handles: Sequence[Handle]) -> Tensor:
    return make(*[handle.read() for handle in handles])


def find_recipe(tensor: Tensor, hooks: Any, unsettled: list[Recipe]) -> Recipe | None:
    """The recipe of `tensor`, or of the tensor that it views. A new one is added to `unsettled`.

    Only what was saved under the same `hooks` counts. Checkpointing, for one, needs a region to
    save the same tensors in both of its runs, whatever has happened outside.
    """
    base = compat.base(tensor)
    if (node := base.grad_fn) is None or compat.output_index(base) != 0:
        return None
    recipe = _recipe_of(node, hooks)
    if recipe is None and (recipe := _follow(base, node, hooks, unsettled)) is not None:
        recipe.attach_to(node)
        unsettled.append(recipe)
    if recipe is None:
        return None
    original = recipe.original
    is_unwritten = original.writes == 0 and base.data_ptr() == original.address
    is_plain_view = tensor.dtype == base.dtype and not tensor.is_neg()
    return recipe if is_unwritten and is_plain_view and _shares_storage(tensor, base) else None


def handle_for(tensor: Tensor, recipe: Recipe) -> Handle | None:
    """A handle on the `tensor` of this recipe, or None if it must be saved as it is."""
    base, original = compat.base(tensor), recipe.original
    if recipe.hooks is None:
        if recipe.make_now is None:  # An earlier block has settled it, so nothing watches it now.
            return None
        recipe.is_saved = True
        # Of its own result an operator saves only the memory, and of an input the object.
        is_result = compat.is_latest_node(tensor.grad_fn)
        view = None if tensor is base and not is_result else View.of(tensor)
        handle = Handle(recipe.source, view, original)
        if tensor is not base:
            original.watch_view(tensor, handle)
    else:
        # The user's hooks would take the tensor as it is now, so later writes do not count.
        if recipe.must_keep or base.dtype != original.dtype or not recipe.gives(base):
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


# An operator that is repeated, as a function of its input and of whether it may overwrite that.
Repeat = Callable[[Tensor, bool], Tensor]

# Autocast makes the first of these, and activations that work in place save the second.
_COPIES = ("ToCopyBackward0", "CloneBackward0")


def _follow(tensor: Tensor, node: Any, hooks: Any, unsettled: list[Recipe]) -> Recipe | None:
    """A new recipe for `tensor`, if `node` is a cheap operator whose input has one."""
    name = type(node).__name__
    if name not in activations.BY_NODE and name not in _COPIES:
        return None
    parent_node, index = node.next_functions[0]
    parent = _recipe_of(parent_node, hooks) if parent_node is not None and index == 0 else None
    if parent is None or parent not in unsettled or parent.must_keep:
        return None
    first = parent.original
    if parent.depth == LONGEST_CHAIN or tensor.device != first.device:
        return None
    # As far as autograd knows, the operator itself must be all that has written to either tensor.
    is_in_place = (
        tensor.data_ptr() == first.address and first.writes == 1 and name in activations.BY_NODE
    )
    if is_in_place:
        is_unwritten = compat.version(tensor) == first.version + 1
        other_storage_users = first.other_storage_users
    else:
        is_unwritten = first.writes == 0 and compat.version(tensor) == 0
        other_storage_users = 1  # The storage's Python object.
    if not is_unwritten:
        return None
    repeat = _copy_like(tensor) if name in _COPIES else _activation_of(node)
    if repeat is None:
        return None
    # No checksum was taken when the operator ran, so it runs again to give one.
    expected = repeat(*_as_it_was_made(parent))
    if expected.dtype != tensor.dtype or View.of(expected) != View.of(tensor):
        return None
    assert parent.make_now is not None
    make_now = partial(_repeat_now, repeat, parent.make_now)
    if is_in_place:
        unsettled.remove(parent)
        parent.settle()  # Its hold on the memory would look like the program's.
    return Recipe(
        Original(tensor, other_storage_users),
        make=partial(_repeat_in_backward, repeat, parent.source),
        ingredients=[PristineHandle(parent.source)],
        make_now=make_now,
        checksum=parent.checksum_of(expected),
        checksum_of=parent.checksum_of,
        hooks=hooks,
    )


def _as_it_was_made(recipe: Recipe) -> tuple[Tensor, bool]:
    """The tensor of an unsettled recipe without any later write, and whether that is a new one."""
    memory = recipe.original.memory
    assert memory is not None and recipe.make_now is not None
    if memory.is_cpu and recipe.original.writes == 0 and recipe.gives(memory):
        return memory, False
    return recipe.make_now(), True


def _activation_of(node: Any) -> Repeat | None:
    activation = activations.BY_NODE[type(node).__name__]
    settings = {name: compat.saved_argument(node, name) for name in activation.settings}
    if activation.options(settings) is None:
        return None
    function = partial(getattr(F, activation.function), **settings)
    if activation.function == "gelu":  # It cannot work in place.
        return lambda x, is_ours: function(x)
    return lambda x, is_ours: function(x, inplace=is_ours)


def _copy_like(tensor: Tensor) -> Repeat:
    view, dtype = View.of(tensor), tensor.dtype

    def copy(x: Tensor, is_ours: bool) -> Tensor:
        # Even a plain clone needs memory of its own, since backward may write to either tensor.
        if is_ours and x.dtype == dtype and x.stride() == view.strides:
            return x
        return x.new_empty_strided(view.shape, view.strides, dtype=dtype).copy_(x)

    return copy


def _repeat_now(repeat: Repeat, make_input: Callable[[], Tensor]) -> Tensor:
    return repeat(make_input(), True)


def _repeat_in_backward(repeat: Repeat, source: Fetched, x: Tensor) -> Tensor:
    # The input is ours to overwrite if nobody else is waiting for it. It has not been handed out.
    is_ours = all(reader.waiting is not x for reader in source.readers())
    return repeat(x, is_ours)
