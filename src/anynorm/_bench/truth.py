"""A case's results in float64, against which every contender is checked.

The reference is slow, so a large case is cut into pieces of whole statistics, and only the first
and the last are compared. A gradient that sums over all the pieces is computed from all of them.
"""

from dataclasses import dataclass, replace
from math import prod, sqrt

import ml_dtypes
import numpy as np

from .._plan.dtypes import QUANTIZED
from .._plan.operands import GATES
from ..testing import assert_close
from .cases import Case
from .contender import dequantized
from .data import Arrays, dtype_of, inputs
from .ours import forward, numpy_step

PIECE_VALUES = 1 << 19
_KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "prelu": [0]}


@dataclass(frozen=True)
class Sample:
    """What a contender must know to have its results checked."""

    case: Case
    pieces: list[slice]
    # For each piece, where z is near a kink of the activation. Either one-sided derivative is
    # right there, so dy is set to zero at those positions.
    kinks: list[tuple[slice, np.ndarray]]

    def inputs(self) -> Arrays:
        arrays = inputs(self.case)
        for piece, near in self.kinks:
            _cut(self.case, "dy", arrays["dy"], piece)[near] = 0
        return arrays

    def of(self, results: Arrays) -> Arrays:
        results = dequantized(results)
        parts = [{n: _cut(self.case, n, a, p) for n, a in results.items()} for p in self.pieces]
        return _joined(self.case, parts)


class Truth:
    def __init__(self, case: Case) -> None:
        self.case, arrays, pieces = case, inputs(case), _pieces(case)
        large = prod(_piece_case(case, pieces[0]).shape) > PIECE_VALUES
        checked = pieces[-1:] if large or len(pieces) == 1 else [pieces[0], pieces[-1]]
        self.sample = Sample(case, checked, [])
        summed = [f"d{name}" for name in case.leaves if _axis(case, name) is None]
        # At that size they would take minutes in all, and the listed case has checked them.
        unchecked, summed = (summed, []) if case.size == "filled" else ([], summed)
        totals, parts = dict.fromkeys(summed, np.zeros(())), []
        for piece in pieces if summed else checked:
            results = self._evaluate(arrays, piece)
            totals = {name: total + results[name] for name, total in totals.items()}
            if piece in checked:
                parts.append(results)
        self.expected = _joined(case, parts) | totals
        for name in unchecked:
            del self.expected[name]
        terms = self.sample.of({n: arrays[n] for n in ("weight", "residual") if n in arrays})
        self._largest_term = max((float(abs(each).max()) for each in terms.values()), default=1)
        if "gate" in arrays:
            self._largest_term *= float(abs(arrays["gate"]).max())

    def error(self, results: Arrays) -> float:
        """The largest difference, relative to the greater of `_scale` and the largest value."""
        errors = [
            abs(results[name].astype(np.float64) - want).max()
            / max(abs(want).max(), self._scale(name))
            for name, want in self.expected.items()
        ]
        return float(np.max(errors))

    @property
    def tolerance(self) -> float:
        """The error above which a peer counts as wrong. It is loose, so imprecise peers compete."""
        return 0.25 if dtype_of(self.case.dtype).itemsize == 2 else 0.01

    def assert_promise(self, results: Arrays) -> None:
        """Hold anynorm to its own accuracy promise."""
        for name, want in self.expected.items():
            if name == "y" and self.case.quantized:
                _assert_within_half_a_step(results[name], want, self.case.quantized)
                continue
            assert_close(results[name], want, scale=self._scale(name), gradient=name[0] == "d")

    def _scale(self, name: str) -> float:
        """The size of the terms that a result is a sum of. They may cancel in it."""
        if name[0] != "d":
            return self._largest_term
        return sqrt(prod(self.case.shape) / prod(self.case.operands[name[1:]]))

    def _evaluate(self, arrays: Arrays, piece: slice) -> Arrays:
        case, dtype = _piece_case(self.case, piece), dtype_of(self.case.dtype)
        case = replace(case, fused=tuple(word for word in case.fused if word != case.quantized))
        t = {n: np.array(_cut(case, n, a, piece), np.float64, order="C") for n, a in arrays.items()}
        if "pre_add" in t:
            # The sum is rounded to the case's dtype, which a float64 call would not do.
            t["x"] = (t["x"] + t["pre_add"]).astype(dtype).astype(np.float64) - t["pre_add"]
        if case.backward and case.activation in _KINKS:
            linear = replace(case, fused=tuple(set(case.fused) - {case.activation}))
            spare = t | {name: t[name].copy() for name in case.updated}
            spare.pop("gate", None)
            z = forward(linear, spare, backend="reference")()
            z = z[0] if case.returns_sum else z
            margin = max(8 * float(ml_dtypes.finfo(dtype).eps), 4e-3)
            near = np.any([abs(z - kink) < margin for kink in _KINKS[case.activation]], axis=0)
            t["dy"][near] = 0
            self.sample.kinks.append((piece, near))
        step = numpy_step(case, t, backend="reference")
        return step.read(step.run())


def _assert_within_half_a_step(found: np.ndarray, exact: np.ndarray, dtype: str) -> None:
    limits = QUANTIZED[dtype]
    step = abs(exact).max(axis=-1, keepdims=True) / limits.most
    if limits.mantissa is not None:
        step = np.maximum(abs(exact), step * 2.0**limits.least_exponent) / 2**limits.mantissa
    if not (abs(found - exact) <= 0.501 * step).all():
        raise AssertionError(f"y is more than half a step of {dtype} off")


def _axis(case: Case, name: str) -> int | None:
    """The axis along which an operand or a result is cut, if it is."""
    name = name.removeprefix("d")
    if name in ("x", "y", "sum", "residual", "pre_add", *GATES):
        return len(case.shape) - 2 if case.by_row else 1
    return None if case.by_row or name == "slope" else 0


def _pieces(case: Case) -> list[slice]:
    size = case.shape[-2 if case.by_row else 1]
    unit = size // (case.groups or size)
    step = unit * max(PIECE_VALUES // (prod(case.shape) // size * unit), 1)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _piece_case(case: Case, piece: slice) -> Case:
    shape, size = list(case.shape), piece.stop - piece.start
    shape[-2 if case.by_row else 1] = size
    groups = case.groups and case.groups * size // case.channels
    return replace(case, shape=tuple(shape), groups=groups)


def _cut(case: Case, name: str, array: np.ndarray, piece: slice) -> np.ndarray:
    axis = _axis(case, name)
    return array if axis is None else array[(*[slice(None)] * axis, piece)]


def _joined(case: Case, parts: list[Arrays]) -> Arrays:
    axes = {name: _axis(case, name) for name in parts[0]}
    return {
        name: parts[0][name].copy()
        if axis is None
        else np.concatenate([part[name] for part in parts], axis)
        for name, axis in axes.items()
    }
