"""The time that a stock model's norms and their neighbours take in a step.

Each call of a PyTorch function is timed, and so is each autograd node that the call has made. A
neighbour is what a kernel could fuse: an addition before a norm, or an addition or an activation
after it.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..convert.conversion import replacement
from ..convert.resemblance import resembles_a_norm
from .steps import Workload, tensors_in
from .timing import clock

_NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm", "normalize"}
_ADDITIONS = {"add", "iadd", "radd"}
_ACTIVATIONS = {
    *("relu", "relu6", "hardtanh", "leaky_relu", "prelu"),
    *("silu", "gelu", "hardswish", "sigmoid", "tanh"),
}


class Norm(NamedTuple):
    kind: str  # Its class's name, or its function's.
    name: str | None  # In the model. A function that is called outside a norm module has none.


class Shares(NamedTuple):
    """In seconds, forward and backward."""

    norms: dict[Norm, float]
    neighbours: float
    total: float  # Of all operators.


@dataclass
class _Operation:
    function: str
    norm: Norm | None = None  # The one that it is a part of.
    is_neighbour: bool = False
    leads_on: bool = False  # Whether what takes its result could be fused too.
    seconds: float = 0.0


def measure_shares(workload: Workload) -> Shares:
    """Run one step of the model."""
    with ExitStack() as node_hooks:
        recorder = _Recorder(partial(clock, workload.devices()), node_hooks)
        workload.step(partial(recorder.forward, workload.model))()
    norms: dict[Norm, float] = defaultdict(float)
    for operation in recorder.operations:
        if operation.norm:
            norms[operation.norm] += operation.seconds
    neighbours = sum(each.seconds for each in recorder.operations if each.is_neighbour)
    return Shares(dict(norms), neighbours, sum(each.seconds for each in recorder.operations))


def _is_norm(module: nn.Module) -> bool:
    """`convert` also takes blocks, which are no norms themselves."""
    if resembles_a_norm(module):
        return True
    return next(module.children(), None) is None and isinstance(replacement(module), type)


class _Recorder(TorchFunctionMode):
    def __init__(self, clock: Callable[[], float], node_hooks: ExitStack) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self._clock, self._node_hooks = clock, node_hooks
        self._open_norms: list[Norm] = []
        self._producers = WeakTensorKeyDictionary()
        self._timed_nodes: set[Any] = set()

    def forward(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, ScriptModule) and _is_norm(module):
                    enter = partial(self._enter, Norm(type(module).__name__, name))
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                output = model(*args, **kwargs)
        self._time_nodes(output, self._new_operation("backward"))
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = getattr(func, "__name__", "").strip("_")
        if function == "get":  # An attribute of a tensor.
            return func(*args, **kwargs or {})
        operands = list(tensors_in((args, kwargs)))
        # A custom autograd function is not seen here, and its node must not count as this call's.
        self._time_nodes(operands, self._new_operation("backward"))
        operation = self._new_operation(function)
        self._find_neighbours(operation, operands)
        start = self._clock()
        result = func(*args, **kwargs or {})
        operation.seconds += self._clock() - start
        self._time_nodes(result, operation)
        # Dropout in eval mode, for one, returns its operand, and separates nothing.
        is_no_op = function not in _ADDITIONS | _ACTIVATIONS and any(result is x for x in operands)
        if isinstance(result, Tensor) and not is_no_op:
            self._producers[result] = operation
        return result

    def _enter(self, norm: Norm, module: nn.Module, args: Any) -> None:
        self._time_nodes(args, self._new_operation("backward"))
        self._open_norms.append(norm)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._time_nodes(output, self._new_operation("backward"))
        del self._open_norms[-1:]

    def _new_operation(self, function: str) -> _Operation:
        norm = Norm(function, None) if function in _NORMS else None
        self.operations.append(_Operation(function, next(iter(self._open_norms), norm)))
        return self.operations[-1]

    def _find_neighbours(self, operation: _Operation, operands: list[Tensor]) -> None:
        producers = [self._producers[x] for x in operands if x in self._producers]
        if operation.norm:
            operation.leads_on = operation.function not in _ACTIVATIONS
            for producer in producers:
                producer.is_neighbour |= producer.function in _ADDITIONS and not producer.norm
        elif operation.function in _ADDITIONS | _ACTIVATIONS:
            operation.is_neighbour = any(producer.leads_on for producer in producers)
            operation.leads_on = operation.is_neighbour and operation.function in _ADDITIONS

    def _time_nodes(self, value: Any, operation: _Operation) -> None:
        """Charge `operation` for the nodes behind `value` that are not yet anyone's."""

        def start(*gradients: Any) -> None:
            operation.seconds -= self._clock()

        def stop(*gradients: Any) -> None:
            operation.seconds += self._clock()

        pending = [tensor.grad_fn for tensor in tensors_in(value)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._timed_nodes:
                self._timed_nodes.add(node)
                self._node_hooks.enter_context(node.register_prehook(start))
                self._node_hooks.enter_context(node.register_hook(stop))
                pending.extend(following for following, _ in node.next_functions)
