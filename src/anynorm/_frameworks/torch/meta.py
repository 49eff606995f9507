"""The argument checks, for tensors that may have no memory and no definite sizes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._backends.executor import _MODULES, Backend
from ..._dispatch.checked import Checked, Choices, describe
from ..._plan import norms
from ..._plan.problem import Settings
from ..._plan.spec import Shape, TensorSpec
from .. import Arrays, framework_of


def check(settings: Settings, choices: Choices, arrays: Arrays) -> Checked:
    """Check a call on the example's sizes, which leaves symbolic ones free to vary."""
    kind = framework_of(arrays["x"], "input")
    sizes = settings.definition[0] if settings.define in (norms.layer, norms.rms) else None
    if sizes is not None:
        settings = settings._replace(definition=(_example(sizes),))
    with _untraced():
        descriptions = describe(kind, arrays, _outline)
        checked = Checked(kind, settings, choices, tuple(arrays), descriptions)
        if sizes is not None:
            sizes = sizes if isinstance(sizes, tuple) else (sizes,)
            for size, actual in zip(sizes[::-1], arrays["x"].shape[::-1], strict=False):
                if isinstance(same := actual == size, torch.SymBool):
                    torch._check(same)
    stands_in = checked.device.type == "meta" and choices.backend in _MODULES
    if choices.backend is not None and not stands_in:
        Backend(choices.backend, kind, checked.device)
    return checked


def layout(tensor: torch.Tensor) -> TensorSpec:
    with _untraced():
        return TensorSpec(_example(tensor.shape), _example(tensor.stride()), "float32")


def arrange(tensor: torch.Tensor, order: Shape) -> torch.Tensor:
    """The tensor, or a copy of it, without gaps and with its axes in `order`, outermost first."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(*map(order.index, range(len(order))))


def _outline(tensor: torch.Tensor) -> Hashable:
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
        raise TypeError
    shape, strides, _ = layout(tensor)
    return shape, strides, tensor.dtype, tensor.device, tensor.layout, False


def _example(value: Any) -> Any:
    """`value`, with each symbolic size in it replaced by the one it has in the example."""
    if isinstance(value, tuple):
        return tuple(map(_example, value))
    if not isinstance(value, torch.SymInt):
        return value
    node = value.node
    if node.hint is not None:
        return node.hint
    # It depends on the data. Any size serves but 0 and 1, which have rules of their own.
    known = getattr(node.shape_env, "backed_var_to_val", None) or node.shape_env.var_to_val
    return int(node.expr.subs({s: known.get(s, 2) for s in node.expr.free_symbols}))


@contextmanager
def _untraced() -> Iterator[None]:
    """Under `torch.jit.trace`, sizes are tensors."""
    state = torch._C._get_tracing_state()
    if state is None:
        yield
        return
    set_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        yield
    finally:
        set_state(state)
