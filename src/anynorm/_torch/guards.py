"""Whether tensors may go to a kernel, which reads their memory behind PyTorch's back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._arrays.protocol import Arrays
from .._plan.operands import argument
from .._symbolic.routine import Routine, Variable
from . import compat

ADDRESS = "{}.data_ptr()"

# A view of freed memory has its offset for an address. No offset is this large, and on most
# systems every real address is, which spares a closer look.
_SURELY_ALLOCATED = 1 << 40


def fallback_reason(arrays: Arrays) -> str | None:
    """Why these tensors need stock operators. What is no dense tensor is left to be refused."""
    if compat.MISSING:
        return transformation()
    # First, and for every tensor: freed memory is refused even where stock operators would run.
    lacks = [_lack_of_memory(name, t) for name, t in arrays.items() if isinstance(t, Tensor)]
    if reason := transformation():
        return reason
    if compat.dispatch_modes() or compat.pre_dispatch_modes():
        return "a dispatch mode is watching the operators"
    return next(filter(None, lacks), None)


def transformation() -> str | None:
    """What is under way that can use neither a kernel nor one of our custom operators."""
    if reason := compat.missing_api_reason():
        return reason
    if compat.is_functorch_active():
        return "a torch.func transform is active"
    if compat.is_forward_ad_active():
        return "forward-mode differentiation is active"
    if is_exporting():
        return "the model is being exported or traced"
    return None


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_autocast_on(device: torch.device) -> bool:
    if torch.compiler.is_dynamo_compiling():
        # PyTorch 2.11's Dynamo cannot trace the question. Its other devices all have autocast.
        has_autocast = device.type != "meta"
    else:
        has_autocast = torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)


def overriders(values: Iterable[Any]) -> list[Any]:
    """The values whose `__torch_function__` has yet to see this call."""
    return [value for value in values if compat.awaits_torch_function(value)]


def check_allocated(arrays: Arrays) -> None:
    """Refuse freed memory, as FSDP leaves it. Stock operators would crash on some of it too."""
    for name, tensor in arrays.items():
        if not is_allocated(tensor):
            raise ValueError(
                f"{argument(name)} has shape {tuple(tensor.shape)}, but its storage has been "
                "freed; it must have memory"
            )


def require_alike(routine: Routine, examples: dict[Variable, Tensor]) -> None:
    for variable, example in examples.items():
        _check_extent(example)
        if compat.overrides_functions(type(example)):
            awaits = compat.awaits_torch_function
            routine.require("{}({}) is {}", awaits, variable, awaits(example))
        routine.require("not {}.is_nested", variable)
    # One test serves all the tensors, unless one of them comes twice, as the input and `out` may.
    are_distinct = len({id(example) for example in examples.values()}) == len(examples)
    for group in [list(examples)] if are_distinct else [[variable] for variable in examples]:
        tensors = [examples[variable] for variable in group]
        test = compat.tensor_guard(tensors, [is_fixed_vector(each) for each in tensors])
        routine.require(f"{{}}({', '.join(['{}'] * len(group))})", test, *group)
    for (template, subject), value in zip(compat.MODES, compat.modes(), strict=True):
        routine.require(template + " == {}", subject, value)
    for variable in examples:
        address = routine.read(ADDRESS, variable)
        routine.require("{} >= {} or {}({})", address, _SURELY_ALLOCATED, is_allocated, variable)


def is_fixed_vector(tensor: Tensor) -> bool:
    """The strides of a contiguous vector, such as a weight, do not depend on its size."""
    return tensor.stride() == (1,)


def _check_extent(tensor: Tensor) -> None:
    """Refuse a storage that has been shrunk. It would slow small calls to ask on each of them."""
    reaches = [(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    needed = (tensor.storage_offset() + sum(reaches) + 1) * tensor.itemsize
    if tensor.numel() and (present := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} needs "
            f"{needed:,} bytes of storage, but its storage has been resized to {present:,}"
        )


def _lack_of_memory(operand: str, tensor: Tensor) -> str | None:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"{argument(operand)} is a {cls.__name__}, which runs operators its own way"
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return None
    if not compat.has_own_memory(tensor):
        return f"{argument(operand)} has no memory of its own"
    check_allocated({operand: tensor})
    return None


def is_allocated(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0
