"""One step of any model: its forward pass, and its backward pass if it trains."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import tree_leaves
from ..report.borrowing import copy_of


class Step(NamedTuple):
    """Only `run` is timed. `prepare` gives its arguments, anew for each call."""

    run: Callable[..., Any]
    prepare: Callable[[], tuple[Any, ...]] = tuple

    def __call__(self) -> Any:
        return self.run(*self.prepare())


class Workload:
    """A model with its inputs. It trains if it is in training mode and gradients are recorded."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.model, self._inputs, self._keywords = model, inputs, keywords
        self.records_gradients = model.training and torch.is_grad_enabled()
        self.has_run_backward = False
        self._parameters = list(model.parameters())
        self._own = {id(each): each for each in (*model.modules(), *self._parameters)}
        self._output_gradients: dict[int, Tensor] = {}

    def step(self, forward: Callable[..., Any]) -> Step:
        """A step that calls `forward` in the model's place, and returns the output."""

        def run(args: list[Any], kwargs: dict[str, Any]) -> Any:
            try:
                with torch.set_grad_enabled(self.records_gradients):
                    output = forward(*args, **kwargs)
                if self.records_gradients:
                    self._backward(output)
                return output
            finally:
                for parameter in self._parameters if self.records_gradients else ():
                    parameter.grad = None

        return Step(run, self._fresh_inputs)

    def devices(self) -> set[torch.device]:
        """Those of the model and its inputs, apart from the CPU."""
        inputs = tensors_in((self._inputs, self._keywords))
        tensors = (*self._parameters, *self.model.buffers(), *inputs)
        return {each.device for each in tensors if each.device.type not in ("cpu", "meta")}

    def _fresh_inputs(self) -> tuple[list[Any], dict[str, Any]]:
        """A model may write to its input, or fill a cache that it is given."""
        torch.clear_autocast_cache()  # As the end of each real step's autocast block does.
        memo = dict(self._own)
        args = [copy_of(value, memo) for value in self._inputs]
        return args, {name: copy_of(value, memo) for name, value in self._keywords.items()}

    def _backward(self, output: Any) -> None:
        if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            output = output["loss"]
        if tracked := [y for y in tensors_in(output) if y.requires_grad]:
            gradients = [self._gradient(index, y) for index, y in enumerate(tracked)]
            torch.autograd.backward(tracked, gradients)
            self.has_run_backward = True

    def _gradient(self, index: int, y: Tensor) -> Tensor:
        """It is random, because a norm turns a constant one into zeros and denormal numbers."""
        known = self._output_gradients.get(index)
        if known is None or y.is_nested or (known.shape, known.dtype) != (y.shape, y.dtype):
            known = self._output_gradients[index] = torch.randn_like(y)
        return known


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in containers, and in the attributes of objects such as dataclasses."""
    if isinstance(value, Tensor):
        yield value
        return
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif not callable(leaf) and depth:  # Objects may refer to each other in a cycle.
            yield from tensors_in(_contents(leaf), depth - 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
    return [getattr(value, name, None) for name in names]
