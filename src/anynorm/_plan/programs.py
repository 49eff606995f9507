"""Straight-line programs of scalar operations, and the tracer that records them from Python."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Rational, Real
from typing import Any, NamedTuple

COMPARISONS = ("lt", "le")

_FLOAT64_MAX = sys.float_info.max


class Instruction(NamedTuple):
    """One operation of a program.

    The argument of `input` is a name. That of `constant` is the `repr` of a float: unlike the float
    itself, it equals itself when it is NaN, and tells -0.0 from 0.0.

    The other operations are add, sub, mul, div, neg, lt, le, where, maximum, minimum, exp, tanh,
    sigmoid and erf, and their arguments are the indices of earlier instructions. `maximum` and
    `minimum` give NaN if either argument is NaN.
    """

    op: str
    args: tuple[Any, ...]


class Program(NamedTuple):
    """Holds only tuples, strings and finite numbers, so it can be hashed and written as JSON."""

    steps: tuple[Instruction, ...]
    results: tuple[int, ...]
    # The inputs that stand for constants of a user's function, by name. A kernel is compiled
    # without their values, and gets those at run time. In a routine they are symbols.
    constants: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Program":
        """Rebuild a program from `json.loads(json.dumps(program))`."""
        steps, results, constants = data
        instructions = tuple(Instruction(op, tuple(args)) for op, args in steps)
        return cls(instructions, tuple(results), tuple(map(tuple, constants)))

    @property
    def constant_names(self) -> list[str]:
        return [name for name, _ in self.constants]

    def with_values(self, values: Iterable[Any]) -> "Program":
        """The same program, with other values for its `constants`."""
        return self._replace(constants=tuple(zip(self.constant_names, values, strict=True)))

    def without_values(self) -> "Program":
        return self.with_values([None] * len(self.constants))

    def with_constants_as_inputs(self, prefix: str) -> "Program":
        """Zeros, infinities and NaN stay as they are: they are few, and special to kernels."""
        steps, constants = list(self.steps), list[tuple[str, float]]()
        for index, (op, args) in enumerate(self.steps):
            if op == "constant" and 0 < abs(value := float(args[0])) < math.inf:
                name = f"{prefix}_{len(constants)}"
                steps[index] = Instruction("input", (name,))
                constants.append((name, value))
        return Program(tuple(steps), self.results, tuple(constants))

    def run(self, ops: Mapping[str, Callable[..., Any]], **inputs: Any) -> list[Any]:
        """Evaluate with `ops[name](*arguments)`, where `ops["constant"]` takes a float.

        The `inputs` may give any of the `constants` too, in place of the program's own value.
        """
        for name, value in self.constants:
            if name not in inputs:
                inputs[name] = ops["constant"](value)
        values: list[Any] = []
        for op, args in self.steps:
            if op == "input":
                values.append(inputs[args[0]])
            elif op == "constant":
                values.append(ops[op](float(args[0])))
            else:
                values.append(ops[op](*(values[arg] for arg in args)))
        return [values[result] for result in self.results]


class LimitError(ValueError):
    """A traced function has too many operations, or too large a constant."""


class Tape:
    """The operations that traced code has performed, in order. TorchDynamo can trace this class."""

    def __init__(self, max_operations: int | None = None) -> None:
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self._operations = 0
        self._max_operations = max_operations

    def input(self, name: str) -> "Node":
        return self._append("input", (name,))

    def node(self, value: Any) -> "Node":
        """`value` itself if it is traced, or a constant if it is a number."""
        if isinstance(value, Node) and value.tape is self:
            return value
        if not isinstance(value, Real) or isinstance(value, bool):
            raise TypeError(f"{value!r} is neither a number nor computed from z with m")
        if _overflows_float64(value):
            raise LimitError(f"a constant is beyond {_FLOAT64_MAX:.4g}, the largest float64")
        return self._append("constant", (float(value),))

    def apply(self, op: str, *args: Any) -> "Node":
        self._operations += 1
        if self._max_operations is not None and self._operations > self._max_operations:
            raise LimitError(f"it has more than the limit of {self._max_operations} operations")
        nodes = [self.node(arg) for arg in args]
        for position, node in enumerate(nodes):
            if node.is_condition != (op == "where" and position == 0):
                raise TypeError("a comparison must be the first argument of m.where, and only that")
        return self._append(op, tuple([node.index for node in nodes]))

    def replay(self, steps: Sequence[tuple[str, tuple[Any, ...]]]) -> list["Node"]:
        """Append the steps of a program or of another tape, and return the node of each."""
        nodes: list[Node] = []
        for op, args in steps:
            if op == "input":
                nodes.append(self.input(args[0]))
            elif op == "constant":
                nodes.append(self.node(float(args[0])))
            else:
                nodes.append(self.apply(op, *(nodes[arg] for arg in args)))
        return nodes

    def program(self, *results: "Node") -> Program:
        """The steps that `results` depend on, depth first, with common subexpressions merged."""
        distinct: dict[Instruction, int] = {}
        renumbered: dict[int, int] = {}
        stack = [result.index for result in reversed(results)]
        while stack:
            op, args = self.steps[stack[-1]]
            if op == "constant":
                args = (repr(args[0]),)
            elif op != "input":
                if missing := [arg for arg in args if arg not in renumbered]:
                    stack.extend(reversed(missing))
                    continue
                args = tuple([renumbered[arg] for arg in args])
            renumbered[stack.pop()] = distinct.setdefault(Instruction(op, args), len(distinct))
        return Program(tuple(distinct), tuple(renumbered[result.index] for result in results))

    def _append(self, op: str, args: tuple[Any, ...]) -> "Node":
        self.steps.append((op, args))
        return Node(self, len(self.steps) - 1, op in COMPARISONS)


def _overflows_float64(number: Any) -> bool:
    is_exact = isinstance(number, Rational)  # Integers and fractions, which have no bound.
    return is_exact and not -_FLOAT64_MAX <= number <= _FLOAT64_MAX


def _binary(op: str, swap: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda a, b: a.tape.apply(op, b, a) if swap else a.tape.apply(op, a, b)


class Node:
    """A traced value: the result of one step of a tape."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to the methods below.

    def __init__(self, tape: Tape, index: int, is_condition: bool) -> None:
        self.tape, self.index, self.is_condition = tape, index, is_condition

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __neg__(self) -> "Node":
        return self.tape.apply("neg", self)

    def __abs__(self) -> "Node":
        # PyTorch 2.7's Dynamo cannot trace `-self`.
        return self.tape.apply("where", self < 0, self.__neg__(), self)

    def __pow__(self, power: int) -> "Node":
        if not isinstance(power, Real) or power not in range(1, 17):
            raise TypeError("an exponent must be a whole number from 1 to 16")
        return self if power == 1 else self * self ** (power - 1)

    def __bool__(self) -> bool:
        raise TypeError("it may not branch on its argument; use m.where")

    def __eq__(self, other: object) -> bool:
        raise TypeError("it may compare with <, <=, > and >= only")
