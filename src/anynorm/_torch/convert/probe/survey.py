"""Measuring a class that matches no listed form: its axes, its formula and its constants.

A survey only proposes. The trials in `search.py` decide, as they do for a listed form.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from .blueprints import Blueprint
from .formulas import (
    Axes,
    Divisor,
    EpsPlace,
    Formula,
    Geometry,
    default_eps,
    measured_form,
    response_scale,
)
from .isolation import DrawsRandomNumbers, Watcher
from .stand_ins import LARGEST_LITERAL_EPS, Subject, noise, roles, stand_in

_RANKS = (3, 4, 2, 5)
# The sizes of the axes that the module leaves free. They differ on every axis between the two
# shapes, which tells a constant from a function of the sizes.
_FREE_SIZES, _OTHER_FREE_SIZES = (3, 4, 3, 3, 4), (4, 3, 5, 4, 3)
# No eps matters at the first size, and any does at the second. Float32 holds their squares.
_HUGE, _MAGNITUDES = 1e15, (1e-15, 1e-12, 1e-9, 1e-6, 1e-4, 1e-2, 1.0, 1e3, 1e9)
_DEFAULT_EPS = (1e-5, 1e-12, 0.0)  # Those of PyTorch's functions, and none.
# It tells a biased variance from an unbiased one for up to 250,000 values.
_TOLERANCE = 2e-6
_LARGEST_WIDTH = 1 << 16
_CENTRINGS = ((True, True), (False, False), (False, True))


class _Sample(NamedTuple):
    """An input, and what the class has made of it."""

    x: Tensor
    y: Tensor


class _Site(NamedTuple):
    """What the class does at one rank."""

    geometry: Geometry
    weight: Tensor | None  # It broadcasts against the inputs.
    huge: list[_Sample]
    others: list[_Sample]


def surveyed(subject: Subject, numbers: Iterable[float]) -> Iterator[Blueprint]:
    """The blueprints that fit the class's outputs. `numbers` are those that its forward reads."""
    numbers = sorted({float(n) for n in numbers if 0 < n < math.inf})
    for weight, bias in roles(subject):
        module = _without_bias_and_tail(subject, bias)
        shapes = [subject.tensors[name].shape for name in (weight, bias) if name]
        shape = next((each for each in shapes if each is not None), None)
        gain = getattr(module, weight) if weight else None
        # A weight with many axes tells which rank the class is meant for.
        ranks = sorted(_RANKS, key=lambda rank: rank != len(shape or ()) or rank < 3)
        widths = _widths(subject, shape)
        sites = [site for rank in ranks if (site := _site(module, gain, widths, rank))]
        for eps, value in _eps_sources(subject, numbers):
            if found := _fit(sites, numbers, value):
                formula, offset, geometries = found
                operands = weight, bias, subject.tail, offset, None, len(shape or ())
                form = measured_form(formula, geometries)
                yield Blueprint(form, subject.arguments, eps, *operands)


def _without_bias_and_tail(subject: Subject, bias: str | None) -> nn.Module:
    """A bias would hide the small outputs, in which eps shows."""
    module = stand_in(subject).requires_grad_(False)
    if bias is not None and getattr(module, bias) is not None:
        getattr(module, bias).zero_()
    for name in subject.tail:
        module.add_module(name, nn.Identity())
    return module


def _eps_sources(subject: Subject, numbers: list[float]) -> Iterator[tuple[str | float, float]]:
    """What a blueprint may have as its eps, with the value."""
    if subject.eps is not None:
        value = subject.settings[subject.eps]
        yield subject.eps, default_eps(torch.float32) if value is None else float(value)
    literals = [each for each in numbers if each <= LARGEST_LITERAL_EPS]
    for value in dict.fromkeys((*literals, *_DEFAULT_EPS)):
        yield value, value


def _widths(subject: Subject, shape: tuple[int, ...] | None) -> list[tuple[int, ...]]:
    """The sizes that an input may have to have, in their order."""
    if of_weight := tuple(size for size in shape or () if size > 1):
        return [of_weight]
    values = [
        each if isinstance(each, tuple | list) else [each] for each in subject.settings.values()
    ]
    stated = [tuple(v) for v in values if v and all(type(n) is int and n > 1 for n in v)]
    return [(), *(each for each in stated if math.prod(each) <= _LARGEST_WIDTH)]


def _site(
    module: nn.Module, weight: Tensor | None, widths: list[tuple[int, ...]], rank: int
) -> _Site | None:
    """The result is None if the class takes no input of this rank, or reduces no axis of it."""
    for sizes in widths:
        for fixed in itertools.combinations(range(1, rank), len(sizes)):
            shape, other = (_shape(rank, fixed, sizes, f) for f in (_FREE_SIZES, _OTHER_FREE_SIZES))
            x = noise(shape, seed=0) + 0.5
            if (y := _output(module, x.clone().requires_grad_())) is None:
                continue
            inputs = [
                _HUGE * x,
                _HUGE * (noise(other, seed=1) - 0.5),
                *(m * x for m in _MAGNITUDES),
            ]
            outputs = [_output(module, each.clone()) for each in inputs]
            if any(each is None for each in outputs):
                continue
            samples = [_Sample(*pair) for pair in zip(inputs, outputs, strict=True)]  # type: ignore[arg-type]
            if not (reduced := _axes_of_influence(module, x)):
                return None
            if weight is not None and weight.numel() > 1:
                weight = weight.view([size if a in fixed else 1 for a, size in enumerate(shape)])
            elif weight is not None:
                weight = weight.view(())
            geometry = Geometry(shape, reduced, fixed, _order(module, x, y))
            return _Site(geometry, weight, samples[:2], samples[2:])
    return None


def _shape(
    rank: int, fixed: Axes, sizes: tuple[int, ...], free: tuple[int, ...]
) -> tuple[int, ...]:
    own, others = iter(sizes), iter(free)
    return tuple(next(own if axis in fixed else others) for axis in range(rank))


def _output(module: nn.Module, x: Tensor) -> Tensor | None:
    try:
        with Watcher():
            y: Any = module.forward(x)
    except DrawsRandomNumbers:
        raise
    except Exception:  # Another's code, on an input that may not suit it.
        return None
    return y if isinstance(y, Tensor) and (y.shape, y.dtype) == (x.shape, x.dtype) else None


def _axes_of_influence(module: nn.Module, x: Tensor) -> Axes:
    """The axes along which other inputs have an effect on the first output."""
    x = x.clone().requires_grad_()
    try:
        (gradient,) = torch.autograd.grad(module.forward(x.clone())[(0,) * x.dim()], x)
    except RuntimeError:  # It has no gradient.
        return ()
    return tuple(axis for axis in range(x.dim()) if gradient.movedim(axis, 0)[1:].any())


def _order(module: nn.Module, x: Tensor, y: Tensor) -> Axes | None:
    """The memory order of `y`, the result for `x`, or None if the class keeps its input's."""
    backwards = tuple(reversed(range(x.dim())))
    other = _output(module, x.permute(backwards).contiguous().permute(backwards))
    if y.is_contiguous() and other is not None and not other.is_contiguous():
        return None
    return tuple(sorted(range(y.dim()), key=y.stride, reverse=True))


def _fit(
    sites: list[_Site], numbers: list[float], eps: float
) -> tuple[Formula, float, tuple[Geometry, ...]] | None:
    """The first formula and weight offset that fit at some rank, and each rank where they do."""
    for site in sites:
        for formula, offset in _proposals(site, numbers, eps):
            fitting = [_geometry_if_fit(each, formula, offset, eps) for each in sites]
            if any(fitting):
                return formula, offset, tuple(filter(None, fitting))
    return None


def _proposals(site: _Site, numbers: list[float], eps: float) -> Iterator[tuple[Formula, float]]:
    """Huge values give the gain, whatever is done with eps. The simplest formulas come first."""
    constants = [(n**power, False) for n in numbers for power in (1, -1, 0.5, -0.5)]
    gains = [(1.0, False), (1.0, True), *constants]
    offsets = (0.0,) if site.weight is None else (0.0, 1.0)
    x, y = (each.double() for each in site.huge[0])
    count = _count(x, site.geometry.reduced)
    for centring, offset in itertools.product(_CENTRINGS, offsets):
        plain = _predicted(site, site.geometry, Formula(*centring), offset, x, 0.0)
        measured = float((plain * y).sum() / plain.square().sum())
        if not _are_close(measured * plain, y):
            continue
        for (gain, by_count), divisor in itertools.product(gains, get_args(Divisor)):
            formula = Formula(*centring, divisor, gain=gain, gains_root_of_count=by_count)
            expected = float(formula.scale(x.new_ones(()), count, 0.0))
            if not math.isclose(expected, measured, rel_tol=_TOLERANCE):
                continue
            for place, is_inside in itertools.product(get_args(EpsPlace), (False, True)):
                yield formula._replace(eps_place=place, is_gain_inside=is_inside), offset
    yield Formula(is_response=True), 0.0


def _geometry_if_fit(site: _Site, formula: Formula, offset: float, eps: float) -> Geometry | None:
    geometry = site.geometry
    if formula.is_response:
        # The channels have an effect on each other, but each has statistics of its own.
        pixels = tuple(axis for axis in geometry.reduced if axis not in geometry.fixed)
        if site.weight is None or len(geometry.fixed) != 1 or not pixels:
            return None
        geometry = geometry._replace(reduced=pixels)
    for x, y in (*site.others, *site.huge):
        if not _are_close(_predicted(site, geometry, formula, offset, x.double(), eps), y.double()):
            return None
    return geometry


def _predicted(
    site: _Site, geometry: Geometry, formula: Formula, offset: float, x: Tensor, eps: float
) -> Tensor:
    axes, weight = geometry.reduced, x.new_ones(()) if site.weight is None else site.weight.double()
    if formula.is_response:
        lengths = x.square().sum(axes, keepdim=True).sqrt()
        return x * response_scale(lengths, weight, geometry.fixed[0], eps)
    centered = x - x.mean(axes, keepdim=True) if formula.squares_about_mean else x
    scale = formula.scale(centered.square().mean(axes, keepdim=True), _count(x, axes), eps)
    return (centered if formula.subtracts_mean else x) * scale * (weight + offset)


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _are_close(predicted: Tensor, y: Tensor) -> bool:
    return bool((predicted - y).norm() < _TOLERANCE * y.norm())
