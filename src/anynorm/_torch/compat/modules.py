"""Modules: their calls, hooks, tensors and children."""

import inspect
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .compiler import being_compiled
from .lookup import MISSING, require
from .tensors import dispatch_modes, is_functorch_active, tensor_guard

_module_file = nn.modules.module
_forward_ad = torch.autograd.forward_ad

# The dictionaries in which a module keeps its tensors and its children.
TENSOR_REGISTRIES = ("_parameters", "_buffers")
CHILD_REGISTRIES = ("_modules",)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Only an instance shows which attributes modules have.
MISSING.extend(
    f"torch.nn.Module.{name}"
    for name in (*TENSOR_REGISTRIES, *CHILD_REGISTRIES, *_HOOKS, "_is_full_backward_hook")
    if name not in vars(nn.Module())
)
require("torch.nn.modules.module:_global_forward_hooks")
require("torch.nn.modules.module:_global_forward_pre_hooks")
require("torch.nn.modules.module:_global_backward_hooks")
require("torch.nn.modules.module:_global_backward_pre_hooks")
require("torch.nn.modules.module:_global_is_full_backward_hook")

# `Module.__call__` looks this method up on the instance. It runs the hooks and `forward`.
MODULE_CALL = "_call_impl"
_INNER_CALL_CODE = getattr(require("torch.nn:Module._call_impl"), "__code__", None)
_MODULE_CALL_CODE = getattr(require("torch.nn:Module._wrapped_call_impl"), "__code__", None)

# The packages of `fully_shard` and `replicate`.
COMPOSABLE_WRAPPERS = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable")

CALLED_BY_BOTH = ("_check_input_dim",)  # The methods that stock and converted forwards share.


def module_being_called(frame: FrameType | None) -> nn.Module | None:
    """The module of the innermost `Module.__call__`, from `frame` outwards."""
    while frame is not None and frame.f_code is not _MODULE_CALL_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


# Expressions for a guard: of a module's `__dict__`, and of `torch.nn.modules.module`.
HAS_OWN_HOOKS = " or ".join(f"{{0}}[{name!r}]" for name in _HOOKS)
HAS_SHARED_HOOKS = " or ".join(f"{{0}}._global{name}" for name in _HOOKS)
# A number that changes whenever an item of a dictionary does.
dict_version = require("torch._C._dynamo.guards:dict_version")


def overrides_call(module: nn.Module) -> bool:
    """Whether the instance or its class has its own way from `__call__` to the class's forward."""
    on_instance = vars(module).keys() & {"forward", MODULE_CALL}
    is_compiled = getattr(module, "_compiled_call_impl", None) is not None
    inner_call = getattr(getattr(type(module), MODULE_CALL), "__code__", None)
    return bool(on_instance) or is_compiled or inner_call is not _INNER_CALL_CODE


def may_have_hooks(module: nn.Module) -> bool:
    return bool(
        MISSING
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module_file._global_forward_hooks
        or _module_file._global_forward_pre_hooks
        or _module_file._global_backward_hooks
        or _module_file._global_backward_pre_hooks
    )


def has_hook_on_last_node(module: nn.Module) -> bool:
    """Whether `register_backward_hook` has left a hook, which sees the last operator's node."""
    if MISSING:
        return False  # That operator is a stock one anyway.
    own = module._backward_hooks and not module._is_full_backward_hook
    shared = _module_file._global_backward_hooks and not _module_file._global_is_full_backward_hook
    return bool(own or shared)


def has_old_backward_hooks() -> bool:
    """Whether any module of the model that is being compiled `has_hook_on_last_node`."""
    # A new module has only the hooks that all modules share.
    roots = [nn.Module(), *(each.subject for each in being_compiled())]
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code is _INNER_CALL_CODE:
            roots.append(frame.f_locals["self"])
    models = [root for root in roots if isinstance(root, nn.Module)]
    return any(has_hook_on_last_node(module) for model in models for module in model.modules())


def before_replication(cls: type, check: Callable[[nn.Module], None]) -> None:
    """Have `DataParallel` call `check(module)` before it makes a replica of an instance."""

    def replicate(self: nn.Module) -> Any:
        check(self)
        return super(cls, self)._replicate_for_data_parallel()  # type: ignore[arg-type]

    cls._replicate_for_data_parallel = replicate  # type: ignore[attr-defined]


def check_batch_norm_input(module: Any, x: Tensor) -> None:
    """The check of the input's rank that the module's class makes, and subclasses may replace."""
    if (check := getattr(module, "_check_input_dim", None)) is not None:
        check(x)


def is_ddp_refusing_sync_norms() -> bool:
    """Whether the caller is the check with which `DistributedDataParallel` refuses them on a CPU.

    If PyTorch renames it, DDP raises its own error.
    """
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_passing_sync_batchnorm_handle":
        frame = frame.f_back
    return frame is not None


def same_situation(module: nn.Module, x: Tensor) -> Callable[[nn.Module, Any], bool] | None:
    """A quick test that a later call of `module` is in the same situation, whatever its sizes.

    That covers the input's type, dtype and device, and all that may watch or transform the call.
    The result is None if something is watching now.
    """
    if MISSING or is_functorch_active() or torch.jit.is_tracing():
        return None
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        return None
    is_alike = tensor_guard([x], [False])

    def test(module: nn.Module, x: Any) -> bool:
        return (
            type(x) is Tensor
            and not x.is_nested
            and is_alike(x)
            and not dispatch_modes()
            and _forward_ad._current_level < 0
            and not has_torch_function((x, *module._parameters.values(), *module._buffers.values()))
            and not (module._backward_hooks or _module_file._global_backward_hooks)
        )

    return test if test(module, x) else None


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, without the failed look-up that is its way to a tensor."""
    if not is_dynamo_compiling() and name not in (attributes := module.__dict__):
        if name in (parameters := attributes.get("_parameters", ())):
            return parameters[name]
        if name in (buffers := attributes.get("_buffers", ())):
            return buffers[name]
    return getattr(module, name)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Unlike the public way, this and `own_buffers` list those that are registered as None."""
    found = vars(module).get("_parameters")
    return dict(module.named_parameters(recurse=False)) if found is None else found


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_buffers") or dict(module.named_buffers(recurse=False))


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike the public way, this lists a child under each of its names."""
    return vars(module).get("_modules") or dict(module.named_children())
