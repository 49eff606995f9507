"""Guards: the tests of whether a call's arguments fit an entry of the cache.

A guard is the first part of a routine. It also reads the symbolic sizes from the arguments. For
`rms_norm(x, (576,), weight)` with a contiguous NumPy array of two axes, it says in short:

    x, normalized_shape, weight, eps = values
    if not (eps is None and type(x) is ndarray and x.dtype == float32): return None
    n0, n1 = x.shape
    if not (n0 >= 2 and n1 >= 2 and x.strides == (4 * n1, 4)): return None
    if not (weight.shape == (n1,) and normalized_shape == (n1,)): return None

So one guard admits every size, as long as the layout and the axes of size 1 stay the same. It keeps
none of the example's arrays alive.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._arrays.protocol import Arrays, Description, Framework, Variables
from .._plan import activations
from .._plan.programs import Program
from .._plan.spec import Shape, TensorSpec, dense
from .._symbolic.routine import Routine, Variable
from .._symbolic.sizes import Quotients, Sizes

_IMMUTABLE = (int, float, str, np.number, np.bool_, np.dtype, type)


class Guard:
    """Writes the guard of a routine, from the arguments of one example call."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self.trace = routine, routine.trace
        self._input_shape: Shape | None = None
        self._gaps: list[Any] = []  # The symbols for strides that no size explains.

    def inherit(self, variable: Variable, sizes: Sizes, quotients: Quotients, shape: Shape) -> None:
        """Go on from the symbols of an earlier routine, whose input had `shape`.

        `variable` holds their values, which in the example are `sizes`.
        """
        self.trace.inherit(quotients, variable.name, sizes)
        self._input_shape = shape

    def require_type(self, variable: Variable, example: Any) -> None:
        self.routine.require("type({}) is {}", variable, type(example))

    def require_value(self, variable: Variable, example: Any) -> None:
        """Require the very value `example`, which must be `is_plain`, with the same type.

        Types count because 2.0 equals 2, but is refused as a size.
        """
        if example is None or isinstance(example, bool):
            self.routine.require("{} is {}", variable, example)
            return
        self.require_type(variable, example)
        if isinstance(example, tuple | list):
            items = self.routine.unpack(len(example), "{}", variable)
            for item, value in zip(items, example, strict=True):
                self.require_value(item, value)
            return
        self.routine.require("{} == {}", variable, example)
        if isinstance(example, float | np.floating) and example == 0:  # It equals -0.0 too.
            sign = math.copysign(1, example)
            self.routine.require("{}(1, {}) == {}", math.copysign, variable, sign)

    def activation(self, keyword: str, variable: Variable, example: Program) -> Any:
        """Require a function with the formula `example`. Give that, with symbols as constants."""
        if activations.beyond_float32(example):  # Whether it is refused depends on the call.
            self.routine.require("{}({}, {}) == {}", activations.trace, variable, keyword, example)
            return example
        found = self.routine.read("{}({})", _Constants(keyword, example).read, variable)
        self.routine.require("{} is not None", found)
        # Even the example may fail that test, and then runs with the constants that it had first.
        found = self.routine.read("{} or {}", found, example.constants)
        return example.with_values(
            self.trace.real(f"{found.name}[{index}][1]", value)
            for index, (_, value) in enumerate(example.constants)
        )

    def arrays(
        self,
        framework: Framework,
        variables: Variables,
        examples: Arrays,
        descriptions: dict[str, Description],
    ) -> dict[str, TensorSpec]:
        """Require arrays like the examples, and return their specs with symbolic sizes."""
        for name, example in examples.items():
            self.require_type(variables[name], example)
        framework.require_alike(self.routine, {variables[n]: each for n, each in examples.items()})
        specs = {}
        for name, (spec, _, readable) in descriptions.items():
            variable = variables[name]
            is_vector = framework.is_fixed_vector(examples[name])
            if self._input_shape is None:
                shape = self._input_shape = self._own_shape(variable, spec.shape)
            else:
                shape = self._related_shape(variable, spec.shape)
                if is_vector:
                    self.routine.require(f"{framework.LENGTH} == {{}}", variable, *shape)
                else:
                    self.routine.require("{}.shape == {}", variable, shape)
            if is_vector or not readable:
                specs[name] = dense(shape, spec.dtype)
            else:
                actual = self.routine.read(framework.STRIDES, variable)
                strides = self._strides(actual, framework.stride_unit(spec.dtype), spec, shape)
                specs[name] = TensorSpec(shape, strides, spec.dtype)
        return specs

    def integer(self, variable: Variable, example: int) -> Any:
        """An argument that is a size of its own, as `num_groups` is."""
        self.require_type(variable, example)
        return self._size(variable, example)

    def trailing_sizes(self, variable: Variable, example: int | Sequence[int]) -> Shape:
        """An argument that repeats the input's last sizes, as `normalized_shape` does."""
        if isinstance(example, int):
            items, example = [variable], [example]
        else:
            self.require_type(variable, example)
            items = self.routine.unpack(len(example), "{}", variable)
        sizes = self._matched(tuple(example))
        for item, size in zip(items, sizes, strict=True):
            self.routine.require("type({0}) is int and {0} == {1}", item, size)
        return sizes

    def _size(self, variable: Variable, example: int) -> Any:
        if self.trace.is_symbolic(example):
            return self.trace.symbol(variable.name, example)
        self.routine.require("{} == {}", variable, example)
        return example

    def _own_shape(self, variable: Variable, example: Shape) -> Shape:
        """Each axis of the input gets a symbol of its own, even if two happen to be equal."""
        lengths = self.routine.unpack(len(example), "{}.shape", variable)
        return tuple(map(self._size, lengths, example))

    def _related_shape(self, variable: Variable, example: Shape) -> Shape:
        shape = list(self._matched(example))
        for axis, size in enumerate(shape):
            if isinstance(size, int) and self.trace.is_symbolic(size):
                shape[axis] = self._size(self.routine.read("{}.shape[{}]", variable, axis), size)
        return tuple(shape)

    def _matched(self, example: Shape) -> Shape:
        """The sizes, each replaced by that of an equal axis of the input if there is one.

        The axis that broadcasting would pair it with comes first. After a wrong guess the checks
        add a condition that the two axes are equal, so other sizes get a second entry.
        """
        own, sizes = self._input_shape or (), []
        for axis, size in enumerate(example, start=len(own) - len(example)):
            sizes.append(next(self._with_value(size, [*own[axis : axis + 1], *own]), size))
        return tuple(sizes)

    def _strides(self, actual: Variable, unit: int, example: TensorSpec, shape: Shape) -> Shape:
        """Most strides are a smaller one times its axis's size. Any other gets a symbol."""
        strides, known = list(example.strides), [*self._gaps]
        for axis in sorted(range(len(shape)), key=lambda axis: abs(example.strides[axis])):
            sign, step = -1 if strides[axis] < 0 else 1, abs(strides[axis])
            if self.trace.is_symbolic(step):
                found = next(self._with_value(step, known), None)
                if found is None:
                    gap = self.routine.read("{}[{}] // {}", actual, axis, sign * unit)
                    self._gaps.append(found := self._size(gap, step))
                step, strides[axis] = found, sign * found
            known = [step * shape[axis], step, *known]
        self.routine.require("{} == {}", actual, tuple(stride * unit for stride in strides))
        return tuple(strides)

    def _with_value(self, example: int, candidates: Iterable[Any]) -> Iterator[Any]:
        return (size for size in candidates if self.trace.example(size) == example)


class _Constants:
    """Reads the constants of an activation function, if it is like `example` in all else.

    As a rule they are those of the last call. Seeing that takes half the time of reading them.
    """

    def __init__(self, keyword: str, example: Program) -> None:
        self.keyword, self.example = keyword, example
        self.last: tuple[str, tuple[Any, ...] | None] = "", None

    def read(self, function: Any) -> tuple[Any, ...] | None:
        recording = activations.record(function, self.keyword)
        text = repr(recording)  # In text, NaN equals itself and -0.0 differs from 0.0.
        last_text, constants = self.last
        if text != last_text:
            program = activations.trace(activations.replay(recording), self.keyword)
            fits = program.steps == self.example.steps and not activations.beyond_float32(program)
            constants = program.constants if fits else None
            self.last = text, constants
        return constants


def is_plain(value: Any) -> bool:
    """Whether a guard can compare against `value`, or against a list's items, as they are."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, _IMMUTABLE)
