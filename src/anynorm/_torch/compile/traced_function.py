"""A custom `autograd.Function` whose two passes Dynamo has made into graphs.

Dynamo's own operator holds the saved tensors in a closure. So it misses a write to one of them, and
hides them from checkpointing and from every other saved-tensor hook.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


@dataclass
class _Call:
    forward: GraphModule  # It returns the outputs, and the values that backward reads.
    backward: GraphModule  # It takes the outputs' gradients, and then those values.
    saved: Sequence[int]  # The places, among the values, of those given to `save_for_backward`.
    non_differentiable: Sequence[int]  # Places among the outputs.
    dirty: Sequence[int]
    values: Sequence[Any] = ()  # On their way from `forward` to `setup_context`.


def apply_traced(
    forward: GraphModule,
    backward: GraphModule,
    *operands: Any,
    saved_for_backward_idx: Sequence[int],
    non_differentiable_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
) -> Any:
    """It takes the arguments of Dynamo's operator."""
    call = _Call(forward, backward, saved_for_backward_idx, non_differentiable_idx, dirty_idx)
    return _Traced.apply(*operands, call)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        *operands, call = arguments
        output, call.values = call.forward.forward(*operands)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call = ctx.call = inputs[-1]
        outputs = output if isinstance(output, tuple | list) else (output,)
        ctx.mark_dirty(*(outputs[place] for place in call.dirty))
        ctx.mark_non_differentiable(*(outputs[place] for place in call.non_differentiable))
        ctx.save_for_backward(*(call.values[place] for place in call.saved))
        ctx.attributes = {}
        for place, kept in enumerate(call.values):
            if place not in call.saved:
                # Dynamo makes outputs of intermediates too. One would keep its own node alive.
                is_output = isinstance(kept, Tensor) and any(kept is each for each in outputs)
                ctx.attributes[place] = kept.detach() if is_output else kept
        call.values = ()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kept = ctx.attributes | dict(zip(ctx.call.saved, ctx.saved_tensors, strict=True))
        values = [kept[place] for place in sorted(kept)]
        return *ctx.call.backward.forward(*gradients, *values), None
