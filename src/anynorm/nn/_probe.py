"""Finding out what a module computes, by running a copy of it and comparing with known formulas.

The name of a class proves nothing. Of the classes called RMSNorm, some add 1 to the weight, some
take groups, and some return only rstd.
"""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._frameworks.torch.compat import own_buffers, own_children, own_parameters
from .._frameworks.torch.tensors import DTYPES
from .._plan.dtypes import FLOATS
from ._classes import Forward
from ._recipes import FORMS, Dtypes, Form, Recipe

_FLOATS = tuple(DTYPES[name] for name in FLOATS)
# The parameters and buffers that a plain norm may have, by their names in PyTorch's modules.
_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # Those that every module has.
# This eps is large, so that results differ visibly if a class ignores it or adds it outside the
# square root.
_EPS = 0.3

_FOUND: dict[tuple[Any, ...], Recipe | str] = {}


def identify(module: nn.Module) -> Recipe | str:
    """The recipe that reproduces the results, gradients, strides and dtypes of `module`.

    If there is none, the result is the reason.
    """
    cls, tensors = type(module), _tensors(module)
    if len(inspect.signature(cls.forward).parameters) != 2:
        return "its forward takes more than an input"
    if hasattr(module, "process_group"):
        return "it takes statistics across processes"
    if set(own_children(module)) not in (set(), {"drop", "act"}) or not set(tensors) <= _TENSORS:
        return "it has parameters or children that a plain norm has not"
    eps = [
        n for n in ("variance_epsilon", "eps", "epsilon") if isinstance(vars(module).get(n), Real)
    ]
    if not eps:
        return "it has no eps attribute"
    shapes = tuple((name, getattr(tensor, "shape", None)) for name, tensor in tensors.items())
    key = (cls, cls.forward, repr(_settings(module)), shapes, tuple(own_children(module)))
    if key not in _FOUND:
        with isolated():
            _FOUND[key] = _search(module, eps[0])
    return _FOUND[key]


@contextmanager
def isolated() -> Iterator[None]:
    """Shield a probe from the caller's modes, and the caller's random numbers from the probe."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def agree(ours: list[Any], theirs: list[Any]) -> bool:
    """Whether two lists of tensors have the same shapes, Nones and, nearly, values."""
    return all(
        a is b if a is None or b is None else a.shape == b.shape and _close(a.double(), b.double())
        for a, b in zip(ours, theirs, strict=True)
    )


def _close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= 1e-4 * b.abs().max())


def _search(module: nn.Module, eps: str) -> Recipe | str:
    """Try each form in turn. `eps` is the name of the module's attribute that holds it."""
    stock = type(module).forward
    has = hasattr(module, "weight"), hasattr(module, "bias"), bool(own_children(module))
    for form, offset in itertools.product(FORMS, (0.0, 1.0)):
        recipe = Recipe(form, eps, *has, offset)
        if _matches(recipe, module):
            dtypes = _dtypes(module, recipe, autocast=False)
            # Under autocast the class may accept more pairs of dtypes, which fall back to the stock
            # forward. But the pairs that it accepts anyway must give the same dtype.
            if not set(dtypes) <= set(_dtypes(module, recipe, autocast=True)):
                return "it has a rule of its own for autocast"
            with _WideningMode():
                y = stock(_stand_in(module, eps), _input(module, form, 4))
            return recipe._replace(dtypes=dtypes, follows_autocast=y.dtype == torch.float64)
    return "a probe found it to compute no formula that anynorm has"


def _matches(recipe: Recipe, module: nn.Module) -> bool:
    """Whether `recipe` agrees with the module at each rank, mode and memory order tried."""

    def refuse_fallback(*args: Any) -> None:
        raise LookupError

    dtypes = tuple(((torch.float32, weight), torch.float32) for weight in (torch.float32, None))
    # The reference back end needs no compilation, which keeps `convert` quick.
    ours = recipe._replace(dtypes=dtypes).forward(refuse_fallback, backend="reference")
    form = recipe.form
    for rank, training, contiguous in itertools.product((4, 3), (True, False), (True, False)):
        if form.rank not in (None, rank):
            continue
        # The non-contiguous input is channels-last for an image, and has heads and tokens swapped
        # for a sequence.
        place = 1 if contiguous else -1 if form.axis == 1 else 2
        try:
            x = _input(module, form, rank).movedim(1, place).contiguous().movedim(place, 1)
            found = _results(ours, _stand_in(module, recipe.eps).train(training), x)
            expected = _results(
                type(module).forward, _stand_in(module, recipe.eps).train(training), x
            )
        except Exception:  # Another library's code, on an input that may not suit it.
            return False
        if not agree(found, expected) or found[0].stride() != expected[0].stride():
            return False
    return True


def _results(forward: Forward, module: nn.Module, x: Tensor) -> list[Any]:
    """The output, the gradients of the input and parameters, and the buffers after one call."""
    x = x.detach().requires_grad_()
    y = forward(module, x)
    leaves = [x, *module.parameters()]
    gradients = torch.autograd.grad(y, leaves, _noise(y.shape, seed=1), allow_unused=True)
    return [y.detach(), *gradients, *module.buffers()]


def _dtypes(module: nn.Module, recipe: Recipe, autocast: bool) -> Dtypes:
    """The output's dtype for each pair of input and weight dtypes that the module accepts."""
    found = {}
    x = _input(module, recipe.form, 4)
    for x_dtype, dtype in itertools.product(_FLOATS, _FLOATS):
        stand_in = _stand_in(module, recipe.eps).to(dtype)
        weight = getattr(stand_in, "weight", None)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
                y = stand_in.forward(x.to(x_dtype))
        except Exception:
            continue  # Such a call falls back to the stock forward, which raises its own error.
        found[x_dtype, None if weight is None else dtype] = y.dtype
    return tuple(found.items())


class _WideningMode(torch.overrides.TorchFunctionMode):
    """Widens each norm function's result, as GPU autocast does, to see if a module casts back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_norm = func in (F.layer_norm, F.group_norm, F.batch_norm, F.rms_norm)
        return result.double() if is_norm else result


def _stand_in(module: nn.Module, eps: str) -> nn.Module:
    """A module of the same class and settings, with no hooks and with random float32 tensors."""
    stand_in = object.__new__(type(module))
    nn.Module.__init__(stand_in)
    vars(stand_in).update(_settings(module) | {eps: _EPS})
    for seed, (name, tensor) in enumerate(_tensors(module).items(), start=2):
        if tensor is not None:
            value = _noise(tensor.shape, seed)
            if not tensor.is_floating_point():
                value = torch.full(tensor.shape, 2)
            tensor = value.abs() if name == "running_var" else value
        if name in own_buffers(module):
            nn.Module.register_buffer(stand_in, name, tensor)
        else:
            parameter = None if tensor is None else nn.Parameter(tensor)
            nn.Module.register_parameter(stand_in, name, parameter)
    if own_children(module):
        # These two functions do not commute, so the result shows which is applied first.
        stand_in.drop, stand_in.act = nn.Softplus(), nn.Softsign()
    return stand_in


def _input(module: nn.Module, form: Form, rank: int) -> Tensor:
    """A random input of `rank` axes, with the module's number of channels on the form's axis."""
    sizes = [t.shape[-1] for t in _tensors(module).values() if t is not None and t.dim()]
    stated = getattr(module, "normalized_shape", None) or getattr(module, "num_channels", 12)
    channels = sizes[0] if sizes else stated if isinstance(stated, int) else stated[-1]
    shape = [2, 3, 2][: rank - 1]
    shape.insert(form.axis % rank, channels)
    x = _noise(shape, seed=0) + 0.5
    x[1] *= 1000  # Large values reveal a class that clamps its input.
    return x


def _noise(shape: Any, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _settings(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that the module's own class has set, such as eps."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES}


def _tensors(module: nn.Module) -> dict[str, Any]:
    return own_parameters(module) | own_buffers(module)
