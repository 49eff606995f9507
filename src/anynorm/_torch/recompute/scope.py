"""What makes the calls of a module run inside `recompute()`, without a change of its class.

Forward hooks would not close the block after Ctrl-C. So an attribute of the module takes the place
of the method that `Module.__call__` runs.
"""

import inspect
import sys
import weakref
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from ..compat import (
    MODULE_CALL,
    module_being_called,
    never_compiled,
    only_callees_compiled,
)
from .hooks import Block

# The only key in the state of a pickled scope. Pickles hold its name.
SCOPE_OF = "_anynorm_recompute_scope_of"


class RecomputeScope:
    """Runs a module's call, hooks included, inside `recompute()`."""

    def __init__(self, module: nn.Module) -> None:
        # A strong reference would leave the model's memory to the garbage collector.
        self.module = weakref.ref(module)

    @only_callees_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None or not is_dynamo_compiling():
            module = self._module_being_called()
        call = getattr(type(module), MODULE_CALL)
        # In a compiled graph, each norm's node carries the recompute flag.
        if is_dynamo_compiling() or not is_grad_enabled():
            return call(module, *args, **kwargs)
        with Block():
            return call(module, *args, **kwargs)

    @never_compiled
    def _module_being_called(self) -> nn.Module | None:
        """Shallow copies and the replicas of `DataParallel` start with their original's scope."""
        module = module_being_called(inspect.currentframe())
        if module is None or vars(module).get(MODULE_CALL) is not self:
            return self.module()
        if module is not self.module():
            add_scope(module)
        return module

    def __reduce__(self) -> Any:
        """It is pickled as one of the model's own norms, which `become_scope` turns back.

        A load with `weights_only` runs only the classes that the user allows: the modules' own.
        """
        module, public = self.module(), sys.modules["anynorm.nn"]
        classes = map(type, () if module is None else module.modules())
        converted = (cls for cls in classes if "_stock" in vars(cls) and cls != nn.Sequential)
        norms = (cls for cls in converted if cls is getattr(public, cls.__name__, None))
        # Every norm's constructor takes these two arguments.
        return next(norms, public.LayerNorm), (1, 1), {SCOPE_OF: module}


def become_scope(norm: Any, state: dict[str, Any]) -> None:
    """Finish unpickling a scope."""
    vars(norm).clear()
    norm.__class__ = RecomputeScope
    # The scope of a shallow copy that has outlived its original finds its module when it is called.
    norm.__init__(nn.Module() if state[SCOPE_OF] is None else state[SCOPE_OF])


def add_scope(module: nn.Module) -> None:
    vars(module)[MODULE_CALL] = RecomputeScope(module)


def remove_scope(module: nn.Module) -> None:
    if isinstance(vars(module).get(MODULE_CALL), RecomputeScope):
        del vars(module)[MODULE_CALL]
