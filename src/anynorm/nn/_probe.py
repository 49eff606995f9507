"""Finding out what a module computes, by running a copy of it and comparing with known formulas.

The name of a class proves nothing. Of the classes called RMSNorm, some add 1 to the weight, some
take groups, and some return only rstd.
"""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._frameworks.torch.tensors import DTYPES
from .._plan.dtypes import FLOATS
from ._classes import Forward
from ._forms import FORMS, LAST
from ._recipes import Dtypes, Gate, Recipe
from ._stand_ins import (
    EPS,
    TRACKED,
    Subject,
    describe,
    example_input,
    has_only_widths,
    literal_eps,
    noise,
    resized,
    stand_in,
)

_FLOATS = tuple(DTYPES[name] for name in FLOATS)
# A class that accepts inputs of both the usual ranks is taken to treat all ranks alike.
_USUAL_RANKS, _OTHER_RANKS = (4, 3), (5, 2)
_GATES = [
    Gate(keyword, activation)
    for keyword in ("gate", "pre_gate")
    for activation in ("silu", "sigmoid")
]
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
    """Try each candidate in turn."""
    for recipe in _candidates(subject):
        if not (ranks := _matching_ranks(recipe, subject)):
            continue
        x = example_input(subject, recipe.form, ranks[0])
        dtypes = _dtypes(recipe, subject, x, autocast=False)
        # Under autocast the class may accept more dtypes, which fall back to the stock forward.
        # But those that it accepts anyway must give the same dtype.
        if not set(dtypes) <= set(_dtypes(recipe, subject, x, autocast=True)):
            return "it has a rule of its own for autocast"
        with _WideningMode():
            y = stand_in(subject).forward(x, *([x] if recipe.gate else []))
        return recipe._replace(
            ranks=None if ranks == _USUAL_RANKS else ranks,
            dtypes=dtypes,
            follows_autocast=y.dtype == torch.float64,
        )
    return "a probe found it to compute no formula that anynorm has"


def _candidates(subject: Subject) -> Iterator[Recipe]:
    """Each try takes milliseconds, so the likely recipes come first."""
    present = subject.tensors.keys() | subject.settings.keys()
    forms = [form for form in FORMS if form.needs in present]
    forms += [form for form in FORMS if form.needs is None]
    gates = [*_GATES, None] if len(subject.arguments) > 1 else [None]
    # A class may have an attribute for eps, and still use a literal.
    attributes = [subject.eps, None] if subject.eps else [None]
    for attribute, (weight, bias), form in itertools.product(attributes, _roles(subject), forms):
        eps = attribute or literal_eps(subject.cls, 1e-12 if form.is_l2 else 1e-5)
        shape = subject.tensors[weight].shape if weight else None
        offsets = (0.0, 1.0) if shape is not None else (0.0,)
        for offset, gate in itertools.product(offsets, gates if form.axis == LAST else [None]):
            if eps is not None:
                operands = weight, bias, subject.tail, offset, gate, len(shape or ())
                yield Recipe(form, subject.arguments, eps, *operands)


def _roles(subject: Subject) -> list[tuple[str | None, str | None]]:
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


class _Trial(NamedTuple):
    """One call, on which a recipe must agree with the class."""

    rank: int
    training: bool
    contiguous: bool
    has_gate: bool


def _results(subject: Subject, forward: Forward, recipe: Recipe, trial: _Trial) -> list[Any] | None:
    """The output, the gradients and the buffers after one call, or None if that fails."""
    eps = EPS if isinstance(recipe.eps, str) else recipe.eps
    module = stand_in(subject._replace(least_variance=eps / EPS)).train(trial.training)
    x = example_input(subject, recipe.form, trial.rank, eps)
    inputs = [x, 2 * noise(x.shape, seed=5)] if trial.has_gate else [x]
    if not trial.contiguous:
        inputs = [_permuted(each, recipe) for each in inputs]
    leaves = [*(each.requires_grad_() for each in inputs), *module.parameters()]
    try:
        y = forward(module, *inputs)
        if y.shape != x.shape:  # A weight that is meant for another rank has broadcast it.
            return None
        gradients = torch.autograd.grad(y, leaves, noise(y.shape, seed=1), allow_unused=True)
    except Exception:  # Another library's code, on an input that may not suit it.
        return None
    return [y.detach(), *gradients, *module.buffers()]


def _permuted(x: Tensor, recipe: Recipe) -> Tensor:
    """Channels-last for an image. A sequence has two axes swapped, as its heads and tokens."""
    axis, place = 1, min(2, x.dim() - 1) if recipe.form.axis == LAST else -1
    if recipe.form.axis == LAST and recipe.weight_rank > 1:
        axis, place = 0, 1  # Along a weight's own axes, its order competes with the input's.
    return x.movedim(axis, place).contiguous().movedim(place, axis)


def _matching_ranks(recipe: Recipe, subject: Subject) -> tuple[int, ...]:
    """The ranks of input at which `recipe` agrees with the class. At the usual ones it must."""

    def refuse_fallback(*args: Any) -> None:
        raise LookupError

    optional = (torch.float32, None)
    keys = itertools.product([torch.float32], optional, optional)
    # The reference back end needs no compilation, which keeps `convert` quick.
    any_call = recipe._replace(dtypes=tuple((key, torch.float32) for key in keys))
    ours = any_call.forward(refuse_fallback, backend="reference")
    accepted = []
    for rank in (*_USUAL_RANKS, *_OTHER_RANKS):
        agrees = _agrees_at(rank, ours, recipe, subject)
        if agrees:
            accepted.append(rank)
        elif agrees is False and rank in _USUAL_RANKS:
            return ()
        if tuple(accepted) == _USUAL_RANKS:
            break
    # In a matrix the channels are the last axis too, so that alone identifies no form.
    return () if accepted == [2] else tuple(accepted)


def _agrees_at(rank: int, ours: Forward, recipe: Recipe, subject: Subject) -> bool | None:
    """The result is None if the class refuses inputs of this rank."""
    both, gates = (True, False), (True, False) if recipe.gate else (False,)
    for trial in itertools.starmap(_Trial, itertools.product([rank], both, both, gates)):
        expected = _results(subject, subject.cls.forward, recipe, trial)
        if expected is None:
            if trial.contiguous and trial.has_gate == bool(recipe.gate):
                return None
            continue  # It may need its gate, or a layout that it can view.
        found = _results(subject, ours, recipe, trial)
        if not (found and agree(found, expected) and found[0].stride() == expected[0].stride()):
            return False
    return True


def _dtypes(recipe: Recipe, subject: Subject, x: Tensor, autocast: bool) -> Dtypes:
    """The output's dtype for each combination of the operands' dtypes that the module accepts."""
    found = {}
    for dtype in _FLOATS:
        module = stand_in(subject).to(dtype)
        has_weight = recipe.weight is not None and getattr(module, recipe.weight) is not None
        gates = (None, *_FLOATS) if recipe.gate else (None,)
        for x_dtype, gate_dtype in itertools.product(_FLOATS, gates):
            inputs = [x.to(each, copy=True) for each in (x_dtype, gate_dtype) if each]
            try:
                with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
                    y = module.forward(*inputs)
            except Exception:
                continue  # Such a call falls back to the stock forward, which raises its own error.
            found[x_dtype, dtype if has_weight else None, gate_dtype] = y.dtype
    return tuple(found.items())


class _WideningMode(torch.overrides.TorchFunctionMode):
    """Widens each norm function's result, as GPU autocast does, to see if a module casts back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_norm = func in (F.layer_norm, F.group_norm, F.batch_norm, F.rms_norm)
        return result.double() if is_norm else result
