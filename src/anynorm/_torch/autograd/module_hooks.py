"""Refusing a hook of `register_backward_hook` that would see other gradients than it expects.

PyTorch sets such a hook on the autograd node of its module's output. A converted norm with one of
its own takes the stock path. But a norm cannot see a hook on a module around it, and by the time
that one is set, the kernels have run.
"""

from typing import Any

from torch import nn
from torch.autograd.function import BackwardCFunction

from ..._plan.problem import Problem

# PyTorch runs each of these as one node, whose gradients are those of the input, weight and bias.
_SINGLE_NODES = ("batch_norm", "layer_norm", "group_norm")


def check_hooks_of(function: Any) -> None:
    """Have the nodes of this `autograd.Function` check each hook that they are given."""
    function._backward_cls.register_hook = _register_hook


def _register_hook(node: Any, hook: Any) -> Any:
    # PyTorch wraps a module's hook in an object that refers weakly to the module.
    module = hook.module() if getattr(hook, "with_module", False) else None
    if module is not None and _replaces_other_node(node.backward_pass.problem, module):
        raise RuntimeError(
            f"{type(module).__name__} has a hook from register_backward_hook, which gets the "
            "gradients of the module's last operator. That is now anynorm's "
            f"{node.backward_pass.function}, whose gradients are not those of the stock operator. "
            "Use register_full_backward_hook, or leave that norm stock with "
            "convert(model, exclude=...)"
        )
    return BackwardCFunction.register_hook(node, hook)


def _replaces_other_node(problem: Problem, module: nn.Module) -> bool:
    """Whether the stock form of `module` would have ended in a node with other gradients."""
    inside = (each for each in module.modules() if each is not module)
    converted = [each for each in inside if "_stock" in vars(type(each))]
    # A call of a norm function has no stock form, and neither has a masked norm.
    if not converted or problem.masked:
        return False
    is_plain = problem.activation is None and not problem.is_gated and not problem.scalars.offset
    may_be_written_out = any(hasattr(each, "_adapter") for each in converted)
    return may_be_written_out or not (is_plain and problem.request.function in _SINGLE_NODES)
