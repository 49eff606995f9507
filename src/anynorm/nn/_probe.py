"""Finding out what a module computes, by running a copy of it and comparing with known formulas.

The name of a class proves nothing. Of the classes called RMSNorm, some add 1 to the weight, some
take groups, and some return only rstd.
"""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._frameworks.torch.tensors import DTYPES
from .._plan.dtypes import FLOATS
from ._classes import Forward
from ._recipes import FORMS, Dtypes, Form, Recipe
from ._stand_ins import (
    Slot,
    Subject,
    describe,
    example_input,
    has_only_widths,
    noise,
    resized,
    stand_in,
)

_FLOATS = tuple(DTYPES[name] for name in FLOATS)
_FOUND: dict[tuple[Any, ...], Recipe | str] = {}


def identify(module: nn.Module) -> Recipe | str:
    """The recipe that reproduces the results, gradients, strides and dtypes of `module`.

    If there is none, the result is the reason.
    """
    subject = describe(module)
    if isinstance(subject, str):
        return subject
    # One probe serves all the widths of a class, unless another setting may depend on the width.
    if has_only_widths(subject) and isinstance(found := _probe(resized(subject)), Recipe):
        return found
    return _probe(subject)


def _probe(subject: Subject) -> Recipe | str:
    key = (subject.cls, subject.cls.forward, repr(subject[1:]))
    if key not in _FOUND:
        with isolated():
            _FOUND[key] = _search(subject)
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


def _search(subject: Subject) -> Recipe | str:
    """Try each form in turn."""
    names = subject.tensors.keys() | subject.settings.keys()
    has = "weight" in names, "bias" in names, bool(subject.children)
    weight = subject.tensors.get("weight", Slot(None, False))
    # Each try takes milliseconds, so the forms whose attributes the module has come first.
    forms = [form for form in FORMS if form.needs in names]
    forms += [form for form in FORMS if form.needs is None]
    for form, offset in itertools.product(forms, (0.0, 1.0)):
        recipe = Recipe(form, subject.eps, *has, offset, len(weight.shape or ()))
        if _matches(recipe, subject):
            dtypes = _dtypes(subject, form, autocast=False)
            # Under autocast the class may accept more pairs of dtypes, which fall back to the stock
            # forward. But the pairs that it accepts anyway must give the same dtype.
            if not set(dtypes) <= set(_dtypes(subject, form, autocast=True)):
                return "it has a rule of its own for autocast"
            with _WideningMode():
                y = stand_in(subject).forward(example_input(subject, form, 4))
            return recipe._replace(dtypes=dtypes, follows_autocast=y.dtype == torch.float64)
    return "a probe found it to compute no formula that anynorm has"


def _matches(recipe: Recipe, subject: Subject) -> bool:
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
            x = example_input(subject, form, rank).movedim(1, place).contiguous().movedim(place, 1)
            found = _results(ours, stand_in(subject).train(training), x)
            expected = _results(subject.cls.forward, stand_in(subject).train(training), x)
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
    gradients = torch.autograd.grad(y, leaves, noise(y.shape, seed=1), allow_unused=True)
    return [y.detach(), *gradients, *module.buffers()]


def _dtypes(subject: Subject, form: Form, autocast: bool) -> Dtypes:
    """The output's dtype for each pair of input and weight dtypes that the module accepts."""
    found = {}
    x = example_input(subject, form, 4)
    for x_dtype, dtype in itertools.product(_FLOATS, _FLOATS):
        module = stand_in(subject).to(dtype)
        weight = getattr(module, "weight", None)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
                y = module.forward(x.to(x_dtype))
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
