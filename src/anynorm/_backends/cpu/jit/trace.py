"""Tracing Python into LLVM's text form: values with operators, variables, loops and branches.

Python runs each loop body and each branch once, to write it down. A Python `if` is decided then,
and so specialises the kernel; `when`, `branch` and `range` are decided when the kernel runs.
"""

import copy
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from . import names

T = TypeVar("T")

_FLOATS = {"float64": "double", "float32": "float", "float16": "half", "bfloat16": "bfloat"}
_LLVM = _FLOATS | {"bool": "i1", "address": "ptr"}
_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16, "bool": 1}
_BITS |= {"i8": 8, "i16": 16, "i32": 32, "i64": 64}
_LIKELY = ', !prof !{!"branch_weights", i32 100, i32 1}'


class Type(NamedTuple):
    element: str  # A float dtype's name, i8, i16, i32, i64, bool or address.
    lanes: int = 0  # 0 is a scalar.

    def __str__(self) -> str:
        element = _LLVM.get(self.element, self.element)
        return f"<{self.lanes} x {element}>" if self.lanes else element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """This type in the name of an intrinsic."""
        element = f"f{self.bits}" if self.is_float else f"i{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element


INDEX, ADDRESS, BOOL = Type("i64"), Type("address"), Type("bool")
INT = Type("i32")  # C's.


def _operator(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        a, b = self.code.unify(*((other, self) if swap else (self, other)))
        op = on_floats if a.type.is_float else on_integers
        result = Type("bool", a.type.lanes) if "cmp" in op else a.type
        return self.code.emit(result, f"{op} {a}, {b.name}")

    return method


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast; nothing else converts itself."""

    def __init__(self, code: "Code", type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet; use Code.when")

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", swap=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swap=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals = _operator("fcmp oeq", "icmp eq")

    def __neg__(self) -> "Value":
        return self.code.emit(self.type, f"fneg {self}")

    def __invert__(self) -> "Value":
        return self ^ 1

    def __abs__(self) -> "Value":
        return self.code.intrinsic("fabs", self)

    def to(self, element: str) -> "Value":
        """Convert the value. Integers widen without sign."""
        old, new = self.type, Type(element, self.type.lanes)
        if old == new:
            return self
        if old.is_float:
            op = "fpext" if new.bits > old.bits else "fptrunc"
        elif old == ADDRESS:
            op = "ptrtoint"
        else:
            op = "sitofp" if new.is_float else "zext" if new.bits > old.bits else "trunc"
        return self.code.emit(new, f"{op} {self} to {new}")

    def view(self, element: str, lanes: int | None = None) -> "Value":
        """The same bits, as elements of another type. Give `lanes` to or from a scalar."""
        if lanes is None:
            lanes = self.type.lanes * self.type.bits // _BITS[element]
        new = Type(element, lanes)
        return self.code.emit(new, f"bitcast {self} to {new}")

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """A shuffle. The lanes of `other` are numbered after those of this vector."""
        indices = self.code.constant(Type("i32", len(lanes)), lanes)
        second = f"{self.type} poison" if other is None else other
        result = Type(self.type.element, len(lanes))
        return self.code.emit(result, f"shufflevector {self}, {second}, {indices}")

    def halves(self) -> tuple["Value", "Value"]:
        half = self.type.lanes // 2
        return self.pick(range(half)), self.pick(range(half, 2 * half))

    def join(self, upper: "Value") -> "Value":
        """The vector whose halves are this one and `upper`."""
        return self.pick(range(2 * self.type.lanes), upper)

    def lane(self, index: "Value | int") -> "Value":
        at = self.code.like(index, INDEX)
        return self.code.emit(Type(self.type.element), f"extractelement {self}, {at}")

    def any(self) -> "Value":
        return self.code.call(BOOL, f"llvm.vector.reduce.or.{self.type.suffix}", self)

    def opaque(self) -> "Value":
        """A copy of this integer or address, of which LLVM knows nothing."""
        return self.code.emit(self.type, f'call {self.type} asm sideeffect "", "=r,0"({self})')

    def advance(self, count: "Value | int", itemsize: int = 1) -> "Value":
        """This address, `count` items on."""
        at = self.code.like(count, INDEX)
        return self.code.emit(ADDRESS, f"getelementptr [{itemsize} x i8], {self}, {at}")


class Variable:
    """A value that can change in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, code: "Code", initial: Value) -> None:
        self.code, self.type = code, initial.type
        self.address = code.entry.once(object(), lambda: code.emit(ADDRESS, f"alloca {self.type}"))
        self.value = initial

    @property
    def value(self) -> Value:
        return self.code.emit(self.type, f"load {self.type}, {self.address}")

    @value.setter
    def value(self, new: Any) -> None:
        self.code.do(f"store {self.code.like(new, self.type)}, {self.address}")


class Scope:
    """A marked point in the code, where instructions can be inserted later.

    `once` traces a computation there the first time that it is asked for, and returns the same
    result after that. This is how the body of a loop hoists what does not change in it.
    """

    def __init__(self, code: "Code") -> None:
        self.code = code
        self.opened = next(code.numbers)  # Of two scopes, the later has the higher number.
        self.lines: list[Any] = []
        self._known: dict[Hashable, Any] = {}
        code.lines.append(self.lines)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            here, self.code.lines = self.code.lines, self.lines
            self._known[key] = compute()
            self.code.lines = here
        return self._known[key]

    def apart(self) -> "Scope":
        """The same point in the code, with keys of its own."""
        other = copy.copy(self)
        other._known = {}
        return other


class Code:
    """One function, as it is being written."""

    def __init__(self, name: str, parameters: Sequence[Type], result: Type | None = None) -> None:
        self.numbers = itertools.count()
        self._names = names.Names(self) if names.are_wanted.get() else None
        self._declarations: dict[str, str] = {}
        self.lines: list[Any] = []
        self.arguments = [Value(self, type, self._name()) for type in parameters]
        self._header = f"define {result or 'void'} @{name}({', '.join(map(str, self.arguments))})"
        self.entry = Scope(self)

    def finish(self, result: Value | None = None) -> str:
        self.do(f"ret {result if result is not None else 'void'}")
        body = "\n".join(_flatten(self.lines))
        declarations = "\n".join(self._declarations.values())
        # Without a minimum width, LLVM splits 512-bit vectors on most processors that have them.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        text = f"{self._header} {attributes} {{\n{body}\n}}"
        return f"{self._names.apply(text) if self._names else text}\n{declarations}\n"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, self._name())
        self.do(f"{value.name} = {instruction}")
        return value

    def call(self, result: Type | None, function: "str | Value", *args: Value) -> Any:
        if isinstance(function, str):
            types = ", ".join(str(arg.type) for arg in args)
            self._declarations[function] = f"declare {result or 'void'} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        text = f"call {result or 'void'} {callee}({', '.join(map(str, args))})"
        return self.emit(result, text) if result else self.do(text)

    def define(self, name: str, trace: Callable[[], str]) -> Value:
        """The address of another function of this module, which is traced once."""
        if name not in self._declarations:
            definition, *declarations = trace().split("\ndeclare ")
            self._declarations[name] = definition
            # A module may declare a function only once, and this one may call the same ones.
            for each in declarations:
                self._declarations[each[each.index("@") + 1 : each.index("(")]] = f"declare {each}"
        return Value(self, ADDRESS, f"@{name}")

    def intrinsic(self, name: str, *args: Any) -> Value:
        """Call an LLVM intrinsic whose arguments and result all have one type."""
        values = self.unify(*args)
        return self.call(values[0].type, f"llvm.{name}.{values[0].type.suffix}", *values)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        return self.intrinsic("fma", a, b, c)

    def min(self, a: Any, b: Any) -> Value:
        return self.intrinsic("smin", a, b)

    def max(self, a: Any, b: Any) -> Value:
        return self.intrinsic("smax", a, b)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.unify(a, b)
        if condition.type.lanes:
            a, b = (self.like(v, Type(a.type.element, condition.type.lanes)) for v in (a, b))
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def constant(self, type: Type, number: Any) -> Value:
        """`number` in every lane, or a sequence with one for each."""
        if type.lanes:
            element = Type(type.element)
            if not isinstance(number, Sequence):
                return Value(self, type, f"splat ({self.constant(element, number)})")
            items = ", ".join(f"{element} {each}" for each in number)
            return Value(self, type, f"<{items}>")
        if not type.is_float:
            return Value(self, type, str(int(number)))
        if type.element == "float32":
            (number,) = struct.unpack("f", struct.pack("f", number))
        return Value(self, type, "0x" + struct.pack(">d", number).hex())

    def like(self, value: Any, type: Type) -> Value:
        """A Python number or a scalar, broadcast to `type`."""
        if not isinstance(value, Value):
            return self.constant(type, value)
        if value.type == type:
            return value
        assert value.type == Type(type.element), f"{value.type} is not {type}"
        one = Type(type.element, 1)
        vector = self.emit(one, f"insertelement {one} poison, {value}, i64 0")
        return vector.pick([0] * type.lanes)

    def unify(self, *values: Any) -> list[Value]:
        """Broadcast the values to the widest type among them."""
        types = [value.type for value in values if isinstance(value, Value)]
        type = max(types, key=lambda type: type.lanes, default=INDEX)
        return [self.like(value, type) for value in values]

    def variable(self, initial: Any, type: Type | None = None) -> Variable:
        return Variable(self, initial if type is None else self.like(initial, type))

    def branch(self, condition: Value, likely: bool = False) -> Iterator[bool]:
        """Yield True for the code that runs if `condition` holds, then False for the rest."""
        yes, no, end = self._name("then"), self._name("else"), self._name("end")
        weights = _LIKELY if likely else ""
        self.do(f"br {condition}, label {yes}, label {no}{weights}")
        for label in (yes, no):
            self._label(label)
            yield label == yes
            self.do(f"br label {end}")
        self._label(end)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        for taken in self.branch(condition):
            if taken:
                yield

    def repeat(self) -> Iterator[Variable]:
        """Run the body, and again for as long as it leaves the variable true."""
        again, body, end = self.variable(0, BOOL), self._name("loop"), self._name("done")
        self.do(f"br label {body}")
        self._label(body)
        yield again
        self.do(f"br {again.value}, label {body}, label {end}")
        self._label(end)

    def range(self, start: Any, stop: Any, step: Any = 1, *, full: bool = False) -> Iterator[Value]:
        """A loop with a positive step. `full` promises that it runs at least once."""
        index = self.variable(start, INDEX)
        with self.when(self.constant(BOOL, 1) if full else index.value < stop):
            for again in self.repeat():
                current = index.value
                yield current
                index.value = current + step
                again.value = index.value < stop

    def _name(self, role: str = "") -> str:
        """That of a new value, or of a block that has `role` in its loop or branch."""
        name = f"%v{next(self.numbers)}"
        if self._names:
            self._names.note(name, role)
        return name

    def _label(self, name: str) -> None:
        self.do(f"{name[1:]}:")


def _flatten(lines: list[Any]) -> Iterator[str]:
    for line in lines:
        if isinstance(line, list):
            yield from _flatten(line)
        else:
            yield line
