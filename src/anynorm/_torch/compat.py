"""Every private name of PyTorch that this package uses. No other file may name one.

PyTorch may drop any of them, so each is looked up once, here, and its absence has one of three
consequences:

- If the name only buys speed, a public way takes its place.
- If kernels cannot be called safely without it, it is listed in `MISSING_FOR_KERNELS`. Calls then
  take stock operators, and warn once. `backward`, `moments` and `prepare`, which have no such
  fallback, raise an error that names it.
- If only compiled graphs need it, it is listed in `MISSING_FOR_GRAPHS` or `MISSING_FOR_RANKS`.
"""

import inspect
import pkgutil
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.node import map_aggregate
from torch.overrides import has_torch_function

MISSING_FOR_KERNELS: list[str] = []
MISSING_FOR_GRAPHS: list[str] = []
MISSING_FOR_RANKS: list[str] = []  # For norms across ranks, inside a compiled graph.


def _find(path: str, missing: list[str] | None = None) -> Any:
    """The object at "module:attribute", or None, in which case the path is added to `missing`."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        if missing is not None:
            missing.append(path.replace(":", "."))
        return None


@cache
def _warn_once(missing: str, consequence: str) -> None:
    warnings.warn(
        f"anynorm relies on {missing}, which PyTorch {torch.__version__} lacks, so {consequence}",
        RuntimeWarning,
        stacklevel=2,
    )


def lack_for_kernels() -> str | None:
    """Why this version of PyTorch allows no kernel to be called, if so. It also warns, once."""
    return _lack(MISSING_FOR_KERNELS, "norms run as stock operators")


def lack_for_graphs() -> str | None:
    """The same for compiled graphs."""
    return _lack(MISSING_FOR_GRAPHS, "compiled norms run as stock operators")


def _lack(missing: list[str], consequence: str) -> str | None:
    if not missing:
        return None
    _warn_once(missing[0], consequence)
    return f"this version of PyTorch lacks {missing[0]}"


# What is watching or transforming the operators, and which tensors have memory to read.

_kernels_need = partial(_find, missing=MISSING_FOR_KERNELS)

dispatch_modes = _kernels_need("torch._C:_len_torch_dispatch_stack")
pre_dispatch_modes = _kernels_need("torch._ops:_len_torch_dispatch_stack_pre_dispatch")
is_functorch_active = _kernels_need("torch._C:_are_functorch_transforms_active") or (lambda: False)
_has_storage = _kernels_need("torch._C:_has_storage")
_is_zero_tensor = _kernels_need("torch:Tensor._is_zerotensor")
_is_functorch_wrapper = _kernels_need("torch._C:_functorch.is_functorch_wrapped_tensor")
_is_functional_wrapper = _kernels_need("torch:_is_functional_tensor")
_kernels_need("torch.autograd.forward_ad:_current_level")  # A variable, so it is read each time.
_forward_ad = torch.autograd.forward_ad


def is_forward_ad_active() -> bool:
    return getattr(_forward_ad, "_current_level", -1) >= 0


# The state of this thread that bears on a call, and that `tensor_guard` does not see. Each is an
# expression for a guard, with the one value that it is about.
MODES = (
    ("{}()", torch.is_grad_enabled),
    ("{}()", dispatch_modes),
    ("{}._current_level", _forward_ad),
)


def modes() -> tuple[Any, ...]:
    """The present values of `MODES`."""
    return torch.is_grad_enabled(), dispatch_modes(), _forward_ad._current_level


def has_own_memory(tensor: Tensor) -> bool:
    is_wrapper = _is_functorch_wrapper(tensor) or _is_functional_wrapper(tensor)
    return _has_storage(tensor) and not _is_zero_tensor(tensor) and not is_wrapper


# Shortcuts, each with a slower public equivalent.

_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")


def tensor_guard(tensors: Sequence[Tensor], fixed_strides: Sequence[bool]) -> Any:
    """A test that other tensors are like these in all but sizes and strides, or None without one.

    One native call compares type, rank, dtype, device, requires_grad and dispatch keys, and the
    strides of the tensors marked in `fixed_strides`. The keys include the thread's own, which tell
    of autocast, inference mode, torch.func and the tracer. It refuses a tensor that is passed
    twice, and aborts the process on a nested one.
    """
    if _TensorGuards is None:
        return None
    sizes = [[None] * tensor.ndim for tensor in tensors]
    strides = [
        list(tensor.stride()) if fixed else free
        for tensor, fixed, free in zip(tensors, fixed_strides, sizes, strict=True)
    ]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _public_empty_strided_cpu(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Inductor's own way to allocate skips the dispatcher, and takes half the time.
empty_strided_cpu = _find("torch._C._dynamo.guards:_empty_strided_cpu") or _public_empty_strided_cpu


def _public_on_same_storage(tensor: Tensor, shape: Any, strides: Any) -> Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    # `data` has a version counter of its own, which starts at 0 as that of any new tensor does.
    return empty.set_(tensor.untyped_storage(), 0, shape, strides).data


# A new tensor on another's storage, which autograd does not take for a view.
on_same_storage = _find("torch._C._dynamo.guards:_reinterpret_tensor") or _public_on_same_storage

# Without these, nothing tells that a storage is free, so none is recycled.
_storage_use_count = _find("torch._C:_storage_Use_Count")
CAN_COUNT_STORAGE_USERS = bool(_storage_use_count and _find("torch:UntypedStorage._cdata"))


def use_counter(storage: torch.UntypedStorage) -> Callable[[], int]:
    """A native function that counts the tensors on `storage`, plus one for its Python object."""
    return partial(_storage_use_count, storage._cdata)


# A variable that says whether a profiler is running, as an expression for a guard. A range costs
# little while none is, so without the variable it is safe to assume that one does.
PROFILING = "True"
if _find("torch.autograd.profiler:_is_profiler_enabled") is not None:
    PROFILING = "{}._is_profiler_enabled"


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


# The public class is itself an operator, which dispatch modes and tracers would see.
profiler_range = _find("torch._C:_profiler._RecordFunctionFast") or torch.profiler.record_function


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python wrappers of either direction, which double the cost.

    They serve torch.func and `vjp` methods, which never come this way.
    """
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def before_compiled_autograd(function: Any, prepare: Callable[[Any], None]) -> None:
    """Have compiled autograd call `prepare(ctx)`, untraced, before each `function.backward`.

    If PyTorch no longer asks a node for this key, that backward breaks the graph.
    """

    def key(ctx: Any) -> Any:
        prepare(ctx)
        return super(function, function)._compiled_autograd_key(ctx)

    function._compiled_autograd_key = staticmethod(key)


_is_torch_function_enabled = _find("torch._C:_is_torch_function_enabled")
_disabled_torch_function = _find("torch._C:_disabled_torch_function_impl")


def overrides_functions(cls: Any) -> bool:
    """Whether instances of `cls` may want to see calls through `__torch_function__`."""
    handler = getattr(cls, "__torch_function__", None)
    return cls is not Tensor and handler is not None and handler is not _disabled_torch_function


def awaits_torch_function(value: Any) -> bool:
    """Whether the `__torch_function__` of `value` has yet to see the current call."""
    if not overrides_functions(type(value)):
        return False
    if _is_torch_function_enabled is None or _disabled_torch_function is None:
        return has_torch_function((value,))  # Also true under a function mode.
    return _is_torch_function_enabled()


_function_modes = _find("torch.overrides:_get_current_function_mode_stack") or list
_DeviceMode = _find("torch.utils._device:DeviceContext")


def has_function_mode() -> bool:
    """Whether a mode sees the calls of PyTorch's functions, other than to set a default device."""
    return any(type(mode) is not _DeviceMode for mode in _function_modes())


_dispatch_key = _find("torch._C:_dispatch_key_for_device")
_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")

# The other arguments of each norm, for an input of shape (2, 2, 2).
_PROBE_ARGUMENTS = {
    "batch_norm": (None, None, None, None, True),
    "instance_norm": (),
    "group_norm": (1,),
    "layer_norm": ((2,),),
    "rms_norm": ((2,),),
}


def autocast_widens(function: str, device: torch.device) -> bool:
    """Whether autocast, which is on for `device`, runs PyTorch's norm `function` in float32."""
    if _dispatch_key is not None and _has_kernel is not None:
        return _has_kernel(f"aten::{function}", "Autocast" + _dispatch_key(device.type))
    x = torch.zeros(2, 2, 2, dtype=torch.get_autocast_dtype(device.type), device=device)
    return getattr(nn.functional, function)(x, *_PROBE_ARGUMENTS[function]).dtype == torch.float32


# Writes to a tensor.


def version(tensor: Tensor) -> int:
    """Autograd's count of the writes to a tensor and its views."""
    return tensor._version


def version_watcher(tensor: Tensor) -> Tensor:
    """A tensor that always has the `version` of this one, but keeps none of its memory alive."""
    watcher = tensor.detach()
    watcher.data = watcher.new_empty(0)
    return watcher


# Saved tensors, and where a tensor comes from.

_top_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
UNKNOWN: Any = object()


def saved_tensors_hooks() -> Any:
    """This thread's innermost pack and unpack hooks, or None. PyTorch 2.7 says only `UNKNOWN`."""
    if _top_hooks is not None:
        return _top_hooks(True)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return UNKNOWN


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    found = tensor._base
    return tensor if found is None else found


def output_index(tensor: Tensor) -> int:
    """Which result of its autograd node this is."""
    return tensor.output_nr


def saved_argument(node: Any, name: str) -> Any:
    """An argument of the stock operator that has left this autograd node."""
    return getattr(node, f"_saved_{name}")


# Sizes while a model is being traced.

_get_tracing_state = _find("torch._C:_get_tracing_state")
_set_tracing_state = _find("torch._C:_set_tracing_state")

# It lets a tracer assume a condition on sizes, where `bool` would refuse a data-dependent one.
assume = _find("torch:_check") or bool


@contextmanager
def tracer_paused() -> Iterator[None]:
    """Under `torch.jit.trace`, sizes are tensors, and reading their values gives a warning."""
    if _get_tracing_state is None or _set_tracing_state is None or not torch.jit.is_tracing():
        yield
        return
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def example_size(size: Any) -> int:
    """The value of a possibly symbolic size in the example, without specialising a graph on it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node = size.node
    if node.hint is not None:
        return node.hint
    # It depends on the data. Any size serves but 0 and 1, which have rules of their own.
    is_renamed = hasattr(node.shape_env, "backed_var_to_val")
    known = node.shape_env.backed_var_to_val if is_renamed else node.shape_env.var_to_val
    return int(node.expr.subs({s: known.get(s, 2) for s in node.expr.free_symbols}))


def example_float(value: torch.SymFloat) -> float:
    return value.node.hint


# Compiled graphs.

_graphs_need = partial(_find, missing=MISSING_FOR_GRAPHS)

FakeTensor = _graphs_need("torch._subclasses.fake_tensor:FakeTensor")
_FunctionalTensor = _graphs_need("torch._subclasses.functional_tensor:FunctionalTensor")
# The classes of the tensors that Dynamo and AOTAutograd trace with.
TRACING_TENSORS = tuple(cls for cls in (FakeTensor, _FunctionalTensor) if cls is not None)

# The targets of the nodes that switch grad mode in Dynamo's graph.
SET_GRAD_ENABLED = _graphs_need("torch._C:_set_grad_enabled")
LOG_API_USAGE = _find("torch._C:_log_api_usage_once")
ENTER_INFERENCE_MODE = _graphs_need("torch.autograd.grad_mode:_enter_inference_mode")

# Where the stock functions in such a graph are defined. One that is not found here is merely
# assumed to have side effects.
STOCK_MODULES = {
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special"),
}

INDUCTOR_MODE_OPTIONS = "torch._inductor.list_mode_options"  # For an error message.


def is_dynamo_imported() -> bool:
    """Until then nothing has been compiled. Importing it takes a second."""
    return "torch._dynamo" in sys.modules


def is_inductor_tracing() -> bool:
    """Whether the present operators are being traced for Inductor. It is False if in doubt."""
    if "torch._inductor.compile_fx" not in sys.modules:
        return False
    its_fake_mode = _find("torch._inductor.virtualized:V.get_fake_mode")
    return its_fake_mode is not None and hasattr(its_fake_mode(), "shape_env")


def compile_with_inductor(module: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    missing: list[str] = []
    compile_fx = _find("torch._inductor.compile_fx:compile_fx", missing)  # It is slow to import.
    if _lack(missing, "the graph runs without Inductor"):
        return module.forward
    return compile_fx(module, inputs, config_patches=options)


# What `torch.compile` has returned. If any of this changes, `report` finds no compiled norms.


class Compiled(NamedTuple):
    subject: Any  # The module or function that was compiled.
    backend: Any  # It equals that of another call with the same back end and options.


def being_compiled() -> list[Compiled]:
    """Whatever this thread is calling in its compiled form."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            found.append(_from_wrapper(frame.f_locals))
        frame = frame.f_back
    return list(filter(None, found))


def as_compiled(compiled: Any) -> Compiled | None:
    """None, unless `torch.compile` has returned this, or has been applied to it in place."""
    if isinstance(compiled, nn.Module):
        compiled = getattr(compiled, "_compiled_call_impl", None) or compiled.forward
    if not hasattr(compiled, "_torchdynamo_orig_callable"):
        return None
    return _from_wrapper(inspect.getclosurevars(compiled).nonlocals)


def _from_wrapper(variables: Mapping[str, Any]) -> Compiled | None:
    """From the variables of the function that Dynamo wraps around what it compiles."""
    context = variables.get("self")
    if context is None or type(context).__name__ != "OptimizeContext" or "fn" not in variables:
        return None
    subject = inspect.unwrap(variables["fn"], stop=lambda each: isinstance(each, nn.Module))
    if inspect.ismethod(subject):
        subject = subject.__self__ if isinstance(subject.__self__, nn.Module) else subject.__func__
    innermost = _find("torch._dynamo.eval_frame:innermost_backend") or _find(
        "torch._dynamo.eval_frame:innermost_fn"  # Its older name.
    )
    return Compiled(subject, innermost and innermost(context.callback))


# Norms across ranks.

_ranks_need = partial(_find, missing=MISSING_FOR_RANKS)

_ORDERED = _ranks_need("torch._higher_order_ops.effects:_EffectType.ORDERED")
_register_effect = _ranks_need("torch._higher_order_ops.effects:_register_effectful_op")
WITH_EFFECTS = _ranks_need("torch._higher_order_ops.effects:with_effects")
assert_in_graph = _ranks_need("torch:_assert_async")
_resolve_group = _ranks_need("torch.distributed.distributed_c10d:_resolve_process_group")
_groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def keep_in_order(operator: Any) -> None:
    """Forbid compilers to drop or reorder calls of a custom operator."""
    if not MISSING_FOR_RANKS:
        _register_effect(operator, _ORDERED)


def group_name(group: Any) -> str:
    if _resolve_group is None:
        _groups[group.group_name] = group
    return group.group_name


def find_group(name: Any) -> Any:
    return _groups[name] if _resolve_group is None else _resolve_group(name)


# Nested containers. The public way knows only tuples, lists and dictionaries.

_tree_map = _find("torch.utils._pytree:tree_map")


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_aggregate(tree, function) if _tree_map is None else _tree_map(function, tree)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return leaves


# Modules.

_module_file = nn.modules.module

# The second is the older name. Without either, FX traces through a module's stock forward.
is_fx_tracing = (
    _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
    or _find("torch.fx._symbolic_trace:is_fx_tracing")
    or (lambda: False)
)


# The packages of `fully_shard` and `replicate`.
COMPOSABLE_WRAPPERS = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable")


def may_have_hooks(module: nn.Module) -> bool:
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _module_file._global_forward_hooks
            or _module_file._global_forward_pre_hooks
            or _module_file._global_backward_hooks
            or _module_file._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def has_hook_on_last_node(module: nn.Module) -> bool:
    """Whether `register_backward_hook` has left a hook, which sees the last operator's node."""
    own = getattr(module, "_backward_hooks", None) and not module._is_full_backward_hook
    shared = getattr(_module_file, "_global_backward_hooks", None)
    return bool(own or (shared and not _module_file._global_is_full_backward_hook))


def before_replication(cls: type, check: Callable[[nn.Module], None]) -> None:
    """Have `DataParallel` call `check(module)` before it makes a replica of an instance."""

    def replicate(self: nn.Module) -> Any:
        check(self)
        return super(cls, self)._replicate_for_data_parallel()  # type: ignore[arg-type]

    cls._replicate_for_data_parallel = replicate  # type: ignore[attr-defined]


CALLED_BY_BOTH = ("_check_input_dim",)  # The methods that stock and converted forwards share.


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
    if MISSING_FOR_KERNELS or is_functorch_active() or torch.jit.is_tracing():
        return None
    if "_parameters" not in vars(module):
        return None
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        return None
    if (is_alike := tensor_guard([x], [False])) is None:
        return None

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


# Checkpointing, which runs a part of the model again during backward.

_backward_pass = _kernels_need("torch._C:_current_graph_task_id") or (lambda: -1)
running_node = _kernels_need("torch._C:_current_autograd_node") or (lambda: None)
next_node_number = _kernels_need("torch.autograd:_get_sequence_nr") or (lambda: 0)
_is_forward_ad_allowed = _find("torch._C:_is_fwd_grad_enabled") or (lambda: False)
_CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame") or ()
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = _kernels_need("torch.utils._python_dispatch:_disable_current_modes")


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is working on, if any."""
    number = _backward_pass()
    return None if number < 0 else number


def node_number(node: Any) -> int:
    """The `next_node_number()` of its thread when this autograd node was made."""
    return node._sequence_nr()


def may_be_in_function_forward() -> bool:
    """False unless an `autograd.Function` is running its forward, which turns forward mode off."""
    return not (_is_forward_ad_allowed() or torch.is_inference_mode_enabled())


class CheckpointRun(NamedTuple):
    """One run of a region that is checkpointed without reentrant autograd."""

    region: Any  # PyTorch's record of it. Its `recompute_fn` runs it again.
    is_repeat: bool


def checkpoint_run(pack_hook: Any) -> CheckpointRun | None:
    """The run that this saved-tensor hook belongs to, if it is checkpointing's."""
    pack_hook = inspect.unwrap(pack_hook)
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    for cell in pack_hook.__closure__ or ():
        value = cell.cell_contents
        is_repeat = isinstance(value, weakref.ref)  # The first run's hook keeps the record alive.
        region = value() if is_repeat else value
        if isinstance(region, _CheckpointFrame):
            return CheckpointRun(region, is_repeat)
    return None
