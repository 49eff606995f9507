"""Refusing a hook of `register_backward_hook` that would see other gradients than it expects.

PyTorch sets such a hook on the autograd node of its module's output. A converted norm with one of
its own takes the stock path. But a norm cannot see a hook on a module around it, and by the time
that one is set, the kernels have run.
"""

from typing import Any

from torch import nn

from ..._plan.problem import Problem
from ..classes import looks_like_a_norm, stock_class

# PyTorch runs each of these as one node, whose gradients are those of the input, weight and bias.
_SINGLE_NODES = ("batch_norm", "layer_norm", "group_norm")
_PYTORCH_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def check_hook(node: Any, module: nn.Module) -> None:
    """For a hook of `module` that is about to be set on one of our nodes."""
    if _replaces_other_node(node.backward_pass.problem, module):
        raise RuntimeError(
            f"{type(module).__name__} has a hook from register_backward_hook, which gets the "
            "gradients of the module's last operator. That is now anynorm's "
            f"{node.backward_pass.function}, whose gradients are not those of the stock operator. "
            "Use register_full_backward_hook, or leave that norm stock with "
            "convert(model, exclude=...)"
        )


def _replaces_other_node(problem: Problem, module: nn.Module) -> bool:
    """Whether the stock form of `module` would have ended in a node with other gradients."""
    converted = [each for each in module.modules() if each is not module and stock_class(each)]
    # A call of a norm function has no stock form, and neither has a masked norm.
    if not converted or problem.has_mask:
        return False
    is_plain = problem.activation is None and not problem.is_gated and not problem.scalars.offset
    is_single_node = is_plain and problem.request.function in _SINGLE_NODES
    return not is_single_node or any(map(_is_written_out, converted))


def _is_written_out(module: nn.Module) -> bool:
    is_pytorchs = isinstance(module, _PYTORCH_NORMS) or hasattr(module, "track_running_stats")
    is_norm = looks_like_a_norm(module) or next(module.children(), None) is None
    return is_norm and not is_pytorchs
