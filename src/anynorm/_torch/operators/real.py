"""The operators on real tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._dispatch import cache
from ..._dispatch.binding import Binding
from ..._dispatch.functions import Values
from ..._plan.saving import kept_input
from ..._plan.spec import dense
from .. import guards
from ..recompute import receipts
from .arguments import (
    BACKWARD_OPERANDS,
    FORWARD_OPERANDS,
    from_json,
    present,
    restore,
    result_names,
    wanted_names,
)


def forward(text: str, *operands: Any) -> Any:
    if (found := cache.try_run(text, operands, {})) is not None:
        return found
    binding = _bind(text, FORWARD_OPERANDS, operands)
    with binding.tracing():
        call = binding.call(*restore(text, binding.guard_operands()))
        arrays = binding.arrays
        if call.problem.frozen:
            arrays = arrays | {"running_mean": arrays["mean"], "running_var": arrays["var"]}
        recomputes = call.problem.request.recompute
        arrays = call.forward(arrays, checksum=recomputes)
        if recomputes:
            x = arrays[kept_input(call.problem)]
            arrays["y"] = call.routine.call(receipts.issue, arrays["y"], arrays["checksum"], x)
        names = result_names(call.problem, call.problem.request.return_stats)
        empty = dense((0,), call.problem.specs["x"].dtype)
        arrays |= {name: call.executor.allocate(empty) for name in names if name not in arrays}
    results = tuple(arrays[name] for name in names)
    return binding.run(text, call.problem.request.function, results)


def output(text: str, receipt: Tensor, *operands: Any) -> Tensor:
    if (y := receipts.take_output(receipt, operands[0])) is not None:
        return y
    return receipts.check(receipt, *_output_again(text, operands))


def _output_again(text: str, operands: Values) -> Any:
    owner = "output", text
    if (found := cache.try_run(owner, operands, {})) is not None:
        return found
    binding = _bind(text, FORWARD_OPERANDS, operands)
    with binding.tracing():
        specs = binding.guard_operands()
        call = binding.call(*restore(text, specs))
        made = call.output_again(binding.arrays, specs)
    return binding.run(owner, f"{call.problem.request.function}_recompute", made)


def backward(text: str, wanted: list[bool], *operands: Any) -> Any:
    owner = text, *wanted
    if (found := cache.try_run(owner, operands, {})) is not None:
        return found
    binding = _bind(text, BACKWARD_OPERANDS, operands)
    with binding.tracing():
        specs = binding.guard_operands()
        call = binding.call(*restore(text, specs))
        gradients = call.backward(binding.arrays, specs, wanted_names(wanted))
        results = call.routine.call(list, tuple(gradients.values()))
    return binding.run(owner, f"{call.problem.request.function}_backward", results)


def _bind(text: str, names: Sequence[str], operands: Values) -> Binding:
    arrays = present(names, operands)
    guards.check_allocated(arrays)
    return Binding(names, operands, {}, arrays, from_json(text).backend)
