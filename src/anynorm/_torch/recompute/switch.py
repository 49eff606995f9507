"""Whether a norm that is called now is to be recomputed.

It is on inside a `recompute()` block, which `convert(recompute=True)` and the back end's option
open too. A graph holds no block, so there each norm asks once, while it is traced, and its node
carries the answer as the keyword `RECOMPUTE`.
"""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn

# The attribute that `convert(recompute=True)` gives to modules. Pickles hold its name.
RECOMPUTES = "_anynorm_recomputes"


class _State(threading.local):
    def __init__(self) -> None:
        # Dynamo would guard a class's default, and not see the value that a thread sets later.
        self.is_on = False  # Whether this thread is inside a `hooks.Block`.


@dataclass
class _Tracing:
    """Dynamo changes only its own model of this while it traces, so threads may share it."""

    blocks: int = 0  # How many `with recompute()` blocks it is inside.


state, _tracing = _State(), _Tracing()


def is_on(module: nn.Module | None = None) -> bool:
    """`module` is that of the norm. Under Dynamo, its model's call opens no block."""
    is_flagged = module is not None and getattr(module, RECOMPUTES, False)
    return is_flagged or _tracing.blocks > 0 or state.is_on


class TracedBlock(AbstractContextManager[None]):
    """A block of `recompute()` under Dynamo. A graph cannot hold hooks, so it sets none."""

    def __enter__(self) -> None:
        _tracing.blocks += 1

    def __exit__(self, *exception: object) -> None:
        _tracing.blocks -= 1
