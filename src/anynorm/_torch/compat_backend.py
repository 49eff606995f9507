"""The private names of PyTorch that the compile back end uses, on the terms of `compat`."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import compat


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


def compile_with_aot_autograd(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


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


def has_old_backward_hooks() -> bool:
    """Whether the model that is being compiled has a hook of `register_backward_hook`.

    Such a hook sits on the last autograd node of its module, and gets that node's gradients.
    """
    everywhere = torch.nn.modules.module
    if everywhere._global_backward_hooks and not everywhere._global_is_full_backward_hook:
        return True
    roots, frame = [each.subject for each in compat.being_compiled()], inspect.currentframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            roots.append(frame.f_locals["self"])
        frame = frame.f_back
    return any(
        module._backward_hooks and not module._is_full_backward_hook
        for root in roots
        if isinstance(root, torch.nn.Module)
        for module in root.modules()
    )


def ends_at_graph_break(module: GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def is_behind_graph_break() -> bool:
    """Whether Dynamo is compiling a function that runs inside the one that it was given.

    Without a break it traces through every call, and so never sees such a function start.
    """
    modules, frame = [], inspect.currentframe()
    while frame is not None:
        modules.append(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    compiling = [i for i, name in enumerate(modules) if name == "torch._dynamo.convert_frame"]
    for name in modules[compiling[-1] :] if compiling else ():
        if name == "torch._dynamo.eval_frame":
            break
        if not name.startswith(("torch._dynamo", "torch.nn.modules.module")):
            return True
    return False
