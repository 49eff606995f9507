"""Whether a norm that is called now is to be recomputed.

An eager call asks `state.is_on`. A call in a graph asks `is_on()` once, while it is traced, and its
node then carries the answer as the keyword `RECOMPUTE`. `convert(recompute=True)` and the back
end's option do the same two things: they open a block in eager code, and flag the nodes of a graph.
"""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass


class _State(threading.local):
    def __init__(self) -> None:
        # Dynamo would guard a class's default, and not see the value that a thread sets later.
        self.is_on = False  # Whether this thread is inside a `hooks.Block`.


@dataclass
class _Tracing:
    """Dynamo changes only its own model of this while it traces, so threads may share it."""

    blocks: int = 0  # How many `with recompute()` blocks it is inside.


state, _tracing = _State(), _Tracing()


def is_on() -> bool:
    return _tracing.blocks > 0 or state.is_on


class TracedBlock(AbstractContextManager[None]):
    """A block of `recompute()` under Dynamo. A graph cannot hold hooks, so it sets none."""

    def __enter__(self) -> None:
        _tracing.blocks += 1

    def __exit__(self, *exception: object) -> None:
        _tracing.blocks -= 1
