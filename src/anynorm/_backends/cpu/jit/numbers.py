"""Traced numbers that compute as Python's do, for code that was written for `int` and `float`.

They are for straight-line code only, where an earlier result can always be used again.
"""

import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .conditionals import Traced
from .trace import BOOL, INDEX, Code, Type, Value

REAL = Type("float64")

_Operation = Callable[[Value, Value], Value]

# The results so far. The tiling asks for the same sizes many times, and LLVM would take longer to
# find that out than to compile the rest.
_RESULTS: WeakKeyDictionary[Code, dict[tuple[Any, ...], tuple[Type, str]]] = WeakKeyDictionary()


def traced(code: Code, number: Any) -> Value:
    if isinstance(number, Number):
        return number.value
    return code.constant(REAL if isinstance(number, float) else INDEX, number)


def _promoted(code: Code, *numbers: Any) -> list[Value]:
    values = [traced(code, number) for number in numbers]
    real = any(value.type.is_float for value in values)
    return [value.to(REAL.element) for value in values] if real else values


def _apply(code: Code, operation: Callable[..., Value], *numbers: Any) -> "Number":
    known = _RESULTS.setdefault(code, {})
    key = operation, *(str(traced(code, number)) for number in numbers)
    if key not in known:
        result = Number(operation(*_promoted(code, *numbers))).value
        known[key] = result.type, result.name  # Not the value, which would keep `code` alive.
    return Number(Value(code, *known[key]))


def _method(operation: _Operation, identity: int | None = None) -> Any:
    """`identity` is the other operand that changes nothing."""

    def method(self: "Number", other: Any) -> "Number":
        if type(other) is int and other == identity:
            return self
        return _apply(self.value.code, operation, self, other)

    return method


def _methods(operation: _Operation) -> tuple[Any, Any]:
    return _method(operation), _method(lambda a, b: operation(b, a))


def _floor_divide(a: Value, b: Value) -> Value:
    """The processor rounds towards zero, and Python down."""
    if b.is_constant and (divisor := int(b.name)) > 0 and divisor.bit_count() == 1:
        return a.code.emit(INDEX, f"ashr {a}, {divisor.bit_length() - 1}")
    quotient = a.code.emit(INDEX, f"sdiv {a}, {b.name}")
    return quotient - (~(quotient * b).equals(a) & ((a ^ b) < 0)).to(INDEX.element)


def _select(condition: Value, yes: Value, no: Value) -> Value:
    return condition.code.where(~condition.equals(0), yes, no)


class Number(Traced):
    """A 64-bit integer or float. The result of a comparison is the integer 0 or 1."""

    def __init__(self, value: Value) -> None:
        self.value = value.to(INDEX.element) if value.type == BOOL else value

    def __bool__(self) -> bool:
        raise TypeError("a traced size is not known yet; use the functions of conditionals.py")

    __add__ = __radd__ = _method(operator.add, identity=0)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__ = __rmul__ = _method(operator.mul, identity=1)
    __floordiv__ = _method(_floor_divide, identity=1)
    __rfloordiv__ = _method(lambda a, b: _floor_divide(b, a))
    __truediv__, __rtruediv__ = _methods(lambda a, b: a.to(REAL.element) / b.to(REAL.element))
    __and__, __rand__ = _methods(operator.and_)
    __or__, __ror__ = _methods(operator.or_)
    __lshift__, __rlshift__ = _methods(operator.lshift)
    __rshift__, __rrshift__ = _methods(lambda a, b: a.code.emit(INDEX, f"ashr {a}, {b.name}"))
    __lt__, __gt__ = _methods(operator.lt)
    __le__, __ge__ = _methods(operator.le)
    __eq__, __ne__ = _method(Value.equals), _method(lambda a, b: ~a.equals(b))

    def __mod__(self, other: Any) -> "Number":
        return self - self // other * other

    def __rmod__(self, other: Any) -> "Number":
        return other - other // self * self

    def __neg__(self) -> "Number":
        return 0 - self

    def __abs__(self) -> Any:
        return (self < 0).select(-self, self)

    def select(self, yes: Any, no: Any) -> "Number":
        return _apply(self.value.code, _select, self, yes, no)

    def bit_length(self) -> "Number":
        code = self.value.code
        zeros = code.call(INDEX, "llvm.ctlz.i64", abs(self).value, code.constant(BOOL, 0))
        return Number(64 - zeros)
