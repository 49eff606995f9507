"""Traced numbers that compute as Python's do, for code that was written for `int` and `float`."""

import operator
from collections.abc import Callable
from typing import Any

from .sizes import Traced
from .trace import BOOL, INDEX, Code, Type, Value

REAL = Type("float64")

_Operation = Callable[[Value, Value], Value]


def traced(code: Code, number: Any) -> Value:
    if isinstance(number, Number):
        return number.value
    return code.constant(REAL if isinstance(number, float) else INDEX, number)


def _promoted(code: Code, *numbers: Any) -> list[Value]:
    values = [traced(code, number) for number in numbers]
    real = any(value.type.is_float for value in values)
    return [value.to(REAL.element) for value in values] if real else values


def _method(operation: _Operation) -> Any:
    return lambda self, other: Number(operation(*_promoted(self.value.code, self, other)))


def _methods(operation: _Operation) -> tuple[Any, Any]:
    return _method(operation), _method(lambda a, b: operation(b, a))


def _floor_divide(a: Value, b: Value) -> Value:
    """The processor rounds towards zero, and Python down."""
    quotient = a.code.emit(INDEX, f"sdiv {a}, {b.name}")
    return quotient - (~(quotient * b).equals(a) & ((a ^ b) < 0)).to(INDEX.element)


class Number(Traced):
    """A 64-bit integer or float. The result of a comparison is the integer 0 or 1."""

    def __init__(self, value: Value) -> None:
        self.value = value.to(INDEX.element) if value.type == BOOL else value

    def __bool__(self) -> bool:
        raise TypeError("a traced size is not known yet; use the functions of sizes.py")

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __floordiv__, __rfloordiv__ = _methods(_floor_divide)
    __mod__, __rmod__ = _methods(lambda a, b: a - _floor_divide(a, b) * b)
    __truediv__, __rtruediv__ = _methods(lambda a, b: a.to(REAL.element) / b.to(REAL.element))
    __and__, __rand__ = _methods(operator.and_)
    __or__, __ror__ = _methods(operator.or_)
    __lshift__, __rlshift__ = _methods(operator.lshift)
    __rshift__, __rrshift__ = _methods(lambda a, b: a.code.emit(INDEX, f"ashr {a}, {b.name}"))
    __lt__, __gt__ = _methods(operator.lt)
    __le__, __ge__ = _methods(operator.le)
    __eq__, __ne__ = _method(Value.equals), _method(lambda a, b: ~a.equals(b))

    def __neg__(self) -> "Number":
        return 0 - self

    def __abs__(self) -> Any:
        return (self < 0).select(-self, self)

    def select(self, yes: Any, no: Any) -> "Number":
        code = self.value.code
        return Number(code.where(~self.value.equals(0), *_promoted(code, yes, no)))

    def bit_length(self) -> "Number":
        code = self.value.code
        zeros = code.call(INDEX, "llvm.ctlz.i64", abs(self).value, code.constant(BOOL, 0))
        return Number(64 - zeros)
