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
# A class that agrees at all these ranks is taken to treat every rank alike.
_USUAL_RANKS, _OTHER_RANKS = (4, 3), (5, 2)
_GATES = [
    Gate(keyword, activation)
    for keyword in ("gate", "pre_gate")
    for activation in ("silu", "sigmoid", "gelu", None)
]
# With each result is its subject, which keeps alive the objects whose identity is in the key.
_FOUND: dict[tuple[Any, ...], tuple[Recipe | str, Subject]] = {}
_PLAIN = (type(None), bool, int, float, str, tuple, list, torch.dtype)


def identify(module: nn.Module, at_own_width: bool = False) -> Recipe | str:
    """The recipe that reproduces the results, gradients, strides and dtypes of `module`.

    If there is none, the result is the reason. `at_own_width` is for classes that no test has seen,
    whose formula might change with the width.
    """
    subject = describe(module)
    if isinstance(subject, str):
        return subject
    # One probe serves all the widths of a class, unless another setting may depend on the width.
    may_resize = has_only_widths(subject) and not at_own_width
    if may_resize and isinstance(found := _probe(resized(subject)), Recipe):
        return found
    return _probe(subject)


def _probe(subject: Subject) -> Recipe | str:
    settings = {n: v if isinstance(v, _PLAIN) else id(v) for n, v in subject.settings.items()}
    key = (subject.cls, subject.cls.forward, repr((settings, *subject[2:])))
    if key not in _FOUND:
        with isolated():
            _FOUND[key] = _search(subject), subject
    return _FOUND[key][0]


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


def agree(ours: list[Any], theirs: list[Any], tolerance: float = 1e-4) -> bool:
    """Whether two lists of tensors have the same shapes, Nones and, nearly, values."""
    return all(_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    a, b = a.double(), b.double()
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())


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
            ranks=None if ranks == (*_USUAL_RANKS, *_OTHER_RANKS) else ranks,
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

    training: bool = True
    contiguous: bool = True
    has_gate: bool = True  # If the recipe has one.
    has_own_eps: bool = False  # The module's own, in place of a large one.
    gain: float = 1.0  # The size of the weights and the gate. A large one reveals a clamp.
    records_gradient: bool = True
    tolerance: float = 1e-4


_TRIALS = (_Trial(), _Trial(training=False, contiguous=False), _Trial(has_gate=False))
# These run at the first rank that the class accepts. Their extreme values magnify its own rounding.
_FURTHER_TRIALS = (
    _Trial(contiguous=False, gain=100.0, tolerance=1e-3),
    _Trial(training=False, has_own_eps=True, records_gradient=False, tolerance=1e-3),
)


def _results(
    subject: Subject, forward: Forward, recipe: Recipe, rank: int, trial: _Trial
) -> list[Any] | None:
    """The output, the gradients and the state after one call, or None if that fails."""
    eps = recipe.eps
    if isinstance(eps, str):
        eps = float(subject.settings[eps] or 1e-7) if trial.has_own_eps else EPS
    module = stand_in(subject, eps / EPS, trial.gain).train(trial.training)
    if subject.eps is not None and not trial.has_own_eps:
        setattr(module, subject.eps, EPS)
    x = example_input(subject, recipe.form, rank, eps)
    inputs = [x, 2 * trial.gain * noise(x.shape, 5)] if recipe.gate and trial.has_gate else [x]
    if not trial.contiguous:
        inputs = [_permuted(each, recipe) for each in inputs]
    leaves = [*(each.requires_grad_() for each in inputs), *module.parameters()]
    attributes = dict(vars(module))
    gradients: tuple[Tensor, ...] = ()
    try:
        with torch.set_grad_enabled(trial.records_gradient):
            y = forward(module, *inputs)
        if y.shape != x.shape:  # A weight that is meant for another rank has broadcast it.
            return None
        if trial.records_gradient:
            gradients = torch.autograd.grad(y, leaves, noise(y.shape, seed=1), allow_unused=True)
    except Exception:  # Another library's code, on an input that may not suit it.
        return None
    # A class that notes something on each call would no longer do so.
    writes = sum(attributes.get(name) is not value for name, value in vars(module).items())
    return [y.detach(), *gradients, *module.buffers(), torch.tensor(writes)]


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
    accepted: list[int] = []
    for rank in (*_USUAL_RANKS, *_OTHER_RANKS):
        trials = _TRIALS if accepted else (*_TRIALS, *_FURTHER_TRIALS)
        agrees = _agrees_at(rank, trials, ours, recipe, subject)
        if agrees:
            accepted.append(rank)
        elif agrees is False and rank in _USUAL_RANKS:
            return ()
    # In a matrix the channels are the last axis too, so that alone identifies no form.
    return () if accepted == [2] else tuple(accepted)


def _agrees_at(
    rank: int, trials: tuple[_Trial, ...], ours: Forward, recipe: Recipe, subject: Subject
) -> bool | None:
    """The result is None if the class refuses inputs of this rank."""
    for trial in trials:
        if not (trial.has_gate or recipe.gate):
            continue
        expected = _results(subject, subject.cls.forward, recipe, rank, trial)
        if expected is None:
            if trial is trials[0]:
                return None
            continue  # It may need its gate, or a layout that it can view.
        found = _results(subject, ours, recipe, rank, trial)
        if not (found and agree(found, expected, trial.tolerance)):
            return False
        if found[0].stride() != expected[0].stride():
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
