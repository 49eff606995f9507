"""Making the second run of a checkpointed region do what its first run did.

Checkpointing restores the random generators and autocast, but not what else was open around the
first run. A norm also depends on its mask, and its route on modes and hooks; and without reentrant
autograd, both runs must save the same tensors. So what the first run has seen is kept on the
region's own record, and lives exactly as long as the region can run again.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import compat

_DETOURS = "anynorm_detours"

# The regions that are running again just now, in any thread, and whose first run took a detour.
repeating: list[object] = []


def enclosing_regions() -> list[Any]:
    """The records of the regions whose first run this is, if they are not reentrant."""
    return [run.region for run in _runs() if not run.is_repeat]


def enclosing_functions() -> list[BackwardCFunction]:
    """The nodes of the autograd functions whose forward is running, such as a reentrant region."""
    nodes = []
    frame = inspect.currentframe() if compat.may_be_in_function_forward() else None
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
                nodes.append(context)
        frame = frame.f_back
    return nodes


def around_repeats(region: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run each later run of a region that is not reentrant inside `context()`."""
    run_again = region.recompute_fn

    def run_inside(*args: Any) -> None:
        with context():
            run_again(*args)

    region.recompute_fn = run_inside


@dataclass
class _Detours:
    """The calls of a region's first run that did not take their usual route."""

    calls: set[Hashable] = field(default_factory=set)
    had_mode: bool = False

    @contextmanager
    def repeated(self) -> Iterator[None]:
        # Any open mode makes a call leave its cached route, and so ask `takes_detour`.
        repeating.append(token := object())
        try:
            with _idle_mode() if self.had_mode else nullcontext():
                yield
        finally:
            repeating.remove(token)


def takes_detour(call: Hashable, has_cause: bool, is_mode: bool) -> bool:
    """Whether `call` leaves its usual route: as in its region's first run, or else if `has_cause`.

    The cause is a mode that wants to see stock operators, or else a hook that prevents a fusion.
    """
    run = next(iter(_runs()), None)
    if run is None or get_proxy_mode() is not None:  # A tracer must see every operator.
        return has_cause
    detours = vars(run.region).get(_DETOURS)
    if run.is_repeat:
        return detours is not None and call in detours.calls
    if has_cause:
        if detours is None:
            detours = vars(run.region)[_DETOURS] = _Detours()
            around_repeats(run.region, detours.repeated)
        detours.calls.add(call)
        detours.had_mode |= is_mode
    return has_cause


def _idle_mode() -> AbstractContextManager[Any]:
    class Idle(compat.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
            return operator(*args, **(kwargs or {}))

    return Idle()


def _runs() -> list[compat.CheckpointRun]:
    """Innermost first. PyTorch shows only the innermost hooks, so each pair is lifted in turn."""
    runs = []
    with ExitStack() as lifted:
        while (hooks := compat.saved_tensors_hooks()) not in (None, compat.UNKNOWN):
            if run := compat.checkpoint_run(hooks[0]):
                runs.append(run)
            pair = saved_tensors_hooks(*hooks)
            pair.__exit__()
            lifted.callback(pair.__enter__)
    return runs
