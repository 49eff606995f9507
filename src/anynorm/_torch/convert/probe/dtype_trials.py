"""Finding the combinations of dtypes in which a class computes what it does in float32."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._plan.dtypes import FLOATS
from ...tensors import DTYPES
from .blueprints import Blueprint, Dtypes, Operands, Outcome
from .isolation import DrawsRandomNumbers, Watcher, autocast
from .stand_ins import EPS, Subject, example_input, noise, permuted, stand_in

_FLOATS = tuple(DTYPES[name] for name in FLOATS)
# A class may round to its operands' dtypes after each operator.
_TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.03}
# Squares beyond these leave the range of float16, where even the right formula may fail.
_LEAST_FLOAT16_VARIANCE, _LARGEST_FLOAT16_GAIN = 1e-6, 20.0


class _Call(NamedTuple):
    """The result of a forward, and for each input whether backward would read its own memory."""

    y: Tensor
    keeps: list[bool]


def accepted_dtypes(blueprint: Blueprint, subject: Subject, rank: int, watcher: Watcher) -> Dtypes:
    """What the class does in each combination of dtypes for which `blueprint` is right.

    A call in any other falls back to the stock forward, and gets its result or its error.
    """
    trials = {
        (has_own_eps, is_narrow): _Trial(blueprint, subject, rank, watcher, has_own_eps, is_narrow)
        for has_own_eps, is_narrow in itertools.product((False, True), repeat=2)
    }
    found = {}
    has_operand = any(
        subject.tensors[n].shape is not None for n in (blueprint.weight, blueprint.bias) if n
    )
    weights, gates = (_FLOATS if has_operand else (None,)), (None, *_FLOATS)
    for operands in itertools.product(_FLOATS, weights, gates if blueprint.gate else (None,)):
        is_narrow = torch.float16 in operands
        large, own = trials[False, is_narrow], trials[True, is_narrow]
        if (call := large.run(operands)) is None:
            continue
        # A class that needs a layout that it can view refuses the permuted input.
        strided_call = own.run(operands, is_permuted=True)
        small_call = strided_call or own.run(operands)
        if not (large.agrees(call, operands) and own.agrees(small_call, operands)):
            continue
        # Under autocast the class may accept more dtypes, which fall back to the stock forward.
        with autocast(True):
            cast = own.run(operands)
        is_same_dtype = cast is not None and cast.y.dtype == call.y.dtype
        found[operands] = Outcome(
            dtype=call.y.dtype,
            has_autocast_rule=not (is_same_dtype and own.agrees(cast, operands)),
            keeps_contiguous_input=call.keeps[0],
            keeps_permuted_input=strided_call is not None and strided_call.keeps[0],
            keeps_gate=all(call.keeps[1:]),
        )
    return tuple(found.items())


class _Trial:
    """One set of values on which eps matters, for a forward to run on in any dtypes.

    With the module's own eps it runs in eval mode. With a large one it trains, on large values.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        subject: Subject,
        rank: int,
        watcher: Watcher,
        has_own_eps: bool,
        is_narrow: bool,
    ) -> None:
        self._blueprint, self._subject, self._watcher = blueprint, subject, watcher
        self._has_own_eps = has_own_eps
        self._size = (blueprint.eps or 1e-7) if isinstance(blueprint.eps, float) else EPS
        if has_own_eps and isinstance(blueprint.eps, str):
            self._size = float(subject.settings[blueprint.eps] or 1e-7)
        if is_narrow:
            least = _LEAST_FLOAT16_VARIANCE ** (0.5 if blueprint.form.is_l2 else 1)
            self._size = max(self._size, least)
        gain = 1.0 if has_own_eps else _LARGEST_FLOAT16_GAIN if is_narrow else 1000.0
        x = example_input(subject, blueprint.form, rank, self._size, gain)
        if has_own_eps:  # The first sample is the one that is as small as eps.
            x[1:] = x[0].flip(-1)
        # Every dtype holds these values, or nearly, so only the class's own rounding differs.
        self._inputs = [each.bfloat16().float() for each in (x, noise(x.shape, 5))]
        self._modules: dict[torch.dtype | None, nn.Module] = {}
        self._expected: dict[Operands, Tensor | None] = {}

    def _module(self, dtype: torch.dtype | None) -> nn.Module:
        if dtype not in self._modules:
            module = stand_in(self._subject, self._size / EPS).train(not self._has_own_eps)
            if self._subject.eps is not None and not self._has_own_eps:
                setattr(module, self._subject.eps, EPS)
            self._modules[dtype] = module.bfloat16().to(dtype or torch.float32)
        return self._modules[dtype]

    def _arguments(self, operands: Operands) -> Iterator[Tensor]:
        for values, dtype in zip(self._inputs, (operands[0], operands[2]), strict=True):
            if dtype is not None:
                yield values.to(dtype, copy=True)

    def run(self, operands: Operands, is_permuted: bool = False) -> _Call | None:
        """The result is None if the class refuses the call."""
        module, inputs = self._module(operands[1]), list(self._arguments(operands))
        if is_permuted:
            inputs = [
                permuted(each, self._blueprint.form, self._blueprint.weight_rank) for each in inputs
            ]
        for each in inputs:
            each.requires_grad_()
        saved: list[Tensor] = []
        try:
            with torch.autograd.graph.saved_tensors_hooks(saved.append, _no_tensor), self._watcher:
                y = module.forward(*inputs)
        except DrawsRandomNumbers:
            raise
        except Exception:  # Another library's code, on an input that may not suit it.
            return None
        addresses = {each.untyped_storage().data_ptr() for each in saved}
        saved.clear()  # The graph holds the hook, so this list would be a part of a cycle.
        return _Call(y.detach(), [each.data_ptr() in addresses for each in inputs])

    def agrees(self, call: _Call | None, operands: Operands) -> bool:
        expected = self._expected_for(operands)
        if call is None or expected is None or call.y.shape != expected.shape:
            return False
        dtypes = (call.y.dtype, *filter(None, operands))
        tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)
        errors, sizes = ((call.y.double() - expected).flatten(1), expected.flatten(1))
        return bool((errors.norm(dim=1) <= tolerance * sizes.norm(dim=1)).all())

    def _expected_for(self, operands: Operands) -> Tensor | None:
        """The blueprint's result. Only an eps of None, the dtype's own, makes that vary."""
        x_dtype, weight_dtype, gate_dtype = operands
        eps = self._subject.settings.get(str(self._blueprint.eps), 0)
        if not (self._has_own_eps and eps is None):
            x_dtype = torch.float32
        key = x_dtype, weight_dtype and torch.float32, gate_dtype and torch.float32
        if key not in self._expected:
            forward = self._blueprint.reference_forward([key])
            try:
                with torch.no_grad():
                    y = forward(self._module(key[1]), *self._arguments(key)).double()
            except (LookupError, TypeError, ValueError):
                y = None
            self._expected[key] = y
        return self._expected[key]


def _no_tensor(packed: Any) -> Any:
    raise RuntimeError("a probe of dtypes runs no backward pass")
