"""Testing premises under Dynamo, so that it compiles again if one changes. This loads Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .premises import ABSENT, Premises, passes


def hold_in_graph(premises: Premises, module: nn.Module) -> bool:
    """`premises.hold(module)`, in a form that leaves a guard on all that it reads."""
    holds = holds_now(premises.bindings_hold)
    for binding in premises.bindings:
        value = getattr(binding.owner, binding.name, ABSENT)
        # Dynamo guards what is used, but cannot compare every kind of function.
        if not callable(value) and binding.test == "equal":
            holds = passes(value, "equal", binding.expected) and holds
    if not holds:
        return False
    for setting in premises.settings:
        owner: Any = module
        for name in setting.path[:-1]:
            owner = getattr(owner, name, ABSENT)
        name = setting.path[-1]
        if setting.test == "inherited":
            inherited = getattr(type(owner), name, ABSENT)
            # The look-up leaves a guard against a later attribute of that name.
            if callable(inherited) and not callable(getattr(owner, name, None)):
                return False
            if name in owner.__dict__ or not _are_equal(inherited, setting.expected):
                return False
        elif setting.test == "same" and callable(setting.expected):
            if not _are_equal(getattr(owner, name, None), setting.expected):
                return False
        elif not setting.holds(module):
            return False
    return True


@torch.compiler.assume_constant_result
def holds_now(test: Callable[..., bool], *arguments: Any) -> bool:
    """`test(*arguments)`, which is neither traced nor guarded."""
    return test(*arguments)


@torch.compiler.assume_constant_result
def _are_equal(first: Any, second: Any) -> bool:
    return bool(first == second)
