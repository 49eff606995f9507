"""Tracing Python arithmetic into the text of one Triton kernel.

The text is flat: no helper functions, tuples or compile-time arguments, which is the part of the
language that every Triton version and its interpreter agree on. Each expression is written once,
outside every loop that it does not depend on.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from textwrap import indent
from typing import NamedTuple, TypeAlias

from ...._plan.spec import ITEMSIZE
from ..numbers import Number
from ..tuning.tiling import Tiling
from .readable import rewrite, variable_name

ValueOrNumber: TypeAlias = "Value | float"

# It may change from call to call, as the constants of activations may. It comes last, after those.
MOMENTUM = "momentum"

_MODULE = """\
import triton
import triton.language as tl


# {launch}
@triton.jit
def {name}(
{parameters}
):
{body}
"""


class Parameter(NamedTuple):
    name: str
    dtype: str  # With a `*` in front for an array.
    multiple: int = 1  # What the compiler may assume that an integer is divisible by.

    @property
    def variable(self) -> str:
        """Its name in the kernel, where the bare one is left for its values."""
        return f"{self.name}_ptr" if self.dtype.startswith("*") else f"given_{self.name}"

    def __str__(self) -> str:
        divisibility = f", a multiple of {self.multiple}" if self.multiple > 1 else ""
        return f"{self.variable},  # {self.dtype}{divisibility}"


@dataclass(frozen=True)
class Code:
    """All that a compiled kernel depends on, except the alignment of its arrays."""

    name: str
    statements: str  # With numbered values, so that no name can make two kernels differ.
    parameters: tuple[Parameter, ...]  # The arrays first.
    threads: int
    registers: int | None
    value_names: dict[str, str] = field(compare=False)

    @cached_property
    def text(self) -> str:
        """The module that Triton compiles, and that people read."""
        variables = [each.variable for each in self.parameters]
        body = rewrite(self.statements, self.value_names, variables)
        limit = f", each of at most {self.registers} registers" if self.registers else ""
        return _MODULE.format(
            name=self.name,
            launch=f"A program has {self.threads} threads{limit}.",
            parameters=indent("\n".join(map(str, self.parameters)), "    "),
            body=indent(body, "    "),
        )

    @property
    def takes_momentum(self) -> bool:
        return self.parameters[-1].name == MOMENTUM


class Kernel(NamedTuple):
    code: Code
    # This, `scratch` and `trips` are for the sizes that it was traced with. No launch reads them.
    tiling: Tiling
    programs: int
    arrays: tuple[str, ...]
    numbers: tuple[float, ...]  # The arguments after the arrays that depend on the plan alone.
    scratch: dict[str, int]  # The scratch arrays that it fills, and their sizes.
    trips: tuple[float, ...]  # For counting costs: each loop's mean number of iterations.
    constants: tuple[str, ...] = ()  # Those of activations that it takes after the `numbers`.


def _operator(symbol: str, swap: bool = False) -> Callable[["Value", ValueOrNumber], "Value"]:
    template = f"{{1}} {symbol} {{0}}" if swap else f"{{0}} {symbol} {{1}}"
    dtype = "int1" if symbol in ("<", "<=", "!=") else None
    return lambda a, b: a.source.emit(template, a, a.like(b), dtype=dtype)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a tile in the kernel."""

    source: "Source"
    text: str
    dtype: str
    depth: int = 0  # How many of the open loops it depends on. It is defined at that depth.

    __add__, __radd__ = _operator("+"), _operator("+", swap=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swap=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swap=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swap=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lt__, __le__, differs = _operator("<"), _operator("<="), _operator("!=")
    __and__, __or__ = _operator("&"), _operator("|")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")

    def __neg__(self) -> "Value":
        return self.source.emit("-{}", self)

    def named(self, name: str) -> "Value":
        """Name it in the kernel's text, where no variable of the tracing code does so well."""
        self.source.value_names[self.text] = name
        return self

    def like(self, other: ValueOrNumber) -> "Value":
        """`other` as a `Value`. A Python number takes this value's dtype."""
        if isinstance(other, Value):
            return other
        if "float" in self.dtype:
            return self.source.constant(other, self.dtype)
        return Value(self.source, str(other), self.dtype)

    def call(self, function: str, *others: ValueOrNumber, options: str = "") -> "Value":
        values = [self.like(each) for each in (self, *others)]
        arguments = ["{}" for _ in values]
        if options:
            arguments.append(options)
        return self.source.emit(f"tl.{function}({', '.join(arguments)})", *values)

    def where(self, condition: "Value", otherwise: ValueOrNumber) -> "Value":
        return self.source.emit("tl.where({1}, {0}, {2})", self, condition, self.like(otherwise))

    def to(self, dtype: str, bitcast: bool = False) -> "Value":
        if dtype == self.dtype:
            return self
        options = ", bitcast=True" if bitcast else ""
        return self.source.emit(f"{{}}.to(tl.{dtype}{options})", self, dtype=dtype)


class Source:
    def __init__(self, name: str, interpreted: bool) -> None:
        self.name, self.interpreted = name, interpreted
        self._arrays: dict[str, Parameter] = {}
        self._numbers: dict[Parameter, float] = {}
        self._constants: dict[str, Parameter] = {}
        self._blocks: list[list[str]] = [[]]  # The lines of the body, and of each open loop.
        self._known: dict[str, Value] = {}
        self._values = 0
        self._trips: list[float] = []
        self.value_names: dict[str, str] = {}
        self.scratch: dict[str, int] = {}  # As in `Kernel`.

    def array(self, name: str, dtype: str) -> Value:
        self._arrays[name] = Parameter(name, "*" + dtype)
        return Value(self, self._arrays[name].variable, dtype)

    def integer(self, name: str, value: int, dtype: str, multiple: int = 1) -> Value:
        parameter = Parameter(name, dtype, multiple)
        known = self._numbers.setdefault(parameter, value)
        assert value == known and value % multiple == 0
        # The cast is for the interpreter, which chooses an integer's dtype by its value.
        return self.emit(f"{parameter.variable}.to(tl.{dtype})", dtype=dtype).named(name)

    def real(self, name: str, value: float, dtype: str = "float64") -> Value:
        """An argument of a float dtype."""
        parameter = Parameter(name, dtype)
        # `float` would tie a `Number`'s trace to its value.
        self._numbers[parameter] = value * 1.0 if isinstance(value, Number) else float(value)
        return self.scalar(parameter.variable, dtype).named(name)

    def activation_constant(self, name: str, dtype: str) -> Value:
        """A constant of an activation, whose value comes with each launch."""
        new = Parameter(f"constant{len(self._constants)}", dtype)
        return self.scalar(self._constants.setdefault(name, new).variable, dtype)

    def constant(self, value: float, dtype: str) -> Value:
        if value == 0 and math.copysign(1, value) < 0:
            # Triton turns a constant that equals zero into +0.0, so -0.0 is made from its bits.
            bits = 8 * ITEMSIZE[dtype]
            return (self.scalar(1, f"int{bits}") << (bits - 1)).to(dtype, bitcast=True)
        return self.scalar(float(value) if math.isfinite(value) else f"float('{value}')", dtype)

    def scalar(self, literal: float | str, dtype: str) -> Value:
        """Triton would round a bare float to float32 first."""
        return self.emit(f"tl.full((), {literal}, tl.{dtype})", dtype=dtype)

    def emit(
        self, template: str, *values: Value, dtype: str | None = None, hoist: bool = True
    ) -> Value:
        """Define an expression without side effects. By default it has its first value's dtype.

        Without `hoist`, it is computed in the innermost open loop, whatever it depends on.
        """
        text = template.format(*(value.text for value in values))
        if text not in self._known:
            depth = max((value.depth for value in values), default=0) if hoist else self._depth
            self._known[text] = self._define(text, dtype or values[0].dtype, depth)
            if name := variable_name():
                self._known[text].named(name)
        return self._known[text]

    def do(self, template: str, *values: Value) -> None:
        """Append a statement to the innermost open loop."""
        self._blocks[-1].append(template.format(*(value.text for value in values)))

    def return_if(self, condition: Value) -> None:
        """End the program here. `condition` is a scalar, and no loop is open."""
        self.do("if {}: return", condition)

    def accumulate(
        self, term: Value, shape: list[int], combine: Callable[[Value, Value], Value], loops: int
    ) -> Value:
        """Combine `term` over the innermost open `loops`, from zero on, for use after those."""
        zeros = f"tl.full({shape}, 0, tl.{term.dtype})"
        total = self._define(zeros, term.dtype, self._depth - loops)
        self.do("{} = {}", total, combine(replace(total, depth=self._depth), term))
        return total.named("accumulator")

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: int, trips: float, stages: int = 1
    ) -> Iterator[Value]:
        self._trips.append(trips)
        index = Value(self, self._numbered(), start.dtype, len(self._blocks)).named("i")
        self._blocks.append([])
        # In the interpreter the loop's index is a Python integer, so it is made a Triton scalar.
        yield self.emit(f"tl.full((), {{}}, tl.{index.dtype})", index).named("step")
        body = self._blocks.pop()
        self._known = {text: v for text, v in self._known.items() if v.depth <= self._depth}
        self.do(
            f"for {{}} in tl.range({{}}, {{}}, {step}, num_stages={stages}):", index, start, stop
        )
        self._blocks[-1] += ["    " + line for line in body]

    def finish(self, tiling: Tiling, programs: int) -> Kernel:
        # Triton 3.6 builds a launcher in C for each sequence of types, so these are sorted.
        fixed = [each for each in self._numbers if each.name != MOMENTUM]
        fixed.sort(key=lambda each: each.dtype)
        momentum = [each for each in self._numbers if each.name == MOMENTUM]
        parameters = (*self._arrays.values(), *fixed, *self._constants.values(), *momentum)
        body = "\n".join(self._blocks[0])
        code = Code(self.name, body, parameters, tiling.threads, tiling.registers, self.value_names)
        numbers = tuple(self._numbers[each] for each in fixed)
        arrays, trips, constants = tuple(self._arrays), tuple(self._trips), tuple(self._constants)
        return Kernel(code, tiling, programs, arrays, numbers, self.scratch, trips, constants)

    @property
    def _depth(self) -> int:
        return len(self._blocks) - 1

    def _define(self, text: str, dtype: str, depth: int) -> Value:
        value = Value(self, self._numbered(), dtype, depth)
        self._blocks[depth].append(f"{value.text} = {text}")
        return value

    def _numbered(self) -> str:
        self._values += 1
        return f"v{self._values}"
