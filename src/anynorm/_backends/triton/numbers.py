"""Launch arguments as functions of a call's sizes, so that a new shape needs no new trace.

Code that was written for `int` runs unchanged on a `Number`. Arithmetic is recorded, and so is the
outcome of each comparison, as a condition. Any other use, such as writing it into a kernel's text,
adds the condition that it keeps its value. The record becomes one Python function, which gives the
arguments for all sizes that meet the conditions.

A routine's `Size` is a polynomial, so that the planner can prove strides equal. That would need a
condition for each quotient and minimum, and counts of programs and steps consist of those.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

_NAME = re.compile(r"number\d+")


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    neutral = {"+": 0, "*": 1}.get(symbol)

    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        operands = (other, self) if swap else (self, other)
        return self.trace.apply(f"{{}} {symbol} {{}}", function, *operands)

    return method


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        answer = function(self.example, example(other))
        if other is not self:
            self.trace.require(f"{self.name} {symbol} {_text(other)}", answer)
        return answer

    return method


class Number:
    """A size of the call, or an integer or float that is computed from such sizes."""

    __slots__ = ("example", "name", "trace")

    def __init__(self, trace: "NumberTrace", name: str, example: Any) -> None:
        self.trace, self.name, self.example = trace, name, example

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __sub__ = _arithmetic("-", operator.sub)
    __rsub__ = _arithmetic("-", operator.sub, swap=True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, swap=True)
    __truediv__ = _arithmetic("/", operator.truediv)
    __rtruediv__ = _arithmetic("/", operator.truediv, swap=True)
    __mod__ = _arithmetic("%", operator.mod)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__ = _comparison("==", operator.eq)

    def __neg__(self) -> "Number":
        return self.trace.apply("-{}", operator.neg, self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> Any:
        self.trace.require(f"{self.name} == {self.example!r}", True)
        return self.example

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.__index__())


class NumberTrace:
    """What has been computed from one example's sizes, and assumed about them."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.sizes = [Number(self, f"size{i}", each) for i, each in enumerate(examples)]
        # In order, each statement with the name that it defines. A condition defines none.
        self._statements: dict[str, str | None] = {}
        self._known: dict[str, Number] = {}

    def apply(self, template: str, function: Callable[..., Any], *operands: Any) -> Number:
        text = template.format(*map(_text, operands))
        if text not in self._known:
            name = f"number{len(self._known)}"
            self._known[text] = Number(self, name, function(*map(example, operands)))
            self._statements[f"{name} = {text}"] = name
        return self._known[text]

    def require(self, condition: str, answer: bool) -> None:
        self._statements[f"if {'not ' if answer else ''}{condition}: return None"] = None

    def function(self, result: tuple[Any, ...]) -> Callable[..., Any]:
        """From sizes to `result`, which is tuples of literals, or to None if a condition fails."""
        lines = [f"return {_text(result)}"]
        needed = set(_NAME.findall(lines[0]))
        for statement, defined in reversed(self._statements.items()):
            if defined is None or defined in needed:
                lines.append(statement)
                needed.update(_NAME.findall(statement))
        header = f"def evaluate({', '.join(size.name for size in self.sizes)}):"
        text = "\n    ".join([header, *reversed(lines)])
        scope: dict[str, Any] = {"inf": math.inf, "nan": math.nan}  # As `repr` writes them.
        exec(compile(text, "<anynorm launch arguments>", "exec"), scope)
        return scope.pop("evaluate")


def minimum(a: Any, b: Any) -> Any:
    """`min`, with no condition on which is the less."""
    return _either("{0} if {0} < {1} else {1}", min, a, b)


def maximum(a: Any, b: Any) -> Any:
    return _either("{0} if {0} > {1} else {1}", max, a, b)


def example(value: Any) -> Any:
    """The value in the traced call, with no condition. Nothing that is launched may follow it."""
    return value.example if isinstance(value, Number) else value


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to all of a `kind` in its tuples, dicts and dataclasses."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        values = tuple(value.values())
        found = mapped(values, kind, function)
        return value if found is values else dict(zip(value, found, strict=True))
    if isinstance(value, tuple):
        items = [mapped(each, kind, function) for each in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: getattr(value, each.name) for each in fields(value) if each.init}
        found = mapped(parts, kind, function)
        return value if found is parts else replace(value, **found)
    return value


def _either(template: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    for each in (a, b):
        if isinstance(each, Number):
            return each.trace.apply(template, function, a, b)
    return function(a, b)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return "(" + "".join(_text(each) + ", " for each in value) + ")"
    return value.name if isinstance(value, Number) else repr(value)
