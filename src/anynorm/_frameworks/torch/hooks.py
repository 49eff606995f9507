"""The saved-tensor hooks of `recompute`.

PyTorch runs only the innermost pair of hooks. So these hand every tensor that they do not replace
to the pair outside them, and a pair inside them takes precedence.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import compat, guards
from .recipes import Recipe, handle_for
from .saved import Fetched, Handle, Kept


class _State(threading.local):
    is_open = False  # Whether this thread is inside `recomputing`.
    # While a norm saves its operands: their handles, each with the user's hooks at that time.
    packed: list[tuple[Handle, Any]] | None = None


state = _State()


@contextmanager
def recomputing() -> Iterator[None]:
    """Inside, autograd gets a handle in place of each tensor that can be made again."""
    with ExitStack() as stack:
        stack.callback(setattr, state, "is_open", state.is_open)
        state.is_open = True
        outer = compat.saved_tensors_hooks()
        can_wrap = outer is None or (outer is not compat.UNKNOWN and outer[1] is not _unpack)
        if can_wrap and guards.transformation() is None:
            with suppress(RuntimeError):  # The caller has disabled hooks, so outputs are kept.
                hooks = torch.autograd.graph.saved_tensors_hooks(partial(_pack, outer), _unpack)
                stack.enter_context(hooks)
        yield


def apply_with_recipe(
    y: Tensor,
    small: Sequence[Tensor],
    shared: dict[int, Tensor],
    make: Callable[..., Tensor],
    apply: Callable[..., Any],
    *arguments: Any,
) -> None:
    """Call `apply(*arguments)`, which gives `y` its autograd node, and note how to make `y` again.

    `make` takes copies of the `small` operands, and then the `shared` ones, which the node saves at
    the indices that they are keyed by.
    """
    state.packed = packed = list[tuple[Handle, Any]]()
    try:
        apply(*arguments)
    finally:
        state.packed = None
    if not packed or sum(tensor.nbytes for tensor in small) >= y.nbytes:
        return  # Other hooks are innermost, or nothing would be gained.
    # The output is needed before the norm's own backward, when FSDP may not yet have gathered the
    # parameters. So the recipe has copies of them, and does without a large one.
    if any(isinstance(compat.base(tensor), torch.nn.Parameter) for tensor in shared.values()):
        return
    copies = [tensor.detach().clone() for tensor in small]
    handles = [packed[index][0] for index in shared]
    ingredients = [(handle.source, handle.view) for handle in handles]
    handles[0].owns += (Recipe(y, partial(make, *copies), ingredients, hooks=packed[0][1]),)


def _pack(outer: Any, tensor: Tensor) -> Handle:
    if is_dynamo_compiling():
        from .untraced import untraced

        return untraced(_pack, outer, tensor)
    packed, state.packed = state.packed, None  # The user's hook may itself save tensors.
    handle = handle_for(tensor, outer)
    if handle is None and outer is None:
        handle = Handle(Kept(tensor))
    elif handle is None:
        pack, unpack = outer
        handle = Handle(Fetched(partial(unpack, pack(tensor))))
    if packed is not None:
        packed.append((handle, outer))
        state.packed = packed
    return handle


def _unpack(handle: Handle) -> Tensor:
    if is_dynamo_compiling():
        from .untraced import untraced

        return untraced(handle.read)
    return handle.read()
