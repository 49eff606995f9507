"""A call under PyTorch's autograd: what its forward pass records, and its backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from ..._arrays.protocol import Arrays, Variables
from ..._backends.raw import RawArray
from ..._dispatch import cache
from ..._dispatch.binding import Binding, fallback_reason
from ..._dispatch.call import Call
from ..._dispatch.coefficients import RELAYED
from ..._dispatch.functions import Values
from ..._dispatch.request import RELAY
from ..._plan.operands import COEFFICIENTS, IN_SUM, STATISTIC_GRADIENTS, SUMMANDS
from ..._plan.problem import Problem
from ..._plan.saving import Saving
from ..._symbolic.sizes import Sizes, substitute
from .. import compat, tensors
from ..fallback.decomposition import Decomposition
from ..later import LaterPass, Retained
from ..recompute import recomputation
from ..relay import left_to_first_half
from . import moments_node, node


def recorded_forward(binding: Binding, call: Call) -> Variables:
    """Write `call.forward`, and then the step that attaches its outputs to autograd's graph."""
    tensors.check_out(call.problem.request, binding.examples)
    problem, routine = call.problem, call.routine
    # The guard makes sure that the same operands require a gradient in every call.
    wanted = tuple(name for name in problem.differentiable if binding.examples[name].requires_grad)
    if problem.request.half == "moments":
        return _recorded_moments(binding, call, tuple(filter(left_to_first_half, wanted)))
    saving = Saving(problem, wanted)
    recomputes = recomputation.begin(call) and saving.can_recompute
    momentum = binding.variables.get("momentum")
    arrays = call.forward(binding.arrays, momentum, keep_stats=True, checksum=recomputes)

    kept = {name: arrays[source] for name, source in saving.kept.items()}
    raw = {name: array for name, array in kept.items() if isinstance(array, RawArray)}
    retained = Retained({name: array for name, array in kept.items() if name not in raw}, raw)
    relayed = _relayed(binding, problem)
    own = tuple(name for name in wanted if not (relayed and left_to_first_half(name)))
    # Compiled autograd takes every input that requires a gradient to get one from this node.
    inputs = [
        arrays[name] if name in own or not relayed else None for name in problem.differentiable
    ]
    inputs += [routine.evaluate("{}[{}]", binding.variables[RELAY], i) for i in range(len(relayed))]
    node.attach(
        routine,
        inputs,
        y=arrays["y"],
        total=arrays.get("sum"),
        total_has_gradient=any(name in wanted for name in IN_SUM),
        saved=tuple(retained.saved.values()),
        held=retained.held(routine),
        backward=_Backward(call, retained, saving, own, relayed),
        wrapper=recomputation.wrapper(call, arrays, retained) if recomputes else (),
    )
    return arrays


def _recorded_moments(binding: Binding, call: Call, wanted: tuple[str, ...]) -> Variables:
    """The same for the first half of a call with coefficients."""
    problem, arrays = call.problem, call.forward(binding.arrays)
    # Even if no gradient here needs the collective in backward, one on another rank may.
    if problem.constant or not (wanted or problem.group):
        return arrays
    saving = Saving(problem, wanted)
    retained = Retained({name: arrays[name] for name in saving.kept}, {})
    backward = _Backward(call, retained, saving, wanted)
    saved, held = list(retained.saved.values()), retained.held(call.routine)
    inputs = [arrays[n] if n in wanted or not wanted else None for n in problem.differentiable]
    relay = moments_node.attach(call.routine, inputs, arrays, saved, held, backward)
    return arrays | {"relay": relay}


def _relayed(binding: Binding, problem: Problem) -> tuple[str, ...]:
    """What the call's backward pass is to hand to the node of a first half."""
    if RELAY not in binding.variables:
        return ()
    return RELAYED if problem.request.return_sum else RELAYED[:-1]


class _Backward(LaterPass):
    def __init__(
        self,
        forward: Call,
        retained: Retained,
        saving: Saving,
        wanted: tuple[str, ...],
        relayed: tuple[str, ...] = (),
    ) -> None:
        self.saving, self.wanted, self.saved = saving, wanted, tuple(retained.saved)
        self.relayed = relayed
        surrogates = () if "x" in self.saved else ("x",)
        is_first_half = forward.problem.request.half == "moments"
        incoming = (*COEFFICIENTS, *STATISTIC_GRADIENTS) if is_first_half else ()
        super().__init__(forward, (*surrogates, *self.saved, *incoming, "dy", "dsum"), retained)
        self.has_pre_gate = "pre_gate" in self.problem.specs
        self.latest: Callable[..., Any] = lambda values, options: None

    def run(self, values: Values) -> tuple[Any, ...]:
        if values[0] is None:  # It is `dy`, so no kernel runs.
            return self._first_call(values)
        has_input = "x" in self.saved
        if not has_input:  # The gradients do not depend on it, so a surrogate takes its place.
            values = (values[(*self.saved, "dy").index(self.saving.surrogate)], *values)
        if (found := cache.find_and_run(self, values, {})) is None:
            return self._first_call(values)
        if has_input:  # Otherwise its values are not the node's own.
            self.latest = found[0]
        return found[1]

    def traceable(self, held: Values) -> Any:
        problem = self.problem
        if problem.group is not None or problem.request.half or compat.missing_api_reason():
            return None
        from ..operators.compiled_autograd import TraceableBackward  # It defines the operators.

        sizes, *buffers = held
        statistics = {
            name: tensors.from_buffer(buffer, substitute(spec, sizes))
            for (name, spec), buffer in zip(self.raw.items(), buffers, strict=True)
        }
        return TraceableBackward(self.problem, sizes, self.saving, statistics, self.wanted)

    def _first_call(self, values: Values) -> tuple[Any, ...]:
        # From the end, because the saved tensors are left out if `dy` is None.
        given = dict(zip(self.keywords[::-1], values[::-1], strict=False))
        sizes, dsum = given["sizes"], given["dsum"]
        if given["dy"] is None:
            # Only the sum was used. Autograd fits its gradient to each operand's shape and dtype.
            shared = {name: dsum for name in SUMMANDS if name in self.wanted}
            return self._in_order(shared, {"dsum": dsum})

        arrays = self.tensors(given)
        reason = fallback_reason(arrays, self.backend)
        # Grad mode is on here only if the gradients are to be differentiated in turn.
        if reason is None and torch.is_grad_enabled():
            reason = "create_graph=True asks for a second one"
        if reason is not None:
            for name, spec in self.raw.items():
                arrays[name] = tensors.from_buffer(given[name], substitute(spec, sizes))
            return self._in_order(self._fall_back(arrays, sizes, reason), arrays)

        with self.binding(values, arrays) as (binding, variables, specs):
            call = binding.bind(self.problem)
            gradients = call.backward(variables, specs, self.wanted, share=True)
        return binding.run(self, f"{self.function}_backward", self._in_order(gradients, variables))

    def _fall_back(self, arrays: Arrays, sizes: Sizes, reason: str) -> Arrays:
        if self.problem.group is not None:
            raise RuntimeError(
                f"a norm with process_group has only a plain first derivative, but {reason}"
            )
        specs = {name: substitute(spec, sizes) for name, spec in self.problem.specs.items()}
        problem = Problem(substitute(self.problem.request, sizes), specs)
        return Decomposition(problem, arrays, wide=arrays["x"].is_cpu).gradients(self.wanted)

    def _in_order(self, gradients: dict[str, Any], arrays: dict[str, Any]) -> tuple[Any, ...]:
        """One for each argument of the autograd function, whose first is no tensor."""
        relayed = map(arrays.get, self.relayed)
        return None, *map(gradients.get, self.problem.differentiable), *relayed
