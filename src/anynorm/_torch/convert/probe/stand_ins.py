"""Stand-ins for a norm module, which a probe can run without touching the module itself."""

import copy
import inspect
import itertools
import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...classes import TAILS, core_class, saved_forwards
from ...compat import own_buffers, own_children, own_parameters
from ..premises.bytecode import constants
from ..premises.reach import is_plain
from .forms import LAST, Form

# The buffers of PyTorch's batch norm. Besides them, a plain norm has at most a weight and a bias.
TRACKED = ("running_mean", "running_var", "num_batches_tracked")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # Those that every module has.
# This eps is large, so that results differ visibly if a class ignores it or adds it outside the
# square root.
EPS = 0.3
LARGEST_LITERAL_EPS = 0.1
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# The settings that may state the number of channels, and the number that a probe prefers.
WIDTHS = ("normalized_shape", "num_features", "num_channels")
_WIDTH = 12


class Slot(NamedTuple):
    """A parameter or a buffer, without its values."""

    shape: tuple[int, ...] | None  # None if it is registered as None.
    is_buffer: bool


class Subject(NamedTuple):
    """What a probe needs of a module. It holds none of its hooks, wrappers or values."""

    cls: Any
    settings: dict[str, Any]  # The plain attributes that the module's own class has set.
    eps: str | None  # The name of the one that holds eps.
    tensors: dict[str, Slot]
    tail: tuple[str, ...]
    arguments: tuple[str, ...]  # The names of the forward's.


def describe(module: nn.Module) -> Subject | str:
    """The subject of a probe of `module`, or the reason why it is no plain norm."""
    cls, tensors = core_class(type(module)), _tensors(module)
    children = set(own_children(module)) - {"parametrizations"}
    # Accelerate's hook would make each module a new case to probe.
    others = {*_MODULE_ATTRIBUTES, *tensors, *saved_forwards(module), "forward", "_hf_hook"}
    settings = {name: value for name, value in vars(module).items() if name not in others}
    arguments = _input_and_gate(list(inspect.signature(cls.forward).parameters.values())[1:])
    if arguments is None:
        return "its forward takes more than an input and a gate"
    if hasattr(module, "process_group"):
        return "it takes statistics across processes"
    tail = next((tail for tail in TAILS if set(tail) == children), None)
    if tail is None or len(tensors.keys() - set(TRACKED)) > 2:
        return "it has parameters or children that a plain norm has not"
    eps = _eps_attribute(cls, settings)
    if eps is not None:
        settings[eps] = getattr(module, eps)
    subject = Subject(cls, settings, eps, tensors, tail, arguments)
    # Between calls, a sharded model keeps only a part of each weight, or nothing.
    width = _stated_width(subject)
    if width or any(slot.shape == (0,) for slot in tensors.values()):
        return resized(subject, width or _WIDTH)
    return subject


def _input_and_gate(parameters: list[inspect.Parameter]) -> tuple[str, ...] | None:
    """The names of the input, and of those next arguments for which None is as good as nothing.

    A call that gives any other takes the stock forward. The result is None if every call must.
    """
    if not parameters or parameters[0].kind in _VARIADIC:
        return None
    if any(p.default is p.empty and p.kind not in _VARIADIC for p in parameters[2:]):
        return None
    optional = itertools.takewhile(
        lambda p: p.kind not in _VARIADIC and (p.default is None or p.default is p.empty),
        parameters[1:],
    )
    return tuple(each.name for each in (parameters[0], *optional))


def roles(subject: Subject) -> list[tuple[str | None, str | None]]:
    """Which of the module's tensors may be its weight, and which its bias."""
    names = [name for name in subject.tensors if name not in TRACKED]
    if len(names) == 2:
        first, second = sorted(names, key=lambda name: name.startswith("b"))
        return [(first, second)] if "weight" in names else [(first, second), (second, first)]
    if not names:
        return [(None, None)]
    (name,) = names
    roles: list[tuple[str | None, str | None]] = [(None, name) if name == "bias" else (name, None)]
    # Some classes keep a buffer of ones only to hand it to other libraries' kernels.
    return [*roles, (None, None)] if subject.tensors[name].is_buffer else roles


def _eps_attribute(cls: type, settings: dict[str, Any]) -> str | None:
    """It may be the class's own, and may hold None for PyTorch's default."""
    attributes = {**vars(cls), **settings}
    named = [name for name in attributes if {"eps", "epsilon"} & set(name.split("_"))]
    for name in ("variance_epsilon", "eps", "epsilon", *named):
        value = attributes.get(name, False)
        if value is None or (isinstance(value, Real) and not isinstance(value, bool)):
            return name
    return None


def literal_eps(cls: type, default: float) -> float | None:
    """The one small number in the methods of `cls`, or else the `default` of PyTorch's function.

    With several, the class may choose among them by something that a probe does not vary.
    """
    found = set()
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for name, method in vars(base).items():
            method = inspect.unwrap(method)
            if name != "__init__" and inspect.isfunction(method):
                named = map(method.__globals__.get, method.__code__.co_names)
                numbers = (*constants(method.__code__), *(method.__defaults__ or ()), *named)
                found |= {n for n in numbers if type(n) is float and 0 < n <= LARGEST_LITERAL_EPS}
    return None if len(found) > 1 else next(iter(found), default)


def has_only_widths(subject: Subject) -> bool:
    """Whether the module has no size but its width, and no setting that could hold one."""
    others = [v for name, v in subject.settings.items() if name not in (*WIDTHS, subject.eps)]
    if "scale" in subject.settings:  # As a rule, it is the root of the width.
        return False
    are_plain = all(value is None or isinstance(value, bool | float | str) for value in others)
    shapes = [slot.shape for slot in subject.tensors.values() if slot.shape]
    # A weight of one value may be meant to broadcast.
    return are_plain and all(len(shape) == 1 and shape[0] > 1 for shape in shapes)


def settled_sizes(subject: Subject) -> set[int]:
    """The sizes that the module's tensors or settings give to an axis of its input."""
    sizes = {size for slot in subject.tensors.values() for size in slot.shape or ()}
    return sizes | {1, _stated_width(subject) or 1}


def _stated_width(subject: Subject) -> int | None:
    sizes = (_as_width(subject.settings.get(name)) for name in WIDTHS)
    return next(filter(None, sizes), None)


def _as_width(value: Any) -> int | None:
    if isinstance(value, tuple | list) and len(value) == 1:
        (value,) = value
    return int(value) if isinstance(value, Integral) else None


def resized(subject: Subject, width: int = _WIDTH) -> Subject:
    settings = dict(subject.settings)
    for name in WIDTHS:
        if _as_width(value := settings.get(name)) is not None:
            settings[name] = width if isinstance(value, Integral) else (width,)
    tensors = {
        name: slot._replace(shape=(width,)) if len(slot.shape or ()) == 1 else slot
        for name, slot in subject.tensors.items()
    }
    return subject._replace(settings=settings, tensors=tensors)


def stand_in(subject: Subject, least_variance: float = 1.0, gain: float = 1.0) -> nn.Module:
    """A module of the same class and settings, with no hooks and with random float32 tensors.

    Its running variance has about the size `least_variance`, and its other tensors that of `gain`.
    """
    module = object.__new__(subject.cls)
    nn.Module.__init__(module)
    for name, value in subject.settings.items():
        vars(module)[name] = copy.deepcopy(value) if is_plain(value) else value
    for seed, (name, (shape, is_buffer)) in enumerate(subject.tensors.items(), start=2):
        if shape is None:
            tensor = None
        elif name == "num_batches_tracked":
            tensor = torch.full(shape, 2)
        elif name == "running_var":
            tensor = noise(shape, seed).abs() * least_variance
        else:
            tensor = noise(shape, seed) * gain
        if is_buffer:
            nn.Module.register_buffer(module, name, tensor)
        else:
            parameter = None if tensor is None else nn.Parameter(tensor)
            nn.Module.register_parameter(module, name, parameter)
    # These two functions do not commute, so the result shows which is applied first.
    for name, layer in zip(subject.tail, (nn.Softplus, nn.Softsign), strict=False):
        module.add_module(name, layer())
    return module


def example_input(
    subject: Subject, form: Form, rank: int, eps: float = EPS, gain: float = 1000.0
) -> Tensor:
    """A random input of `rank` axes that fits the module. In its first sample, `eps` matters."""
    measured = [shape for shape in form.examples if len(shape) == rank]
    sizes = measured[0] if measured else _example_shape(subject, form, rank)
    x = noise(sizes, seed=0) + 0.5
    small = eps / sizes[form.axis] ** 0.5 if form.is_l2 else (eps / EPS) ** 0.5
    if form.spans_samples:
        return x * small
    x[0] *= small
    x[1] *= gain  # Large values reveal a class that clamps its input.
    return x


def _example_shape(subject: Subject, form: Form, rank: int) -> tuple[int, ...]:
    shapes = [slot.shape for slot in subject.tensors.values() if slot.shape]
    vectors = [shape[0] for shape in shapes if len(shape) == 1]
    sizes = [2, 3, 2, 2][: rank - 1]
    sizes.insert(form.axis % rank, vectors[0] if vectors else _free_width(subject))
    for shape in shapes:
        if 1 < len(shape) <= rank:  # It broadcasts against the last axes.
            for axis in range(-len(shape), 0):
                sizes[axis] = shape[axis] if shape[axis] > 1 else sizes[axis]
    return tuple(sizes)


def permuted(x: Tensor, form: Form, weight_rank: int) -> Tensor:
    """Channels-last for an image. A sequence has two axes swapped, as its heads and tokens."""
    axis, place = 1, min(2, x.dim() - 1) if form.axis == LAST else -1
    if form.axis == LAST and weight_rank > 1:
        axis, place = 0, 1  # Along a weight's own axes, its order competes with the input's.
    return x.movedim(axis, place).contiguous().movedim(place, axis)


def _free_width(subject: Subject) -> int:
    """For a module without a weight: larger than any size in its settings, and a multiple of it."""
    sizes = [each for each in subject.settings.values() if type(each) is int and 1 < each <= 1024]
    return _stated_width(subject) or _WIDTH * math.lcm(*sizes[:2])


def noise(shape: Any, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _tensors(module: nn.Module) -> dict[str, Slot]:
    # FSDP and pruning turn parameters into plain attributes.
    tensors: dict[str, Any] = {
        n: t for n, t in vars(module).items() if isinstance(t, Tensor) and "eps" not in n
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
