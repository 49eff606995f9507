"""The saved-tensor hooks of `recompute`.

PyTorch runs only the innermost pair of hooks. So these hand every tensor that they do not replace
to the pair outside them, and a pair inside them takes precedence.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from . import compat, guards
from .recipes import add_recipe, handle_for
from .saved import Fetched, Handle, Kept


class _State(threading.local):
    is_open = False  # Whether this thread is inside `recomputing`.
    saving: "Saving | None" = None  # The norm that is saving its operands just now.


state = _State()


@contextmanager
def recomputing() -> Iterator[None]:
    """Inside, autograd gets a handle in place of each tensor that can be made again."""
    with ExitStack() as stack:
        _outside_dynamo(_open, stack)
        try:
            yield
        except RuntimeError as error:
            if "support saved tensor hooks" in str(error):
                error.add_note(
                    "Those are the hooks of anynorm's recompute. Ask for it only in the parts of "
                    "the model that are not around this transform."
                )
            raise


def _open(stack: ExitStack) -> None:
    stack.callback(setattr, state, "is_open", state.is_open)
    state.is_open = True
    outer = compat.saved_tensors_hooks()
    can_wrap = outer is None or (outer is not compat.UNKNOWN and outer[1] is not _unpack)
    if can_wrap and guards.transformation() is None:
        hooks = saved_tensors_hooks(partial(_outside_dynamo, _pack, outer), _unpack)
        with suppress(RuntimeError):  # The caller has disabled hooks, so outputs are kept.
            stack.enter_context(hooks)


class Saving:
    """A norm that is about to save its operands, from which its output `y` can be made again.

    `make` takes copies of the `small` operands, then the `shared` ones, which the norm saves at the
    indices that they are keyed by, and then the `extra` ones, which are saved in place of `y`.
    """

    def __init__(
        self,
        y: Tensor,
        small: Sequence[Tensor],
        shared: dict[int, Tensor],
        extra: Sequence[Tensor],
        make: Callable[..., Tensor],
    ) -> None:
        self.y, self.small, self.shared, self.extra, self.make = y, small, shared, extra, make
        self.handles: list[Handle] = []

    def run(self, apply: Callable[..., Any], *arguments: Any) -> None:
        """Call `apply(*arguments)`, which gives `y` its autograd node."""
        # The output is needed before the norm's own backward, when FSDP may not yet have gathered
        # the parameters. So a recipe has copies of the small ones, and must not need a large one.
        large = (*self.shared.values(), *self.extra)
        needs_parameter = any(isinstance(compat.base(each), nn.Parameter) for each in large)
        gains = sum(tensor.nbytes for tensor in self.small) < self.y.nbytes
        state.saving = self if gains and not needs_parameter else None
        try:
            apply(*arguments)
        finally:
            state.saving = None

    def add(self, handle: Handle, outer: Any) -> None:
        """Note the next saved operand. The recipe is there in time for `y`, if that comes last."""
        self.handles.append(handle)
        if len(self.handles) - 1 != max(self.shared):
            state.saving = self
            return
        handles = [self.handles[index] for index in self.shared]
        handles += [_pack(outer, tensor) for tensor in self.extra]
        copies = [tensor.detach().clone() for tensor in self.small]
        if recipe := add_recipe(self.y, partial(self.make, *copies), handles, outer):
            handles[0].owns += (recipe,)


def _pack(outer: Any, tensor: Tensor) -> Handle:
    saving, state.saving = state.saving, None  # The user's hook may itself save tensors.
    handle = handle_for(tensor, outer)
    if handle is None and outer is None:
        handle = Handle(Kept(tensor))
    elif handle is None:
        pack, unpack = outer
        handle = Handle(Fetched(partial(unpack, pack(tensor))))
    if saving is not None:
        saving.add(handle, outer)
    return handle


def _outside_dynamo(function: Callable[..., Any], *arguments: Any) -> Any:
    """Between the graphs of a compiled function, Dynamo would take up every frame of a hook."""
    if not compat.is_dynamo_imported():
        return function(*arguments)
    from .untraced import untraced

    return untraced(function, *arguments)


_unpack = partial(_outside_dynamo, Handle.read)
