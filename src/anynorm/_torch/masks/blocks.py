"""The `masked` blocks that apply to a call, and the mask that they give to a norm.

A block belongs to its thread, as `no_grad` does, and leaves nothing on the model. Code that runs
again during backward gets the blocks of its own first run, wherever backward is called.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import checkpoints, compat

MaskFunction = Callable[[nn.Module, Tensor], Any]

_BOUND = "anynorm_masks"  # The attribute of a checkpointed region that holds its blocks.


class MaskBlock:
    """One `with masked(...)`."""

    def __init__(self, names: dict[int, str], source: MaskFunction | Tensor | None) -> None:
        """`names` has the model's norms, by `id`. `source` is None if the mask is gone."""
        self.names, self.source = names, source
        self.opened_in = compat.backward_pass()
        self._answers: dict[tuple[int, torch.Size], list[Tensor | None]] = {}
        self.is_checkpointed = False
        self._placed: Tensor | None = None  # `source`, on the device that last needed it.
        # The function's last answer on the CPU for each shape and device, and its copy there.
        self._copies: dict[tuple[torch.Size, torch.device], tuple[Tensor, Tensor]] = {}

    def mask(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """The mask for the input `x` of `module`, shaped (N, *spatial)."""
        name = self.names[id(module)]
        if self.source is None:
            raise RuntimeError(
                f"masked: {name} runs again during backward, by a kind of checkpointing that "
                "anynorm cannot give its mask to; call backward inside the block of its forward"
            )
        mask = self.source if isinstance(self.source, Tensor) else self._ask(module, x)
        if mask is None:
            return None
        expected = x.shape[:1] + x.shape[2:]
        if mask.shape != expected:
            raise ValueError(
                f"masked: {name} has an input of shape {tuple(x.shape)}, so its mask must "
                f"have shape {tuple(expected)}, but has {tuple(mask.shape)}. Where norms differ "
                "in their sizes, pass a function (module, input) as the mask."
            )
        return self.on_device(mask, x.device)

    def on_device(self, mask: Tensor, device: torch.device) -> Tensor:
        """A copy from the CPU makes the host wait for the device, so norms share one."""
        if mask.device == device:
            return mask
        is_source = isinstance(self.source, Tensor)
        if is_source and self._placed is not None and self._placed.device == device:
            return self._placed
        if is_dynamo_compiling() or not (is_source or mask.is_cpu):
            return mask.to(device)
        if is_source:
            self._placed = mask.to(device)
            return self._placed
        key = mask.shape, device
        if key not in self._copies or not torch.equal(self._copies[key][0], mask):
            self._copies[key] = mask, mask.to(device)
        return self._copies[key][1]

    def _ask(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """By the time of a second run, the function may have gone on to another batch."""
        if is_dynamo_compiling() or not self.is_checkpointed:
            return self._call_function(module, x)
        answers = self._answers.setdefault((id(module), x.shape), [])
        if compat.backward_pass() == self.opened_in or not answers:
            mask = self._call_function(module, x)
            answers.append(mask)
            return mask
        if all(_are_equal(answers[0], other) for other in answers[1:]):
            return answers[0]
        mask = self._call_function(module, x)
        if not any(_are_equal(mask, answer) for answer in answers):
            raise RuntimeError(
                f"masked: the function gives {self.names[id(module)]} another mask during "
                "checkpointing's second run than it did in the first"
            )
        return mask

    def _call_function(self, module: nn.Module, x: Tensor) -> Tensor | None:
        given = self.source(module, x)  # type: ignore[operator, misc]
        if given is None:
            return None
        return own_flags(given, f"the mask for {self.names[id(module)]}")


Blocks = tuple[MaskBlock, ...]  # Innermost first.


class _Open(NamedTuple):
    block: MaskBlock
    backward_pass: int | None  # The one during which it was opened, or opened again.
    first_node: int  # The number of the first autograd node that was made inside.


class _Closed(NamedTuple):
    names: dict[int, str]
    nodes: range  # The numbers of the autograd nodes that were made inside.


class _Thread(threading.local):
    open: tuple[_Open, ...] = ()  # Innermost first.


_thread = _Thread()
# They hold no mask. Far fewer forward passes than this ever wait for their backward at once.
_closed: deque[_Closed] = deque(maxlen=1024)
ever_used = False


@contextmanager
def opened(block: MaskBlock) -> Iterator[None]:
    global ever_used
    ever_used = True
    _present_blocks()  # A region that has begun outside this block must not be bound to it.
    entry = _Open(block, compat.backward_pass(), compat.next_node_number())
    _thread.open = (entry, *_thread.open)
    try:
        yield
    finally:
        _thread.open = tuple(each for each in _thread.open if each is not entry)
        if nodes := range(entry.first_node, compat.next_node_number()):
            _closed.append(_Closed(block.names, nodes))


def present() -> Blocks:
    """The blocks that apply here and now."""
    if not ever_used or (not _thread.open and compat.backward_pass() is None):
        return ()
    return _present_blocks()


def _present_blocks() -> Blocks:
    """It also binds them to each checkpointed region around this call that has none yet."""
    backward_pass = compat.backward_pass()
    own = [each.block for each in _thread.open if each.backward_pass == backward_pass]
    blocks = tuple(block for block in own if block is not _REOPENED)
    if (node := compat.running_node()) is not None and _REOPENED not in own:
        blocks += _blocks_of(node)
    for region in checkpoints.enclosing_regions():
        if _bind(region, blocks):
            checkpoints.around_repeats(region, partial(_reopened, blocks))
    for function in checkpoints.enclosing_functions():
        _bind(function, blocks)
    return blocks


def _bind(region: Any, blocks: Blocks) -> bool:
    """Whether the region had none before."""
    if hasattr(region, _BOUND):
        return False
    setattr(region, _BOUND, blocks)
    for block in blocks:
        block.is_checkpointed = True
    return True


# It marks a second run whose blocks are known, even if it had none.
_REOPENED = MaskBlock({}, None)


@contextmanager
def _reopened(blocks: Blocks) -> Iterator[None]:
    before, backward_pass, node = _thread.open, compat.backward_pass(), compat.next_node_number()
    _thread.open = tuple(_Open(block, backward_pass, node) for block in (*blocks, _REOPENED))
    try:
        yield
    finally:
        _thread.open = before


def _blocks_of(node: Any) -> Blocks:
    """The blocks inside which the autograd node was made, whose backward is running."""
    if hasattr(node, _BOUND):
        return getattr(node, _BOUND)
    # It belongs to no masked region that was found, so only its number can tell.
    number = compat.node_number(node)
    still_open = [
        each.block
        for each in _thread.open
        if each.backward_pass is None and each.first_node <= number
    ]
    gone = [MaskBlock(each.names, None) for each in tuple(_closed) if number in each.nodes]
    return (*gone, *still_open)


def own_flags(mask: Any, what: str) -> Tensor:
    """A boolean copy: the caller may fill its array with the next batch's mask before backward."""
    try:
        mask = torch.as_tensor(mask)
    except (RuntimeError, TypeError):
        raise TypeError(
            f"masked: {what} is a {type(mask).__name__}, but must be an array"
        ) from None
    if mask.dtype == torch.bool:
        return mask.clone()
    # An additive attention mask, with 0 where a position counts, must not pass for its inverse.
    flags = mask == 1
    if not torch.compiler.is_compiling() and not (flags | (mask == 0)).all():
        raise ValueError(f"masked: {what} must be boolean, or hold only 0 and 1")
    return flags


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
