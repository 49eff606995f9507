"""Symbolic differentiation of an activation's program, done once for all back ends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .programs import COMPARISONS, Node, Program, Tape

_Rules = dict[str, Callable[..., tuple[Any, ...]]]


def _where(condition: Node, a: Any, b: Any) -> Node:
    return condition.tape.apply("where", condition, a, b)


def _exp(a: Node) -> Node:
    return a.tape.apply("exp", a)


def _route(condition: Node, g: Node) -> tuple[Node, Node]:
    """The gradients of the two branches that `condition` selects between."""
    return _where(condition, g, 0), _where(condition, 0, g)


def _sigmoid_derivative(a: Node) -> Node:
    """Computed from the argument: where sigmoid saturates, y * (1 - y) is all rounding error."""
    e = _exp(_where(a < 0, a, -a))
    return e / (1 + e) ** 2


# From an operation's gradient g, its result y and its arguments, to the arguments' gradients.
# A tie in maximum or minimum goes to the second argument, so relu has slope 0 at 0, as in PyTorch.
_CHAIN_RULE: _Rules = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "neg": lambda g, y, a: (-g,),
    # The branch that `where` did not take may have overflowed, and 0 * inf is NaN.
    "exp": lambda g, y, a: (_where(abs(g) <= 0, 0, g * y),),
    "tanh": lambda g, y, a: (g * (4 * _sigmoid_derivative(a + a)),),
    "sigmoid": lambda g, y, a: (g * _sigmoid_derivative(a),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi) * _exp(-(a * a))),),
    "where": lambda g, y, c, a, b: (None, *_route(c, g)),
    "maximum": lambda g, y, a, b: _route(a <= b, g)[::-1],
    "minimum": lambda g, y, a, b: _route(a >= b, g)[::-1],
}


def differentiate(program: Program) -> Program:
    """The program from z, slope and dy to the gradients of z and slope."""
    gradient = _reverse_mode(program, _CHAIN_RULE)
    if not any(step.op == "sigmoid" for step in gradient.steps):
        return gradient
    # In a gate such as SiLU's, y itself is a term of the gradient and dwarfs the error of 1 - y.
    # So the cheap rule loses nothing there, and spares a second exp.
    cheap_sigmoid: _Rules = {"sigmoid": lambda g, y, a: (g * (y * (1 - y)),)}
    return _reverse_mode(program, _CHAIN_RULE | cheap_sigmoid)


def _reverse_mode(program: Program, rules: _Rules) -> Program:
    tape = Tape()
    nodes = tape.replay(program.steps)
    gradients = {program.results[0]: tape.input("dy")}
    for index, (op, args) in reversed(list(enumerate(program.steps))):
        if index in gradients and op in rules:
            parts = rules[op](gradients[index], nodes[index], *(nodes[a] for a in args))
            for arg, part in zip(args, parts, strict=True):
                if part is not None:
                    gradients[arg] = gradients[arg] + part if arg in gradients else part
    inputs = {step.args[0]: i for i, step in enumerate(program.steps) if step.op == "input"}
    zero = tape.node(0)
    results = [gradients.get(inputs.get(name, -1), zero) for name in ("z", "slope")]
    return tape.program(*results)._replace(constants=program.constants)


def break_ties_to_the_left(program: Program) -> Program:
    """The same function of z, in which every tie selects the branch that wins just below z.

    The chain rule follows the selected branches. If each tie were settled on its own, a formula
    such as `maximum(z, 0) + minimum(z, 0)` could mix branches from both sides of 0, and get a slope
    of 0 or 2 there. With all ties settled alike, the chain rule gives the left derivative.

    Which branch wins below z follows from the derivatives of the two tied values, so those are
    computed in forward mode. The ones that no tie needs are dropped as dead code.
    """
    if _has_only_one_where(program):
        return program
    forward = _ForwardMode()
    duals: list[Any] = []
    for op, args in program.steps:
        if op == "input":
            duals.append(_Dual(forward.tape.input(args[0]), 1.0 if args[0] == "z" else None))
        elif op == "constant":
            duals.append(_Dual(float(args[0]), None))
        elif op in COMPARISONS:
            duals.append(_Comparison(op, duals[args[0]], duals[args[1]]))
        elif op == "where":
            duals.append(forward.where(*(duals[arg] for arg in args)))
        elif op in ("maximum", "minimum"):
            duals.append(forward.extremum(op, *(duals[arg] for arg in args)))
        else:
            duals.append(forward.apply(op, *(duals[arg] for arg in args)))
    result = forward.tape.node(duals[program.results[0]].value)
    return forward.tape.program(result)._replace(constants=program.constants)


def _has_only_one_where(program: Program) -> bool:
    """Such a formula cannot mix sides, and its author has chosen one by writing `<` or `<=`."""
    branching = [step for step in program.steps if step.op in ("where", "maximum", "minimum")]
    if len(branching) != 1 or branching[0].op != "where":
        return False
    _, if_true, if_false = branching[0].args
    is_abs = program.steps[if_true] == ("neg", (if_false,))
    return not is_abs


class _Dual(NamedTuple):
    """A value and its derivative by z. Each is a Python float if it is known while tracing."""

    value: Node | float
    tangent: Node | float | None  # None if the value does not depend on z.

    @property
    def slope(self) -> Node | float:
        return 0.0 if self.tangent is None else self.tangent


class _Comparison(NamedTuple):
    op: str
    a: _Dual
    b: _Dual


class _ForwardMode:
    def __init__(self) -> None:
        self.tape = Tape()

    def apply(self, op: str, *args: _Dual) -> _Dual:
        values = [arg.value for arg in args]
        result = self.tape.apply(op, *values)
        # These rules work on Python floats too, which settles most ties while tracing.
        lift = (lambda value: value) if op in ("add", "sub", "mul", "neg") else self.tape.node
        tangent = None
        for position, arg in enumerate(args):
            if arg.tangent is not None:
                # On scalars, the rule for a gradient is also the rule for a tangent.
                term = _CHAIN_RULE[op](lift(arg.tangent), result, *map(lift, values))[position]
                tangent = term if tangent is None else tangent + term
        return _Dual(result, tangent)

    def extremum(self, op: str, a: _Dual, b: _Dual) -> _Dual:
        """A tie goes to the second argument, so the one that wins below z is put there."""
        a_wins = self._is_less_below(b, a) if op == "maximum" else self._is_less_below(a, b)
        return self._select(a_wins, self.apply(op, b, a), self.apply(op, a, b))

    def where(self, condition: _Comparison, if_true: _Dual, if_false: _Dual) -> _Dual:
        op, a, b = condition
        as_written, tie_is_true, tie_is_false = (
            self._select(self.tape.apply(each, a.value, b.value), if_true, if_false)
            for each in (op, "le", "lt")
        )
        if op == "lt":
            from_left = self._select(self._is_less_below(a, b), tie_is_true, as_written)
        else:
            from_left = self._select(self._is_less_below(b, a), tie_is_false, as_written)
        if from_left is as_written:
            return as_written
        # At a jump, the other branch would change the value, and its derivative means nothing.
        branches_meet = abs(self.tape.apply("sub", if_true.value, if_false.value)) <= 0
        # The branches may be zeros of opposite signs. Adding 0 keeps abs(0) from becoming -0.0.
        from_left = self.apply("add", from_left, _Dual(0.0, None))
        return self._select(branches_meet, from_left, as_written)

    def _is_less_below(self, a: _Dual, b: _Dual) -> Node | bool:
        """Whether a < b just below a z at which they are equal."""
        return a.slope > b.slope

    def _select(self, condition: Node | bool, a: _Dual, b: _Dual) -> _Dual:
        if isinstance(condition, bool):
            return a if condition else b
        value = _where(condition, a.value, b.value)
        if a.tangent is None and b.tangent is None:
            return _Dual(value, None)
        return _Dual(value, _where(condition, a.slope, b.slope))
