"""The saved-tensor hooks of `recompute`.

PyTorch runs only the innermost pair of hooks. So these hand every tensor that they do not replace
to the pair outside them, and a pair inside them takes precedence. With no pair outside, such a
tensor is kept as autograd would keep it.

Hooks on single saved tensors would not do. Autograd has no link from a tensor to the nodes that
save it, so nothing would find those after the last norm, and none can be set under a user's hooks.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .. import compat, guards
from ..compat import FunctionCall, never_compiled
from . import python_functions, recipes, switch
from .recipes import Checksum, Recipe
from .saved import Fetched, Handle, Kept, Original

# A block may enclose a whole training run, so the list of `Scope.inputs` needs a bound.
_MOST_INPUTS = 1 << 14


class _State(threading.local):
    scope: "Scope | None" = None  # That of the innermost block that has set hooks.


state = _State()


class Block:
    """Inside, autograd gets a handle in place of each tensor that can be made again."""

    @never_compiled
    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.callback(setattr, switch.state, "is_on", switch.state.is_on)
            switch.state.is_on = True
            outer = compat.saved_tensors_hooks()
            can_wrap = outer is None or (outer is not compat.UNKNOWN and outer[1] is not _unpack)
            if can_wrap and guards.transformation() is None:
                scope = Scope(outer)
                stack.callback(scope.close)
                stack.callback(setattr, state, "scope", state.scope)
                state.scope = scope
                with suppress(RuntimeError):  # The caller has disabled hooks, so outputs are kept.
                    stack.enter_context(saved_tensors_hooks(scope.pack, _unpack))
            self._stack = stack.pop_all()

    @never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
            error.add_note(
                "Those are the hooks of anynorm's recompute. Ask for it only in the parts of "
                "the model that are not around this transform."
            )

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator."""

        @wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block():
                return function(*args, **kwargs)

        return in_block


class Output(NamedTuple):
    """A norm's output, and how to make it again from the operands that the norm is about to save.

    `make` gives the output and its checksum. It takes copies of the `small` operands, then the
    `shared` ones, which the norm saves at the indices that they are keyed by, and then the `extra`
    ones, which are saved in place of `y`.
    """

    y: Tensor
    checksum: Checksum
    checksum_of: Callable[[Tensor], Checksum]
    small: Sequence[Tensor]
    shared: dict[int, Tensor]
    extra: Sequence[Tensor]
    make: Callable[..., tuple[Tensor, Checksum]]

    def attach(self, apply: Callable[..., Any], *arguments: Any) -> None:
        """Call `apply(*arguments)`, which gives `y` its autograd node."""
        # The output is needed before the norm's own backward, when FSDP may not yet have gathered
        # the parameters. So a recipe has copies of the small ones, and must not need a large one.
        large = (*self.shared.values(), *self.extra)
        needs_parameter = any(isinstance(compat.base(each), nn.Parameter) for each in large)
        gains = sum(tensor.nbytes for tensor in self.small) < self.y.nbytes
        if (scope := state.scope) is None or needs_parameter or not gains:
            apply(*arguments)
            return
        scope.saving = self, []
        try:
            apply(*arguments)
        finally:
            scope.saving = None


def settle_finished_outputs() -> None:
    """Each norm calls this before it allocates its output, which may then reuse their memory."""
    if (scope := state.scope) is not None:
        scope.settle_finished()


class Scope:
    """One pair of hooks, with the tensors that it is watching."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer  # The user's pair of hooks, or None.
        self.unsettled: list[Recipe] = []
        # What is kept with its node, since it seems to be no result of the operator that saves it.
        self.inputs: list[weakref.ref[Kept]] = []
        # The norm that is saving its operands just now, and their handles so far.
        self.saving: tuple[Output, list[Handle]] | None = None

    @never_compiled
    def pack(self, tensor: Tensor) -> Handle:
        frame = inspect.currentframe()
        call = compat.function_call(frame and frame.f_back)
        del frame  # It would keep itself alive, and the tensor.
        saving, self.saving = self.saving, None  # The user's hook may itself save tensors.
        handle = self._handle(tensor, call)
        if saving is not None:
            output, handles = saving
            handles.append(handle)
            if len(handles) <= max(output.shared):
                self.saving = saving
            else:  # The recipe is there in time for `y`, if the norm saves that last.
                self._add_recipe(output, handles)
        return handle

    def settle_finished(self) -> None:
        # The latest comes first, since it may be all that still refers to an earlier one.
        for recipe in self.unsettled[::-1]:
            if recipe.can_settle():
                self.unsettled.remove(recipe)
                recipe.settle()

    def close(self) -> None:
        self._detach_inputs()
        while self.unsettled:
            self.unsettled.pop().settle()

    def _handle(self, tensor: Tensor, call: FunctionCall | None = None) -> Handle:
        """`call` is that of the Python function that saves the tensor, if one does."""
        recipe = recipes.find_recipe(tensor, self.outer, self.unsettled)
        if recipe is not None and not tensor.is_cpu:
            # On a device, a write by such a function's kernel would be found too late to keep it.
            recipe.must_keep |= call is not None or _has_passed_python_function(tensor)
        needs_attributes = call is not None and bool(vars(tensor))
        handle = None if recipe is None or needs_attributes else recipes.handle_for(tensor, recipe)
        if handle is not None:
            return handle
        if self.outer is not None:
            pack, unpack = self.outer
            return Handle(Fetched(partial(unpack, pack(tensor))))
        return Handle(self._kept(tensor, call))

    def _kept(self, tensor: Tensor, call: FunctionCall | None) -> Kept:
        """A result must not refer to the node that saves it, or neither would ever be freed."""
        if call is not None:
            python_functions.return_originals_from(call.node_class)
        if tensor.is_leaf:
            return Kept(tensor)
        if call is not None:
            is_result = python_functions.is_result(tensor, call)
            return Kept(tensor.detach() if is_result else tensor)
        if compat.is_latest_node(tensor.grad_fn):
            return Kept(tensor.detach())
        # A few operators make another node before they save their result, so this is not for good.
        if len(self.inputs) == _MOST_INPUTS:
            self._detach_inputs()
        self.inputs.append(weakref.ref(kept := Kept(tensor)))
        return kept

    def _detach_inputs(self) -> None:
        while self.inputs:
            if (kept := self.inputs.pop()()) is not None:
                kept.detach()

    def _add_recipe(self, output: Output, saved: list[Handle]) -> None:
        handles = [saved[index] for index in output.shared]
        handles += [self._handle(tensor) for tensor in output.extra]
        if any(handle.source.depth == recipes.LONGEST_CHAIN for handle in handles):
            return
        make = partial(output.make, *[tensor.detach().clone() for tensor in output.small])
        recipe = Recipe(
            Original(output.y),
            make=partial(_checked, make, output.checksum),
            ingredients=handles,
            make_now=partial(_unchecked, make, (*output.shared.values(), *output.extra)),
            checksum=output.checksum,
            checksum_of=output.checksum_of,
            hooks=self.outer,
        )
        recipe.attach_to(output.y.grad_fn)
        handles[0].owns += (recipe,)
        self.unsettled.append(recipe)


def _checked(make: Callable[..., Any], expected: Checksum, *ingredients: Tensor) -> Tensor:
    y, checksum = make(*ingredients)
    recipes.require(checksum == expected, recipes.CHANGED_INGREDIENT)
    return y


def _unchecked(make: Callable[..., Any], ingredients: Sequence[Tensor]) -> Tensor:
    return make(*[tensor.detach() for tensor in ingredients])[0]


def _has_passed_python_function(view: Tensor) -> bool:
    """What such a function returns of its input is a view of it, with that function's node."""
    node: Any = view.grad_fn
    base_node = compat.base(view).grad_fn
    while node is not None and node is not base_node:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False


@never_compiled
def _unpack(handle: Handle) -> Tensor:
    tensor = handle.read()
    python_functions.note_unpacked(tensor if isinstance(handle.source, Kept) else None)
    return tensor
