"""Making a norm's output again in backward, from its input and statistics."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._arrays.protocol import Variables
from ..._dispatch import cache
from ..._dispatch.call import Call
from ..._dispatch.checksum import checksum
from ..._dispatch.functions import Values
from ..._plan.operands import PARAMETERS, STATISTICS
from .. import guards
from ..later import LaterPass, Retained
from . import hooks, switch


def recompute() -> AbstractContextManager[None]:
    """Keep no norm's output for backward, in the calls of this thread inside the `with` block.

    Whichever operator would have kept an output gets it made again during backward, from the input
    and the statistics that the norm keeps anyway. Gradients have the same bits. Only the forward
    pass need be inside the block. For a whole model, see `convert(model, recompute=True)`.

    A checksum proves that. An output that has been written to is kept, and a hidden write to a
    norm's input before backward raises an error.

    Returns:
        A context manager.

    Example:
        >>> import anynorm, torch
        >>> x, linear = torch.randn(64, 8, requires_grad=True), torch.nn.Linear(8, 8)
        >>> with anynorm.recompute():
        ...     y = linear(anynorm.layer_norm(x, 8, activation="gelu"))
        >>> y.sum().backward()
    """
    return switch.TracedBlock() if torch.compiler.is_dynamo_compiling() else hooks.Block()


def begin(call: Call) -> bool:
    """Write what comes before the forward pass, and tell whether `recompute` is on."""
    is_on = call.executor.recomputes = switch.state.is_on
    call.routine.require("{}.is_on is {}", switch.state, is_on)
    if is_on:
        call.routine.call(hooks.settle_finished_outputs)
    return is_on


def wrapper(call: Call, arrays: Variables, retained: Retained) -> tuple[Any, ...]:
    """The function that is to apply a call's autograd node, and the arguments that it takes first.

    The result is empty if the output is to be kept. `arrays` are those of the forward pass.
    """
    problem, routine = call.problem, call.routine
    # Without a saved `pre_add`, the saved input is the sum.
    names = [name for name in problem.differentiable if name != "pre_add" or name in retained.saved]
    large = [name for name in names if name not in PARAMETERS and problem.is_large(name)]
    small = [name for name in names if name not in large]
    if any(problem.specs[name].may_overlap_itself for name in small):
        return ()  # Its copy would not be expanded, and so might take another kernel.
    never_small = (*large, "mask", "segments", "count", *STATISTICS)
    shared = [name for name in retained.saved if name in never_small]
    extra = [name for name in large if name not in shared]
    again = _OutputAgain(call, (*small, *shared, *extra), retained)
    output = routine.call(
        hooks.Output,
        arrays["y"],
        arrays["checksum"],
        checksum,
        tuple(arrays[name] for name in small),
        {
            index: array
            for index, (name, array) in enumerate(retained.saved.items())
            if name in shared
        },
        tuple(arrays[name] for name in extra),
        routine.call(partial, again.run, retained.held(routine)),
    )
    return hooks.Output.attach, output


class _OutputAgain(LaterPass):
    def run(self, held: Values, *tensors: Tensor) -> tuple[Tensor, Any]:
        """The output, and its checksum."""
        values = (*tensors, *held)
        return cache.try_run(self, values, {}) or self._first_call(values)

    def _first_call(self, values: Values) -> tuple[Tensor, Any]:
        # There is no fallback, whatever is watching: stock operators would give other bits.
        arrays = self.tensors(dict(zip(self.keywords, values, strict=True)))
        guards.check_allocated(arrays)
        with self.binding(values, arrays) as (binding, variables, specs):
            made = binding.bind(self.problem).output_again(variables, specs)
        return binding.run(self, f"{self.function}_recompute", made)
