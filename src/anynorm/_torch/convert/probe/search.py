"""Finding out what a module computes, by running a copy of it and comparing with known formulas.

The name of a class proves nothing. Of the classes called RMSNorm, some add 1 to the weight, some
take groups, and some return only rstd.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...classes import Forward
from ..premises.premises import Premises, Setting, shared
from ..premises.reach import Reach, Unfollowable, is_plain
from .blueprints import Blueprint, Gate
from .branches import hidden_branch
from .dtype_trials import accepted_dtypes
from .forms import FORMS
from .isolation import DrawsRandomNumbers, Watcher, isolated
from .stand_ins import (
    EPS,
    WIDTHS,
    Subject,
    describe,
    example_input,
    has_only_widths,
    literal_eps,
    noise,
    permuted,
    resized,
    roles,
    settled_sizes,
    stand_in,
)
from .survey import surveyed

# A class that agrees at all these ranks is taken to treat every rank alike.
_USUAL_RANKS, _OTHER_RANKS = (4, 3), (5, 2)
_GATES = [
    Gate(keyword, activation)
    for keyword in ("gate", "pre_gate")
    for activation in ("silu", "sigmoid", "gelu", None)
]
_NO_FORMULA = "a probe found it to compute no formula that anynorm has"
_NUMBERS = (int, float)
_FOUND: dict[tuple[Any, ...], Blueprint | str] = {}


class Finding(NamedTuple):
    """A blueprint, and what must stay as it is for that to be right."""

    blueprint: Blueprint
    premises: Premises


def identify(module: nn.Module, at_own_width: bool = False) -> Finding | str:
    """The blueprint that reproduces the results, gradients, strides and dtypes of `module`.

    If there is none, the result is the reason. `at_own_width` is for classes that no test has seen,
    whose formula might change with the width.
    """
    subject = describe(module)
    if isinstance(subject, str):
        return subject
    try:
        reach = Reach(subject.cls, module, ignoring=["training"])  # The probe tries both modes.
    except Unfollowable as error:
        return str(error)
    before = Premises(reach.bindings.values(), reach.settings.values(), reach.patches)
    if reason := before.failure(module):
        return reason
    for setting in before.settings:
        if setting.expected is Tensor and setting.path[0] not in subject.tensors:
            return f"its {setting.path[0]} is a tensor"
    # One probe serves all the widths of a class, unless another setting may depend on the width.
    may_resize = has_only_widths(subject) and not at_own_width
    found = _probe(resized(subject), reach, may_survey=False) if may_resize else None
    if not isinstance(found, Blueprint):
        found = _probe(subject, reach, may_survey=True)
    if isinstance(found, str):
        return found
    if before.failure(module):
        return "its forward changes what it reads"
    # A weight or bias that is None and is never read must stay without effect if it is set later.
    if (found.weight,) not in reach.settings and _is_none(subject, found.weight):
        found = found._replace(weight=None)
    if (found.bias,) not in reach.settings and _is_none(subject, found.bias):
        found = found._replace(bias=None)
    free = {(name,): Setting((name,), "instance", types) for name, types in found.free_settings}
    settings = reach.settings | free | _measured_shapes(found, subject)
    return Finding(found, shared(Premises(before.bindings, settings.values())))


def _measured_shapes(blueprint: Blueprint, subject: Subject) -> dict[tuple[str, ...], Setting]:
    """A survey's axes and constants are right only for a weight and a bias of these shapes."""
    return {
        (name, "shape"): Setting((name, "shape"), "equal", torch.Size(shape))
        for name in (blueprint.weight, blueprint.bias)
        if blueprint.form.examples and name and (shape := subject.tensors[name].shape) is not None
    }


def _is_none(subject: Subject, name: str | None) -> bool:
    return name is not None and subject.tensors[name].shape is None


def _probe(subject: Subject, reach: Reach, may_survey: bool) -> Blueprint | str:
    # Any other setting matters only through the premises, which keep no part of a model alive.
    plain = {name: value for name, value in subject.settings.items() if is_plain(value)}
    others = [each for path, each in reach.settings.items() if path[0] not in WIDTHS]
    premises = shared(Premises(reach.bindings.values(), others))
    key = (subject.cls, premises, repr((plain, *subject[2:])), may_survey)
    if key not in _FOUND:
        try:
            with isolated():
                measured = surveyed(subject, reach.numbers()) if may_survey else ()
                candidates = itertools.chain(_candidates(subject), measured)
                _FOUND[key] = _search(candidates, subject, reach)
        except DrawsRandomNumbers:
            _FOUND[key] = "it draws random numbers"
    return _FOUND[key]


def agree(ours: list[Any], theirs: list[Any], tolerance: float = 1e-4) -> bool:
    """Whether two lists of tensors have the same shapes, Nones and, nearly, values."""
    return all(_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    a, b = a.double(), b.double()
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())


def _search(candidates: Iterable[Blueprint], subject: Subject, reach: Reach) -> Blueprint | str:
    """Try each candidate in turn."""
    for blueprint in candidates:
        if not (ranks := _matching_ranks(blueprint, subject)):
            continue
        if reason := _hidden_branch(blueprint, subject, ranks, reach):
            return reason
        watcher = Watcher()
        if not (dtypes := accepted_dtypes(blueprint, subject, ranks[0], watcher)):
            continue
        x = example_input(subject, blueprint.form, ranks[0])
        with _WideningMode():
            y = stand_in(subject).forward(x, *([x] if blueprint.gate else []))
        return blueprint._replace(
            ranks=None if ranks == (*_USUAL_RANKS, *_OTHER_RANKS) else ranks,
            dtypes=dtypes,
            follows_autocast=y.dtype == torch.float64,
            is_for_cpu=_asks_for_the_device(watcher.used, reach.words),
            free_settings=tuple(_free_settings(blueprint, subject, ranks[0])),
        )
    return _NO_FORMULA


def _hidden_branch(
    blueprint: Blueprint, subject: Subject, ranks: tuple[int, ...], reach: Reach
) -> str | None:
    for rank, training in itertools.product(ranks, (True, False)):
        x = example_input(subject, blueprint.form, rank)
        inputs = [x, x.clone()] if blueprint.gate else [x]
        module = stand_in(subject).train(training)
        if reason := hidden_branch(module, inputs, settled_sizes(subject), reach.functions):
            return reason
    return None


def _asks_for_the_device(used: set[str], words: set[str]) -> bool:
    """Merely to move a weight to the input's device, code needs to name no type of device."""
    names_a_type = "device" in used and not words.isdisjoint(("cpu", "cuda"))
    return names_a_type or not used.isdisjoint(("is_cpu", "is_cuda", "get_device"))


def _free_settings(
    blueprint: Blueprint, subject: Subject, rank: int
) -> Iterator[tuple[str, tuple[type, ...]]]:
    """The settings that programs change often, if the blueprint is right for other values too."""

    def agrees_with(name: str, value: Any, trial: _Trial) -> bool:
        changed = subject._replace(settings=subject.settings | {name: value})
        return bool(_agrees_at(rank, (trial,), blueprint, changed))

    has_number = isinstance(blueprint.eps, str) and isinstance(
        subject.settings[blueprint.eps], _NUMBERS
    )
    if has_number and agrees_with(str(blueprint.eps), 1e-12, _WITH_OWN_EPS):
        yield str(blueprint.eps), _NUMBERS
    has_momentum = blueprint.form.needs == "momentum"
    if has_momentum and all(agrees_with("momentum", each, _Trial()) for each in (None, 0.0, 0.7)):
        yield "momentum", (*_NUMBERS, type(None))


def _candidates(subject: Subject) -> Iterator[Blueprint]:
    """Each try takes milliseconds, so the likely blueprints come first."""
    present = subject.tensors.keys() | subject.settings.keys()
    forms = [form for form in FORMS if form.needs in present]
    forms += [form for form in FORMS if form.needs is None]
    gates = [*_GATES, None] if len(subject.arguments) > 1 else [None]
    # A class may have an attribute for eps, and still use a literal.
    attributes = [subject.eps, None] if subject.eps else [None]
    for attribute, (weight, bias), form in itertools.product(attributes, roles(subject), forms):
        eps = attribute or literal_eps(subject.cls, 1e-12 if form.is_l2 else 1e-5)
        shape = subject.tensors[weight].shape if weight else None
        offsets = (0.0, 1.0) if shape is not None else (0.0,)
        for offset, gate in itertools.product(offsets, gates if form.takes_gate else [None]):
            if eps is not None:
                operands = weight, bias, subject.tail, offset, gate, len(shape or ())
                yield Blueprint(form, subject.arguments, eps, *operands)


class _Trial(NamedTuple):
    """One call, on which a blueprint must agree with the class."""

    training: bool = True
    contiguous: bool = True
    has_gate: bool = True  # If the blueprint has one.
    has_own_eps: bool = False  # The module's own, in place of a large one.
    has_zeros: bool = False  # As its input, on which a class may avoid 0 / 0 in its own way.
    gain: float = 1.0  # The size of the weights and the gate. A large one reveals a clamp.
    records_gradient: bool = True
    tolerance: float = 1e-4
    # Of the outputs' Euclidean distance. An unbiased variance of 8,192 values changes it by 6e-5.
    output_tolerance: float = math.inf


_TRIALS = (
    _Trial(output_tolerance=3e-6),
    _Trial(training=False, contiguous=False),
    _Trial(has_gate=False),
)
_WITH_OWN_EPS = _Trial(training=False, has_own_eps=True, records_gradient=False, tolerance=1e-3)
# These run at the first rank that the class accepts. Their extreme values magnify its own rounding.
_FURTHER_TRIALS = (
    _Trial(contiguous=False, gain=100.0, tolerance=1e-3),
    _WITH_OWN_EPS,
    _Trial(has_own_eps=True, has_zeros=True, records_gradient=False, tolerance=1e-3),
)


def _results(
    subject: Subject, forward: Forward, blueprint: Blueprint, rank: int, trial: _Trial
) -> list[Any] | None:
    """The output, the gradients and the state after one call, or None if that fails."""
    eps = blueprint.eps
    if isinstance(eps, str):
        eps = float(subject.settings[eps] or 1e-7) if trial.has_own_eps else EPS
    eps = eps or 1e-7  # The size of the smallest values.
    module = stand_in(subject, eps / EPS, trial.gain).train(trial.training)
    if subject.eps is not None and not trial.has_own_eps:
        setattr(module, subject.eps, EPS)
    x = example_input(subject, blueprint.form, rank, eps)
    if trial.has_zeros:
        x.zero_()
    inputs = [x, 2 * trial.gain * noise(x.shape, 5)] if blueprint.gate and trial.has_gate else [x]
    if not trial.contiguous:
        inputs = [permuted(each, blueprint.form, blueprint.weight_rank) for each in inputs]
    leaves = [*(each.requires_grad_() for each in inputs), *module.parameters()]
    attributes = dict(vars(module))
    lists = {
        n: repr(v)
        for n, v in subject.settings.items()
        if isinstance(v, list | dict | set) and is_plain(v)
    }
    # A function mode would send our own forward to stock operators.
    watcher = Watcher() if forward is subject.cls.forward else contextlib.nullcontext()
    gradients: tuple[Tensor, ...] = ()
    try:
        with torch.set_grad_enabled(trial.records_gradient), watcher:
            y = forward(module, *inputs)
        if y.shape != x.shape:  # A weight that is meant for another rank has broadcast it.
            return None
        if trial.records_gradient:
            gradients = torch.autograd.grad(y, leaves, noise(y.shape, seed=1), allow_unused=True)
    except DrawsRandomNumbers:
        raise
    except Exception:  # Another library's code, on an input that may not suit it.
        return None
    # A class that notes something on each call would no longer do so.
    writes = sum(attributes.get(name) is not value for name, value in vars(module).items())
    writes += sum(repr(vars(module).get(name)) != before for name, before in lists.items())
    return [y.detach(), *gradients, *module.buffers(), torch.tensor(writes)]


def _matching_ranks(blueprint: Blueprint, subject: Subject) -> tuple[int, ...]:
    """The ranks of input at which `blueprint` agrees with the class. At the usual ones it must."""
    accepted: list[int] = []
    measured = [len(shape) for shape in blueprint.form.examples]
    for rank in measured or (*_USUAL_RANKS, *_OTHER_RANKS):
        trials = _TRIALS if accepted else (*_TRIALS, *_FURTHER_TRIALS)
        agrees = _agrees_at(rank, trials, blueprint, subject)
        if agrees:
            accepted.append(rank)
        elif agrees is False and rank in _USUAL_RANKS and not measured:
            return ()
    # In a matrix the channels are the last axis too, so that alone identifies no form.
    return () if accepted == [2] and not measured else tuple(accepted)


def _agrees_at(
    rank: int, trials: tuple[_Trial, ...], blueprint: Blueprint, subject: Subject
) -> bool | None:
    """The result is None if the class refuses inputs of this rank."""
    optional = (torch.float32, None)
    ours = blueprint.reference_forward(itertools.product([torch.float32], optional, optional))
    for trial in trials:
        if not (trial.has_gate or blueprint.gate):
            continue
        expected = _results(subject, subject.cls.forward, blueprint, rank, trial)
        if expected is None:
            if trial is trials[0]:
                return None
            continue  # It may need its gate, or a layout that it can view.
        if trial.has_zeros and expected[0].isnan().any():
            continue  # It has no eps.
        found = _results(subject, ours, blueprint, rank, trial)
        if not (found and agree(found, expected, trial.tolerance)):
            return False
        if (found[0] - expected[0]).norm() > trial.output_tolerance * expected[0].norm():
            return False
        if found[0].stride() != expected[0].stride():
            return False
    return True


class _WideningMode(torch.overrides.TorchFunctionMode):
    """Widens each norm function's result, as GPU autocast does, to see if a module casts back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_norm = func in (F.layer_norm, F.group_norm, F.batch_norm, F.rms_norm)
        return result.double() if is_norm else result
