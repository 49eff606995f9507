"""Passes that run during backward, on what a forward call has kept for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._arrays.protocol import Arrays, Variables
from .._backends.raw import RawArray
from .._dispatch.binding import Binding
from .._dispatch.call import Call
from .._dispatch.functions import Arguments, Values
from .._plan.problem import Specs
from .._symbolic.routine import Routine

# How autograd's error begins if a saved tensor has changed.
MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class Retained(NamedTuple):
    """The forward routine's variables for what it keeps, by operand."""

    saved: Variables  # Tensors, which autograd saves.
    raw: dict[str, RawArray]

    def held(self, routine: Routine) -> tuple[Any, ...]:
        """What is kept beside the saved tensors: the symbolic sizes, and the raw arrays."""
        return routine.trace.symbols, *self.raw.values()


class LaterPass:
    """Base class of the backward and recompute passes.

    Each is cached apart from its forward pass, since its tensors may come with any strides. Its
    values are some named tensors, and then those of `Retained.held`.
    """

    def __init__(self, forward: Call, tensors: tuple[str, ...], retained: Retained) -> None:
        self.problem, self.backend = forward.problem, forward.executor.name
        self.recomputes = forward.executor.recomputes
        self.function = self.problem.request.function
        self.static, self.quotients = forward.routine.trace.static, forward.routine.trace.quotients
        self.raw = {name: array.spec for name, array in retained.raw.items()}
        self.names, self.keywords = tensors, (*tensors, "sizes", *self.raw)

    def tensors(self, given: Arguments) -> Arrays:
        """The tensors among the values, which are given by keyword."""
        return {name: given[name] for name in self.names if given.get(name) is not None}

    @contextmanager
    def binding(self, values: Values, arrays: Arrays) -> Iterator[tuple[Binding, Variables, Specs]]:
        """Begin a routine for such values. Give it, and each operand's variable and spec."""
        binding = Binding(self.keywords, values, {}, arrays, self.backend, self.static)
        binding.executor.recomputes = self.recomputes
        sizes, shape = binding.arguments.pop("sizes"), self.problem.norm.input_shape
        with binding.tracing():
            binding.guard.inherit(binding.variables["sizes"], sizes, self.quotients, shape)
            specs, variables = binding.guard_operands() | self.raw, dict(binding.arrays)
            for name, spec in self.raw.items():
                variables[name] = RawArray(binding.routine, binding.variables[name], spec)
            yield binding, variables, specs
