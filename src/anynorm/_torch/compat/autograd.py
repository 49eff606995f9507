"""Autograd's functions, nodes and saved tensors, and checkpointing."""

import inspect
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lookup import find, require

# Functions that are written in Python.

require("torch.autograd:Function._backward_cls")
_FUNCTION_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)
_is_forward_ad_allowed = require("torch._C:_is_fwd_grad_enabled")


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python wrappers of either direction, which double the cost.

    They serve torch.func and `vjp` methods, which never come this way.
    """
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def before_compiled_autograd(function: Any, prepare: Callable[[Any], None]) -> None:
    """Have compiled autograd call `prepare(ctx)`, untraced, before each `function.backward`.

    If PyTorch no longer asks a node for this key, that backward breaks the graph.
    """

    def key(ctx: Any) -> Any:
        prepare(ctx)
        return super(function, function)._compiled_autograd_key(ctx)

    function._compiled_autograd_key = staticmethod(key)


def before_module_hook(function: Any, check: Callable[[Any, Any], None]) -> None:
    """Call `check(node, module)` before a module's backward hook is set on a node of `function`."""

    def register_hook(node: Any, hook: Any) -> Any:
        # PyTorch wraps such a hook in an object that refers weakly to the module.
        if getattr(hook, "with_module", False):
            check(node, hook.module())
        return torch.autograd.function.BackwardCFunction.register_hook(node, hook)

    if node_class := getattr(function, "_backward_cls", None):
        node_class.register_hook = register_hook


class FunctionCall(NamedTuple):
    """A call of a Python `autograd.Function`."""

    node_class: type
    arguments: tuple[Any, ...]


def function_call(frame: FrameType | None) -> FunctionCall | None:
    """The call that `frame` is making, if that is the frame of a function's `apply`."""
    if frame is None or frame.f_code is not _FUNCTION_APPLY:
        return None
    variables = frame.f_locals
    return FunctionCall(variables["cls"]._backward_cls, variables["args"])


def may_be_in_function_forward() -> bool:
    """False unless an `autograd.Function` is running its forward, which turns forward mode off."""
    return not (_is_forward_ad_allowed() or torch.is_inference_mode_enabled())


# Nodes.

_backward_pass = require("torch._C:_current_graph_task_id")
running_node = require("torch._C:_current_autograd_node")
_next_node_number = require("torch.autograd:_get_sequence_nr")
require("torch._C:_FunctionBase._sequence_nr")


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is working on, if any."""
    number = _backward_pass()
    return None if number == -1 else number


def next_node_number() -> int:
    return _next_node_number() or 0


def node_number(node: Any) -> int:
    """The `next_node_number()` of its thread when this autograd node was made."""
    return node._sequence_nr()


def is_latest_node(node: Any) -> bool:
    """Whether this thread has made no autograd node since `node`."""
    return node._sequence_nr() + 1 >= _next_node_number()


def output_index(tensor: Tensor) -> int:
    """Which result of its autograd node this is."""
    return tensor.output_nr


def saved_argument(node: Any, name: str) -> Any:
    """An argument of the stock operator that has left this autograd node."""
    return getattr(node, f"_saved_{name}")


# Saved tensors, and checkpointing, which runs a part of the model again during backward.

_top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
UNKNOWN: Any = object()
_CheckpointFrame = require("torch.utils.checkpoint:_CheckpointFrame")


def saved_tensors_hooks() -> Any:
    """This thread's innermost pack and unpack hooks, or None. PyTorch 2.7 says only `UNKNOWN`."""
    if _top_hooks is not None:
        return _top_hooks(True)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return UNKNOWN


class CheckpointRun(NamedTuple):
    """One run of a region that is checkpointed without reentrant autograd."""

    region: Any  # PyTorch's record of it. Its `recompute_fn` runs it again.
    is_repeat: bool


def checkpoint_run(pack_hook: Any) -> CheckpointRun | None:
    """The run that this saved-tensor hook belongs to, if it is checkpointing's."""
    pack_hook = inspect.unwrap(pack_hook)
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    for cell in pack_hook.__closure__ or ():
        value = cell.cell_contents
        is_repeat = isinstance(value, weakref.ref)  # The first run's hook keeps the record alive.
        region = value() if is_repeat else value
        if isinstance(region, _CheckpointFrame):
            return CheckpointRun(region, is_repeat)
    return None
