"""A call under PyTorch's autograd: what its forward pass records, and its backward pass."""

from typing import Any

import torch

from .._backends.raw import RawArray
from .._frameworks.protocol import Arrays, Variables
from .._frameworks.torch import autograd, tensors
from .._frameworks.torch.decomposition import Decomposition
from .._plan.operands import SUMMANDS
from .._plan.problem import Problem, Specs
from .._symbolic.sizes import Sizes, substitute
from . import cache
from .binding import Binding, fallback_reason
from .call import Call
from .functions import Values


def recorded_forward(binding: Binding, call: Call) -> Variables:
    """Write `call.forward`, and then the step that attaches its outputs to autograd's graph."""
    tensors.check_out(binding.examples)
    problem, routine = call.problem, call.routine
    arrays = call.forward(binding.arrays, binding.variables.get("momentum"), keep_stats=True)

    # The guard makes sure that the same operands require a gradient in every call.
    wanted = tuple(name for name in problem.differentiable if binding.examples[name].requires_grad)

    # For each operand of the backward pass, the array of the forward pass that is kept for it.
    available = arrays | {"output": arrays["y"]}
    saved = {name: available[name] for name in problem.kept_for_backward(wanted)}
    if problem.request.return_sum and "pre_add" in saved:
        # The caller holds the sum anyway, and it is one array to read in place of two.
        saved["x"] = arrays["sum"]
        del saved["pre_add"]

    raw = {name: array for name, array in saved.items() if isinstance(array, RawArray)}
    saved = {name: array for name, array in saved.items() if name not in raw}

    raw_specs = {name: array.spec for name, array in raw.items()}
    backward = _Backward if "x" in saved else _BackwardWithoutInput
    autograd.attach(
        routine,
        [arrays[name] for name in problem.differentiable],
        y=arrays["y"],
        total=arrays.get("sum"),
        total_has_gradient=any(name in wanted for name in SUMMANDS),
        saved=tuple(saved.values()),
        kept=(routine.trace.symbols, *raw.values()),
        backward=backward(call, tuple(saved), raw_specs, wanted),
    )
    return arrays


class _Backward:
    """It has cache entries of its own, since `dy` and the saved tensors may have any strides."""

    def __init__(
        self, forward: Call, saved: tuple[str, ...], raw: Specs, wanted: tuple[str, ...]
    ) -> None:
        """`saved` names the saved tensors, and `raw` describes the raw arrays that were kept."""
        self.problem, self.backend = forward.problem, forward.executor.name
        self.static, self.quotients = forward.routine.trace.static, forward.routine.trace.quotients
        self.keywords = (*saved, "dy", "dsum", "sizes", *raw)
        self.raw, self.wanted, self.function = raw, wanted, self.problem.request.function

    def run(self, values: Values) -> tuple[Any, ...]:
        return cache.try_run(self, values, {}) or self._first_call(values)

    def _first_call(self, values: Values) -> tuple[Any, ...]:
        # From the end, because the saved tensors are left out if `dy` is None.
        given = dict(zip(self.keywords[::-1], values[::-1], strict=False))
        sizes, dsum = given.pop("sizes"), given["dsum"]
        if given["dy"] is None:
            # Only the sum was used. Autograd fits its gradient to each operand's shape and dtype.
            return self._in_order({name: dsum for name in SUMMANDS if name in self.wanted})

        arrays = {
            name: given[name]
            for name in self.keywords
            if given.get(name) is not None and name not in self.raw
        }
        reason = fallback_reason(arrays, self.backend)
        # Grad mode is on here only if the gradients are to be differentiated in turn.
        if reason is None and torch.is_grad_enabled():
            reason = "create_graph=True asks for a second one"
        if reason is not None:
            for name, spec in self.raw.items():
                arrays[name] = tensors.from_buffer(given[name], substitute(spec, sizes))
            return self._in_order(self._fall_back(arrays, sizes, reason))

        problem = self.problem
        binding = Binding(self.keywords, values, {}, arrays, self.backend, self.static)
        with binding.tracing():
            shape = problem.norm.input_shape
            binding.guard.inherit(binding.variables["sizes"], sizes, self.quotients, shape)
            specs, variables = binding.guard_operands() | dict(self.raw), dict(binding.arrays)
            for name, spec in self.raw.items():
                variables[name] = RawArray(binding.routine, binding.variables[name], spec)
            gradients = binding.bind(problem).backward(variables, specs, self.wanted, share=True)
        return binding.run(self, f"{self.function}_backward", self._in_order(gradients))

    def _fall_back(self, arrays: Arrays, sizes: Sizes, reason: str) -> Arrays:
        if self.problem.group is not None:
            raise RuntimeError(
                f"a norm with process_group has only a plain first derivative, but {reason}"
            )
        specs = {name: substitute(spec, sizes) for name, spec in self.problem.specs.items()}
        problem = Problem(substitute(self.problem.request, sizes), specs)
        return Decomposition(problem, arrays, wide=arrays["x"].is_cpu).gradients(self.wanted)

    def _in_order(self, gradients: dict[str, Any]) -> tuple[Any, ...]:
        """One for each argument of the autograd function, whose first is no tensor."""
        return None, *map(gradients.get, self.problem.differentiable)


class _BackwardWithoutInput(_Backward):
    """For gradients that do not depend on the input. An array that is read anyway stands in."""

    def __init__(
        self, forward: Call, saved: tuple[str, ...], raw: Specs, wanted: tuple[str, ...]
    ) -> None:
        super().__init__(forward, ("x", *saved), raw, wanted)
        # Counted from the end, like the keywords.
        self.stand_in = self.keywords.index("output" if "output" in saved else "dy")
        self.stand_in -= len(self.keywords)

    def run(self, values: Values) -> tuple[Any, ...]:
        if values[0] is None:  # It is `dy`, so no kernel runs.
            return super().run(values)
        return super().run((values[self.stand_in], *values))
