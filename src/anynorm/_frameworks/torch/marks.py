"""Telling AOTAutograd to compute a node again in backward, instead of saving its result."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from . import meta


def mark(node: Node) -> None:
    """Give `node` the mark of checkpointing. A node of Dynamo's hands it on to its operators."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)


@contextmanager
def marking(like: Tensor) -> Iterator[None]:
    """Mark the operators that are traced inside, if their results have as many values as `like`."""
    tracing = get_proxy_mode()
    before = tracing and next(reversed(tracing.tracer.graph.nodes))
    yield
    for node in reversed(tracing.tracer.graph.nodes) if tracing else ():
        if node is before:
            break
        result = node.meta.get("val")
        if isinstance(result, Tensor) and meta.layout(result).size == meta.layout(like).size:
            mark(node)
