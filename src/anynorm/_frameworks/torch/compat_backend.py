"""The private names of PyTorch that the compile back end uses, on the terms of `compat`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node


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
