"""Dynamo, AOTAutograd and Inductor, and norms across ranks in their graphs."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule, Node

from .lookup import MISSING, find, require, warn_once

F = TypeVar("F", bound=Callable[..., Any])

# Dynamo's graphs.

# The targets of the nodes that switch grad mode, and of one that has no effect.
SET_GRAD_ENABLED = require("torch._C:_set_grad_enabled")
ENTER_INFERENCE_MODE = require("torch.autograd.grad_mode:_enter_inference_mode")
LOG_API_USAGE = require("torch._C:_log_api_usage_once")
require("torch._functorch.vmap:_vmap_increment_nesting")

# Where the stock functions in such a graph are defined. One that is not found here is merely
# assumed to have side effects.
STOCK_MODULES = {
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special"),
}


def higher_order_name(node: Node) -> str | None:
    """The name of the higher-order operator that `node` calls, if it calls one."""
    target: Any = node.target
    return target.name() if getattr(target, "namespace", None) == "higher_order" else None


def checkpoint_context(body: GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` that was given to `checkpoint`, which Dynamo keeps on the region's graph."""
    return body.meta.get("_checkpoint_context_fn")


def is_read_from_module(placeholder: Node) -> bool:
    """Whether Dynamo found this input of its graph in a module, as it finds a buffer."""
    return "NNModuleSource" in repr(getattr(placeholder, "_dynamo_source", None))


def enters_vmap(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "_vmap_increment_nesting"


def ends_at_graph_break(module: GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def is_behind_graph_break() -> bool:
    """Whether Dynamo is compiling a function that runs inside the one that it was given.

    Without a break it traces through every call, and so never sees such a function start.
    """
    stack = walk_stack(inspect.currentframe())
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in stack]
    compiling = [i for i, name in enumerate(modules) if name == "torch._dynamo.convert_frame"]
    for name in modules[compiling[-1] :] if compiling else ():
        if name == "torch._dynamo.eval_frame":
            break
        if not name.startswith(("torch._dynamo", "torch.nn.modules.module")):
            return True
    return False


# Frames that Dynamo is to leave alone. Unlike `torch.compiler.disable`, this does not import
# Dynamo, and does not break the graph of a function that calls them.

_set_strategy = require("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = require("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_Action = require("torch._C._dynamo.eval_frame:_FrameAction")


def never_compiled(function: F) -> F:
    """Between compiled graphs, `function` and all that it calls run as plain Python."""
    if not MISSING:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def only_callees_compiled(function: F) -> F:
    """Dynamo starts no graph at `function`, but may at the functions that it calls."""
    if not MISSING:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


# The compilers. They are slow to import, so their names are looked up when they are needed.

INDUCTOR_MODE_OPTIONS = "torch._inductor.list_mode_options"  # For an error message.


def is_dynamo_imported() -> bool:
    """Until then nothing has been compiled. Importing it takes a second."""
    return "torch._dynamo" in sys.modules


def is_inductor_tracing() -> bool:
    """Whether the present operators are being traced for Inductor. It is False if in doubt."""
    if "torch._inductor.compile_fx" not in sys.modules:
        return False
    its_fake_mode = find("torch._inductor.virtualized:V.get_fake_mode")
    return its_fake_mode is not None and hasattr(its_fake_mode(), "shape_env")


def compile_with_inductor(module: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    compile_fx = find("torch._inductor.compile_fx:compile_fx")
    if compile_fx is None:
        warn_once("torch._inductor.compile_fx.compile_fx", "the graph runs without Inductor")
        return module.forward
    return compile_fx(module, inputs, config_patches=options)


def compile_with_aot_autograd(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    lookup_backend = find("torch._dynamo:lookup_backend")
    if lookup_backend is None:
        raise RuntimeError(
            f"this graph needs AOTAutograd, but PyTorch {torch.__version__} lacks "
            "torch._dynamo.lookup_backend; compile it with backend='aot_eager'"
        )
    return lookup_backend("aot_eager")(module, inputs)


# What `torch.compile` has returned. If any of this changes, `report` finds no compiled norms.


class Compiled(NamedTuple):
    subject: Any  # The module or function that was compiled.
    backend: Any  # It equals that of another call with the same back end and options.


def being_compiled() -> list[Compiled]:
    """Whatever this thread is calling in its compiled form."""
    found = [
        _from_wrapper(frame.f_locals)
        for frame, _ in walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    ]
    return list(filter(None, found))


def as_compiled(compiled: Any) -> Compiled | None:
    """None, unless `torch.compile` has returned this, or has been applied to it in place."""
    if isinstance(compiled, nn.Module):
        compiled = getattr(compiled, "_compiled_call_impl", None) or compiled.forward
    if not hasattr(compiled, "_torchdynamo_orig_callable"):
        return None
    return _from_wrapper(inspect.getclosurevars(compiled).nonlocals)


def _from_wrapper(variables: Mapping[str, Any]) -> Compiled | None:
    """From the variables of the function that Dynamo wraps around what it compiles."""
    context = variables.get("self")
    if context is None or type(context).__name__ != "OptimizeContext" or "fn" not in variables:
        return None
    subject = inspect.unwrap(variables["fn"], stop=lambda each: isinstance(each, nn.Module))
    if inspect.ismethod(subject):
        subject = subject.__self__ if isinstance(subject.__self__, nn.Module) else subject.__func__
    innermost = find("torch._dynamo.eval_frame:innermost_backend") or find(
        "torch._dynamo.eval_frame:innermost_fn"  # Its older name.
    )
    return Compiled(subject, innermost and innermost(context.callback))


# Norms across ranks.

_ORDERED = require("torch._higher_order_ops.effects:_EffectType.ORDERED")
_register_effect = require("torch._higher_order_ops.effects:_register_effectful_op")
WITH_EFFECTS = require("torch._higher_order_ops.effects:with_effects")
if torch.distributed.is_available():  # Some builds have no process groups.
    find_group = require("torch.distributed.distributed_c10d:_resolve_process_group")


def keep_in_order(operator: Any) -> None:
    """Forbid compilers to drop or reorder calls of a custom operator."""
    if not MISSING:
        _register_effect(operator, _ORDERED)


def forbid_misplaced_donations() -> None:
    """Keep the graph that is being compiled, which has an effect, from donating saved tensors.

    Before PyTorch 2.13, AOTAutograd forgets the effect's token when it counts to those tensors. It
    then fails if the graph's last result is an integer, and otherwise donates the wrong tensors.
    """
    if torch.__version__ >= "2.13" or not torch._functorch.config.donated_buffer:
        return
    if (translator := getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)) is not None:
        undo = ExitStack()
        undo.enter_context(torch._functorch.config.patch(donated_buffer=False))
        translator.output.add_cleanup_hook(undo.close)
