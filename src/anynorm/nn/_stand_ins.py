"""Stand-ins for a norm module, which a probe can run without touching the module itself."""

import inspect
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._frameworks.torch.compat import own_buffers, own_children, own_parameters
from ._classes import core_class, saved_forwards
from ._recipes import Form

# The parameters and buffers that a plain norm may have, by their names in PyTorch's modules.
_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # Those that every module has.
# This eps is large, so that results differ visibly if a class ignores it or adds it outside the
# square root.
_EPS = 0.3
# The settings that may state the number of channels, and the number that a probe prefers.
_WIDTHS = ("normalized_shape", "num_features", "num_channels")
_WIDTH = 12


class Slot(NamedTuple):
    """A parameter or a buffer, without its values."""

    shape: tuple[int, ...] | None  # None if it is registered as None.
    is_buffer: bool


class Subject(NamedTuple):
    """What a probe needs of a module. It holds none of its hooks, wrappers or values."""

    cls: Any
    settings: dict[str, Any]  # The plain attributes that the module's own class has set.
    eps: str  # The name of the one that holds eps.
    tensors: dict[str, Slot]
    children: tuple[str, ...]


def describe(module: nn.Module) -> Subject | str:
    """The subject of a probe of `module`, or the reason why it is no plain norm."""
    cls, tensors = core_class(type(module)), _tensors(module)
    children = tuple(name for name in own_children(module) if name != "parametrizations")
    # Accelerate's hook would make each module a new case to probe.
    others = {*_MODULE_ATTRIBUTES, *tensors, *saved_forwards(module), "forward", "_hf_hook"}
    settings = {name: value for name, value in vars(module).items() if name not in others}
    if len(inspect.signature(cls.forward).parameters) != 2:
        return "its forward takes more than an input"
    if hasattr(module, "process_group"):
        return "it takes statistics across processes"
    if set(children) not in (set(), {"drop", "act"}) or not set(tensors) <= _TENSORS:
        return "it has parameters or children that a plain norm has not"
    eps = [n for n in ("variance_epsilon", "eps", "epsilon") if isinstance(settings.get(n), Real)]
    if not eps:
        return "it has no eps attribute"
    subject = Subject(cls, settings | {eps[0]: _EPS}, eps[0], tensors, children)
    # Between calls, a sharded model keeps only a part of each weight, or nothing.
    width = _stated_width(subject)
    if width or any(slot.shape == (0,) for slot in tensors.values()):
        return resized(subject, width or _WIDTH)
    return subject


def has_only_widths(subject: Subject) -> bool:
    """Whether the module has no size but its width, and no setting that could hold one."""
    others = [value for name, value in subject.settings.items() if name not in _WIDTHS]
    are_plain = all(value is None or isinstance(value, bool | float | str) for value in others)
    shapes = [slot.shape for slot in subject.tensors.values() if slot.shape]
    # A weight of one value may be meant to broadcast.
    return are_plain and all(len(shape) == 1 and shape[0] > 1 for shape in shapes)


def _stated_width(subject: Subject) -> int | None:
    sizes = (_as_width(subject.settings.get(name)) for name in _WIDTHS)
    return next(filter(None, sizes), None)


def _as_width(value: Any) -> int | None:
    if isinstance(value, tuple | list) and len(value) == 1:
        (value,) = value
    return int(value) if isinstance(value, Integral) else None


def resized(subject: Subject, width: int = _WIDTH) -> Subject:
    settings = dict(subject.settings)
    for name in _WIDTHS:
        if _as_width(value := settings.get(name)) is not None:
            settings[name] = width if isinstance(value, Integral) else (width,)
    tensors = {
        name: slot._replace(shape=(width,)) if len(slot.shape or ()) == 1 else slot
        for name, slot in subject.tensors.items()
    }
    return subject._replace(settings=settings, tensors=tensors)


def stand_in(subject: Subject) -> nn.Module:
    """A module of the same class and settings, with no hooks and with random float32 tensors."""
    module = object.__new__(subject.cls)
    nn.Module.__init__(module)
    vars(module).update(subject.settings)
    for seed, (name, (shape, is_buffer)) in enumerate(subject.tensors.items(), start=2):
        if shape is None:
            tensor = None
        elif name == "num_batches_tracked":
            tensor = torch.full(shape, 2)
        else:
            tensor = noise(shape, seed).abs() if name == "running_var" else noise(shape, seed)
        if is_buffer:
            nn.Module.register_buffer(module, name, tensor)
        else:
            parameter = None if tensor is None else nn.Parameter(tensor)
            nn.Module.register_parameter(module, name, parameter)
    if subject.children:
        # These two functions do not commute, so the result shows which is applied first.
        module.drop, module.act = nn.Softplus(), nn.Softsign()
    return module


def example_input(subject: Subject, form: Form, rank: int) -> Tensor:
    """A random input of `rank` axes, with the module's number of channels on the form's axis."""
    sizes = [slot.shape[-1] for slot in subject.tensors.values() if slot.shape]
    channels = sizes[0] if sizes else _stated_width(subject) or _WIDTH
    shape = [2, 3, 2][: rank - 1]
    shape.insert(form.axis % rank, channels)
    x = noise(shape, seed=0) + 0.5
    x[1] *= 1000  # Large values reveal a class that clamps its input.
    return x


def noise(shape: Any, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _tensors(module: nn.Module) -> dict[str, Slot]:
    # FSDP and pruning turn parameters into plain attributes.
    tensors: dict[str, Any] = {
        n: t for n, t in vars(module).items() if n in _TENSORS and isinstance(t, Tensor)
    }
    tensors.update(own_parameters(module).items())
    if parametrize.is_parametrized(module):
        for name, steps in module.parametrizations.items():  # type: ignore[operator, union-attr]
            tensors[name] = getattr(steps, "original", None)
    buffers = own_buffers(module)
    return {
        name: Slot(None if tensor is None else tuple(tensor.shape), name in buffers)
        for name, tensor in (tensors | buffers).items()
    }
