"""The private names of PyTorch that only `recompute` uses."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .compat import _find

F = TypeVar("F", bound=Callable[..., Any])

# Frames that Dynamo is to leave alone. Unlike `torch.compiler.disable`, this does not import
# Dynamo, and does not break the graph of a function that calls them.

_set_strategy = _find("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = _find("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_Action = _find("torch._C._dynamo.eval_frame:_FrameAction")


def never_compiled(function: F) -> F:
    """Between compiled graphs, `function` and all that it calls run as plain Python."""
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def only_callees_compiled(function: F) -> F:
    """Dynamo starts no graph at `function`, but may at the functions that it calls."""
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


# Who refers to a tensor.


def tensor_users(tensor: Tensor) -> int:
    """The references to a tensor from C++, such as those of its views, and one for Python."""
    return tensor._use_count()  # type: ignore[attr-defined]


# Autograd's nodes.

_FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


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


def is_latest_node(node: Any) -> bool:
    """Whether this thread has made no autograd node since `node`."""
    return node._sequence_nr() + 1 >= torch._C._autograd._get_sequence_nr()


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """Have the device raise an error, at a later call, unless `condition` holds."""
    torch._assert_async(condition, message)


# Calls of modules.

# `Module.__call__` looks this method up on the instance. It runs the hooks and `forward`.
MODULE_CALL = "_call_impl"
_MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__


def module_being_called(frame: FrameType | None) -> nn.Module | None:
    """The module of the innermost `Module.__call__`, from `frame` outwards."""
    while frame is not None and frame.f_code is not _MODULE_CALL_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
