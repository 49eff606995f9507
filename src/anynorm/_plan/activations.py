"""Activations as small programs, traced from Python functions and differentiated on paper.

A back end runs a `Program` by giving meaning to its operations; it never sees an activation's name.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    """`input` and `constant` carry a name or a number; the rest, indices of earlier steps.

    The rest are add, sub, mul, div, neg, lt, le, where, maximum, minimum, exp, tanh, sigmoid and
    erf. `maximum` and `minimum` give NaN if either argument is NaN.
    """

    op: str
    args: tuple[Any, ...]


class Program(NamedTuple):
    steps: tuple[Instruction, ...]
    results: tuple[int, ...]

    def run(self, ops: Mapping[str, Callable[..., Any]], **inputs: Any) -> list[Any]:
        """Evaluate with `ops[name](*arguments)`, where `ops["constant"]` takes a float."""
        values: list[Any] = []
        for op, args in self.steps:
            if op == "input":
                values.append(inputs[args[0]])
            elif op == "constant":
                values.append(ops[op](args[0]))
            else:
                values.append(ops[op](*(values[arg] for arg in args)))
        return [values[result] for result in self.results]


class Activation(NamedTuple):
    value: Program  # From z and slope to y.
    gradient: Program  # From z, slope and dy to the gradients of z and slope.


def _binary(op: str, swap: bool = False) -> Callable[["_Node", Any], "_Node"]:
    return lambda a, b: _Node(op, b, a) if swap else _Node(op, a, b)


class _Node:
    """A value while a function is being traced."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to the methods below.

    def __init__(self, op: str, *args: Any) -> None:
        self.op = op
        self.args = args if op in ("input", "constant") else tuple(map(_node, args))
        for position, arg in enumerate(self.args):
            if isinstance(arg, _Node) and arg.is_condition != (op == "where" and position == 0):
                raise TypeError("a comparison must be the first argument of m.where, and only that")

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    @property
    def is_condition(self) -> bool:
        return self.op in ("lt", "le")

    def __neg__(self) -> "_Node":
        return _Node("neg", self)

    def __abs__(self) -> "_Node":
        return _Node("where", self < 0, -self, self)

    def __pow__(self, power: int) -> "_Node":
        if not isinstance(power, Real) or power not in range(1, 17):
            raise TypeError(f"the exponent {power!r} must be a whole number from 1 to 16")
        return self if power == 1 else self * self ** (power - 1)

    def __bool__(self) -> bool:
        raise TypeError("it may not branch on its argument; use m.where")

    def __eq__(self, other: object) -> bool:
        raise TypeError("it may compare with <, <=, > and >= only")


def _node(value: Any) -> _Node:
    if isinstance(value, _Node):
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        return _Node("constant", float(value))
    raise TypeError(f"{value!r} is neither a number nor computed from z with m")


def _function(op: str, arity: int) -> Callable[..., _Node]:
    def apply(*args: Any) -> _Node:
        if len(args) != arity:
            raise TypeError(f"m.{op} takes {arity} argument(s), not {len(args)}")
        return _Node(op, *args)

    return apply


class _Math:
    """The `m` of an activation function."""

    exp, tanh = _function("exp", 1), _function("tanh", 1)
    sigmoid, erf = _function("sigmoid", 1), _function("erf", 1)
    maximum, minimum = _function("maximum", 2), _function("minimum", 2)
    where = _function("where", 3)


_Z, _SLOPE, _DY = (_Node("input", name) for name in ("z", "slope", "dy"))


def _clamp(z: Any, m: Any, low: float, high: float) -> Any:
    return m.minimum(m.maximum(z, low), high)


def _gelu_tanh(z: Any, m: Any) -> Any:
    # The gate has long saturated at 10; unclamped, the cube overflows and its gradient is NaN.
    c = _clamp(z, m, -10, 10)
    scale = 2 * math.sqrt(2 / math.pi)
    return z * m.sigmoid(c * (scale + scale * 0.044715 * (c * c)))


BUILT_IN: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda z, m: m.maximum(z, 0),
    "relu6": lambda z, m: _clamp(z, m, 0, 6),
    "leaky_relu": lambda z, m: m.where(z > 0, z, z * _SLOPE),
    "silu": lambda z, m: z * m.sigmoid(z),
    "gelu": lambda z, m: z * (0.5 + 0.5 * m.erf(z * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "hardswish": lambda z, m: z * (_clamp(z + 3, m, 0, 6) * (1 / 6)),
    "sigmoid": lambda z, m: m.sigmoid(z),
    "tanh": lambda z, m: m.tanh(z),
}


def _route(first: _Node, g: _Node) -> tuple[_Node, _Node]:
    return _Node("where", first, g, 0), _Node("where", first, 0, g)


def _bell(a: _Node) -> _Node:
    """The derivative of sigmoid. Where that saturates, y * (1 - y) would be all rounding error."""
    e = _Node("exp", _Node("where", a < 0, a, -a))
    return e / (1 + e) ** 2


_Rules = dict[str, Callable[..., tuple[_Node | None, ...]]]

# From an operation's gradient g, its result y and its arguments, to the arguments' gradients.
# A tie in maximum or minimum goes to the second argument, so relu has slope 0 at 0, as in PyTorch.
_CHAIN_RULE: _Rules = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "neg": lambda g, y, a: (-g,),
    # The branch that `where` did not take may have overflowed, and 0 * inf is NaN.
    "exp": lambda g, y, a: (_Node("where", abs(g) <= 0, 0, g * y),),
    "tanh": lambda g, y, a: (g * (4 * _bell(a + a)),),
    "sigmoid": lambda g, y, a: (g * _bell(a),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi) * _Node("exp", -(a * a))),),
    "where": lambda g, y, c, a, b: (None, *_route(c, g)),
    "maximum": lambda g, y, a, b: _route(a <= b, g)[::-1],
    "minimum": lambda g, y, a, b: _route(a >= b, g)[::-1],
}


def _linearize(*results: _Node) -> Program:
    """The steps that `results` need, each distinct one once."""
    steps: dict[Instruction, int] = {}
    seen: dict[int, int] = {}

    def visit(node: _Node) -> int:
        if id(node) not in seen:
            args = tuple(visit(arg) if isinstance(arg, _Node) else arg for arg in node.args)
            seen[id(node)] = steps.setdefault(Instruction(node.op, args), len(steps))
        return seen[id(node)]

    indices = tuple(map(visit, results))
    return Program(tuple(steps), indices)


def _differentiate(program: Program) -> Program:
    gradient = _reverse(program, _CHAIN_RULE)
    if not any(step.op == "sigmoid" for step in gradient.steps):
        return gradient
    # In a gate such as SiLU's, y itself is a term of the gradient and dwarfs the error of 1 - y.
    # So the cheap rule loses nothing there, and spares a second exp.
    return _reverse(program, _CHAIN_RULE | {"sigmoid": lambda g, y, a: (g * (y * (1 - y)),)})


def _reverse(program: Program, rules: _Rules) -> Program:
    nodes: list[_Node] = []
    for op, args in program.steps:
        nodes.append(_Node(op, *(args if op not in _OPERATIONS else (nodes[a] for a in args))))
    gradients = {program.results[0]: _DY}
    for index, (op, args) in reversed(list(enumerate(program.steps))):
        if index in gradients and op in rules:
            parts = rules[op](gradients[index], nodes[index], *(nodes[a] for a in args))
            for arg, part in zip(args, parts, strict=True):
                if part is not None:
                    gradients[arg] = gradients[arg] + part if arg in gradients else part
    inputs = {step.args[0]: i for i, step in enumerate(program.steps) if step.op == "input"}
    return _linearize(*(gradients.get(inputs.get(name, -1), _node(0)) for name in ("z", "slope")))


_OPERATIONS = {*_CHAIN_RULE, "lt", "le"}


def trace(function: Callable[[Any, Any], Any]) -> Program:
    """Equal formulas give equal programs, so a lambda written inside a loop compiles once."""
    try:
        result = _node(function(_Z, _Math))
        if result.is_condition:
            raise TypeError("it returns a comparison")
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"activation={function!r} must be a function of (z, m) made of arithmetic and "
            f"m.exp, tanh, sigmoid, erf, maximum, minimum and where: {error}"
        ) from error
    return _linearize(result)


@cache
def define(activation: str | Program) -> Activation:
    if isinstance(activation, Program):
        return Activation(activation, _differentiate(activation))
    if activation not in BUILT_IN:
        raise ValueError(
            f"activation={activation!r} must be None, a function of (z, m), or one of "
            + ", ".join(BUILT_IN)
        )
    return define(trace(BUILT_IN[activation]))
