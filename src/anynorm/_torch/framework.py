"""PyTorch, as `_arrays.protocol.PyTorch` describes. The layers below `_torch` see only this."""

from collections.abc import Callable
from typing import Any

from .._dispatch.functions import Arguments, Values
from .autograd.gradients import recorded_forward as recorded_forward
from .ranks.collectives import group_name as group_name
from .ranks.collectives import plain_count as plain_count
from .ranks.distributed import DistributedCall as DistributedCall
from .rerouting import reroute as reroute
from .tensors import *  # noqa: F403 (all of `Framework`)

# These two imports load Dynamo, which takes a second. It really runs an import that it meets.


def record(function: str, values: Values, options: Arguments) -> Any:
    from .compile.dynamo import record

    return record(function, values, options)


def leave_trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from .untraced import untraced

    return untraced(function, *args, **kwargs)
